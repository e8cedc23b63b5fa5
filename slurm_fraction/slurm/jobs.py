"""Asking slurmctld about one job, and acting on it."""

from __future__ import annotations

import re
import shlex
from typing import Protocol

from slurm_fraction.core import commands
from slurm_fraction.core.commands import CommandError
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.lookup import Job, Lookup, OnNode, UnreadableJob

__all__ = ["CommandController", "Controller", "Job", "OnNode", "UnreadableJob", "connect"]

#: Earlier, an `srun` exits 0 if its job is cancelled while its launch waits for the prolog.
_CANCEL_FAILS_SRUN = (26, 5, 2)
#: Time enough for a launch that was waiting for the prolog to reach the TaskProlog.
_LAUNCH_SECONDS = 2


class Controller(Protocol):
    """slurmctld. Every call has a time limit, and raises `FractionError` on failure."""

    def job(self, job_id: int, told: OnNode | None = None) -> Job | None:
        """Look a job up by its raw id. None if slurmctld does not know it."""

    def requeue(self, address: str) -> None:
        """Refused for a job that is not a batch job or has `--no-requeue`. One that has ended is left."""

    def cancel(self, address: str) -> None: ...

    def cancel_unstarted(self, address: str) -> None:
        """Cancel a job whose tasks the TaskProlog will stop, in a way that makes its `srun` fail."""

    def notify(self, job_id: int, message: str, timeout: float = 20) -> None:
        """Put a line on the job's standard error."""


class CommandController:
    """slurmctld through Slurm's commands."""

    def __init__(self, client: SlurmClient) -> None:
        self._client = client
        self._lookup = Lookup(client)

    def job(self, job_id: int, told: OnNode | None = None) -> Job | None:
        return self._lookup.job(job_id, told)

    def requeue(self, address: str) -> None:
        # Without the word, a job that has ended meanwhile would be run again.
        self._client.run("scontrol", "requeue", "Incomplete", address)

    def cancel(self, address: str) -> None:
        self._client.run("scancel", address)

    def cancel_unstarted(self, address: str) -> None:
        if not self._srun_would_succeed(address):
            self.cancel(address)
            return
        # In a session of its own, since slurmd kills what a prolog leaves behind.
        later = f"sleep {_LAUNCH_SECONDS}; exec {shlex.join([self._client.program('scancel'), address])}"
        script = 'exec setsid --fork sh -c "$0" </dev/null >/dev/null 2>&1'
        commands.run(["sh", "-c", script, later], timeout=20, env=self._client.environment())

    def _srun_would_succeed(self, address: str) -> bool:
        try:
            is_batch = (
                self._client.run("squeue", "--local", "-h", "-j", address, "-O", "BatchFlag").strip() == "1"
            )
            settings = self._client.run("scontrol", "show", "config")
        except CommandError:
            return True
        version = re.search(r"(?m)^SLURM_VERSION *= (\d+)\.(\d+)\.(\d+)", settings)
        mended = version and tuple(map(int, version.groups())) >= _CANCEL_FAILS_SRUN
        return not is_batch and not mended and bool(re.search(r"(?m)^PrologFlags *=.*NoHold", settings))

    def notify(self, job_id: int, message: str, timeout: float = 20) -> None:
        self._client.run("scontrol", "notify", str(job_id), message, timeout=timeout)


def connect(client: SlurmClient) -> Controller:
    """The best way to slurmctld that this machine has."""
    from slurm_fraction.slurm import pyslurm_jobs  # It builds on this module.

    return pyslurm_jobs.connect(client) or CommandController(client)
