"""Where a batch job stands as one of its runs ends, and what keeps its place in the queue for the next."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass

from slurm_fraction.core.commands import CommandError
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.gres import parse_count, parse_tres
from slurm_fraction.slurm.rows import squeue

_FIELDS = (
    *("JobID", "State", "Reason", "RestartCnt", "UserName", "GroupID", "Account", "Partition", "QOS"),
    *("Nice", "AccrueTime", "StartTime", "TimeLimit", "PreemptTime", "exit_code"),
    *("tres-alloc", "tres-per-socket", "TimeUsed"),
)
#: squeue hides the state of a completing job, but these reasons show FAILED. Early releases give the last
#: for a script that a signal has ended.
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
    #: For how long it gathered priority before it started.
    waited_s: int
    #: Its time limit, or 0 if it has none.
    minutes: int
    #: It may still be running, in its grace time.
    is_preempted: bool
    #: Once it has ended, its script's status, or below 0 the signal that ended the script.
    exit_status: int
    #: Over all its nodes.
    tres: Mapping[str, int]
    #: As job_submit has last written it.
    request: str
    #: For how long this run has been suspended in all, to about a second. None if that cannot be told.
    suspended_s: int | None = None

    @property
    def has_just_failed(self) -> bool:
        """Jobs that depend on it learn of that only when it is no longer completing."""
        return self.state == "COMPLETING" and self.reason.startswith(_FAILED)


def find(slurm: SlurmClient, job_id: int) -> Standing | None:
    """By its raw id. None if slurmctld does not know it."""
    try:
        rows = squeue(slurm, _FIELDS, "--states=all", f"--jobs={job_id}")
    except CommandError as error:
        if "Invalid job id" in error.output:
            return None
        raise
    return next((_standing(row) for row in rows if row["JobID"] == str(job_id)), None)


def _exit_status(text: str) -> int:
    """Read `3:0`, or what wait() gave, which early releases print."""
    numbers = [int(number) for number in re.findall(r"\d+", text)] or [0]
    status, signal = numbers if len(numbers) == 2 else divmod(numbers[0], 256)
    return -(signal % 128) if signal else status


def _standing(row: Mapping[str, str]) -> Standing:
    accrued, started = (int(row[key]) if row[key].isdigit() else 0 for key in ("AccrueTime", "StartTime"))
    # squeue works out TimeUsed by this host's clock, and shows INVALID if that is behind the job's start.
    has_time = started and row["TimeUsed"][:1].isdigit()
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
        minutes=-(-_seconds(row["TimeLimit"]) // 60),
        is_preempted=row["PreemptTime"].isdigit() and int(row["PreemptTime"]) > 0,
        exit_status=_exit_status(row["exit_code"]),
        tres={tres: parse_count(text) or 0 for tres, text in parse_tres(row["tres-alloc"]).items()},
        request=row["tres-per-socket"],
        suspended_s=max(0, int(time.time()) - started - _seconds(row["TimeUsed"])) if has_time else None,
    )


def _seconds(duration: str) -> int:
    """Read `7-00:00:00` or `00:05:00`."""
    parts = reversed(re.findall(r"\d+", duration))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400)))


def requeue_delay(settings: Mapping[str, str]) -> int:
    """For how many seconds Slurm keeps a requeued job waiting, at least."""
    options = f"{settings.get('schedulerparameters')},{settings.get('authinfo')}"
    return min(map(int, re.findall(r"(?:requeue_delay|cred_expire)=(\d+)", options)), default=120)


def nice_after_requeue(job: Standing, settings: Mapping[str, str]) -> int:
    """The nice value that makes up for the age which a requeue takes from a job's priority.

    One point more puts it before later jobs of the same priority, since its submit time is renewed too.
    """
    if "multifactor" not in settings.get("prioritytype", ""):
        return job.nice
    weight = int(settings.get("priorityweightage", 0))
    longest = _seconds(settings.get("prioritymaxage", ""))
    lost = weight * job.waited_s // longest if job.waited_s < longest else weight
    # However often it is requeued, it gains no more than age could give it.
    return min(job.nice, max(job.nice - lost - 1, -weight - 1))
