"""Setting a site up, and finding faults in its set-up."""
