"""All that the node writes to Slurm: records, sizes, unfit GPUs, requeues and refusals."""
