"""Writing to a disk that may stall, without stalling the caller."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from slurm_fraction.core.errors import FractionError
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.runtime.inbox import Inbox

_TIMEOUT = 10.0


class DiskStalled(FractionError):
    """A write has not ended in time. If it had begun, it may still land."""


class Disk:
    """Runs the writes to one place in order, on a thread that may hang in any of them."""

    def __init__(self, place: Path, background: Background) -> None:
        self._clock = background.clock
        self._stalled = f"a write to {place} has not ended in {_TIMEOUT:g} s"
        #: When the write that is under way began.
        self._began: float | None = None
        self._writes: Inbox[tuple[Callable[[], object], Future[None]]] = Inbox(self._clock)
        # An executor's threads would keep the agent from exiting.
        background.spawn(f"write {place.name}", self._work)

    def _work(self) -> None:
        for write, outcome in self._writes:
            if outcome.set_running_or_notify_cancel():
                self._began = self._clock.monotonic()
                try:
                    write()
                except Exception as error:
                    outcome.set_exception(error)
                else:
                    outcome.set_result(None)
                self._began = None

    def stall(self) -> str | None:
        """Describe the stall, if a write has been under way for too long."""
        began = self._began
        return self._stalled if began and self._clock.monotonic() - began >= _TIMEOUT else None

    def start(self, write: Callable[[], object]) -> Future[None]:
        outcome: Future[None] = Future()
        self._writes.put((write, outcome))
        return outcome

    def finish(self, write: Callable[[], object], timeout: float = _TIMEOUT) -> None:
        """Wait for this write and all earlier ones. Raises what the write raises, or `DiskStalled`."""
        if self.stall():
            raise DiskStalled(self._stalled)
        outcome, ended = self.start(write), threading.Event()
        outcome.add_done_callback(lambda _: ended.set())
        if not self._clock.wait(ended, timeout):
            outcome.cancel()
            raise DiskStalled(self._stalled)
        outcome.result()
