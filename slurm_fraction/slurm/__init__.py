"""Talking to Slurm and reading its configuration. Knows nothing of GPUs' drivers or of its callers."""
