"""A job that is back in the queue: where else it could run, and changing where it may."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from slurm_fraction.core import hostlist
from slurm_fraction.core.sizes import parse_mib
from slurm_fraction.slurm import gres
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.notes import with_notes
from slurm_fraction.slurm.rows import ignoring_unknown_job, squeue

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
    #: Every feature that the job's constraint names.
    features: frozenset[str] = frozenset()
    reservation: str = ""
    comment: str = ""
    #: The job's CPUs and memory on all its nodes together.
    cpus: int = 0
    ram_mib: int = 0
    #: Whether the job asks for shards of a certain type.
    typed: bool = False
    restart_count: int = 0


def find(slurm: SlurmClient, job_id: int) -> Requeued | None:
    """The job with this raw id, if it is pending or completing. Just after a requeue a job is both."""
    wanted = ("--states=PENDING,COMPLETING", f"--jobs={job_id}")
    with ignoring_unknown_job():
        rows = squeue(slurm, _FIELDS, *wanted)
        # Up to Slurm 23.11, --Format has no name for the excluded nodes.
        listed = slurm.run("squeue", "--local", "--all", "--noheader", *wanted, "--format=%A=%x")
        excluded = re.search(rf"(?m)^{job_id}=(.*)", listed)
        for row in rows:
            if excluded and row["JobID"] == str(job_id):
                return _requeued(row, excluded[1].replace("(null)", ""))
    return None


def _requeued(row: Mapping[str, str], excluded_nodes: str) -> Requeued:
    tres = gres.parse_tres(row["tres-alloc"])
    shards = gres.named(f"{row['tres-per-node']},{row['tres-per-task']}", "shard")
    return Requeued(
        address=row["JobArrayID"],
        partitions=frozenset(row["Partition"].split(",")),
        required_nodes=frozenset(hostlist.expand(row["ReqNodes"])),
        excluded_nodes=tuple(hostlist.expand(excluded_nodes)),
        features=frozenset(re.findall(r"[^&|,()\[\]*]+", row["Feature"])),
        reservation=row["Reservation"],
        comment=row["Comment"],
        cpus=int(tres.get("cpu", 0)),
        ram_mib=parse_mib(tres["mem"]) if "mem" in tres else 0,
        typed=any(item.type for item in shards),
        restart_count=int(row["RestartCnt"]),
    )


def exclude(slurm: SlurmClient, job: Requeued, nodes: Iterable[str], *settings: str) -> None:
    """Replace the job's excluded nodes with `nodes`, and apply any other `settings` in the same update."""
    update(slurm, job, f"ExcNodeList={hostlist.fold(dict.fromkeys(nodes))}", *settings)


def leave_note(slurm: SlurmClient, job: Requeued, note: str) -> None:
    """Put the note after the owner's own comment."""
    # A comment that is not UTF-8 could not be written back unchanged, so it gets no note.
    if "\ufffd" not in job.comment:
        update(slurm, job, f"Comment={with_notes(job.comment, [note])}")


def update(slurm: SlurmClient, job: Requeued, *settings: str) -> None:
    slurm.run("scontrol", "update", f"JobId={job.address}", *settings)
