"""Running Slurm's commands and reading its configuration. Nothing here knows of GPU drivers."""
