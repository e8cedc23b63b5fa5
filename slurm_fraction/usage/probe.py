"""A tiny CUDA client, to see from inside a process which limits hold."""

from __future__ import annotations

import time
from collections.abc import Callable

from slurm_fraction.nvidia.cuda import Cuda, DeviceInfo

_POLL_SECONDS = 0.1


def devices() -> list[DeviceInfo]:
    cuda = Cuda()
    found = []
    for ordinal in range(cuda.device_count()):
        context = cuda.open(ordinal)
        found.append(context.info())
        context.close()
    return found


def hold(
    mib: int, *, ordinal: int | None, seconds: float, busy: bool, on_hold: Callable[[list[DeviceInfo]], None]
) -> None:
    """Hold memory on one GPU, or with None on each. Raises `CudaError` as soon as it is refused or lost."""
    cuda = Cuda()
    contexts = [cuda.open(each) for each in (range(cuda.device_count()) if ordinal is None else [ordinal])]
    for context in contexts:
        context.allocate(mib)
    on_hold([context.info() for context in contexts])
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        if busy:
            for context in contexts:
                context.launch()
        else:
            time.sleep(min(left, _POLL_SECONDS))
        for context in contexts:
            context.synchronize()
    for context in contexts:
        context.close()
