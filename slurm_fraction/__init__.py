"""Fractional GPUs for Slurm."""

__version__ = "0.2.0"
