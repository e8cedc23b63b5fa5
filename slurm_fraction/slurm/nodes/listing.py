"""Every node with what its jobs have taken, from `scontrol show node`.

That command fetches slurmctld's whole table of nodes, so no code on a node may use this module.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from slurm_fraction.slurm import gres
from slurm_fraction.slurm.client import SlurmClient, pairs
from slurm_fraction.slurm.nodes import node_entry, unfit_gpus
from slurm_fraction.slurm.nodes.node_entry import NodeEntry
from slurm_fraction.slurm.nodes.node_gpus import NodeGpu, parse_node_gpus


@dataclass(frozen=True)
class NodeState:
    #: The fields that sinfo shows too, and that an agent reads and writes.
    entry: NodeEntry
    partitions: tuple[str, ...]
    #: Only the GPUs that have shards.
    gpus: tuple[NodeGpu, ...]
    #: The shards in use on all of the node's GPUs together. None unless the site tracks `gres/shard`.
    shards_taken: int | None
    #: The features that the node has now, and those that it can have after a reboot.
    features: frozenset[str]
    available_features: frozenset[str]
    #: The CPUs and memory that jobs can have in all, and how much of that they hold.
    cpus: int
    ram_mib: int
    cpus_taken: int
    ram_taken_mib: int
    #: The threads of each core.
    threads: int
    #: By GPU index, why the GPU takes no fractions, and the reason for which Slurm has drained it.
    unfit: Mapping[int, str]
    drained: Mapping[int, str]
    #: In Unix seconds. None if slurmctld has not heard from the node since it started.
    boot_time: int | None
    slurmd_start_time: int | None

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def closed(self) -> str | None:
        """Why the node takes no job, such as `drain`. None if it does."""
        flags = self.entry.closing_flags
        return flags[0].lower().replace("_", " ") if flags else None

    @property
    def out_of_service(self) -> bool:
        """Whether anything but a reservation keeps jobs off the node."""
        return bool(set(self.entry.closing_flags) - {"RESERVED", "MAINT"})

    @property
    def has_spare_cpu_and_memory(self) -> bool:
        return self.cpus_taken < self.cpus and self.ram_taken_mib < max(self.ram_mib, 1)

    @property
    def gres_names(self) -> frozenset[str]:
        return frozenset(re.findall(r"(?:^|,)(\w+):", self.entry.gres))


def parse_node(text: str) -> NodeState:
    """Read one node as `scontrol -d show node` prints it."""
    values, entry = pairs(text), node_entry.from_description(text)

    def number(*keys: str) -> int:
        """The first of these keys that has a number, or else 0."""
        return next((int(values[key]) for key in keys if values.get(key, "").isdigit()), 0)

    tracked = "gres/shard" in values.get("CfgTRES", "")
    taken = gres.parse_tres(values.get("AllocTRES", "")).get("gres/shard", "0")
    gpus = parse_node_gpus(entry.gres, values.get("GresUsed", ""))
    unfit = unfit_gpus.causes_in(text)
    return NodeState(
        entry=entry,
        partitions=tuple(filter(None, values.get("Partitions", "").split(","))),
        gpus=tuple(replace(gpu, unfit=unfit[gpu.index]) if gpu.index in unfit else gpu for gpu in gpus),
        shards_taken=int(taken) if tracked and taken.isdigit() else None,
        features=frozenset(values.get("ActiveFeatures", "").split(",")),
        available_features=frozenset(values.get("AvailableFeatures", "").split(",")) - {"", "(null)"},
        cpus=number("CPUEfctv", "CPUTot"),
        ram_mib=number("RealMemory") - number("MemSpecLimit"),
        cpus_taken=number("CPUAlloc"),
        ram_taken_mib=number("AllocMem"),
        threads=max(1, number("ThreadsPerCore")),
        unfit=unfit,
        drained=unfit_gpus.drained_in(text),
        boot_time=number("BootTime") or None,
        slurmd_start_time=number("SlurmdStartTime") or None,
    )


def _descriptions(slurm: SlurmClient, *options: str) -> list[str] | None:
    text = slurm.run_unless_private("scontrol", *options, "-d", "show", "node")
    return None if text is None else re.split(r"(?m)^(?=NodeName=)", text)[1:]


def with_shards(slurm: SlurmClient, *options: str) -> list[NodeState] | None:
    """The nodes that take fractions. None if `PrivateData` hides nodes from the caller."""
    descriptions = _descriptions(slurm, *options)
    if descriptions is None:
        return None
    found = (parse_node(text) for text in descriptions if "shard:" in text)
    return [node for node in found if node.gpus]


def all_nodes(slurm: SlurmClient) -> list[NodeState]:
    """Those of hidden partitions too. Empty if `PrivateData` hides nodes from the caller."""
    return [parse_node(text) for text in _descriptions(slurm, "--all") or ()]
