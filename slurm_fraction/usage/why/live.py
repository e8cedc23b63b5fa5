"""Asking the agents of a running job's nodes from a login node, through a step of that job."""

from __future__ import annotations

import contextlib
import json
import sys

from slurm_fraction.core.commands import CommandError, CommandTimeout
from slurm_fraction.core.config import Paths
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.stored import rebuild
from slurm_fraction.slurm import beside
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.queue import QueuedJob
from slurm_fraction.usage.why.answer import LiveUse

MOST_NODES = 16
_TIMEOUT = 15

# The step's memory counts as the job's, so it loads nothing of ours. slurmstepd would split a long line.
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
# A step that failed would change the job's DerivedExitCode.
_WITH_ANY_PYTHON = (
    'for python in "$0" /usr/bin/python3 python3; do command -v "$python" >/dev/null && break; done; '
    '"$python" -IS -c "$@"; exit 0'
)


def look(slurm: SlurmClient, paths: Paths, job: QueuedJob) -> list[LiveUse]:
    """Raises `FractionError`, with the end of a sentence that says why there are no figures."""
    if not beside.may_run(job):
        raise FractionError("only its owner and root may ask its node")
    socket = str(paths.on_node("%n").socket)
    argv = ["/bin/sh", "-c", _WITH_ANY_PYTHON, sys.executable, _ASK, str(job.id), socket]
    try:
        printed = beside.run(slurm, job, min(job.nodes, MOST_NODES), argv, _TIMEOUT)
    except CommandTimeout:
        raise FractionError(f"its node gave no answer in {_TIMEOUT} s") from None
    except CommandError as error:
        said = error.output.rpartition("\n")[2][:200] or "srun cannot be run"
        raise FractionError(f"no step could be started in it ({said})") from None
    if found := uses_in(printed):
        return found
    raise FractionError("its node's agent does not answer, or has yet to admit it")


def uses_in(printed: str) -> list[LiveUse]:
    """A site's TaskProlog may print lines too, and root must not rely on a process of the job's owner."""
    found = []
    for line in printed.splitlines():
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            use = rebuild(LiveUse, {"neighbours_sm_pct": None, **json.loads(line)})
            measured = [use.used_mib, use.peak_mib, use.sm_pct, use.neighbours_sm_pct]
            measured += [use.higher_weight, use.refusals]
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
