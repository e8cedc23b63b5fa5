"""Writing to a disk that may stall, without stalling the caller."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from pathlib import Path

from slurm_fraction.core.errors import FractionError

_TIMEOUT = 10.0


class DiskStalled(FractionError):
    """A write has not ended in time. If it had begun, it may still land."""


class Disk:
    """Runs writes to one place in order, on a thread that may hang in any of them."""

    def __init__(self, place: Path) -> None:
        self._stalled = f"a write to {place} has not ended in {_TIMEOUT:g} s"
        #: When the write that is under way began.
        self._began: float | None = None
        self._writes: queue.SimpleQueue[tuple[Callable[[], object], futures.Future[None]]] = (
            queue.SimpleQueue()
        )
        # Not an executor, whose threads would keep the agent from exiting.
        threading.Thread(target=self._work, name=f"write {place.name}", daemon=True).start()

    def _work(self) -> None:
        while True:
            write, outcome = self._writes.get()
            if outcome.set_running_or_notify_cancel():
                self._began = time.monotonic()
                try:
                    write()
                except Exception as error:
                    outcome.set_exception(error)
                else:
                    outcome.set_result(None)
                self._began = None

    def stall(self) -> str | None:
        began = self._began
        return self._stalled if began and time.monotonic() - began >= _TIMEOUT else None

    def start(self, write: Callable[[], object]) -> futures.Future[None]:
        outcome: futures.Future[None] = futures.Future()
        self._writes.put((write, outcome))
        return outcome

    def finish(self, write: Callable[[], object]) -> None:
        """Wait for this write and all earlier ones. Raises what it raises, or `DiskStalled`."""
        if self.stall():
            raise DiskStalled(self._stalled)
        outcome = self.start(write)
        if not futures.wait([outcome], _TIMEOUT).done:
            outcome.cancel()
            raise DiskStalled(self._stalled)
        outcome.result()
