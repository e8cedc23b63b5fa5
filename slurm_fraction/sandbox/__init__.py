"""A private, real Slurm with simulated GPUs. Only the command line imports it."""
