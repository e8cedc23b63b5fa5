"""A job that is back in the queue: where else it could run, and changing where it may."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from slurm_fraction.core import hostlist
from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.sizes import parse_mib
from slurm_fraction.slurm import gres
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.gres import parse_tres
from slurm_fraction.slurm.nodes import unfit_gpus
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


def exclude(slurm: SlurmClient, job: Requeued, nodes: Iterable[str], *settings: str) -> None:
    """Make these the job's excluded nodes."""
    update(slurm, job, f"ExcNodeList={hostlist.fold(dict.fromkeys(nodes))}", *settings)


def leave_note(slurm: SlurmClient, job: Requeued, note: str) -> None:
    """Put the note after the owner's own comment."""
    # Text that was not UTF-8 could not be written back as it is.
    if "\ufffd" not in job.comment:
        update(slurm, job, f"Comment={unfit_gpus.with_notes(job.comment, [note])}")


def update(slurm: SlurmClient, job: Requeued, *settings: str) -> None:
    slurm.run("scontrol", "update", f"JobId={job.address}", *settings)
