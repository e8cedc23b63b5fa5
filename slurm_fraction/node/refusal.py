"""Keeping a job from starting without draining its node, as a failing prolog would."""

from __future__ import annotations

import contextlib
import logging
import time

from slurm_fraction.errors import FractionError, describe
from slurm_fraction.node.jobdir import REFUSED, JobDir
from slurm_fraction.slurm.jobs import Controller

log = logging.getLogger(__name__)

#: slurmctld passes a notice on in the background, and drops it if the job has ended by then.
NOTICE_DELAY = 0.25


def turn_away(
    slurm: Controller, directory: JobDir, job_id: int, address: str, uid: int, reason: str, *, retry: bool
) -> None:
    """With `retry`, send a batch job back to the queue. Any other job is told why and cancelled."""
    log.error("job %d: refused: %s", job_id, reason)
    message = "slurm-fraction: this job was not started: " + " ".join(reason.split())
    # The TaskProlog stops at this, should a task be launched before Slurm has acted.
    with contextlib.suppress(OSError, FractionError):
        directory.open_to(uid)
        directory.say(REFUSED, [message])
    if retry:
        with contextlib.suppress(FractionError):
            slurm.requeue(address)
            return
    with contextlib.suppress(FractionError):
        slurm.notify(job_id, message)
        time.sleep(NOTICE_DELAY)
    try:
        slurm.cancel(address)
    except FractionError as error:
        log.error("job %d: cannot cancel it yet: %s", job_id, describe(error))
