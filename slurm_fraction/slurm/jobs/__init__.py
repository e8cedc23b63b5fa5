"""Jobs as slurmctld shows them, and changes to them."""
