"""Telling a running job something on its standard error, without waiting for slurmctld."""

from __future__ import annotations

import threading
from dataclasses import dataclass

from slurm_fraction.node.runtime.background import Background
from slurm_fraction.slurm.jobs.controller import Controller

#: slurmctld passes a notice on in the background, and drops it if the job has ended by then.
NOTICE_DELAY = 0.25


@dataclass
class Notices:
    slurm: Controller
    background: Background

    def send(self, job_id: int, subject: str, message: str) -> threading.Event:
        """A job gets one notice on a subject at a time. The event marks that slurmctld has answered."""
        return self.background.start(
            f"job {job_id}: tell it of {subject}",
            lambda: self.slurm.notify(job_id, f"slurm-fraction: {message}"),
        )
