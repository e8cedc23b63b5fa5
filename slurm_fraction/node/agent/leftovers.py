"""Finding the jobs that may have ended or failed unnoticed, and having each reconciled with Slurm."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from slurm_fraction.node.agent.arrivals import Arrivals
from slurm_fraction.node.agent.fractions import Fractions
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.state.claims import Claims
from slurm_fraction.node.state.jobdir import REFUSED, RELEASED, JobDir, JobDirs
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.slurm.local.steps import jobs_with_steps

#: The hook that has written a refusal gets this long to act on it itself.
_REFUSAL_GRACE = 10.0


@dataclass
class Leftovers:
    fractions: Fractions
    arrivals: Arrivals
    ledger: Ledger
    directories: JobDirs
    claims: Claims
    clock: Clock

    def __post_init__(self) -> None:
        #: For how many rounds each job has had no step here.
        self._stepless_rounds: dict[int, int] = {}

    def find_unfinished(self) -> None:
        """Find failed clean-ups, epilogs that found no agent, and directories of jobs without an entry."""
        running = {job.id for job in self.ledger.running()}
        loose = {job.id for job in self.ledger.jobs()} - running
        for job_id in self.directories.ids():
            directory = self.directories.of(job_id)
            with contextlib.suppress(FileNotFoundError):
                if directory.has(RELEASED) or not (job_id in running or self._was_just_refused(directory)):
                    loose.add(job_id)
        for job_id in loose:
            self.fractions.reconcile_soon(job_id)
        self.directories.tidy()

    def _was_just_refused(self, directory: JobDir) -> bool:
        return directory.has(REFUSED) and self.clock.now() - directory.written_at(REFUSED) < _REFUSAL_GRACE

    def find_missed_epilogs(self) -> None:
        """Ask slurmctld only about a job that has no step here, and ever less often: it may just be idle."""
        ids = {job.id for job in self.ledger.running()}.union(self.claims.ids())
        with_steps = jobs_with_steps() if ids or self.arrivals.jobs_without_shards else set()
        self.arrivals.jobs_without_shards &= with_steps
        before = self._stepless_rounds
        self._stepless_rounds = {job_id: before.get(job_id, 0) + 1 for job_id in ids - with_steps}
        for job_id, rounds in self._stepless_rounds.items():
            if rounds in (2, 8) or rounds % 30 == 0:
                self.fractions.reconcile_soon(job_id)
