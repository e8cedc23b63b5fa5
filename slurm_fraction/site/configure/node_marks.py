"""Giving nodes back the `Weight`, `Comment` and `Extra` that the site gave them, at removal."""

from __future__ import annotations

from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.nodes import agent_note, listing, node_entry, unfit_gpus


def restore(slurm: SlurmClient) -> None:
    """Take our marks off every node. This works without the agents, so it also covers nodes that are down."""
    for node in listing.all_nodes(slurm):
        entry = node.entry
        if agent_note.as_the_site_set_it(entry) != entry:
            # Read again, since the description may be old by now, and is not exact for every byte.
            entry = node_entry.with_whole_weight(slurm, node_entry.read(slurm, node.name), entry.weight)
            node_entry.update(slurm, entry, agent_note.as_the_site_set_it(entry))
        unfit_gpus.set_drains(slurm, node.name, node.drained, ())
