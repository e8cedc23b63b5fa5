"""Telling the cluster which of a node's GPUs take no fractions.

The causes go into the node's `Comment`, after the site's own text. `Extra` would not do, since Slurm may
demand that it is JSON. The node's weight is raised, so that Slurm picks it last. The raised weight is the
site's weight plus a constant, so anyone can restore it, even if the comment or the node's disk is lost.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from slurm_fraction.core import hostlist
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.client import SlurmClient, field
from slurm_fraction.slurm.nodes import node_entry
from slurm_fraction.slurm.nodes.node_entry import NodeEntry
from slurm_fraction.slurm.notes import notes_in, with_notes

#: Slurm gives a job the nodes of the lowest weight that have room for it. We add the start of this range to
#: the site's weight. The range lies below 2**31, since some releases sort weights by their difference as a
#: signed number.
RAISED_WEIGHTS = range(1_300_000_000, 1_400_000_000)
#: The cause starts with these words if an admin has run `slurm-fraction gpu drain`.
WITHDRAWN = "an admin has taken it out of sharing"
_DRAIN_REASON = "slurm-fraction"
_LONGEST_CAUSE = 200

_UNFIT = re.compile(r"GPU (\d+) is unfit: (.*)")
#: Version 0.1.0 set this weight and kept the site's in a note. Slurm may still have both stored.
_WEIGHT_OF_0_1 = 1_000_000_000
_WEIGHT_WAS = re.compile(r"the weight was (\d+)")
#: Slurm's source prints `gpu(IDX:1)(reason)`, and its manual has `gres/gpu`.
_DRAINED = re.compile(r"(?:^|,)(?:gres/)?gpu(?::[^(,]*)?\(IDX:([\d,-]+)\)\(([^()]*)")


def drained_in(description: str) -> dict[int, str]:
    """The reason of each GPU that Slurm has drained, from the node as `scontrol show node` prints it."""
    return {
        int(index): reason
        for ranges, reason in _DRAINED.findall(field("DrainedTRES", description))
        for index in hostlist.expand(f"[{ranges}]")
    }


def published_in(comment: str) -> dict[int, str]:
    """The causes that `publish` has put into a node's comment, by GPU index."""
    found = map(_UNFIT.fullmatch, notes_in(comment))
    return {int(match[1]): match[2] for match in found if match}


def causes_in(description: str) -> dict[int, str]:
    """Why each GPU takes no fractions, by index, from the node as `scontrol show node` prints it."""
    drained = {index: f"it is drained ({reason})" for index, reason in drained_in(description).items()}
    return {**drained, **published_in(field("Comment", description))}


def own_weight(entry: NodeEntry) -> int:
    """The weight that the site has given the node."""
    if entry.weight in RAISED_WEIGHTS:
        return entry.weight - RAISED_WEIGHTS.start
    if entry.weight == _WEIGHT_OF_0_1:
        for note in notes_in(entry.comment):
            if match := _WEIGHT_WAS.fullmatch(note):
                return int(match[1])
    return entry.weight


def showing(entry: NodeEntry, unfit: Mapping[int, str], drained: Collection[int] = ()) -> NodeEntry:
    """The node's entry as it should be while these GPUs are unfit.

    A drained GPU needs no raised weight, since Slurm avoids it by itself.
    """
    weight = own_weight(entry)
    if set(unfit) - set(drained) and weight < len(RAISED_WEIGHTS):
        weight = RAISED_WEIGHTS[weight]
    causes = {index: cause[:_LONGEST_CAUSE] for index, cause in sorted(unfit.items())}
    notes = [f"GPU {index} is unfit: {cause}" for index, cause in causes.items()]
    return replace(entry, weight=weight, comment=with_notes(entry.comment, notes))


def drain_updates(node: str, drained: Mapping[int, str], wanted: Collection[int]) -> list[list[str]]:
    """The settings of each `scontrol update` that leaves `wanted` drained. An admin's drain is left alone.

    A drained GPU counts towards the site's MaxDrainedTres.
    """
    ours = {index for index, reason in drained.items() if reason == _DRAIN_REASON}
    gpus = ["TresName=gres/gpu", f"NodeName={node}"]
    updates = []
    for index in sorted(set(wanted) - set(drained)):
        updates.append([*gpus, f"Index={index}", "Action=Drain", f"Reason={_DRAIN_REASON}"])
    for index in sorted(ours - set(wanted)):
        updates.append([*gpus, f"Index={index}", "Action=Resume"])
    return updates


def set_drains(slurm: SlurmClient, node: str, drained: Mapping[int, str], wanted: Collection[int]) -> None:
    for settings in drain_updates(node, drained, wanted):
        slurm.run("scontrol", "update", *settings)


def _may_be_ours(weight: int) -> bool:
    """Whether we may have raised this weight, judged by its first digits, since sinfo may cut it short."""
    return str(weight).startswith((str(RAISED_WEIGHTS.start)[:2], str(_WEIGHT_OF_0_1)[:7]))


def publish(
    slurm: SlurmClient, node: str, causes: Mapping[int, str | None], last_weight: int, *, is_news: bool
) -> int:
    """Make Slurm show `causes`, which has the cause for every GPU with shards, or None if the GPU is fit.

    Nothing is written if Slurm shows them already. Only a call with `is_news` may use scontrol to find a node
    without a partition or to see who drained a GPU. The result is the next call's `last_weight`.
    """
    entry = node_entry.read(slurm, node) if is_news else node_entry.from_sinfo(slurm, node)
    if not entry:
        return last_weight
    unfit = {index: cause for index, cause in causes.items() if cause}
    # A drain also keeps whole-GPU jobs off. If all GPUs are unfit, the fault is the node's and may not affect
    # such jobs, so none is drained.
    can_drain = 0 < len(unfit) < len(causes) and slurm.version() >= releases.GPU_DRAIN
    to_drain = set(unfit) if can_drain else set()
    weight_matters = bool(unfit) or _may_be_ours(entry.weight)
    if weight_matters:
        entry = node_entry.with_whole_weight(slurm, entry, last_weight)
    wanted = showing(entry, unfit, to_drain)
    node_entry.update(slurm, entry, wanted)
    if "DEGRADED" not in entry.state:
        set_drains(slurm, node, {}, to_drain)
    elif is_news:
        # Only scontrol shows who has drained a GPU, and it fetches every node.
        set_drains(slurm, node, drained_in(slurm.run("scontrol", "show", "node", node)), to_drain)
    return wanted.weight if weight_matters else 0
