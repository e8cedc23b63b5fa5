"""One node's entry in slurmctld, read without the table of all nodes, which scontrol would fetch."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from slurm_fraction.core import commands
from slurm_fraction.slurm import gres
from slurm_fraction.slurm.client import SlurmClient, field, pairs
from slurm_fraction.slurm.rows import split_rows, unguessable_delimiter

_FIELDS = (
    "PartitionName",
    "StateComplete",
    "Weight",
    "CPUs",
    "Memory",
    "Gres",
    "features_act",
    "Comment",
    "Extra",
)
#: Before Slurm 25.05, sinfo prints no more of a weight.
_WEIGHT_DIGITS = 7


@dataclass(frozen=True)
class NodeEntry:
    name: str
    #: It may be only the first digits, until `with_whole_weight` has been called.
    weight: int = 1
    #: The site's own text in these two is kept byte for byte.
    comment: str = ""
    extra: str = ""
    #: As scontrol prints it, such as `IDLE+DRAIN`.
    state: str = ""
    partitions: frozenset[str] = frozenset()
    gres: str = ""
    features: frozenset[str] = frozenset()
    cpus: int = 0
    ram_mib: int = 0

    @property
    def has_shards(self) -> bool:
        """A slurmctld that has just started shows `shard:0` for a node with fractions."""
        return bool(gres.named(self.gres, "shard"))


def _output(slurm: SlurmClient, name: str, *args: str, timeout: float) -> str:
    argv = [slurm.program(name), *args]
    return commands.run(argv, timeout=timeout, env=slurm.environment(), decode=os.fsdecode).stdout


def read(slurm: SlurmClient, node: str, timeout: float = 20) -> NodeEntry:
    """Only a node outside all partitions costs the table of nodes."""
    if entry := from_sinfo(slurm, node, timeout):
        return entry
    return from_description(_output(slurm, "scontrol", "--all", "show", "node", node, timeout=timeout))


def from_description(description: str) -> NodeEntry:
    """As far as a node's own agent needs it, from the node as `scontrol show node` prints it."""
    values = pairs(description)
    return NodeEntry(
        name=values["NodeName"],
        weight=int(values["Weight"]),
        comment=field("Comment", description),
        extra=field("Extra", description),
        state=values["State"],
        gres=values.get("Gres", "").replace("(null)", ""),
    )


def from_sinfo(slurm: SlurmClient, node: str, timeout: float = 20) -> NodeEntry | None:
    """None for a node that is in no partition."""
    end = unguessable_delimiter()
    columns = ",".join(f"{name}:0{end}" for name in _FIELDS)
    options = ("--local", "--all", "--noheader", "--Node", f"--nodes={node}", f"--Format={columns}")
    # There is a row for each partition.
    rows = list(split_rows(_output(slurm, "sinfo", *options, timeout=timeout), end, len(_FIELDS)))
    if not rows:
        return None
    _, state, weight, cpus, ram_mib, *texts = rows[0]
    generic, features, comment, extra = ("" if text == "(null)" else text for text in texts)
    return NodeEntry(
        name=node,
        weight=int(weight),
        comment=comment,
        extra=extra,
        state=state.upper(),
        partitions=frozenset(row[0] for row in rows),
        gres=generic,
        features=frozenset(filter(None, features.split(","))),
        cpus=int(cpus),
        ram_mib=int(ram_mib),
    )


def with_whole_weight(slurm: SlurmClient, entry: NodeEntry, expected: int = 0) -> NodeEntry:
    """Only a long weight that the caller does not expect costs the table of nodes."""
    shown = str(entry.weight)
    if len(shown) != _WEIGHT_DIGITS:
        return entry
    if not str(expected).startswith(shown):
        expected = int(pairs(slurm.run("scontrol", "show", "node", entry.name))["Weight"])
    return replace(entry, weight=expected)


def update(slurm: SlurmClient, old: NodeEntry, new: NodeEntry, timeout: float = 20) -> None:
    """Write what differs, if anything does.

    Each update takes slurmctld's write locks, saves the state of all nodes, fires `strigger --reconfig` and
    ends the backfill cycle.
    """
    fields = ("weight", "comment", "extra")
    settings = [f"{key}={getattr(new, key)}" for key in fields if getattr(new, key) != getattr(old, key)]
    if settings:
        slurm.run("scontrol", "update", f"NodeName={old.name}", *settings, timeout=timeout)
