"""What any part of the agent needs: a clock, its settings, threads and a safe way to a disk."""
