"""The time, and each way in which one of the agent's threads waits.

Every part takes them from one `Clock`, so that a test can run a job's life in an order of its own choosing.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from slurm_fraction.core.waiting import wait_until


class Lock(Protocol):
    def acquire(self, blocking: bool = ..., timeout: float = ...) -> bool: ...

    def release(self) -> None: ...


class Clock:
    def now(self) -> float:
        """Return Unix time, which an admin can set back."""
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def wait(self, event: threading.Event, timeout: float | None = None) -> bool:
        return event.wait(timeout)

    def acquire(self, lock: Lock, timeout: float | None = None) -> bool:
        return lock.acquire(timeout=-1 if timeout is None else timeout)

    def wait_until(self, condition: Callable[[], object], timeout: float) -> bool:
        return wait_until(condition, timeout, self.monotonic, self.sleep)

    @contextlib.contextmanager
    def holding(self, lock: Lock) -> Iterator[None]:
        """Hold a lock under which a thread may itself wait."""
        self.acquire(lock)
        try:
            yield
        finally:
            lock.release()
