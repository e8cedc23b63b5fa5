"""Giving nodes back the `Weight`, `Comment` and `Extra` that the site gave them, at removal."""

from __future__ import annotations

import contextlib

from slurm_fraction.slurm import agent_note, node_entry, nodes, unfit_gpus
from slurm_fraction.slurm.client import SlurmClient, pairs
from slurm_fraction.slurm.node_entry import NodeEntry


def _described(node: str, description: str) -> NodeEntry:
    comment, extra = (unfit_gpus.field(key, description) for key in ("Comment", "Extra"))
    return NodeEntry(node, int(pairs(description).get("Weight", 1)), comment, extra)


def restore(slurm: SlurmClient) -> None:
    """This needs no agent, so it also covers a node that is down."""
    for node, description in nodes.descriptions(slurm).items():
        entry = _described(node, description)
        if agent_note.as_the_site_set_it(entry) != entry:
            # Read again, since the description may be old by now, and is not exact for every byte.
            with contextlib.suppress(node_entry.NotListed):
                entry = node_entry.with_whole_weight(slurm, node_entry.read(slurm, node), entry.weight)
            node_entry.update(slurm, entry, agent_note.as_the_site_set_it(entry))
        unfit_gpus.set_drains(slurm, node, unfit_gpus.drained_in(description), ())
