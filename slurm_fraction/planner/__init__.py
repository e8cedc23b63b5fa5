"""Choosing the order and the GPUs of jobs, in simulation and on a live cluster."""
