"""The planner on a live cluster: reading Slurm, deciding, and telling Slurm."""
