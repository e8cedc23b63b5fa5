"""The idle guard: warning a fraction that does no work on its GPUs, and then cancelling it."""

from __future__ import annotations

import functools
import logging
import time

from slurm_fraction.core.config import Idle
from slurm_fraction.core.errors import FractionError
from slurm_fraction.node.context import Node
from slurm_fraction.node.measure.idle_time import Clock, Stretch, Warned
from slurm_fraction.node.publish.rejection import NOTICE_DELAY
from slurm_fraction.node.state.entry import LedgerEntry
from slurm_fraction.node.state.part import End
from slurm_fraction.slurm.jobs import standing

log = logging.getLogger(__name__)

#: Slurm is asked about a warned or suspended job so many times in each `warn_after`.
_QUESTIONS = 6


def _is_exempt(job: LedgerEntry, idle: Idle) -> bool:
    """A node cannot tell whether a job works on its other nodes, so it leaves such a job alone."""
    listed = job.qos.lower() in idle.exempt_qos or job.partition.lower() in idle.exempt_partitions
    return listed or len(job.run.nodes) > 1 or "+" in job.run.address or not job.partition


def _claim(job: LedgerEntry, idle: Idle) -> int:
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
    return seconds >= idle.warn_after + _claim(job, idle)


def warning(node: Node, job: LedgerEntry) -> tuple[int | None, int | None]:
    """If the job has been warned and is still idle: for how many seconds, and how many it has left."""
    clock, idle = node.idle_time.of(job), node.config.idle
    stretch = clock.stretch
    warned, seconds = _warned(stretch, idle), clock.seconds(stretch)
    if not (idle and warned and seconds) or idle.trial or _is_exempt(job, idle):
        return None, None
    return round(seconds), None if warned.cancel_at is None else max(0, round(warned.cancel_at - seconds))


def _words(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} minutes"


class IdleGuard:
    def __init__(self, node: Node) -> None:
        self._node = node

    def check(self) -> None:
        if not (idle := self._node.config.idle):
            return
        for job in self._node.ledger.running():
            clock = self._node.idle_time.of(job)
            stretch = clock.stretch
            is_due = _is_due(job, idle, stretch, clock.seconds(stretch))
            is_stale = time.monotonic() - stretch.asked_at >= idle.warn_after / _QUESTIONS
            if (is_due and stretch.was_running) or (is_stale and (is_due or _warned(stretch, idle))):
                act = functools.partial(self._act, job, clock, stretch)
                self._node.background.start(f"job {job.id}: act on its idleness", act)

    def _ask_slurm(self, job: LedgerEntry, clock: Clock, stretch: Stretch) -> None:
        """Take suspended time off the clock.

        Slurm gives only its sum, so what is new since the last question is taken to lie in this stretch.
        """
        found = standing.find(self._node.client, job.id)
        if (
            not found
            or found.restart_count != job.run.restart_count
            or found.state not in ("RUNNING", "SUSPENDED")
            or found.suspended_s is None
        ):
            clock.restart()
            return
        job.partition, job.qos = found.partition, found.qos
        stretch.asked_at, stretch.was_running = time.monotonic(), found.state == "RUNNING"
        newly_suspended = max(0, found.suspended_s - clock.suspended_s)
        clock.suspended_s += newly_suspended
        stretch.paused = min(stretch.paused + newly_suspended, stretch.asked_at - stretch.since)

    def _act(self, job: LedgerEntry, clock: Clock, stretch: Stretch) -> None:
        self._ask_slurm(job, clock, stretch)
        idle, seconds = self._node.config.idle, clock.seconds(stretch)
        if not (idle and job.active and stretch.was_running):
            return
        is_due = _is_due(job, idle, stretch, seconds)
        if is_due or stretch.warned:
            job.idle_s = max(job.idle_s or 0, round(seconds))
        if is_due and _warned(stretch, idle):
            self._cancel(job, idle, clock, stretch)
        elif is_due:
            self._warn(job, idle, clock, stretch)

    def _tell(self, job: LedgerEntry, idle: Idle, seconds: float, rest: str) -> None:
        message = f"job {job.id} has done no work on its GPU for {_words(seconds)}{rest}"
        log.warning("the idle guard%s: %s", " is on trial, and would say" if idle.trial else "", message)
        if not idle.trial:
            self._node.slurm.notify(job.id, f"slurm-fraction: {message}")

    def _warn(self, job: LedgerEntry, idle: Idle, clock: Clock, stretch: Stretch) -> None:
        """However late the warning comes, the job then has all the time that it names."""
        seconds, rest, cancel_at = clock.seconds(stretch), "", None
        if idle.cancel_after and all(clock.shows_short.get(uuid) for uuid in job.uuids):
            grace = idle.cancel_after - idle.warn_after
            rest, cancel_at = f". Unless it resumes, it is cancelled in {_words(grace)}", seconds + grace
        elif idle.cancel_after:
            log.warning("job %d: a short process or MPS client would be unseen, so it is spared", job.id)
        if idle.max_claim - _claim(job, idle) >= 3600:
            rest += ". If it needs to idle, submit it with gpu_idle:HOURS in its --gres next time"
        self._tell(job, idle, seconds, rest)
        stretch.warned, stretch.is_over = Warned(idle, cancel_at), False

    def _cancel(self, job: LedgerEntry, idle: Idle, clock: Clock, stretch: Stretch) -> None:
        self._tell(job, idle, clock.seconds(stretch), ", so it is cancelled")
        if not idle.trial:
            time.sleep(NOTICE_DELAY)
            # slurmctld may have taken long over the notice.
            if not clock.seconds(stretch):
                self._node.slurm.notify(job.id, f"slurm-fraction: job {job.id} may have resumed, and runs on")
                return
            self._end(job)
        stretch.is_over = True

    def _end(self, job: LedgerEntry) -> None:
        """The epilog may come before scancel returns, so the cause is stored first."""
        before = job.end
        job.end = End.IDLE if before is End.OK else before
        self._node.ledger.save(job)
        try:
            self._node.slurm.cancel(job.run.address)
        except FractionError:
            # The job may yet resume and complete.
            if job.active:
                job.end = before
                self._node.ledger.save(job)
            raise
