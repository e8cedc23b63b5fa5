"""How many GPUs a cluster has, and the CPUs and RAM beside them."""

from __future__ import annotations

import re
from typing import NamedTuple

from slurm_fraction.slurm import sinfo
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.gres import named


class GpuNode(NamedTuple):
    """It stands for all the nodes of a partition that are alike."""

    partition: str
    cpus: int
    ram_mib: int
    gpus: int
    models: frozenset[str]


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
