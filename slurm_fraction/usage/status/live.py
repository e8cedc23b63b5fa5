"""Asking the agents of a running job's nodes from a login node, through a step of that job."""

from __future__ import annotations

import contextlib
import json
import sys
from dataclasses import dataclass

from slurm_fraction.core.commands import CommandError, CommandTimeout
from slurm_fraction.core.config import Paths
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.stored import rebuild
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.jobs import overlap_step
from slurm_fraction.slurm.jobs.queue import QueuedJob
from slurm_fraction.text.terminal import duration
from slurm_fraction.usage.status.waiting import moment

MOST_NODES = 16
_TIMEOUT = 15

# This script runs in the step. It imports nothing of ours, since the step's memory counts as the job's. It
# prints a line for each GPU, since slurmstepd would split one long line.
_ASK = """
import json, os, socket, sys
path = sys.argv[2].replace("%n", os.environ["SLURMD_NODENAME"])
link = socket.socket(socket.AF_UNIX)
link.settimeout(4)
link.connect(os.environ.get("SLURM_FRACTION_SOCKET", path))
link.sendall(b'{"op": "view"}\\n')
view = json.loads(link.makefile("rb").readline())["view"]
for fraction in view["fractions"]:
    if fraction["job_id"] == int(sys.argv[1]):
        print(json.dumps(dict(fraction, node=view["node"])), flush=True)
"""
# The step always exits 0, since a step that failed would change the job's DerivedExitCode.
_WITH_ANY_PYTHON = (
    'for python in "$0" /usr/bin/python3 python3; do command -v "$python" >/dev/null && break; done; '
    '"$python" -IS -c "$@"; exit 0'
)


@dataclass(frozen=True)
class LiveUse:
    """A running job's use of one GPU. None means not measured."""

    node: str
    gpu_uuid: str
    mode: str
    req_mib: int
    limit_mib: int
    used_mib: int | None
    peak_mib: int | None
    sm_pct: int | None
    #: The SM use of all other jobs on the GPU together.
    neighbours_sm_pct: int | None
    #: About how many times as long its work takes as alone: in the last seconds, and since its start.
    slowdown: float | None = None
    slowdown_so_far: float | None = None
    #: The highest `gpu_weight`, where weights work on this GPU and the job has a lower one.
    higher_weight: int | None = None
    #: How many refusals of GPU memory the driver has logged for the job on this node so far.
    refusals: int | None = None
    #: If the idle guard has warned the job: for how many seconds it has been idle, and how many it has left.
    idle_s: int | None = None
    cancel_in_s: int | None = None


#: Slurm starts no step in a suspended job, so its node cannot be asked.
IDLE_WHILE_SUSPENDED = (
    "If the idle guard has warned it, as its output would show, that warning still stands. "
    "Its idle time is paused while it is suspended."
)


def idle_warning(idle_s: int | None, cancel_in_s: int | None, now: float) -> str | None:
    if idle_s is None:
        return None
    warned = f"The idle guard has warned it: it has done no work on its GPU for {duration(idle_s)}."
    if cancel_in_s is None:
        return f"{warned} It is not due to be cancelled."
    when = f"in about {duration(cancel_in_s)}, at {moment(now + cancel_in_s)}"
    return f"{warned} Unless it resumes, it is cancelled {when}."


def look(slurm: SlurmClient, paths: Paths, job: QueuedJob) -> list[LiveUse]:
    """Ask the job's nodes for its use.

    A `FractionError` has the end of a sentence that says why that failed.
    """
    if not overlap_step.may_run(job):
        raise FractionError("only its owner and root may ask its node")
    socket = str(paths.on_node("%n").socket)
    argv = ["/bin/sh", "-c", _WITH_ANY_PYTHON, sys.executable, _ASK, str(job.id), socket]
    try:
        printed = overlap_step.run(slurm, job, min(job.nodes, MOST_NODES), argv, _TIMEOUT)
    except CommandTimeout:
        raise FractionError(f"its node gave no answer in {_TIMEOUT} s") from None
    except CommandError as error:
        said = error.output.rpartition("\n")[2][:200] or "srun cannot be run"
        raise FractionError(f"no step could be started in it ({said})") from None
    if found := uses_in(printed):
        return found
    raise FractionError("its node's agent does not answer, or has yet to admit it")


def uses_in(printed: str) -> list[LiveUse]:
    """Read the step's output, and drop every line that is not a plausible use.

    A site's TaskProlog may print lines too, and root must not trust a process of the job's owner.
    """
    found = []
    for line in printed.splitlines():
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            use = rebuild(LiveUse, {"neighbours_sm_pct": None, **json.loads(line)})
            measured = [use.used_mib, use.peak_mib, use.sm_pct, use.neighbours_sm_pct]
            measured += [use.higher_weight, use.refusals, use.idle_s, use.cancel_in_s]
            factors = [factor for factor in (use.slowdown, use.slowdown_so_far) if factor is not None]
            numbers = [use.req_mib, use.limit_mib, *(value for value in measured if value is not None)]
            if (
                all(isinstance(text, str) and len(text) < 256 for text in (use.node, use.gpu_uuid, use.mode))
                and all(isinstance(number, int) and 0 <= number < 1 << 32 for number in numbers)
                and all(1 <= factor < 1e6 for factor in factors)
                and use.limit_mib
            ):
                found.append(use)
    return sorted(found, key=lambda use: (use.node, use.gpu_uuid))
