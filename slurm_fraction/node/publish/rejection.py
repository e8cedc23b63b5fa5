"""Keeping a job from starting without draining its node, as a failing prolog would."""

from __future__ import annotations

import contextlib
import logging
import time
from collections import Counter

from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.node.state.jobdir import REFUSED, UNDECIDED, JobDir
from slurm_fraction.slurm.jobs.controller import Controller
from slurm_fraction.slurm.jobs.lookup import UnreadableJob

log = logging.getLogger(__name__)

#: slurmctld passes a notice on in the background, and drops it if the job has ended by then.
NOTICE_DELAY = 0.25
#: Under `jobs`, how many this process has refused.
tally: Counter[str] = Counter()


def reject_job(
    slurm: Controller, directory: JobDir, job_id: int, address: str, uid: int, reason: str, *, retry: bool
) -> None:
    """With `retry`, send a batch job back to the queue. Any other job is told why and cancelled."""
    log.error("job %d: refused: %s", job_id, reason)
    tally["jobs"] += 1
    message = "slurm-fraction: this job was not started: " + " ".join(reason.split())
    # The TaskProlog stops at this, should a task be launched before Slurm has acted.
    with contextlib.suppress(OSError, FractionError):
        directory.open_to(uid)
        directory.write(REFUSED, [message])
    if not (retry and _requeue(slurm, address)):
        with contextlib.suppress(FractionError):
            slurm.notify(job_id, message)
            time.sleep(NOTICE_DELAY)
        try:
            slurm.cancel_unstarted(address)
        except FractionError as error:
            log.error("job %d: cannot cancel it yet: %s", job_id, describe(error))
    # Under PrologFlags=NoHold the launch is waiting in slurmd, which drops it once it has heard of this.
    time.sleep(NOTICE_DELAY)


def _requeue(slurm: Controller, address: str) -> bool:
    with contextlib.suppress(FractionError):
        slurm.requeue(address)
        return True
    return False


def block_launch(slurm: Controller, directory: JobDir, job_id: int, uid: int, error: Exception) -> None:
    """Deal with a job that cannot be decided on, so that it runs only if it turns out to have no fraction."""
    if isinstance(error, UnreadableJob):
        reject_job(slurm, directory, job_id, error.address, uid, str(error), retry=True)
        return
    log.error("job %d: cannot decide on it yet: %s", job_id, describe(error))
    # Without this mark a task that has shards checks in with the agent, and so is still held back.
    with contextlib.suppress(OSError, FractionError):
        directory.open_to(uid)
        directory.write(UNDECIDED)
