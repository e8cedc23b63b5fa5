"""The idle guard: warning a fraction that does no work on its GPUs, and then cancelling it."""

from __future__ import annotations

import functools
import logging
from dataclasses import dataclass

from slurm_fraction.core.config import Idle
from slurm_fraction.core.errors import FractionError
from slurm_fraction.node.measure.idle_time import IdleTime, Stretch, Timer, Warned
from slurm_fraction.node.publish.notices import NOTICE_DELAY
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.runtime.settings import Settings
from slurm_fraction.node.state.entry import LedgerEntry
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.node.state.part import End
from slurm_fraction.slurm.jobs import standing
from slurm_fraction.slurm.jobs.controller import Controller

log = logging.getLogger(__name__)

#: Slurm is asked about a warned or suspended job so many times in each `warn_after`.
_QUESTIONS = 6


def _is_exempt(job: LedgerEntry, idle: Idle) -> bool:
    """A node cannot tell whether a job works on its other nodes, so it leaves such a job alone."""
    listed = job.qos.lower() in idle.exempt_qos or job.partition.lower() in idle.exempt_partitions
    return listed or len(job.run.nodes) > 1 or "+" in job.run.address or not job.partition


def _claimed_seconds(job: LedgerEntry, idle: Idle) -> int:
    return min((job.request.idle_hours or 0) * 3600, idle.max_claim)


def _warned(stretch: Stretch, idle: Idle | None) -> Warned | None:
    """A warning under earlier settings, or on trial, has not told the job what will happen now."""
    return stretch.warned if stretch.warned and stretch.warned.settings == idle else None


def _is_due(job: LedgerEntry, idle: Idle, stretch: Stretch, seconds: float) -> bool:
    """Whether the next step is due: the warning, or else the end that it announced."""
    if _is_exempt(job, idle):
        return False
    if warned := _warned(stretch, idle):
        return warned.cancel_at is not None and seconds >= warned.cancel_at and not stretch.is_over
    return seconds >= idle.warn_after + _claimed_seconds(job, idle)


def _words(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} minutes"


@dataclass
class IdleGuard:
    settings: Settings
    ledger: Ledger
    idle_time: IdleTime
    slurm: Controller
    background: Background
    clock: Clock

    def warning(self, job: LedgerEntry) -> tuple[int | None, int | None]:
        """For a job that has been warned and is still idle, return its idle seconds and those it has left."""
        timer, idle = self.idle_time.of(job), self.settings.config.idle
        stretch = timer.stretch
        warned, seconds = _warned(stretch, idle), timer.seconds(stretch)
        if not (idle and warned and seconds) or idle.trial or _is_exempt(job, idle):
            return None, None
        return round(seconds), None if warned.cancel_at is None else max(0, round(warned.cancel_at - seconds))

    def check(self) -> None:
        if not (idle := self.settings.config.idle):
            return
        for job in self.ledger.running():
            timer = self.idle_time.of(job)
            stretch = timer.stretch
            is_due = _is_due(job, idle, stretch, timer.seconds(stretch))
            is_stale = self.clock.monotonic() - stretch.asked_at >= idle.warn_after / _QUESTIONS
            if (is_due and stretch.was_running) or (is_stale and (is_due or _warned(stretch, idle))):
                act = functools.partial(self._act, job, timer, stretch)
                self.background.start(f"job {job.id}: act on its idleness", act)

    def _ask_slurm(self, job: LedgerEntry, timer: Timer, stretch: Stretch) -> None:
        """Take suspended time off the timer.

        Slurm gives only its sum, so what is new since the last question is taken to lie in this stretch.
        """
        found = standing.find(self.slurm.client, job.id)
        if (
            not found
            or found.restart_count != job.run.restart_count
            or found.state not in ("RUNNING", "SUSPENDED")
            or found.suspended_s is None
        ):
            timer.restart()
            return
        job.partition, job.qos = found.partition, found.qos
        stretch.asked_at, stretch.was_running = self.clock.monotonic(), found.state == "RUNNING"
        newly_suspended = max(0, found.suspended_s - timer.suspended_s)
        timer.suspended_s += newly_suspended
        stretch.paused = min(stretch.paused + newly_suspended, stretch.asked_at - stretch.since)

    def _act(self, job: LedgerEntry, timer: Timer, stretch: Stretch) -> None:
        self._ask_slurm(job, timer, stretch)
        idle, seconds = self.settings.config.idle, timer.seconds(stretch)
        if not (idle and job.active and stretch.was_running):
            return
        is_due = _is_due(job, idle, stretch, seconds)
        if is_due or stretch.warned:
            job.idle_s = max(job.idle_s or 0, round(seconds))
        if is_due and _warned(stretch, idle):
            self._cancel(job, idle, timer, stretch)
        elif is_due:
            self._warn(job, idle, timer, stretch)

    def _tell(self, job: LedgerEntry, idle: Idle, seconds: float, rest: str) -> None:
        message = f"job {job.id} has done no work on its GPU for {_words(seconds)}{rest}"
        log.warning("the idle guard%s: %s", " is on trial, and would say" if idle.trial else "", message)
        if not idle.trial:
            self.slurm.notify(job.id, f"slurm-fraction: {message}")

    def _warn(self, job: LedgerEntry, idle: Idle, timer: Timer, stretch: Stretch) -> None:
        """However late the warning comes, the job then has all the time that it names."""
        seconds, rest, cancel_at = timer.seconds(stretch), "", None
        if idle.cancel_after and all(timer.shows_short.get(uuid) for uuid in job.uuids):
            grace = idle.cancel_after - idle.warn_after
            rest, cancel_at = f". Unless it resumes, it is cancelled in {_words(grace)}", seconds + grace
        elif idle.cancel_after:
            log.warning("job %d: a short process or MPS client would be unseen, so it is spared", job.id)
        if idle.max_claim - _claimed_seconds(job, idle) >= 3600:
            rest += ". If it needs to idle, submit it with gpu_idle:HOURS in its --gres next time"
        self._tell(job, idle, seconds, rest)
        stretch.warned, stretch.is_over = Warned(idle, cancel_at), False

    def _cancel(self, job: LedgerEntry, idle: Idle, timer: Timer, stretch: Stretch) -> None:
        self._tell(job, idle, timer.seconds(stretch), ", so it is cancelled")
        if not idle.trial:
            self.clock.sleep(NOTICE_DELAY)
            # slurmctld may have taken long over the notice.
            if not timer.seconds(stretch):
                self.slurm.notify(job.id, f"slurm-fraction: job {job.id} may have resumed, and runs on")
                return
            self._end(job)
        stretch.is_over = True

    def _end(self, job: LedgerEntry) -> None:
        """The epilog may come before scancel returns, so the cause is stored first."""
        before = job.end
        job.end = End.IDLE if before is End.OK else before
        self.ledger.save(job)
        try:
            self.slurm.cancel(job.run.address)
        except FractionError:
            # The job may yet resume and complete.
            if job.active:
                job.end = before
                self.ledger.save(job)
            raise
