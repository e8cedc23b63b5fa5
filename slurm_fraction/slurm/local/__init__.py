"""What slurmd and slurmstepd show on the node itself, without a call to slurmctld."""
