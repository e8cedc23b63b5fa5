"""The acceptance kit: real Slurm and real programs on a host's own GPU. See docs/how-to/gpu-kit.md."""
