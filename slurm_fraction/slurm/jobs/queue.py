"""The cluster's queue, as far as slurmctld shows it to the caller."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.request import SubmittedFraction, read_submitted
from slurm_fraction.slurm import gres
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.gres import Gres
from slurm_fraction.slurm.jobs import gres_detail
from slurm_fraction.slurm.jobs.gres_detail import Allocation
from slurm_fraction.slurm.jobs.lookup import HOLDING_STATES, Lookup
from slurm_fraction.slurm.rows import ignoring_unknown_job, squeue

_TIMEOUT = 60
#: The states of a job that waits. Most are flags, which squeue shows in place of PENDING.
_WAITING = (
    "PENDING",
    "REQUEUED",
    "REQUEUE_FED",
    "REQUEUE_HOLD",
    "SPECIAL_EXIT",
    "RESV_DEL_HOLD",
    "EXPEDITING",
)
_FIELDS = (
    *("JobID", "JobArrayID", "State", "Reason", "PriorityLong", "UserID", "GroupID", "UserName", "Name"),
    *("Account", "QOS", "Partition", "Reservation", "Feature", "Dependency", "Comment"),
    *("ReqNodes", "NodeList", "NumNodes", "NumTasks", "RestartCnt"),
    *("tres-alloc", "tres-per-node", "tres-per-job", "tres-per-task", "tres-per-socket", "admin_comment"),
    *("SubmitTime", "EligibleTime", "StartTime", "EndTime", "PreemptTime", "TimeLimit", "TimeUsed"),
)


@dataclass(frozen=True)
class QueuedJob:
    id: int
    address: str
    state: str
    reason: str
    uid: int
    user: str
    name: str
    partitions: tuple[str, ...]
    qos: str
    required_nodes: str
    dependency: str
    #: The GPUs and shards that the job asks for, each with its unit: node, job, task or socket.
    gres_per: tuple[tuple[str, Gres], ...]
    #: The TRES that the job holds on all its nodes together, or would hold if it started.
    tres: str
    #: None if the job has no request for a fraction, or a damaged one.
    submitted: SubmittedFraction | None
    #: For a waiting job this is Slurm's estimate. All times are Unix seconds.
    start_time: int | None
    eligible_time: int | None
    comment: str = ""
    priority: int = 0
    account: str = ""
    reservation: str = ""
    features: str = ""
    #: This is read only by `jobs(exclusions=True)`.
    excluded_nodes: str = ""
    node_list: str = ""
    nodes: int = 1
    tasks: int = 1
    submit_time: int | None = None
    end_time: int | None = None
    time_limit: str = ""
    gid: int = 0
    restarts: int = 0
    #: When Slurm chose to preempt the job.
    preempt_time: int | None = None
    #: For how long the job has run, without the time in which it was suspended.
    time_used: str = ""

    @property
    def waits(self) -> bool:
        return self.state in _WAITING

    @property
    def holds_resources(self) -> bool:
        return self.state in HOLDING_STATES

    def types_of(self, name: str) -> frozenset[str | None]:
        """The types of `gpu` or `shard` that the job asks for, or else holds. None stands for any type."""
        asked = [item for _, item in self.gres_per if item.name == name]
        return frozenset(item.type for item in asked or gres.named(self.tres, name))

    @property
    def shard_types(self) -> frozenset[str | None]:
        return self.types_of("shard")

    @property
    def uses_gpus(self) -> bool:
        return bool(self.shard_types or self.types_of("gpu"))


def jobs(slurm: SlurmClient, *, ended: bool = True, exclusions: bool = False) -> list[QueuedJob]:
    """The jobs that slurmctld shows to the caller, by priority. `ended` adds those that have ended."""
    fields = (*_FIELDS, "ExcNodes") if exclusions else _FIELDS
    states = ["--states=all"] if ended else []
    return [_queued(row) for row in squeue(slurm, fields, "--sort=-p,i", *states, timeout=_TIMEOUT)]


def with_id(slurm: SlurmClient, job_id: int | str) -> list[QueuedJob]:
    """The job with this raw id, or its tasks or components. Empty if it is unknown or hidden."""
    try:
        with ignoring_unknown_job():
            rows = squeue(slurm, _FIELDS, "--states=all", "--sort=i", f"--jobs={job_id}")
            return [_queued(row) for row in rows]
    except CommandError as error:
        if "permission denied" not in error.output:
            raise
    return []


def as_task(slurm: SlurmClient, job: QueuedJob, wanted: str) -> QueuedJob:
    """Read the task `wanted` of a range by itself, since a range's row mixes the reasons of all its tasks."""
    if "[" not in job.address or "_" not in wanted:
        return job
    return replace(next(iter(with_id(slurm, wanted)), job), address=wanted)


def _submitted(row: Mapping[str, str]) -> SubmittedFraction | None:
    try:
        return read_submitted(row["tres-per-socket"], row["admin_comment"])
    except FractionError:
        return None


def _queued(row: Mapping[str, str]) -> QueuedJob:
    def number(field: str) -> int | None:
        """The number that a field starts with, as in the range `2-4`. None for words such as `Unknown`."""
        match = re.match("[0-9]+", row[field])
        return int(match[0]) if match else None

    return QueuedJob(
        id=int(row["JobID"]),
        address=row["JobArrayID"],
        state=row["State"],
        reason=row["Reason"],
        uid=int(row["UserID"]),
        user=row["UserName"],
        name=row["Name"],
        partitions=tuple(row["Partition"].split(",")),
        qos=row["QOS"],
        required_nodes=row["ReqNodes"],
        dependency=row["Dependency"],
        gres_per=tuple(
            (per, item)
            for per in ("node", "job", "task", "socket")
            for item in gres.named(row[f"tres-per-{per}"], "gpu", "shard")
        ),
        tres=row["tres-alloc"],
        submitted=_submitted(row),
        start_time=number("StartTime"),
        eligible_time=number("EligibleTime"),
        comment=row["Comment"],
        priority=number("PriorityLong") or 0,
        account=row["Account"],
        reservation=row["Reservation"],
        features=row["Feature"],
        excluded_nodes=row.get("ExcNodes", ""),
        node_list=row["NodeList"],
        nodes=number("NumNodes") or 1,
        tasks=number("NumTasks") or 1,
        submit_time=number("SubmitTime"),
        end_time=number("EndTime"),
        time_limit=row["TimeLimit"],
        gid=int(row["GroupID"]),
        restarts=number("RestartCnt") or 0,
        preempt_time=number("PreemptTime"),
        time_used=row["TimeUsed"],
    )


def update(slurm: SlurmClient, address: str, *settings: str) -> None:
    slurm.run("scontrol", "update", f"JobId={address}", *settings)


def site_factors(slurm: SlurmClient) -> dict[int, tuple[int, int]]:
    """The priority and the site factor of each job that is eligible to start."""
    found = {}
    text = slurm.run("sprio", "--local", "--noheader", "--format=%i %Y %S", timeout=_TIMEOUT)
    for line in text.splitlines():
        with contextlib.suppress(ValueError):
            job, priority, factor = map(int, line.split())
            found[job] = (priority, factor)
    return found


def allocations(slurm: SlurmClient, wanted: Collection[int]) -> dict[int, Allocation]:
    """Which GPUs the `wanted` jobs hold.

    One call lists all jobs. A job whose id is in doubt in that list is then looked up by itself.
    """
    found: dict[int, Allocation] = {}
    for ids, details in gres_detail.listed(slurm, timeout=_TIMEOUT) if wanted else ():
        if len(ids) == 1 and (job_id := ids.pop()) in wanted:
            with contextlib.suppress(FractionError):
                found[job_id] = gres_detail.allocation(details)
    lookup = Lookup(slurm)
    for job_id in sorted(set(wanted) - set(found)):
        with contextlib.suppress(FractionError):
            if job := lookup.job(job_id):
                found[job_id] = Allocation(job.shards, job.whole_gpus)
    return found
