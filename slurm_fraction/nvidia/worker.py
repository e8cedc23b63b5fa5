"""A CUDA process that does as it is told, one JSON line at a time. Its arguments are [UID GID]."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import sys
import threading
from dataclasses import asdict

from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.nvidia.cuda import Context, Cuda, CudaError

_PR_SET_DUMPABLE = 4


def _keep_busy(context: Context) -> None:
    with contextlib.suppress(CudaError):
        while True:
            context.launch()
            context.synchronize()


def _serve() -> None:
    # The first order comes once the process is in its cgroup: memory taken earlier would not be charged.
    context = None
    for line in sys.stdin:
        order, *arguments = json.loads(line)
        try:
            context = context or Cuda().open(0)
            if order == "allocate":
                context.allocate(*arguments)
            elif order == "work":
                context.launch()
                threading.Thread(target=_keep_busy, args=(context,), daemon=True).start()
            elif order == "launch":
                context.launch(*arguments)
            elif order == "fault":
                context.fault()
            elif order == "check":
                context.synchronize()
            reply = asdict(context.info()) if order == "info" else {}
        except FractionError as error:
            reply = {"error": describe(error), "code": error.code if isinstance(error, CudaError) else None}
        print(json.dumps(reply), flush=True)


def main() -> None:
    if len(sys.argv) > 1:
        # Only now, with everything imported: the user may be unable to read this installation.
        os.setgroups([])
        os.setgid(int(sys.argv[2]))
        os.setuid(int(sys.argv[1]))
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)
    _serve()
