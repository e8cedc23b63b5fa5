"""Work that may be slow or hang, kept off the thread that noticed it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable

from slurm_fraction.core.errors import describe, is_bug
from slurm_fraction.node.runtime.clock import Clock

log = logging.getLogger(__name__)

_RETRY_PAUSE, _LONGEST_RETRY_PAUSE = 5.0, 300.0


def retry_pause(failing_for: float) -> float:
    """Return how long to wait before asking slurmctld again, after it has failed for so many seconds."""
    return min(max(_RETRY_PAUSE, failing_for / 4), _LONGEST_RETRY_PAUSE)


class Background:
    """Starts the agent's threads. A task's name completes "cannot ..." in the log, after any "job N: "."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._lock = threading.Lock()
        self._running: dict[str, threading.Event] = {}

    def spawn(self, name: str, target: Callable[[], object]) -> None:
        """Start a thread that deals with its own errors."""
        threading.Thread(target=target, name=name, daemon=True).start()

    def start(self, name: str, task: Callable[[], object]) -> threading.Event:
        """Run a task, unless one of its name is running or has just failed. The event marks its end."""
        with self._lock:
            if name not in self._running:
                ended = threading.Event()
                self.spawn(name, lambda: self._run_alone(name, task, ended))
                self._running[name] = ended
            return self._running[name]

    def start_another(self, name: str, task: Callable[[], object]) -> None:
        """Run a task even if one of its name is running or has just failed."""
        self.spawn(name, lambda: succeeds(name, task))

    def wait_for(self, tasks: Iterable[threading.Event], timeout: float) -> None:
        """Wait until these tasks have ended, for at most `timeout` seconds in all."""
        deadline = self.clock.monotonic() + timeout
        for ended in list(tasks):
            self.clock.wait(ended, max(0.0, deadline - self.clock.monotonic()))

    def _run_alone(self, name: str, task: Callable[[], object], ended: threading.Event) -> None:
        try:
            if not succeeds(name, task):
                ended.set()
                self.clock.sleep(_RETRY_PAUSE)
        finally:
            with self._lock:
                del self._running[name]
            ended.set()


def succeeds(name: str, task: Callable[[], object]) -> bool:
    """Run a task on this thread, and log its error if it has one."""
    try:
        task()
    except Exception as error:
        subject, colon, what = name.rpartition(": ")
        log.error("%s%scannot %s: %s", subject, colon, what, describe(error), exc_info=is_bug(error))
        return False
    return True
