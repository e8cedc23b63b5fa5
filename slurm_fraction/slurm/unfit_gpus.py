"""Telling the cluster which of a node's GPUs take no fractions.

Everything is kept in the node's `Comment`, after the site's own text, so any agent can undo what an
earlier one did. `Extra` would not do: Slurm may demand that it is JSON.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from slurm_fraction.core import hostlist
from slurm_fraction.slurm.client import SlurmClient

#: Slurm gives a job the nodes of the lowest weight that have room for it.
LAST_RESORT_WEIGHT = 1_000_000_000
#: The start of the cause of a GPU that an admin has taken out.
WITHDRAWN = "an admin has taken it out of sharing"
FIRST_WITH_GPU_DRAIN = (26, 11)
_DRAIN_REASON = "slurm-fraction"
_LONGEST_CAUSE = 200

_NOTE = re.compile(r" ?\[slurm-fraction: ([^\]]*)\]")
_UNFIT = re.compile(r"GPU (\d+) is unfit: (.*)")
_WEIGHT_WAS = re.compile(r"the weight was (\d+)")
_DRAINED = re.compile(r"gres/gpu[^(,]*\(IDX:([\d,-]+)\)\(([^)]*)\)")


def notes_in(comment: str) -> list[str]:
    """What we have added to a node's or a job's comment."""
    return _NOTE.findall(comment)


def with_notes(comment: str, notes: list[str]) -> str:
    """The comment's other text, followed by these notes in place of any earlier ones."""
    own = _NOTE.sub("", comment)
    plain = (re.sub(r"[^ -~]|[\[\]\\\"=]", " ", note) for note in notes)
    return " ".join([*filter(None, [own]), *(f"[slurm-fraction: {note}]" for note in plain)])


def field(key: str, description: str) -> str:
    """A field that has a line of its own in `scontrol show node`. A comment can have several."""
    found = re.search(rf"(?ms)^ +{key}=(.*?)(?=\n   [A-Z]\w+=|\n*\Z)", description)
    return found[1] if found else ""


def _drained(description: str) -> dict[int, str]:
    return {
        int(index): reason
        for ranges, reason in _DRAINED.findall(field("DrainedTRES", description))
        for index in hostlist.expand(f"[{ranges}]")
    }


def _published(description: str) -> dict[int, str]:
    found = map(_UNFIT.fullmatch, notes_in(field("Comment", description)))
    return {int(match[1]): match[2] for match in found if match}


def causes_in(description: str) -> dict[int, str]:
    """By GPU index, why it takes no fractions, from the node as `scontrol show node` prints it."""
    drained = {index: f"it is drained ({reason})" for index, reason in _drained(description).items()}
    return {**drained, **_published(description)}


def updates(
    node: str, description: str, causes: Mapping[int, str | None], can_drain: bool
) -> list[list[str]]:
    """The settings of each `scontrol update` that the node needs.

    `causes` has every GPU with shards, and None for one that is fit.
    """
    unfit = {index: cause for index, cause in sorted(causes.items()) if cause}
    drained = _drained(description)
    # A drain also keeps whole-GPU jobs off. A fault of all GPUs is the node's, and may not concern those.
    to_drain = set(unfit) if can_drain and len(unfit) < len(causes) else set()
    ours = {index for index, reason in drained.items() if reason == _DRAIN_REASON}
    drains = [
        ["TresName=gres/gpu", f"NodeName={node}", f"Index={index}", *action]
        for indices, action in (
            (to_drain - set(drained), ["Action=Drain", f"Reason={_DRAIN_REASON}"]),
            (ours - to_drain, ["Action=Resume"]),
        )
        for index in sorted(indices)
    ]

    comment = field("Comment", description)
    shown = re.search(r"\sWeight=(\d+)", description)
    weight = own_weight = int(shown[1]) if shown else 1
    if weight == LAST_RESORT_WEIGHT:
        own_weight = next((int(m[1]) for m in map(_WEIGHT_WAS.fullmatch, notes_in(comment)) if m), weight)
    notes = [f"GPU {index} is unfit: {cause[:_LONGEST_CAUSE]}" for index, cause in unfit.items()]
    new_weight = max(own_weight, LAST_RESORT_WEIGHT) if set(unfit) - to_drain else own_weight
    if new_weight != own_weight:
        notes.append(f"the weight was {own_weight}")
    new_comment = with_notes(comment, notes)
    # In one update, so that the node never has our weight without the note of its own.
    settings = [f"Comment={new_comment}"] * (new_comment != comment)
    settings += [f"Weight={new_weight}"] * (new_weight != weight)
    return [[f"NodeName={node}", *settings], *drains] if settings else drains


def publish(slurm: SlurmClient, node: str, causes: Mapping[int, str | None]) -> None:
    """Make Slurm show `causes`. Where it does already, this only reads."""
    description = slurm.run("scontrol", "show", "node", node)
    can_drain = any(causes.values()) and slurm.version() >= FIRST_WITH_GPU_DRAIN
    for settings in updates(node, description, causes, can_drain):
        slurm.run("scontrol", "update", *settings)
