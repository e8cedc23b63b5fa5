"""Finding a job by its id, and choosing what `why` says about it.

Only Slurm's commands are asked, and they run as the caller, so `PrivateData` holds.
"""

from __future__ import annotations

import re
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.outcome import was_retried
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.db import past_runs
from slurm_fraction.slurm.db.past_runs import PastRun
from slurm_fraction.slurm.jobs import queue, refused_updates
from slurm_fraction.slurm.jobs.queue import QueuedJob
from slurm_fraction.slurm.notes import notes_in
from slurm_fraction.usage.report import inputs
from slurm_fraction.usage.report.figures.slowed import was_slowed
from slurm_fraction.usage.report.figures.usage import RunUsage
from slurm_fraction.usage.report.invoices.hardware import SiteHardware
from slurm_fraction.usage.report.sacct.selection import UNFINISHED, Selection
from slurm_fraction.usage.report.source import Assumptions
from slurm_fraction.usage.status import cluster, live
from slurm_fraction.usage.status.waiting import moment
from slurm_fraction.usage.why import arrays, ended, running, waiting
from slurm_fraction.usage.why.answer import Answer, Member

_ID = re.compile(r"([1-9][0-9]{0,9})(?:([_+])(0|[1-9][0-9]{0,8}))?")
_HIGHEST_ID = 0xFFFF0000
#: How long after a run's end its row and its record are waited for, in seconds.
_SETTLING = 10


@dataclass(frozen=True)
class _Job:
    """One task or component, as slurmctld and slurmdbd know it. At least one of them does."""

    address: str
    queued: QueuedJob | None
    #: Its latest run that has ended, and that run's usage if it has a finished record.
    run: PastRun | None
    usage: RunUsage | None
    #: All its runs that have a finished record, oldest first, and whether any run has started.
    usages: tuple[RunUsage, ...] = ()
    has_started: bool = False

    @property
    def active(self) -> QueuedJob | None:
        return self.queued if self.queued and (self.queued.waits or self.queued.holds_resources) else None

    @property
    def has_no_past(self) -> bool:
        """Whether slurmdbd has nothing to add, so that the answer need not wait for it if it is down."""
        return self.active is not None and (self.active.holds_resources or not self.active.restarts)

    @property
    def end(self) -> PastRun:
        """How a job that is not active ended.

        slurmctld learns of an end first, and may be the only one to know.
        """
        job = self.queued
        if job is None or (self.run and self.run.submit >= (job.submit_time or 0)):
            assert self.run
            return self.run
        start = job.start_time if job.node_list else None
        return PastRun(job.address, job.id, str(job.uid), job.state, start=start, end=job.end_time)

    @property
    def last_usage(self) -> RunUsage | None:
        return self.usage if self.end is self.run else None

    @property
    def last_ran(self) -> bool:
        """Whether the job's last run really ran, and was not refused by its node.

        A whole-GPU job may have no record, so a run also counts if it lasted longer than a refusal takes.
        """
        run = self.run
        lasted = run.end - run.start if run and run.start and run.end else 0
        return self.usage is not None or lasted > ended.REFUSED_WITHIN

    @property
    def was_retried(self) -> bool:
        return any(was_retried(usage.record) for usage in self.usages)

    @property
    def used_mib(self) -> int:
        return max((usage.record.least_mib for usage in self.usages), default=0)

    def is_settling(self, now: float) -> bool:
        """Whether slurmdbd is about to hear more of a run that has only just ended."""
        job = self.active
        if job:
            return (
                job.waits and bool(job.restarts) and not self.run and now - (job.submit_time or 0) < _SETTLING
            )
        end = self.end
        lacking = end is not self.run or (end.has_shards and end.start and not self.usage)
        return bool(lacking) and now - (end.end or 0) < _SETTLING

    def urgency(self) -> int:
        """Rank this member of an array by how likely it is to be the one that the user asks about."""
        if self.active:
            return 2 if self.active.state == "RUNNING" else 3
        return 4 if ended.is_trouble(self.end, self.last_usage) else self.end.state == "COMPLETED"

    def slowdown_if(self, state: str) -> float:
        """By how much neighbours slowed it, if they did and it has ended in this state. Otherwise 0."""
        usage = None if self.active or self.end.state != state else self.last_usage
        return usage.slowdown or 0 if usage and was_slowed(usage.record) else 0


def _most_likely_meant(jobs: list[_Job]) -> _Job:
    """Choose the job to explain: the first of the most urgent.

    Among jobs that timed out or completed, it is the most slowed, since the time limit that is advised for
    that one serves them all. Among equals, it is the one that used the most memory.
    """
    first = max(jobs, key=_Job.urgency)
    if first.active or first.end.state not in ("TIMEOUT", "COMPLETED"):
        return first
    return max(jobs, key=lambda job: (job.urgency(), job.slowdown_if(first.end.state), job.used_mib))


def answer(wanted: str, config: Config | None, install: Path | None) -> Answer:
    match = _ID.fullmatch(wanted)
    if not match or int(match[1]) > _HIGHEST_ID:
        raise FractionError(
            f"{wanted[:40]!r} is not a job's id: write 12, 12_3 for an array's task, or 12+1 for a component"
        )
    settings = config or Config()
    slurm = SlurmClient(settings.paths.slurm_bin_dir)
    deadline = time.monotonic() + _SETTLING
    while True:
        jobs, trouble = _jobs(slurm, settings, wanted, int(match[1]))
        if not jobs:
            also = f" Ended jobs could not be looked up: {trouble}" if trouble else ""
            raise FractionError(f"Slurm knows no job {wanted}, or it is not yours to see.{also}")
        job = _most_likely_meant(jobs)
        if trouble or time.monotonic() > deadline or not job.is_settling(time.time()):
            break
        time.sleep(1)

    is_array = len(jobs) > 1 and "_" in job.address
    of_array = [usage for each in jobs for usage in each.usages] if is_array else []
    if job.active and job.active.waits:
        wait, site = cluster.wait_of(slurm, config, install, job.active)
        found = waiting.explain(job.active, wait, job.run, site.memory_name, last_ran=job.last_ran)
        if (array := arrays.failed_for(job.active)) and _only_retried(slurm, settings, array):
            found = arrays.with_retry_as_cause(found, job.active, array)
    elif job.active:
        found = running.explain(job.active, partial(live.look, slurm, settings.paths, job.active))
        if (
            settings.idle
            and not settings.idle.trial
            and found.state == "SUSPENDED"
            and job.active.shard_types
        ):
            found = replace(found, why=[*found.why, live.IDLE_WHILE_SUSPENDED])
    else:
        has_gaps = any(each.has_started and not (each.active or each.usages) for each in jobs)
        found = _of_ended(job, of_array, settings.min_size_mib, has_gaps=has_gaps)
        if trouble:
            found = replace(found, why=[*found.why, f"Its record could not be read: {trouble}"])
        elif job.end is not job.run:
            found = replace(
                found, why=[*found.why, "sacct does not show its end yet, so ask again for more."]
            )
    if job.active and (refused := refused_updates.latest(slurm, job.active)):
        sentence = f"Your update of it at {moment(refused.time)} was refused: {refused.reason}."
        found = replace(found, why=[*found.why, sentence])
    members = [Member(each.address, (each.active or each.end).state) for each in jobs]
    why = [*found.why, *arrays.retries(of_array)]
    return replace(found, why=why, members=members if len(members) > 1 else [])


def _of_ended(job: _Job, of_array: list[RunUsage], min_mib: int, *, has_gaps: bool = False) -> Answer:
    """`of_array` has the runs of an array's tasks, and `has_gaps` says that some were not measured."""
    end = job.end
    is_requeued = job.has_started and not end.start
    usage = job.usages[-1] if is_requeued and job.usages else job.last_usage
    if usage and of_array:
        usage = arrays.sized_for_all(usage, of_array, min_mib, has_gaps=has_gaps)
    reason = job.queued.reason if job.queued else ""
    found = ended.explain_requeued(end, usage) if is_requeued else ended.explain(end, usage, reason)
    why = list(found.why)
    # The job's owner can write the comment, so it is only quoted.
    notes = notes_in(job.queued.comment) if job.queued and end.state == "CANCELLED" else []
    if note := next((note for note in notes if note.startswith("cancelled, since")), None):
        why.insert(1, f'Its comment says "{note[:400]}".')
    if of_array and usage and usage.next_mib:
        why.append("The size that is advised is for the whole array.")
    return replace(found, why=why)


def _only_retried(slurm: SlurmClient, config: Config, array: str) -> bool:
    """Whether every task of the array has completed, and some after a retry."""
    tasks, _ = _jobs(slurm, config, array, int(array))
    completed = all(not task.active and task.end.state == "COMPLETED" for task in tasks)
    return completed and any(task.was_retried for task in tasks)


def _jobs(slurm: SlurmClient, config: Config, wanted: str, base: int) -> tuple[list[_Job], str | None]:
    """The jobs that the id names, and the error if slurmdbd could not be asked."""

    def named(address: str, raw_id: int) -> bool:
        return cluster.is_named(address, raw_id, wanted)

    def own(address: str) -> str:
        """A task that is asked for keeps its name while it is part of a range."""
        return wanted if "[" in address and "_" in wanted else address

    rows = (job for job in queue.with_id(slurm, base) if named(job.address, job.id))
    queued = {own(job.address): queue.as_task(slurm, job, wanted) for job in rows}
    if (
        list(queued) == [wanted]
        and (lone := _Job(wanted, replace(queued[wanted], address=wanted), None, None)).has_no_past
    ):
        return [lone], None
    runs: dict[str, PastRun] = {}
    usages: dict[str, list[RunUsage]] = {}
    started: set[str] = set()
    trouble = None
    try:
        listed = past_runs.of_job(slurm, wanted)
        if "_" in wanted and not listed:
            # Tasks that were cancelled before they started share one row, which only the array's id finds.
            listed = past_runs.of_job(slurm, str(base))
        past = [run for run in listed if named(run.address, run.id)]
        # Once ids have wrapped round, an older job of another user's may have the same one.
        owner = next((str(job.uid) for job in queued.values()), past[-1].uid if past else "")
        over = [
            run for run in past if run.uid == owner and run.state not in (*UNFINISHED, "PENDING", "RESIZING")
        ]
        runs = {own(run.address): run for run in over}
        started = {run.address for run in over if run.start or run.state == "REQUEUED"}
        starts = {(run.address, run.start) for run in over}
        for usage in _usages(slurm, config, wanted) if started else ():
            if (usage.job_id, usage.start) in starts or usage.state == "REQUEUED":
                usages.setdefault(usage.job_id, []).append(usage)
    except CommandError as error:
        trouble = (error.output or "sacct gave no answer").splitlines()[-1]

    def job(address: str) -> _Job:
        job, run = queued.get(address), runs.get(address)
        job = job and replace(job, address=address)
        if run is None:
            return _Job(address, job, None, None)
        recorded = tuple(usages.get(run.address, ()))
        usage = next((each for each in reversed(recorded) if each.start == run.start), None)
        return _Job(address, job, replace(run, address=address), usage, recorded, run.address in started)

    in_order = sorted({*queued, *runs}, key=lambda address: [int(n) for n in re.findall("[0-9]+", address)])
    return list(map(job, in_order)), trouble


def _usages(slurm: SlurmClient, config: Config, wanted: str) -> list[RunUsage]:
    """The runs that have a finished record."""
    assume = Assumptions(config.min_size_mib, SiteHardware(config))
    with inputs.from_sacct(
        slurm, Selection(jobs=wanted, allusers=True), assume, ask_about_others=False
    ) as found:
        return [usage for usage in found if usage.record.end]
