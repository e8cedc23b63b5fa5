"""Work that may be slow or hang, kept off the thread that noticed it."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from slurm_fraction.core.errors import FractionError, describe

log = logging.getLogger(__name__)

_RETRY_PAUSE = 5.0


class Background:
    """Runs at most one task of a name at a time, and pauses a name that has just failed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[str, threading.Thread] = {}

    def start(self, name: str, task: Callable[[], object]) -> threading.Thread:
        """The name completes "cannot ...", after any "job N: "."""
        with self._lock:
            if name not in self._running:
                thread = threading.Thread(target=self._run, args=(name, task), name=name, daemon=True)
                thread.start()
                self._running[name] = thread
            return self._running[name]

    def _run(self, name: str, task: Callable[[], object]) -> None:
        subject, colon, what = name.rpartition(": ")
        try:
            task()
        except (FractionError, OSError) as error:
            log.error("%s%scannot %s: %s", subject, colon, what, describe(error))
            time.sleep(_RETRY_PAUSE)
        except Exception:
            log.exception("%s%scannot %s", subject, colon, what)
            time.sleep(_RETRY_PAUSE)
        finally:
            with self._lock:
                del self._running[name]
