"""How many GPUs a cluster has, and the CPUs and RAM beside them."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.gpu_models import site_type
from slurm_fraction.slurm.gres import named
from slurm_fraction.slurm.nodes import sinfo


class GpuNode(NamedTuple):
    """It stands for all the nodes of a partition that are alike."""

    partition: str
    cpus: int
    ram_mib: int
    gpus: int
    models: frozenset[str]


class Card(NamedTuple):
    """A node's GPUs of one type, in one of its partitions."""

    node: str
    partition: str
    #: As the site named it, or empty.
    type: str
    #: Of each GPU.
    shards: int


def cards(slurm: SlurmClient) -> list[Card]:
    """Of nodes in any state."""
    text = slurm.run("sinfo", "--all", "--noheader", "--Node", "--format=%N|%R|%G")
    found = []
    for node, partition, gres in re.findall(r"(?m)^(.*?)\|(.*?)\|(.*)$", text):
        counts: dict[str, Counter[str]] = {"gpu": Counter(), "shard": Counter()}
        for item in named(gres, *counts):
            counts[item.name][site_type(item.type or "")] += item.count
        gpus, shards = +counts["gpu"], counts["shard"]
        for kind, number in gpus.items():
            # Slurm spreads shards that have no type evenly over the node's GPUs.
            each = shards[kind] // number or shards[""] // sum(gpus.values())
            found.append(Card(node, partition, kind, each))
    return found


def gpu_nodes(slurm: SlurmClient) -> list[GpuNode]:
    """Of nodes in any state."""
    text = slurm.run("sinfo", "--all", "--noheader", "--Node", "--format=%R|%c|%m|%G")
    nodes = []
    for partition, cpus, ram, gres in set(re.findall(r"(?m)^(.*?)\|([1-9]\d*)\|([1-9]\d*)\|(.*)$", text)):
        if gpus := named(gres, "gpu"):
            models = frozenset(item.type for item in gpus if item.type)
            nodes.append(GpuNode(partition, int(cpus), int(ram), sum(item.count for item in gpus), models))
    return nodes


def gpu_count(slurm: SlurmClient, *options: str) -> int:
    """Of nodes in any state. sinfo lists a node once for each of its partitions."""
    nodes = {node.name: node.gres for node in sinfo.summaries(slurm, *options)}
    return sum(item.count for gres in nodes.values() for item in named(gres, "gpu"))
