"""What the prolog, the epilog and the TaskProlog talk to."""
