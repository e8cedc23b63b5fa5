"""Whether a job that this node has refused could run elsewhere, judged by a few other nodes' entries."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable, Iterator

from slurm_fraction.core import hostlist
from slurm_fraction.slurm.client import SlurmClient, pairs
from slurm_fraction.slurm.jobs.lookup import SlurmJob
from slurm_fraction.slurm.jobs.requeued import Requeued
from slurm_fraction.slurm.nodes import node_entry, unfit_gpus
from slurm_fraction.slurm.nodes.node_entry import NodeEntry
from slurm_fraction.slurm.nodes.node_gpus import parse_node_gpus

#: How many nodes are tried beyond the number that the job needs. Nodes with similar names tend to have the
#: same hardware, but also the same fault, so some others are picked at random.
_NEAREST, _AT_RANDOM = 3, 5


def candidates(slurm: SlurmClient, here: NodeEntry, job: Requeued, needed: int) -> Iterator[NodeEntry]:
    """Yield a few other nodes of the job's partitions, reading each only when the caller asks for it.

    The number of nodes that are read does not grow with the cluster.
    """
    names = {here.name}
    for line in slurm.run("scontrol", "--all", "--oneliner", "show", "partition").splitlines():
        values = pairs(line)
        if values.get("PartitionName") in job.partitions & here.partitions:
            names.update(hostlist.expand(values["Nodes"]))
    position = {name: number for number, name in enumerate(sorted(names))}
    others = names - {here.name, *job.excluded_nodes}
    by_distance = sorted(others, key=lambda name: abs(position[name] - position[here.name]))
    near, far = by_distance[: needed + _NEAREST], by_distance[needed + _NEAREST :]
    for name in near + random.sample(far, min(len(far), _AT_RANDOM)):
        if entry := node_entry.from_sinfo(slurm, name):
            yield entry


def can_do_without(here: NodeEntry, job: Requeued, last_run: SlurmJob, others: Iterable[NodeEntry]) -> bool:
    """Whether enough of `others` offer the job all that it had on this node. False if that is in doubt."""
    if job.reservation or here.name in job.required_nodes:
        return False
    shards = last_run.shards[here.name]
    types = {gpu.gres_type for gpu in parse_node_gpus(here.gres) if gpu.index in shards}

    def serves(other: NodeEntry) -> bool:
        large = [gpu for gpu in parse_node_gpus(other.gres) if gpu.shards >= max(shards.values())]
        suitable = [gpu.gres_type for gpu in large if gpu.gres_type in types or not job.typed]
        return (
            not other.closing_flags
            and "DEGRADED" not in other.state
            and not unfit_gpus.published_in(other.comment)
            and bool(job.partitions.intersection(here.partitions, other.partitions))
            and job.features & here.features <= other.features
            and other.cpus >= min(job.cpus, here.cpus)
            and other.ram_mib >= min(job.ram_mib, here.ram_mib)
            and len(suitable) >= len(shards)
            and (types.issubset(suitable) or not job.typed)
        )

    needed = len(last_run.shards)
    return len(list(itertools.islice(filter(serves, others), needed))) == needed
