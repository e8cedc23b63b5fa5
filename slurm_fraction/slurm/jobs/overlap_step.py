"""Running a short command beside a job's tasks, in a step that keeps nothing from them."""

from __future__ import annotations

import os
from collections.abc import Sequence

from slurm_fraction.core import commands
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.jobs.queue import QueuedJob

#: The step gets srun's environment, and the job's owner can read it.
_PASSED_ON = ("PATH", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_SACK_SOCKET")
_STEP = (
    *(
        "--overlap",
        "--gres=none",
        "--mem=0",
        "--cpus-per-task=1",
        "--ntasks-per-node=1",
    ),
    *("--mpi=none", "--input=none", "--chdir=/", "--job-name=slurm-fraction-why", "--quiet"),
    # Should srun be killed, its step still ends.
    *("--immediate=5", "--time=1"),
)


def may_run(job: QueuedJob) -> bool:
    return os.getuid() in (0, job.uid)


def run(slurm: SlurmClient, job: QueuedJob, nodes: int, argv: Sequence[str], timeout: float) -> str:
    """What `argv` prints on so many of the job's nodes. Root becomes the job's owner for it."""
    is_owner = os.getuid() == job.uid
    names = (*_PASSED_ON, *["SLURM_JWT"] * is_owner)
    env = {name: value for name, value in slurm.environment().items() if name in names}
    leader, _, component = job.address.partition("+")
    which = [f"--jobid={leader}", f"--het-group={component}"] if component else [f"--jobid={job.id}"]
    srun = [slurm.program("srun"), *which, f"--nodes={nodes}", f"--ntasks={nodes}", *_STEP]
    return commands.run([*commands.as_user(job.uid, job.gid), *srun, *argv], timeout=timeout, env=env).stdout
