"""Each way in which a job becomes known to the agent: its prolog, a task that checks in, or a GPU process."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.processes import Process
from slurm_fraction.node.admit.separation import Separation
from slurm_fraction.node.agent.fractions import Arrival, Fractions
from slurm_fraction.node.agent.whole_jobs import WholeJobs
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.state.claims import Claims
from slurm_fraction.node.state.jobdir import UNDECIDED, JobDirs
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.slurm.jobs.lookup import SlurmJob
from slurm_fraction.slurm.local.steps import Steps


@dataclass
class Arrivals:
    node: str
    fractions: Fractions
    whole_jobs: WholeJobs
    separation: Separation
    ledger: Ledger
    directories: JobDirs
    claims: Claims
    steps: Steps
    background: Background

    def __post_init__(self) -> None:
        #: The running jobs with neither shards nor a claim, so that slurmctld is asked about each only once.
        self.jobs_without_shards: set[int] = set()

    def admit(self, job_id: int, uid: int, gpus: str = "", *, may_be_running: bool = False) -> bool:
        """Answer the prolog of any job with a GPU. Return whether Slurm confirms that it has no shards here.

        A job that cannot start is requeued or cancelled, so that its prolog need not fail.
        """
        running = self.fractions.reconcile(job_id, Arrival(uid, gpus))
        if not running or self.node in running.job.shards:
            return False
        self.claims.note_arrival(running.job)
        if not self.claims.has(job_id):
            self.jobs_without_shards.add(job_id)
        if self.node in running.job.whole_gpus and self._make_way_for(running.job):
            # A prolog that has given up on a frozen agent has made the claim, and let the job start.
            self.whole_jobs.observe(
                running.job, from_its_start=not (may_be_running or running.had_claim_before_lookup)
            )
        return True

    def _make_way_for(self, whole: SlurmJob) -> bool:
        """Return whether the job has its GPUs to itself. If it has not, it has been refused."""
        # A job whose epilog was missed still has its claim.
        for job_id in self.claims.on(*whole.whole_gpus[self.node]) - {whole.id}:
            self.fractions.reconcile_soon(job_id)
        self.separation.wait_for_trials(whole)
        self.fractions.reconcile_and_wait(self.separation.in_the_way(self.ledger.jobs(), whole))
        return self.separation.wait_or_reject(whole, self.ledger.running)

    def check_in(self, pid: int, uid: int, restarts: str) -> int:
        """Return the job that a task is in, and admit that job if no prolog has.

        Slurm skips the prolog of a requeued job that starts again on the same node within two minutes,
        and gives every component of a heterogeneous job the first one's id.
        `restarts` is the task's SLURM_RESTART_COUNT. It is the user's word, so it only prompts a look-up.
        """
        job_id = self._job_of(pid, uid)
        if restarts:
            self._replace_earlier_run(job_id, uid, restarts)
        if not self._ensure_admitted(job_id, uid):
            raise FractionError(f"slurmctld does not confirm that job {job_id} is running")
        return job_id

    def _replace_earlier_run(self, job_id: int, uid: int, restarts: str) -> None:
        """What the node has of the job may be of an earlier run, whose epilog was missed."""
        job, claimed_run = self.ledger.get(job_id), self.claims.run_of(job_id)
        if job and restarts != str(job.run.restart_count):
            self.fractions.reconcile(job_id)
        elif claimed_run is not None and not (
            restarts == str(claimed_run) and self.claims.has_arrived(job_id, uid, claimed_run)
        ):
            self.admit(job_id, uid, may_be_running=True)

    def failing(self, pid: int, uid: int, status: int) -> bool:
        """Take a job's own word that it is about to exit with `status`. Return whether it is requeued."""
        job = self.ledger.get(self._job_of(pid, uid))
        return job is not None and job.uid == uid and self.fractions.retry(job, status)

    def _job_of(self, pid: int, uid: int) -> int:
        process = Process.find(pid)
        job_id = self.steps.job_of(process) if process and process.real_uid() == uid else None
        if job_id is None:
            raise FractionError("this process is in no job")
        return job_id

    def _ensure_admitted(self, job_id: int, uid: int) -> bool:
        """Return whether the job either has no fraction, or has a directory for its tasks to read."""
        directory = self.directories.of(job_id)
        is_decided = directory.is_current() and not directory.has(UNDECIDED)
        if is_decided or job_id in self.jobs_without_shards or self.claims.has(job_id):
            return True
        return self.admit(job_id, uid, may_be_running=True) or directory.is_current()

    def notice(self, pids: Iterable[int]) -> None:
        """Check in processes that are on a GPU, since their TaskProlog may have been subverted."""
        for pid in pids:
            self.background.start(f"find the job of process {pid}", functools.partial(self._notice, pid))

    def _notice(self, pid: int) -> None:
        process = Process.find(pid)
        job_id = self.steps.job_of(process) if process else None
        if process and job_id is not None and (uid := process.real_uid()) is not None:
            self._ensure_admitted(job_id, uid)
