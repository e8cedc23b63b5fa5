"""A batch job's state as one of its runs ends, and how it can keep its place in the queue after a requeue."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass

from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.durations import seconds_in
from slurm_fraction.slurm.gres import parse_count, parse_tres
from slurm_fraction.slurm.rows import ignoring_unknown_job, squeue

_FIELDS = (
    *("JobID", "State", "Reason", "RestartCnt", "UserName", "GroupID", "Account", "Partition", "QOS"),
    *("Nice", "AccrueTime", "StartTime", "TimeLimit", "PreemptTime", "exit_code"),
    *("tres-alloc", "tres-per-socket", "TimeUsed"),
)
#: squeue hides the state of a completing job, but these reasons show that it is FAILED. Early releases give
#: JobLaunchFailure for a script that a signal has ended.
_FAILED = ("NonZeroExitCode", "RaisedSignal", "JobLaunchFailure")


@dataclass(frozen=True)
class Standing:
    state: str
    reason: str
    restart_count: int
    user: str
    gid: int
    account: str
    partition: str
    qos: str
    nice: int
    #: For how many seconds the job gathered priority by age before it started.
    waited_s: int
    #: The job's time limit, or 0 if it has none.
    minutes: int
    #: A preempted job may still be running, in its grace time.
    is_preempted: bool
    #: Once the job has ended, its script's exit status, or minus the signal that ended the script.
    exit_status: int
    #: The job's TRES on all its nodes together.
    tres: Mapping[str, int]
    #: The job's TresPerSocket, where job_submit keeps its request.
    request: str
    #: For how long this run has been suspended in all, to about a second. None if that cannot be told.
    suspended_s: int | None = None

    @property
    def has_just_failed(self) -> bool:
        """Whether the job has failed and is still completing, so that no dependent job knows of it yet."""
        return self.state == "COMPLETING" and self.reason.startswith(_FAILED)


def find(slurm: SlurmClient, job_id: int) -> Standing | None:
    """Look a job up by its raw id. Returns None if slurmctld does not know it."""
    with ignoring_unknown_job():
        for row in squeue(slurm, _FIELDS, "--states=all", f"--jobs={job_id}"):
            if row["JobID"] == str(job_id):
                return _standing(row)
    return None


def _exit_status(text: str) -> int:
    """Read `STATUS:SIGNAL`, or the raw result of wait(), which early releases print instead."""
    numbers = [int(number) for number in re.findall(r"\d+", text)] or [0]
    status, signal = numbers if len(numbers) == 2 else divmod(numbers[0], 256)
    return -(signal % 128) if signal else status


def _standing(row: Mapping[str, str]) -> Standing:
    accrued, started = (int(row[key]) if row[key].isdigit() else 0 for key in ("AccrueTime", "StartTime"))
    # squeue works out TimeUsed by this host's clock, and shows INVALID if that is behind the job's start.
    ran_s = seconds_in(row["TimeUsed"]) if started else None
    return Standing(
        state=row["State"],
        reason=row["Reason"],
        restart_count=int(row["RestartCnt"]),
        user=row["UserName"],
        gid=int(row["GroupID"]),
        account=row["Account"],
        partition=row["Partition"],
        qos=row["QOS"],
        nice=int(row["Nice"]),
        waited_s=max(0, started - accrued) if accrued else 0,
        minutes=math.ceil((seconds_in(row["TimeLimit"]) or 0) / 60),
        is_preempted=row["PreemptTime"].isdigit() and int(row["PreemptTime"]) > 0,
        exit_status=_exit_status(row["exit_code"]),
        tres={tres: parse_count(text) or 0 for tres, text in parse_tres(row["tres-alloc"]).items()},
        request=row["tres-per-socket"],
        suspended_s=None if ran_s is None else max(0, int(time.time()) - started - ran_s),
    )


def requeue_delay(settings: Mapping[str, str]) -> int:
    """The least number of seconds for which Slurm keeps a requeued job waiting."""
    options = f"{settings.get('schedulerparameters')},{settings.get('authinfo')}"
    return min(map(int, re.findall(r"(?:requeue_delay|cred_expire)=(\d+)", options)), default=120)


def nice_after_requeue(job: Standing, settings: Mapping[str, str]) -> int:
    """The nice value that makes up for the priority by age that a job loses in a requeue.

    A requeue also renews the submit time, so one more point puts the job before later jobs of the same
    priority.
    """
    if "multifactor" not in settings.get("prioritytype", ""):
        return job.nice
    weight = int(settings.get("priorityweightage", 0))
    longest = seconds_in(settings.get("prioritymaxage", "")) or 0
    lost = weight * job.waited_s // longest if job.waited_s < longest else weight
    # However often the job is requeued, it gains no more than age could give it.
    return min(job.nice, max(job.nice - lost - 1, -weight - 1))
