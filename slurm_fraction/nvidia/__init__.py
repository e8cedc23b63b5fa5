"""NVIDIA's interfaces: NVML, CUDA, MPS and cgroup limits. Knows nothing of Slurm or of its callers."""
