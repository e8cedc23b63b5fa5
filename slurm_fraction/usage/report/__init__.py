"""`slurm-fraction report`: what fractions asked for and used, read from sacct."""
