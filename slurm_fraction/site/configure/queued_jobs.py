"""What `configure` and `check` need to know of the Slurm that is installed and running."""

from __future__ import annotations

from collections.abc import Collection

from slurm_fraction.core import hostlist
from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.errors import FractionError
from slurm_fraction.site.files.manifest import Manifest
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.conf.files import SlurmConf
from slurm_fraction.slurm.jobs import queue


def fractional_jobs(slurm: SlurmClient, on: Collection[str] | None = None) -> list[str]:
    """The pending and running jobs that ask for or hold shards, or only those that hold them `on` nodes."""
    jobs = (job for job in queue.jobs(slurm, ended=False) if job.shard_types)
    return [j.address for j in jobs if on is None or not set(hostlist.expand(j.node_list)).isdisjoint(on)]


def whole_gpu_jobs(slurm: SlurmClient, nodes: Collection[str], types: Collection[str]) -> list[str]:
    """The jobs that hold whole GPUs on these nodes, or that wait for GPUs of these types."""
    found = []
    for job in queue.jobs(slurm, ended=False):
        asked, held = {(name or "").lower() for name in job.types_of("gpu")}, hostlist.expand(job.node_list)
        if asked and (not set(held).isdisjoint(nodes) if held else not asked.isdisjoint(types)):
            found.append(job.address)
    return found


def listed(jobs: list[str]) -> str:
    return ", ".join(jobs[:10]) + (f" and {len(jobs) - 10} more" if len(jobs) > 10 else "")


def disruptive_change(conf: SlurmConf, earlier: Manifest | None, new: Manifest) -> str | None:
    """Name a change that would alter what queued jobs were given."""
    if earlier is None:
        # The live files, since the shards may be ours from a run whose manifest is gone.
        nodes = [node for node, record in SlurmConf(conf.path).nodes.items() if record.count("shard")]
        return f"replace the shards on {hostlist.fold(nodes)}" if nodes else None
    if earlier.shard_mib != new.shard_mib:
        return f"change the shard size from {earlier.shard_mib} to {new.shard_mib} MiB"
    nodes = [
        node for node, gpus in earlier.layout.items() if node in conf.nodes and new.layout.get(node) != gpus
    ]
    return f"change the GPU types, shards or modes of {hostlist.fold(nodes)}" if nodes else None


def only_resized_nodes(conf: SlurmConf, earlier: Manifest, new: Manifest) -> list[str] | None:
    """The changed nodes, if they only lose or regain GPUs of a kind that they have before and after.

    A waiting fraction's types, shards and excluded nodes then mean what they did.
    """
    nodes = [n for n, gpus in earlier.layout.items() if n in conf.nodes and new.layout.get(n) != gpus]
    alike = all(set(earlier.layout[n].split()) == set(new.layout.get(n, "").split()) for n in nodes)
    return nodes if alike and earlier.shard_mib == new.shard_mib else None


def refuse_under_jobs(
    cluster: SlurmClient, what: str, *, planner: bool, only: list[str] | None = None
) -> None:
    """With `only`, just the fractions that hold those nodes stand in the way."""
    try:
        jobs = fractional_jobs(cluster, only)
    except CommandError as error:
        raise FractionError(
            f"will not {what} without knowing that no fraction is queued; start slurmctld, or give --force"
        ) from error
    if jobs:
        release = "stop the planner, run `slurm-fraction planner release`, and " if planner else ""
        raise FractionError(
            f"will not {what} under the fractional jobs {listed(jobs)}; {release}let them finish"
        )
