"""Finding out whose a process on a GPU is, from facts that no user can change."""

from __future__ import annotations

import os
from dataclasses import dataclass

from slurm_fraction.core.processes import Process
from slurm_fraction.node.mps.supervisor import Supervisor
from slurm_fraction.node.state.entry import LedgerEntry
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.nvidia.daemon import SERVER
from slurm_fraction.slurm.local.steps import Steps


@dataclass(frozen=True)
class Owner:
    process: Process
    job: LedgerEntry | None
    #: The process is an MPS server, the job's own or a shared one. Only its SM use is the job's.
    is_server: bool = False
    #: The job that the kernel shows the process in, which may be one that the agent does not measure.
    job_id: int | None = None
    #: The process is in no job, but may be the work of one.
    is_doubtful: bool = False

    @property
    def fraction(self) -> LedgerEntry | None:
        """The job whose limits the process falls under."""
        return self.job if self.job and not self.job.is_whole and not self.is_server else None


def identify(
    process: Process, jobs: list[LedgerEntry], steps: Steps, ledger: Ledger, mps: Supervisor
) -> Owner:
    """`jobs` are those on the process's GPU."""
    started = process.start_time()
    # A requeued job's next run has the same id.
    whole = [job for job in jobs if job.is_whole and started <= (job.ended_at or started)]
    if (job_id := steps.job_of(process)) is not None:
        job = next((job for job in whole if job.id == job_id), None) or ledger.get(job_id)
        return Owner(process, job, job_id=job_id)
    for job in jobs:
        if mps.serves_only(job, process):
            return Owner(process, job, is_server=True)
    uid = process.real_uid()
    if not process.alive():
        return Owner(process, None, is_doubtful=True)  # What was read of it proves nothing.
    is_server = uid == os.getuid() and process.name == SERVER[:15]
    # A server of ours that spans GPUs may start on one that has just been given to a whole-GPU job.
    may_be_ours = is_server and any(ledger.servers_on(uuid) for job in whole for uuid in job.uuids)
    # All else that runs on a whole GPU is its job's, even a container that a daemon starts as another user.
    if len(jobs) == len(whole) == 1 and whole[0].admitted_at <= started and not may_be_ours:
        return Owner(process, whole[0])
    if is_server:
        return Owner(process, None, is_server=True)
    # Without cgroups a process can leave its job's tree, but it cannot leave its user.
    candidates = [job for job in jobs if job.uid == uid != os.getuid() and not job.is_whole]
    # slurmctld's clock may be ahead of this node's, and a job whose ledger entry was lost is admitted again.
    if len(candidates) == 1 and min(candidates[0].run.start_time, candidates[0].admitted_at) <= started:
        return Owner(process, candidates[0])
    return Owner(process, None, is_doubtful=bool(candidates or whole))
