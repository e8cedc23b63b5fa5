"""What the node knows of its jobs and GPUs, in memory and on disk."""
