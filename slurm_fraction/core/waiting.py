"""Waiting for something that gives no signal."""

from __future__ import annotations

import time
from collections.abc import Callable


def wait_until(
    condition: Callable[[], object],
    timeout: float,
    monotonic: Callable[[], float] = time.monotonic,
    sleep: Callable[[float], None] = time.sleep,
) -> bool:
    """Poll, often at first and then less so. Return whether the condition came true in time."""
    deadline = monotonic() + timeout
    pause = 0.002
    while not condition():
        if monotonic() >= deadline:
            return False
        sleep(pause)
        pause = min(pause * 1.3, 0.1)
    return True
