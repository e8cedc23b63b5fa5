"""`slurm-fraction status`: the live view, from a login node or from inside a job."""
