"""`slurm-fraction why`: why one job waits, is slow or has ended, and what to do about it."""
