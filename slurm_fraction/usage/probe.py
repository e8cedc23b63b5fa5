"""A tiny CUDA client, to see from inside a process which limits hold and how fast it gets on."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterator

from slurm_fraction.nvidia.cuda import Cuda, DeviceInfo

_POLL_SECONDS = 0.1
#: The shortest and the longest step of `work`. Jobs whose steps were all alike would keep their distance for
#: ever, and so collide always or never.
_STEP_SECONDS = (0.1, 0.3)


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


def steps(seconds: float, sm_pct: int, chance: random.Random) -> Iterator[tuple[float, float]]:
    """The seconds of each kernel and of the pause after it, which add up to `seconds`."""
    while seconds > 0:
        step = min(seconds, chance.uniform(*_STEP_SECONDS))
        seconds -= step
        yield step * sm_pct / 100, step * (100 - sm_pct) / 100


def work(mib: int, *, ordinal: int, seconds: float, sm_pct: int) -> tuple[DeviceInfo, float]:
    """Do work that takes `seconds` alone. Return the GPU, and the seconds that the work took."""
    context = Cuda().open(ordinal)
    context.allocate(mib)
    device = context.info()
    # The first launch compiles the kernel, which is no part of the work.
    context.launch(0)
    context.synchronize()
    began, overslept = time.monotonic(), 0.0
    for kernel, pause in steps(seconds, sm_pct, random.Random()):
        if kernel:
            context.launch(kernel)
        context.synchronize()
        # A busy host wakes it late, and the next pause makes up for that.
        until = time.monotonic() + pause - overslept
        time.sleep(max(0.0, pause - overslept))
        overslept = time.monotonic() - until
    took = time.monotonic() - began
    context.close()
    return device, took
