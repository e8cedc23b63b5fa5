"""Getting usage records into slurmdbd, and reports out of it."""
