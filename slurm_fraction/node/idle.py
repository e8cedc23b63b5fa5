"""The idle guard: warning a fraction that does no work on its GPUs, and then cancelling it."""

from __future__ import annotations

import functools
import logging
import time
import weakref
from enum import IntEnum
from typing import NamedTuple

from slurm_fraction.core.config import Idle
from slurm_fraction.node.accounting.part import End
from slurm_fraction.node.context import Node
from slurm_fraction.node.entry import LedgerEntry
from slurm_fraction.node.refusal import NOTICE_DELAY

log = logging.getLogger(__name__)


class Look(NamedTuple):
    """What one GPU has shown since the last look. Jobs go by their ids."""

    #: The jobs that have had a process on it.
    present: set[int]
    #: The jobs that NVML credits with work, with None for work that is no one job's. None if it does not say.
    working: set[int | None] | None
    #: It has had a process that is in no job we know.
    has_strangers: bool
    gpu_is_idle: bool

    def shows_idle(self, job_id: int) -> bool:
        """Work that NVML does not credit to a job could be anyone's, so it counts for everyone."""
        if self.working and job_id in self.working:
            return False
        if self.working and None in self.working:
            return False
        absent = job_id not in self.present and not self.has_strangers
        return self.gpu_is_idle or bool(self.working) or (absent and self.working is None)


class Step(IntEnum):
    NOTHING = 0
    WARN = 1
    CANCEL = 2


def idle_seconds(job: LedgerEntry) -> float:
    return min(share.usage.idle_seconds for share in job.shares)


def step_due(job: LedgerEntry, idle: Idle) -> Step:
    """A node cannot tell whether a job works on its other nodes, so it leaves such a job alone."""
    exempt = job.qos.lower() in idle.exempt_qos or job.partition.lower() in idle.exempt_partitions
    if exempt or len(job.run.nodes) > 1 or "+" in job.run.address or not job.partition:
        return Step.NOTHING
    seconds = idle_seconds(job) - min((job.request.idle_hours or 0) * 3600, idle.max_claim)
    if idle.cancel_after and seconds >= idle.cancel_after:
        return Step.CANCEL
    return Step.WARN if seconds >= idle.warn_after else Step.NOTHING


def _words(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} minutes"


class IdleGuard:
    def __init__(self, node: Node) -> None:
        self._node = node
        #: The last step of each job's present idle time.
        self._taken: weakref.WeakKeyDictionary[LedgerEntry, Step] = weakref.WeakKeyDictionary()

    def check(self) -> None:
        if not (idle := self._node.config.idle):
            return
        for job in self._node.ledger.running():
            due, taken = step_due(job, idle), self._taken.get(job, Step.NOTHING)
            if due > taken:
                act = functools.partial(self._take, Step(taken + 1), job, idle)
                self._node.background.start(f"job {job.id}: act on its idleness", act)
            elif not due:
                self._taken.pop(job, None)
            elif taken:
                job.idle_s = max(job.idle_s or 0, round(idle_seconds(job)))

    def _take(self, step: Step, job: LedgerEntry, idle: Idle) -> None:
        found = self._node.slurm.job(job.id)
        if not found or found.state != "RUNNING":
            # A suspended job is not idle by its own choice.
            for share in job.shares:
                share.usage.idle_seconds = 0
            return
        job.partition, job.qos = found.partition, found.qos
        if step_due(job, idle) < step:
            return
        job.idle_s = max(job.idle_s or 0, round(idle_seconds(job)))
        message = f"job {job.id} has done no work on its GPU for {_words(idle_seconds(job))}"
        if step is Step.CANCEL:
            message += ", so it is cancelled"
        elif idle.cancel_after:
            message += (
                f". Unless it resumes, it is cancelled in {_words(idle.cancel_after - idle.warn_after)}"
            )
        if idle.max_claim >= 3600:
            message += ". A job that needs to idle can add gpu_idle:HOURS to its --gres"
        log.warning("the idle guard%s: %s", " is on trial, and would say" if idle.trial else "", message)
        if not idle.trial:
            self._node.slurm.notify(job.id, f"slurm-fraction: {message}")
            if step is Step.CANCEL:
                job.end = End.IDLE if job.end is End.OK else job.end
                self._node.ledger.save(job)
                time.sleep(NOTICE_DELAY)
                self._node.slurm.cancel(job.run.address)
        self._taken[job] = step
