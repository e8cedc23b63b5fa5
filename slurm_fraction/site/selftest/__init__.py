"""`selftest`: checking on one idle GPU, without Slurm, each claim that enforcement rests on."""
