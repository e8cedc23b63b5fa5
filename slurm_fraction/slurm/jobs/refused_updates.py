"""Asking job_submit why it refused an `scontrol update`, on releases whose scontrol does not show that."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass

from slurm_fraction.core.errors import FractionError
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.jobs import submit_check
from slurm_fraction.slurm.jobs.queue import QueuedJob

_REPLY = re.compile(r"refused at ([0-9]{1,11}): slurm-fraction: (.+)")


@dataclass(frozen=True)
class RefusedUpdate:
    #: In Unix seconds.
    time: int
    reason: str


def latest(slurm: SlurmClient, job: QueuedJob) -> RefusedUpdate | None:
    """The caller's last update of the job, if it was refused lately and scontrol did not show the reason."""
    with contextlib.suppress(FractionError):
        if job.uses_gpus and slurm.version() < releases.UPDATE_SHOWS_REFUSAL:
            reply = submit_check.refusal(slurm, ["--time=1", f"--comment=sf1_refused_{job.id}"])
            if reply and (match := _REPLY.match(reply.cause)):
                return RefusedUpdate(int(match[1]), match[2])
    return None
