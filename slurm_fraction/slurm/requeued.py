"""A job that is back in the queue: where else it could run, and changing where it may."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from slurm_fraction.core import hostlist
from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.sizes import parse_mib
from slurm_fraction.slurm import gres
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.gres import parse_tres
from slurm_fraction.slurm.lookup import SlurmJob
from slurm_fraction.slurm.nodes import NodeState
from slurm_fraction.slurm.rows import squeue

_FIELDS = (
    *("JobID", "JobArrayID", "Partition", "ReqNodes", "Feature", "Reservation", "Comment"),
    *("tres-alloc", "tres-per-node", "tres-per-task", "RestartCnt"),
)


@dataclass(frozen=True)
class Requeued:
    address: str
    partitions: frozenset[str] = frozenset()
    required_nodes: frozenset[str] = frozenset()
    excluded_nodes: tuple[str, ...] = ()
    #: Every feature that its constraint names.
    features: frozenset[str] = frozenset()
    reservation: str = ""
    comment: str = ""
    #: Over all its nodes.
    cpus: int = 0
    ram_mib: int = 0
    #: Whether it asks for shards of a certain type.
    typed: bool = False
    restart_count: int = 0


def find(slurm: SlurmClient, job_id: int) -> Requeued | None:
    """The job with this raw id, if it is pending or completing. A requeued job is first both."""
    wanted = ("--states=PENDING,COMPLETING", f"--jobs={job_id}")
    try:
        rows = squeue(slurm, _FIELDS, *wanted)
        # Up to Slurm 23.11, --Format has no name for this field.
        listed = slurm.run("squeue", "--local", "--all", "--noheader", *wanted, "--format=%A=%x")
    except CommandError as error:
        if "Invalid job id" in error.output:
            return None
        raise
    excluded = re.search(rf"(?m)^{job_id}=(.*)", listed)
    for job in rows:
        if excluded and job["JobID"] == str(job_id):
            tres = parse_tres(job["tres-alloc"])
            return Requeued(
                job["JobArrayID"],
                frozenset(job["Partition"].split(",")),
                frozenset(hostlist.expand(job["ReqNodes"])),
                tuple(hostlist.expand(excluded[1].replace("(null)", ""))),
                frozenset(re.findall(r"[^&|,()\[\]*]+", job["Feature"])),
                job["Reservation"],
                job["Comment"],
                int(tres.get("cpu", 0)),
                parse_mib(tres["mem"]) if "mem" in tres else 0,
                any(
                    item.type
                    for item in gres.named(f"{job['tres-per-node']},{job['tres-per-task']}", "shard")
                ),
                int(job["RestartCnt"]),
            )
    return None


def can_do_without(node: str, job: Requeued, last_run: SlurmJob, nodes: Collection[NodeState]) -> bool:
    """Whether enough other nodes offer the job all that it had on `node`. In doubt, they do not."""
    here = next((state for state in nodes if state.name == node), None)
    if here is None or job.reservation or node in job.required_nodes:
        return False
    shards = last_run.shards[node]
    types = {gpu.gres_type for gpu in here.gpus if gpu.index in shards}
    barred = {node, *job.excluded_nodes}

    def serves(other: NodeState) -> bool:
        large = [gpu for gpu in other.gpus if gpu.shards >= max(shards.values())]
        suitable = [gpu.gres_type for gpu in large if gpu.gres_type in types or not job.typed]
        return (
            other.name not in barred
            and not other.closed
            and not any(gpu.unfit for gpu in other.gpus)
            and bool(job.partitions.intersection(here.partitions, other.partitions))
            and job.features & here.features <= other.features
            and other.cpus >= min(job.cpus, here.cpus)
            and other.ram_mib >= min(job.ram_mib, here.ram_mib)
            and len(suitable) >= len(shards)
            and (types.issubset(suitable) or not job.typed)
        )

    return sum(map(serves, nodes)) >= len(last_run.shards)


def exclude(slurm: SlurmClient, job: Requeued, nodes: Iterable[str], *settings: str) -> None:
    """Make these the job's excluded nodes."""
    update(slurm, job, f"ExcNodeList={hostlist.fold(dict.fromkeys(nodes))}", *settings)


def update(slurm: SlurmClient, job: Requeued, *settings: str) -> None:
    slurm.run("scontrol", "update", f"JobId={job.address}", *settings)
