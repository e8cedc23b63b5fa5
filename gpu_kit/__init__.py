"""The acceptance kit: real Slurm and real programs on a host's own GPU. docs/gpu-kit.md describes it."""
