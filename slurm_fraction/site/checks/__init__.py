"""The ways in which a set-up goes wrong. Each module looks at one source: files, hooks, Slurm or the node."""
