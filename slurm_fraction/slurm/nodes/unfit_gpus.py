"""Telling the cluster which of a node's GPUs take no fractions.

The causes are in the node's `Comment`, after the site's own text. `Extra` would not do, since Slurm may
demand that it is JSON. The site's weight is kept inside the raised weight, so anyone can restore it,
whatever has become of the comment or of the node's disk.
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

#: Slurm gives a job the nodes of the lowest weight that have room for it. We add the start of this range.
#: It lies below 2**31, since some releases sort weights by their difference as a signed number.
RAISED_WEIGHTS = range(1_300_000_000, 1_400_000_000)
#: The start of the cause of a GPU that an admin has taken out.
WITHDRAWN = "an admin has taken it out of sharing"
_DRAIN_REASON = "slurm-fraction"
_LONGEST_CAUSE = 200

_NOTE = re.compile(r" ?\[slurm-fraction: ([^\[\]]*)\]")
_UNFIT = re.compile(r"GPU (\d+) is unfit: (.*)")
#: Version 0.1.0 set this weight, and stored the site's in a note.
_WEIGHT_OF_0_1, _WEIGHT_WAS = 1_000_000_000, re.compile(r"the weight was (\d+)")
#: Slurm's source prints `gpu(IDX:1)(reason)`, and its manual has `gres/gpu`.
_DRAINED = re.compile(r"(?:^|,)(?:gres/)?gpu(?::[^(,]*)?\(IDX:([\d,-]+)\)\(([^()]*)")


def notes_in(comment: str) -> list[str]:
    """What we have added to a node's or a job's comment."""
    return _NOTE.findall(comment)


def with_notes(comment: str, notes: list[str]) -> str:
    """The comment's other text, followed by these notes in place of any earlier ones."""
    own = _NOTE.sub("", comment)
    plain = (re.sub(r"[^ -~]|[\[\]\\\"=]", " ", note) for note in notes)
    return " ".join([*filter(None, [own]), *(f"[slurm-fraction: {note}]" for note in plain)])


def drained_in(description: str) -> dict[int, str]:
    """The reason of each GPU that Slurm has drained, from the node as `scontrol show node` prints it."""
    return {
        int(index): reason
        for ranges, reason in _DRAINED.findall(field("DrainedTRES", description))
        for index in hostlist.expand(f"[{ranges}]")
    }


def published_in(comment: str) -> dict[int, str]:
    found = map(_UNFIT.fullmatch, notes_in(comment))
    return {int(match[1]): match[2] for match in found if match}


def causes_in(description: str) -> dict[int, str]:
    """By GPU index, why it takes no fractions, from the node as `scontrol show node` prints it."""
    drained = {index: f"it is drained ({reason})" for index, reason in drained_in(description).items()}
    return {**drained, **published_in(field("Comment", description))}


def own_weight(entry: NodeEntry) -> int:
    """The weight that the site has given the node."""
    if entry.weight in RAISED_WEIGHTS:
        return entry.weight - RAISED_WEIGHTS.start
    if entry.weight == _WEIGHT_OF_0_1:
        return next(
            (int(m[1]) for m in map(_WEIGHT_WAS.fullmatch, notes_in(entry.comment)) if m), entry.weight
        )
    return entry.weight


def showing(entry: NodeEntry, unfit: Mapping[int, str], drained: Collection[int] = ()) -> NodeEntry:
    """The entry as it should be while these GPUs are unfit. Slurm avoids a drained GPU by itself."""
    weight = own_weight(entry)
    if set(unfit) - set(drained) and weight < len(RAISED_WEIGHTS):
        weight = RAISED_WEIGHTS[weight]
    causes = {index: cause[:_LONGEST_CAUSE] for index, cause in sorted(unfit.items())}
    notes = [f"GPU {index} is unfit: {cause}" for index, cause in causes.items()]
    return replace(entry, weight=weight, comment=with_notes(entry.comment, notes))


def drain_updates(node: str, drained: Mapping[int, str], wanted: Collection[int]) -> list[list[str]]:
    """The settings of each `scontrol update` that leaves `wanted` drained. An admin's drain is left alone."""
    ours = {index for index, reason in drained.items() if reason == _DRAIN_REASON}
    return [
        ["TresName=gres/gpu", f"NodeName={node}", f"Index={index}", *action]
        for indices, action in (
            (set(wanted) - set(drained), ["Action=Drain", f"Reason={_DRAIN_REASON}"]),
            (ours - set(wanted), ["Action=Resume"]),
        )
        for index in sorted(indices)
    ]


def set_drains(slurm: SlurmClient, node: str, drained: Mapping[int, str], wanted: Collection[int]) -> None:
    for settings in drain_updates(node, drained, wanted):
        slurm.run("scontrol", "update", *settings)


def _may_be_ours(weight: int) -> bool:
    """Judged by the first digits, which are all that sinfo may have shown."""
    return str(weight).startswith((str(RAISED_WEIGHTS.start)[:2], str(_WEIGHT_OF_0_1)[:7]))


def publish(
    slurm: SlurmClient, node: str, causes: Mapping[int, str | None], last_weight: int, *, is_news: bool
) -> int:
    """Make Slurm show `causes`, which has every GPU with shards, and None for one that is fit.

    Where Slurm shows them already, this only reads. Return the weight, as the next call's `last_weight`.
    """
    entry = node_entry.read(slurm, node) if is_news else node_entry.from_sinfo(slurm, node)
    if not entry:
        return last_weight
    unfit = {index: cause for index, cause in causes.items() if cause}
    # A drain also keeps whole-GPU jobs off. A fault of all GPUs is the node's, and may not concern those.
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
