"""The agent proper: it decides what happens to each job, and it alone changes a job's phase."""
