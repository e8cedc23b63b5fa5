"""How many GPUs a cluster has."""

from __future__ import annotations

from slurm_fraction.slurm import sinfo
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.gres import named


def gpu_count(slurm: SlurmClient, *options: str) -> int:
    """Of nodes in any state. sinfo lists a node once for each of its partitions."""
    nodes = {node.name: node.gres for node in sinfo.summaries(slurm, *options)}
    return sum(item.count for gres in nodes.values() for item in named(gres, "gpu"))
