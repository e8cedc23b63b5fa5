"""What slurmdbd keeps: finished jobs, their comments, and limits."""
