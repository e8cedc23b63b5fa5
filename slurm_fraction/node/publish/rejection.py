"""Keeping a job from starting without draining its node, as a failing prolog would."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import dataclass

from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.node.publish.exclusions import Exclusions
from slurm_fraction.node.publish.notices import NOTICE_DELAY
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.state.jobdir import REFUSED, UNDECIDED, JobDirs
from slurm_fraction.slurm.jobs.controller import Controller
from slurm_fraction.slurm.jobs.lookup import SlurmJob, UnreadableJob

log = logging.getLogger(__name__)


@dataclass
class Rejections:
    slurm: Controller
    directories: JobDirs
    exclusions: Exclusions
    clock: Clock
    #: How many jobs this process has refused.
    count: int = 0

    def reject(self, job_id: int, address: str, uid: int, reason: str) -> None:
        """Send a batch job back to the queue. Any other job is told why, and cancelled."""
        log.error("job %d: refused: %s", job_id, reason)
        self.count += 1
        message = "slurm-fraction: this job was not started: " + " ".join(reason.split())
        # The TaskProlog stops at this file, should a task be launched before Slurm has acted.
        self._mark(job_id, uid, REFUSED, message)
        try:
            self.slurm.requeue(address)
        except FractionError:
            self._cancel(job_id, address, message)
        # Under PrologFlags=NoHold the launch is waiting in slurmd, which drops it once it has heard of this.
        self.clock.sleep(NOTICE_DELAY)

    def send_elsewhere(self, job: SlurmJob, reason: str) -> None:
        """Reject a job for a fault of this node."""
        self.reject(job.id, job.address, job.uid, reason)
        self.exclusions.divert(job, reason)

    def hold_back(self, job_id: int, uid: int, error: Exception) -> None:
        """Let a job that cannot be decided on run only if it turns out to have no fraction."""
        if isinstance(error, UnreadableJob):
            self.reject(job_id, error.address, uid, str(error))
        else:
            log.error("job %d: cannot decide on it yet: %s", job_id, describe(error))
            # If this file cannot be written, a task that has shards checks in, and so is still held back.
            self._mark(job_id, uid, UNDECIDED)

    def _mark(self, job_id: int, uid: int, name: str, *lines: str) -> None:
        directory = self.directories.of(job_id)
        with contextlib.suppress(OSError, FractionError):
            directory.open_to(uid)
            directory.write(name, lines)

    def _cancel(self, job_id: int, address: str, message: str) -> None:
        with contextlib.suppress(FractionError):
            self.slurm.notify(job_id, message)
            self.clock.sleep(NOTICE_DELAY)
        try:
            self.slurm.cancel_unstarted(address)
        except FractionError as error:
            log.error("job %d: cannot cancel it yet: %s", job_id, describe(error))
