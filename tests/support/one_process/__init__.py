"""The whole agent in one process, with stand-ins for Slurm, the driver and the kernel, on a clock of its own.

This finds races. It is no proof of a feature, since the stand-ins only do what we believe Slurm to do.
"""
