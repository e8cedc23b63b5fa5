"""A cluster's GPUs by node, partition and type, and the CPUs and memory beside them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from slurm_fraction.slurm.gpu_models import site_type
from slurm_fraction.slurm.gres import named
from slurm_fraction.slurm.nodes.node_entry import NodeEntry


class GpuNode(NamedTuple):
    """Stands for all the GPU nodes of a partition that have the same hardware."""

    partition: str
    cpus: int
    ram_mib: int
    gpus: int
    models: frozenset[str]


class Card(NamedTuple):
    """A node's GPUs of one type, in one of the node's partitions."""

    node: str
    partition: str
    #: The GRES type as the site named it, or empty if the GPUs have none.
    type: str
    #: The shards of each GPU.
    shards: int


def gpu_count(node: NodeEntry) -> int:
    return sum(item.count for item in named(node.gres, "gpu"))


def cards(nodes: Iterable[NodeEntry]) -> list[Card]:
    found = []
    for node in nodes:
        counts: dict[str, Counter[str]] = {"gpu": Counter(), "shard": Counter()}
        for item in named(node.gres, *counts):
            counts[item.name][site_type(item.type or "")] += item.count
        gpus, shards = +counts["gpu"], counts["shard"]
        for kind, number in gpus.items():
            # Slurm spreads shards that have no type evenly over the node's GPUs.
            each = shards[kind] // number or shards[""] // sum(gpus.values())
            found += [Card(node.name, partition, kind, each) for partition in sorted(node.partitions)]
    return found


def gpu_nodes(nodes: Iterable[NodeEntry]) -> list[GpuNode]:
    found: set[GpuNode] = set()
    for node in nodes:
        if node.cpus and node.ram_mib and (gpus := gpu_count(node)):
            models = frozenset(item.type for item in named(node.gres, "gpu") if item.type)
            found.update(GpuNode(name, node.cpus, node.ram_mib, gpus, models) for name in node.partitions)
    return list(found)
