"""Whether a job's output tells of GPU memory that it was refused. Neither MPS nor a cap counts refusals."""

from __future__ import annotations

import re

from slurm_fraction.core import commands
from slurm_fraction.node.entry import LedgerEntry

#: The words of CUDA's driver, runtime and libraries, PyTorch, CuPy, JAX and TensorFlow.
_REFUSAL = re.compile(
    r"(?i:cuda.{0,60}out.?of.?memory)|cudaErrorMemoryAllocation|CU(BLAS|DNN)_STATUS_\w*ALLOC\w*_FAILED"
    r"|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor.*GPU"
)
_READ_ENDS = 'for file; do [ ! -f "$file" ] || tail -c 262144 -- "$file"; done'
#: The epilog waits for this, and a home directory's server may be down.
_TIMEOUT = 5.0


def tells_of_refusal(job: LedgerEntry) -> bool:
    """The paths are the owner's choice, so a process with the owner's rights opens them."""
    if not job.output:
        return False
    argv = [*commands.as_user(job.uid, job.gid), "sh", "-c", _READ_ENDS, "sh", *job.output]
    try:
        ends = commands.run(argv, timeout=_TIMEOUT, env={"PATH": "/usr/bin:/bin"}, check=False).stdout
    except commands.CommandError:
        return False
    return bool(_REFUSAL.search(ends))
