"""Nodes and partitions as slurmctld shows them, and changes to them."""
