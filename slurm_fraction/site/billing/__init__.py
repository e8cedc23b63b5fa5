"""Making a fraction cost its share of a GPU in Slurm's billing, priorities and limits."""
