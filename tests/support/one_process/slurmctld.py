"""A stand-in for slurmctld, with the jobs of one node."""

import os
import re
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.request import Request
from slurm_fraction.slurm.jobs.lookup import SlurmJob
from slurm_fraction.slurm.jobs.requeued import Requeued
from support.one_process.gpus import GPU_MIB, SHARD_MIB

NODE = "n1"


@dataclass(eq=False)
class Job:
    id: int
    #: A job without a request has a whole GPU.
    request: "Request | None"
    mib: int
    state: str = "PENDING"
    restart_count: int = 0
    #: When a requeued job may start again.
    eligible_at: float = 0
    runs: list = field(default_factory=list)


@dataclass(eq=False)
class Run:
    job: Job
    restart_count: int
    start_time: int
    gpu: int
    mib: int
    #: Its script has started, and has not ended.
    is_working: bool = False
    has_worked: bool = False
    had_company: bool = False
    #: The variables that the TaskProlog has given it.
    told: str = ""
    peak_mib: int = 0
    exit_status: int = 0
    #: What its script is to do next.
    orders: list = field(default_factory=list)
    #: The faults that may excuse a refusal, or a gap in what is known of it.
    troubles: set = field(default_factory=set)
    troubles_at_start: set = field(default_factory=set)
    #: How often the watchdog has killed its processes, and whether it has outlived an offence.
    stops: int = 0
    got_away: bool = False

    def __str__(self):
        return f"run {self.restart_count} of job {self.job.id}"

    @property
    def is_on(self):
        return self.job.state == "RUNNING" and self.job.restart_count == self.restart_count


class Slurmctld:
    """It stands for the agent's `Controller` and `SlurmClient`, and for the readers that take the client."""

    def __init__(self, clock):
        self._clock, self.client = clock, self
        self.jobs, self.is_down = {}, False
        #: An answer takes up to so many seconds to reach its caller.
        self.delay = 0.02

    def holding(self):
        """The runs that hold a GPU."""
        return [job.runs[-1] for job in self.jobs.values() if job.state in ("RUNNING", "COMPLETING")]

    def fits(self, job, gpu):
        others = [run for run in self.holding() if run.gpu == gpu]
        modes = {each.request and each.request.mode for each in [job, *(run.job for run in others)]}
        return len(modes) == 1 and job.mib + sum(run.mib for run in others) <= GPU_MIB

    def allocate(self, job, gpu):
        job.state = "RUNNING"
        job.runs.append(Run(job, job.restart_count, int(self._clock.now()), gpu, job.mib))
        company = [run for run in self.holding() if run.gpu == gpu]
        for run in company:
            run.had_company |= len(company) > 1
        return job.runs[-1]

    def end(self, job, requeue=False):
        job.state = "COMPLETING"
        job.restart_count += requeue

    def complete(self, job):
        is_requeued = job.restart_count > job.runs[-1].restart_count
        job.state = "PENDING" if is_requeued else "COMPLETED"
        # Slurm holds a requeued job for two minutes, but an admin can start it sooner.
        job.eligible_at = self._clock.now() + (1 if job.runs[-1].has_worked else 20)

    def _answer(self, answer):
        """What slurmctld has said may no longer be true when the caller hears it."""
        self._clock.take_time()
        if self.is_down:
            raise CommandError(["scontrol"], "exited 1", "Unable to contact slurm controller")
        found = answer()
        self._clock.take_time(self.delay)
        return found

    def job(self, job_id, told=None):
        def describe():
            job = self.jobs[job_id]
            run = job.runs[-1]
            found = SlurmJob(
                job.id, str(job.id), os.getuid(), job.state, 1, run.start_time, job.restart_count
            )
            if job.state != "RUNNING":
                return found
            if not job.request:
                return replace(found, whole_gpus={NODE: (run.gpu,)})
            return replace(found, request=job.request, shards={NODE: {run.gpu: run.mib // SHARD_MIB}})

        return self._answer(describe)

    def standing(self, client, job_id):
        def describe():
            job = self.jobs[job_id]
            status = job.runs[-1].exit_status
            return SimpleNamespace(
                state=job.state,
                restart_count=job.restart_count,
                request=str(job.mib),
                exit_status=status,
                has_just_failed=job.state == "COMPLETING" and status > 0,
                is_preempted=False,
                nice=0,
                gid=0,
            )

        return self._answer(describe)

    def requeued(self, client, job_id):
        job = self.jobs[job_id]
        waits = ("PENDING", "COMPLETING")
        return self._answer(
            lambda: Requeued(str(job_id), restart_count=job.restart_count) if job.state in waits else None
        )

    def update(self, client, requeued, *settings):
        def change():
            job, size = self.jobs[int(requeued.address)], re.search(r"(\d+)M,gpu_retry:(\d+)", str(settings))
            if size and job.state != "PENDING":
                raise CommandError(["scontrol"], "exited 1", "Job is no longer pending execution")
            if size:
                job.mib, job.request = int(size[1]), replace(job.request, retries=int(size[2]))

        self._answer(change)

    def requeue(self, address, *, if_incomplete=True):
        def change():
            job = self.jobs[int(address)]
            may_have_ended = job.state == "COMPLETING" and not if_incomplete
            if job.restart_count > job.runs[-1].restart_count or not (
                job.state == "RUNNING" or may_have_ended
            ):
                raise CommandError(["scontrol"], "exited 1", "Job is pending or has finished")
            self.end(job, requeue=True)

        self._answer(change)

    def cancel(self, address):
        def change():
            job = self.jobs[int(address)]
            job.restart_count = job.runs[-1].restart_count
            job.state = "COMPLETING" if job.state in ("RUNNING", "COMPLETING") else "COMPLETED"

        self._answer(change)

    cancel_unstarted = cancel

    def notify(self, job_id, message):
        self._answer(lambda: None)

    def note_refusal(self, refused, node, reason):
        self._answer(lambda: None)

    def settings(self):
        return self._answer(dict)

    def under(self, launcher):
        return self
