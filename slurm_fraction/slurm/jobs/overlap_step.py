"""Running a short command inside a job, in an overlapping step that takes no resources from its tasks."""

from __future__ import annotations

import os
from collections.abc import Sequence

from slurm_fraction.core import commands
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.jobs.queue import QueuedJob

#: Only these variables are passed on, since the job's owner can read the step's environment.
_PASSED_ON = ("PATH", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_SACK_SOCKET")
_STEP = (
    *("--overlap", "--gres=none", "--mem=0", "--cpus-per-task=1", "--ntasks-per-node=1"),
    *("--mpi=none", "--input=none", "--chdir=/", "--job-name=slurm-fraction-why", "--quiet"),
    # The time limit ends the step even if srun is killed.
    *("--immediate=5", "--time=1"),
)


def may_run(job: QueuedJob) -> bool:
    return os.getuid() in (0, job.uid)


def run(slurm: SlurmClient, job: QueuedJob, nodes: int, argv: Sequence[str], timeout: float) -> str:
    """Run `argv` on `nodes` of the job's nodes and return its output. Root runs it as the job's owner."""
    names = list(_PASSED_ON)
    if os.getuid() == job.uid:
        names.append("SLURM_JWT")
    env = {name: value for name, value in slurm.environment().items() if name in names}
    leader, _, component = job.address.partition("+")
    which = [f"--jobid={leader}", f"--het-group={component}"] if component else [f"--jobid={job.id}"]
    srun = [slurm.program("srun"), *which, f"--nodes={nodes}", f"--ntasks={nodes}", *_STEP]
    return commands.run([*commands.as_user(job.uid, job.gid), *srun, *argv], timeout=timeout, env=env).stdout
