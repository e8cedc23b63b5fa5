"""Whether a job's output tells of GPU memory that it was refused. Neither MPS nor a cap counts refusals."""

from __future__ import annotations

import re

from slurm_fraction.core import commands
from slurm_fraction.node.entry import LedgerEntry

# The words of CUDA's driver, runtime and libraries, PyTorch, CuPy, JAX and TensorFlow.
_REFUSAL = re.compile(
    r"(?i:cuda.{0,60}out.?of.?memory)|cudaErrorMemoryAllocation|RESOURCE_EXHAUSTED: Out of memory"
)
# These take the rest of the word or line, so that no character is looked at twice.
_LIBRARY_STATUS = re.compile(r"CU(?:BLAS|DNN)_STATUS_(\w*)")
_TENSORFLOW = re.compile(r"OOM when allocating tensor(.*)")

_END_BYTES = 256 << 10
_READ_ENDS = f'for file; do [ ! -f "$file" ] || tail -c {_END_BYTES} -- "$file"; done'
#: The epilog waits for this, and a home directory's server may be down.
_TIMEOUT = 5


def is_refusal(text: str) -> bool:
    return (
        bool(_REFUSAL.search(text))
        or any("_FAILED" in status.partition("ALLOC")[2] for status in _LIBRARY_STATUS.findall(text))
        or any("GPU" in rest for rest in _TENSORFLOW.findall(text))
    )


def _ends(job: LedgerEntry) -> str:
    """The paths are the owner's choice, so a process with the owner's rights opens them.

    The owner can stop that process or take it over, so processes of ours limit its time and its output.
    """
    reader = [*commands.as_user(job.uid, job.gid), "sh", "-c", _READ_ENDS, "sh", *job.output]
    pipeline = f'"$@" 2>/dev/null | head -c {_END_BYTES * len(job.output)}'
    argv = ["timeout", "--signal=KILL", str(_TIMEOUT), "sh", "-c", pipeline, "sh", *reader]
    return commands.run(argv, timeout=_TIMEOUT + 1, env={"PATH": "/usr/bin:/bin"}, check=False).stdout


def tells_of_refusal(job: LedgerEntry) -> bool:
    try:
        return bool(job.output) and is_refusal(_ends(job))
    except commands.CommandError:
        return False
