"""Asking slurmctld about one job, and acting on it."""

from __future__ import annotations

import shlex

from slurm_fraction.core import commands
from slurm_fraction.core.commands import CommandError
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.client import SlurmClient, parse_version
from slurm_fraction.slurm.jobs import requeued
from slurm_fraction.slurm.jobs.lookup import Lookup, OnNode, SlurmJob
from slurm_fraction.slurm.rows import squeue

#: Time enough for a launch that was waiting for the prolog to reach the TaskProlog.
_LAUNCH_SECONDS = 2


class Controller:
    """The way to slurmctld. Every call has a time limit, and raises `FractionError` on failure."""

    def __init__(self, client: SlurmClient) -> None:
        self.client = client
        self._lookup = Lookup(client)

    def job(self, job_id: int, told: OnNode | None = None) -> SlurmJob | None:
        """Look a job up by its raw id. None if slurmctld does not know it."""
        return self._lookup.job(job_id, told)

    def owner(self, job_id: int) -> dict[str, str]:
        """Return the job's `user` and `account`."""
        options = ("--noheader", "--all", "--states=all", f"--jobs={job_id}", "--format=%u %a")
        user, _, account = self.client.run("squeue", *options, timeout=2).partition("\n")[0].partition(" ")
        return {"user": user, "account": account.replace("(null)", "")[:100]}

    def requeue(self, address: str, *, if_incomplete: bool = True) -> None:
        """Slurm refuses this for a job that is not a batch job or has `--no-requeue`.

        Without `if_incomplete`, a job that has ended is run again too.
        """
        self.client.run("scontrol", "requeue", *(["Incomplete"] if if_incomplete else []), address)

    def note_refusal(self, refused: SlurmJob, node: str, reason: str) -> None:
        """Put the reason into the comment of a job that is back in the queue, where `why` finds it."""
        job = requeued.find(self.client, refused.id)
        if job and job.restart_count > refused.restart_count:
            requeued.leave_note(self.client, job, f"not started on {node}: {reason}")

    def cancel(self, address: str) -> None:
        self.client.run("scancel", address)

    def cancel_unstarted(self, address: str) -> None:
        """Cancel a job whose tasks the TaskProlog will stop, in a way that makes its `srun` fail."""
        if not self._srun_would_succeed(address):
            self.cancel(address)
            return
        # The scancel runs in a session of its own, since slurmd kills what a prolog leaves behind.
        later = f"sleep {_LAUNCH_SECONDS}; exec {shlex.join([self.client.program('scancel'), address])}"
        script = 'exec setsid --fork sh -c "$0" </dev/null >/dev/null 2>&1'
        commands.run(["sh", "-c", script, later], timeout=20, env=self.client.environment())

    def _srun_would_succeed(self, address: str) -> bool:
        try:
            is_batch = squeue(self.client, ["BatchFlag"], f"--jobs={address}") == [{"BatchFlag": "1"}]
            settings = self.client.settings()
        except CommandError:
            return True
        mended = parse_version(settings["slurm_version"]) >= releases.CANCEL_FAILS_SRUN
        return not is_batch and not mended and "NoHold" in settings.get("prologflags", "")

    def tell_job_submit(self, words: str, reply: str) -> None:
        """Pass words to our plugin in a test submission, which it refuses with `reply`. No job is made."""
        options = ("--test-only", "--chdir=/", "--time=1", f"--comment={words}")
        try:
            self.client.run("sbatch", *options, "--wrap=true")
        except CommandError as error:
            if reply not in error.output:
                raise

    def notify(self, job_id: int, message: str, timeout: float = 20) -> None:
        """Put a line on the job's standard error."""
        self.client.run("scontrol", "notify", str(job_id), message, timeout=timeout)
