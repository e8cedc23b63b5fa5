"""Refusing a change that would harm the jobs which are pending or running."""

from __future__ import annotations

from collections.abc import Collection

from slurm_fraction.core import hostlist
from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.errors import FractionError
from slurm_fraction.site.files.manifest import Manifest
from slurm_fraction.site.inventory import slurm_settings
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.conf.files import SlurmConf
from slurm_fraction.slurm.jobs import queue


def fractional_jobs(slurm: SlurmClient, on: Collection[str] | None = None) -> list[str]:
    """The pending and running jobs with shards. With `on`, only those that run on one of these nodes."""
    jobs = (job for job in queue.jobs(slurm, ended=False) if job.shard_types)
    return [j.address for j in jobs if on is None or not set(hostlist.expand(j.node_list)).isdisjoint(on)]


def whole_gpu_jobs(slurm: SlurmClient, nodes: Collection[str], types: Collection[str]) -> list[str]:
    """The jobs that hold whole GPUs on these nodes, or that wait for GPUs of these types."""
    found = []
    for job in queue.jobs(slurm, ended=False):
        asked, held = {(name or "").lower() for name in job.types_of("gpu")}, hostlist.expand(job.node_list)
        in_the_way = set(held).intersection(nodes) if held else asked.intersection(types)
        if asked and in_the_way:
            found.append(job.address)
    return found


def listed(jobs: list[str]) -> str:
    return ", ".join(jobs[:10]) + (f" and {len(jobs) - 10} more" if len(jobs) > 10 else "")


def refuse_disruption(
    cluster: SlurmClient, live: SlurmConf, earlier: Manifest | None, new: Manifest, *, planner: bool
) -> None:
    """Refuse a change that alters the meaning of the shards which queued fractions ask for or hold."""
    if earlier is None:
        # These shards are the site's own, or ours from a run whose manifest is gone.
        if replaced := slurm_settings.shared_nodes(live):
            refuse_under_jobs(cluster, f"replace the shards on {hostlist.fold(replaced)}", planner=planner)
        return
    if earlier.shard_mib != new.shard_mib:
        what = f"change the shard size from {earlier.shard_mib} to {new.shard_mib} MiB"
        refuse_under_jobs(cluster, what, planner=planner)
        return
    nodes = [n for n, gpus in earlier.layout.items() if n in live.nodes and new.layout.get(n) != gpus]
    if nodes:
        # If the nodes only lose or regain GPUs of kinds that they keep, a waiting fraction's types, shards
        # and excluded nodes mean what they did. Then only the fractions that run on them are in the way.
        same_kinds = all(set(earlier.layout[n].split()) == set(new.layout.get(n, "").split()) for n in nodes)
        what = f"change the GPU types, shards or modes of {hostlist.fold(nodes)}"
        refuse_under_jobs(cluster, what, planner=planner, only=nodes if same_kinds and not planner else None)


def refuse_under_jobs(
    cluster: SlurmClient, what: str, *, planner: bool, only: list[str] | None = None
) -> None:
    """Refuse to do `what` while a fraction is pending or running, or with `only` runs on those nodes."""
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
