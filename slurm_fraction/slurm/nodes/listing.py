"""The cluster's nodes and their GPUs, as far as slurmctld shows them to the caller."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from slurm_fraction.slurm import gres
from slurm_fraction.slurm.client import SlurmClient, pairs
from slurm_fraction.slurm.nodes import unfit_gpus

CLOSED = re.compile(
    r"DOWN(?<!POWERED_DOWN)|DRAIN|FAIL|MAINT|RESERVED|NOT_RESPONDING|REBOOT|INVAL|UNKNOWN|FUTURE"
)


@dataclass(frozen=True)
class NodeGpu:
    index: int
    gres_type: str | None
    shards: int
    #: None where Slurm does not count them for each GPU, as up to 23.02.
    shards_taken: int | None
    whole: bool
    #: Why it takes no fractions, or None.
    unfit: str | None = None


@dataclass(frozen=True)
class NodeState:
    name: str
    #: Why the node takes no job, such as `drain`. None if it does.
    closed: str | None
    partitions: tuple[str, ...]
    has_spare_cpu_and_memory: bool
    #: Over all its GPUs. None unless the site tracks `gres/shard`.
    shards_taken: int | None
    #: Only those with shards.
    gpus: tuple[NodeGpu, ...]
    gres_names: frozenset[str]
    features: frozenset[str] = frozenset()
    #: What jobs can have in all.
    cpus: int = 0
    ram_mib: int = 0
    cpus_taken: int = 0
    ram_taken_mib: int = 0
    threads: int = 1
    #: Also those that it can have after a reboot.
    available_features: frozenset[str] = frozenset()
    #: Whether anything but a reservation keeps jobs off it.
    out_of_service: bool = False


def parse_node_gpus(configured: str, used: str) -> tuple[NodeGpu, ...]:
    """Read a node's `Gres=` and `GresUsed=`.

    Shards in use are `shard:h100:60(20/80,40/80)`, with `-/80` in 26.05 for a GPU that a job has whole. Up to
    23.02 they are `shard:h100:2(IDX:0-1)`, which tells nothing: a GPU leaves that list when any one of its
    jobs ends.
    """
    types = [item.type for item in gres.named(configured, "gpu") for _ in range(item.count)]
    whole = {index for item in gres.named(used, "gpu") for index in item.indices}

    def of_type(kind: str | None) -> list[int]:
        return [i for i, own in enumerate(types) if own == kind] or list(range(len(types)))

    offered: dict[int, int] = {}
    for item in gres.named(configured, "shard"):
        offered.update(dict.fromkeys(of_type(item.type), item.count // len(of_type(item.type))))
    taken: dict[int, int | None] = {}
    unfit: dict[int, str] = {}
    for item in gres.named(used, "shard"):
        kind, detail = item.type, item.detail
        if "/" in detail and not detail.startswith("IDX:"):
            for index, pair in zip(of_type(kind), detail.split(",")):
                held, _, shards = pair.partition("/")
                # From 26.11, a drained GPU is `d3/80`, or `d/80` once its jobs have ended.
                if held.startswith("d"):
                    held, unfit[index] = held[1:], "it is drained"
                taken[index], offered[index] = int(held) if held.isdigit() else 0, int(shards)
        elif item.count or detail:
            taken.update(dict.fromkeys(of_type(kind)))
    return tuple(
        NodeGpu(index, types[index], shards, taken.get(index, 0), index in whole, unfit.get(index))
        for index, shards in sorted(offered.items())
        if shards
    )


def parse_node(text: str) -> NodeState:
    """Read one node as `scontrol -d show node` prints it."""
    values = pairs(text)

    def number(*keys: str) -> int:
        return next((int(values[key]) for key in keys if values.get(key, "").isdigit()), 0)

    closed = CLOSED.findall(values.get("State", ""))
    tracked = "gres/shard" in values.get("CfgTRES", "")
    taken = gres.parse_tres(values.get("AllocTRES", "")).get("gres/shard", "0")
    gpus = parse_node_gpus(values.get("Gres", ""), values.get("GresUsed", ""))
    unfit = unfit_gpus.causes_in(text)
    return NodeState(
        values["NodeName"],
        closed[0].lower().replace("_", " ") if closed else None,
        tuple(filter(None, values.get("Partitions", "").split(","))),
        number("CPUAlloc") < number("CPUEfctv", "CPUTot")
        and number("AllocMem") < max(number("RealMemory") - number("MemSpecLimit"), 1),
        int(taken) if tracked and taken.isdigit() else None,
        tuple(replace(gpu, unfit=unfit[gpu.index]) if gpu.index in unfit else gpu for gpu in gpus),
        frozenset(re.findall(r"(?:^|,)(\w+):", values.get("Gres", ""))),
        frozenset(values.get("ActiveFeatures", "").split(",")),
        number("CPUEfctv", "CPUTot"),
        number("RealMemory") - number("MemSpecLimit"),
        number("CPUAlloc"),
        number("AllocMem"),
        max(1, number("ThreadsPerCore")),
        frozenset(values.get("AvailableFeatures", "").split(",")) - {"", "(null)"},
        bool(set(closed) - {"RESERVED", "MAINT"}),
    )


def with_shards(slurm: SlurmClient, *options: str) -> list[NodeState] | None:
    """None if `PrivateData` hides nodes from the caller."""
    text = slurm.run_unless_private("scontrol", *options, "-d", "show", "node")
    if text is None:
        return None
    found = (parse_node(block) for block in re.split(r"(?m)^(?=NodeName=)", text) if "shard:" in block)
    return [node for node in found if node.gpus]


def descriptions(slurm: SlurmClient) -> dict[str, str]:
    """Each node as `scontrol show node` prints it. Empty if `PrivateData` hides them."""
    text = slurm.run_unless_private("scontrol", "--all", "show", "node") or ""
    return {pairs(block)["NodeName"]: block for block in re.split(r"(?m)^(?=NodeName=)", text)[1:]}
