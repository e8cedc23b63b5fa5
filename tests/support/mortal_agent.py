"""The real agent, killed with SIGKILL at a chosen step of its work on a job.

    python mortal_agent.py FUSE_FILE ARGUMENTS...

A step is a call from the agent's own code into anything else that it has: the ledger, a job's directory,
MPS, NVML or Slurm. While FUSE_FILE holds N, the Nth step from then on is never taken.
"""

import os
import runpy
import signal
import sys
import threading

from slurm_fraction.node.agent.arrivals import Arrivals
from slurm_fraction.node.agent.fractions import Fractions

fuse_file, *arguments = sys.argv[1:]
remaining = []


def count_steps(frame, event, argument):
    if event == "call" and remaining and is_step(frame.f_code):
        remaining[0] -= 1
        if remaining[0] <= 0:
            os.kill(os.getpid(), signal.SIGKILL)


def is_step(code):
    layers = (
        "node/state/ledger.py",
        "node/state/jobdir.py",
        "node/state/gate.py",
        "node/state/spool.py",
        "nvidia/cgroups.py",
    )
    reads = ("get", "jobs", "running", "running_on", "is_current", "has", "ids", "parts", "depth", "of")
    reads += ("running_with", "servers_on", "real_path", "pipes", "for_owner", "unallocated_mib")
    if code.co_filename.endswith(layers):
        return code.co_name not in reads and code.co_name[0] not in "_<"
    return code.co_filename.endswith(("commands.py", "nvidia/daemon.py", "nvidia/nvml.py")) and (
        code.co_name in ("run", "start", "stop", "kill", "process", "set_limit")
    )


def armed(method):
    def call(*args, **more):
        if os.path.exists(fuse_file):
            with open(fuse_file) as fuse:
                remaining[:] = [int(fuse.read())]
            os.unlink(fuse_file)
        return method(*args, **more)

    return call


def works_on_a_job(frame, event, argument):
    name = threading.current_thread().name
    sys.setprofile(count_steps if name == "request" or "cap run" in name or "resize it" in name else None)


Arrivals.admit, Arrivals.failing = armed(Arrivals.admit), armed(Arrivals.failing)
Fractions.release = armed(Fractions.release)
threading.setprofile(works_on_a_job)
sys.argv[1:] = arguments
runpy.run_module("slurm_fraction.node", run_name="__main__")
