"""The GPU kit's workload on the CPU builds of its frameworks, with the same arguments.

The kernel's limit on a process's data stands in for that of MPS, so each framework's allocator is refused.
"""

import re
import resource
import runpy
import sys
from pathlib import Path

workload = runpy.run_path(str(Path(__file__).parents[2] / "gpu_kit/workload.py"))


class Limited:
    def own_limit_mib(self):
        """`fill` asks this once the framework has loaded, and before it takes any memory."""
        used_kib = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        limit = used_kib * 1024 + int(sys.argv[3]) * workload["MIB"]
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        return super().own_limit_mib()


class Torch(Limited, workload["Torch"]):
    device, side, batch = "cpu", 64, 1

    def take(self, mib):
        try:
            super().take(mib)
        except RuntimeError as error:
            if "can't allocate memory" not in str(error):
                raise
            raise self.module.cuda.OutOfMemoryError(str(error)) from None


class Jax(Limited, workload["Jax"]):
    platform = "cpu"


class Numpy(Limited, workload["Arrays"]):
    """CuPy has no CPU build, but it has NumPy's interface."""


workload["FRAMEWORKS"].update(torch=Torch, jax=Jax, numpy=Numpy)
workload["main"](*sys.argv[1:])
