"""A node's entry in slurmctld: reading it through sinfo, and changing it.

sinfo can fetch a single node. `scontrol show node` always fetches the table of all nodes, which is too costly
for every node of a large cluster to do.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, replace

from slurm_fraction.slurm import gres
from slurm_fraction.slurm.client import SlurmClient, field, pairs
from slurm_fraction.slurm.rows import split_rows, unguessable_delimiter

_FIELDS = (
    *("NodeList", "PartitionName", "StateComplete", "StateCompact", "Weight", "CPUs", "Memory"),
    *("Gres", "features_act", "Reason", "Comment", "Extra"),
)
_CLOSING = re.compile(
    r"DOWN(?<!POWERED_DOWN)|DRAIN|FAIL|MAINT|RESERVED|NOT_RESPONDING|REBOOT|INVAL|UNKNOWN|FUTURE"
)
#: Before Slurm 25.05, sinfo cuts a weight off after this many digits.
_WEIGHT_DIGITS = 7


@dataclass(frozen=True)
class NodeEntry:
    name: str
    #: A long weight may lack its last digits until `with_whole_weight` has been called.
    weight: int = 1
    #: The site's own text in these two is kept byte for byte.
    comment: str = ""
    extra: str = ""
    #: The state as scontrol prints it, such as `IDLE+DRAIN`.
    state: str = ""
    partitions: frozenset[str] = frozenset()
    gres: str = ""
    features: frozenset[str] = frozenset()
    cpus: int = 0
    ram_mib: int = 0
    #: The state in sinfo's short form, such as `mix` or `drain*`.
    short_state: str = ""
    #: Why the node is down or drained. sinfo shows `none` for a node in service.
    reason: str = ""

    @property
    def has_shards(self) -> bool:
        """True also for `shard:0`, which a slurmctld that has just started shows for a node with shards."""
        return bool(gres.named(self.gres, "shard"))

    @property
    def closing_flags(self) -> list[str]:
        """The parts of the node's state that keep new jobs off it."""
        return _CLOSING.findall(self.state)


def entries(slurm: SlurmClient, *options: str, timeout: float = 20) -> list[NodeEntry]:
    """The nodes that sinfo lists with these options, in any state. It omits a node without a partition."""
    end = unguessable_delimiter()
    columns = ",".join(f"{name}:0{end}" for name in _FIELDS)
    options = ("--all", "--noheader", "--Node", *options, f"--Format={columns}")
    text = slurm.run("sinfo", *options, timeout=timeout, exact=True)
    # A node has a row for each of its partitions, and the rows differ in nothing else.
    partitions, rest = defaultdict(set), {}
    for name, partition, *values in split_rows(text, end, len(_FIELDS)):
        partitions[name].add(partition)
        rest[name] = values
    return [_entry(name, frozenset(partitions[name]), values) for name, values in rest.items()]


def _entry(name: str, partitions: frozenset[str], values: list[str]) -> NodeEntry:
    state, short_state, weight, cpus, ram_mib, *texts = values
    generic, features, reason, comment, extra = ("" if text == "(null)" else text for text in texts)
    return NodeEntry(
        name=name,
        weight=int(weight),
        comment=comment,
        extra=extra,
        state=state.upper(),
        gres=generic,
        partitions=partitions,
        features=frozenset(filter(None, features.split(","))),
        cpus=int(cpus),
        ram_mib=int(ram_mib),
        short_state=short_state,
        reason=reason,
    )


def from_sinfo(slurm: SlurmClient, node: str, timeout: float = 20) -> NodeEntry | None:
    """Returns None for a node that is in no partition."""
    return next(iter(entries(slurm, "--local", f"--nodes={node}", timeout=timeout)), None)


def from_description(description: str) -> NodeEntry:
    """Read a node as `scontrol show node` prints it. Fields that an agent does not need are left empty."""
    values = pairs(description)
    return NodeEntry(
        name=values["NodeName"],
        weight=int(values["Weight"]),
        comment=field("Comment", description),
        extra=field("Extra", description),
        state=values["State"],
        gres=values.get("Gres", "").replace("(null)", ""),
    )


def read(slurm: SlurmClient, node: str, timeout: float = 20) -> NodeEntry:
    """This fetches the table of all nodes only for a node that is in no partition."""
    if entry := from_sinfo(slurm, node, timeout):
        return entry
    return from_description(slurm.run("scontrol", "--all", "show", "node", node, timeout=timeout, exact=True))


def with_whole_weight(slurm: SlurmClient, entry: NodeEntry, expected: int = 0) -> NodeEntry:
    """The entry with every digit of its weight.

    This fetches the table of all nodes only if sinfo may have cut the weight and `expected` does not fit.
    """
    shown = str(entry.weight)
    if len(shown) != _WEIGHT_DIGITS:
        return entry
    if not str(expected).startswith(shown):
        expected = int(pairs(slurm.run("scontrol", "show", "node", entry.name))["Weight"])
    return replace(entry, weight=expected)


def update(slurm: SlurmClient, old: NodeEntry, new: NodeEntry, timeout: float = 20) -> None:
    """Write the weight, comment and extra in which `new` differs from `old`, if there are any.

    Each update takes slurmctld's write locks, saves the state of all nodes, fires `strigger --reconfig` and
    ends the backfill cycle.
    """
    fields = ("weight", "comment", "extra")
    settings = [f"{key}={getattr(new, key)}" for key in fields if getattr(new, key) != getattr(old, key)]
    if settings:
        slurm.run("scontrol", "update", f"NodeName={old.name}", *settings, timeout=timeout)
