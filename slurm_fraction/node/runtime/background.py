"""Work that may be slow or hang, kept off the thread that noticed it."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from slurm_fraction.core.errors import FractionError, describe

log = logging.getLogger(__name__)

_RETRY_PAUSE, _LONGEST_RETRY_PAUSE = 5.0, 300.0


def retry_pause(failing_since: float) -> float:
    """How long to wait before asking slurmctld again. The time is by the monotonic clock."""
    return min(max(_RETRY_PAUSE, (time.monotonic() - failing_since) / 4), _LONGEST_RETRY_PAUSE)


class Background:
    """Runs at most one task of a name at a time, and pauses a name that has just failed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[str, threading.Thread] = {}

    def start(self, name: str, task: Callable[[], object]) -> threading.Thread:
        """The name completes "cannot ...", after any "job N: "."""
        with self._lock:
            if name not in self._running:
                self._running[name] = self._thread(name, lambda: self._run_alone(name, task))
            return self._running[name]

    def start_another(self, name: str, task: Callable[[], object]) -> threading.Thread:
        """Run a task even if one of its name is running or has just failed."""
        return self._thread(name, lambda: _succeeds(name, task))

    @staticmethod
    def _thread(name: str, target: Callable[[], object]) -> threading.Thread:
        thread = threading.Thread(target=target, name=name, daemon=True)
        thread.start()
        return thread

    def _run_alone(self, name: str, task: Callable[[], object]) -> None:
        try:
            if not _succeeds(name, task):
                time.sleep(_RETRY_PAUSE)
        finally:
            with self._lock:
                del self._running[name]


def _succeeds(name: str, task: Callable[[], object]) -> bool:
    try:
        task()
    except Exception as error:
        subject, colon, what = name.rpartition(": ")
        is_bug = not isinstance(error, (FractionError, OSError))
        log.error("%s%scannot %s: %s", subject, colon, what, describe(error), exc_info=is_bug)
        return False
    return True
