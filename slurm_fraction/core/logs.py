"""Logging for the services."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import threading

from slurm_fraction.core.waiting import wait_until

_SYSLOG_PRIORITY = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}
_MOST_WAITING, _FLUSH_TIMEOUT = 10_000, 2.0


class _JournalFormatter(logging.Formatter):
    """journald adds the time itself, and reads the priority from a prefix on each line."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"<{_SYSLOG_PRIORITY.get(record.levelno, 2)}>"
        return "\n".join(prefix + line for line in super().format(record).splitlines())


class _QueuedStderr(logging.Handler):
    """journald stops reading while its disk stalls. Messages then queue up, and no caller waits."""

    def __init__(self) -> None:
        super().__init__()
        self._messages: queue.Queue[str] = queue.Queue(_MOST_WAITING)
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            self._messages.put_nowait(self.format(record))

    def _write(self) -> None:
        while True:
            message = self._messages.get()
            # Not through sys.stderr, whose lock Python needs in order to exit.
            with contextlib.suppress(OSError):
                os.write(2, f"{message}\n".encode(errors="backslashreplace"))
            self._messages.task_done()

    def flush(self) -> None:
        wait_until(lambda: not self._messages.unfinished_tasks, _FLUSH_TIMEOUT)


def log_to_stderr() -> None:
    handler = _QueuedStderr()
    journal = "JOURNAL_STREAM" in os.environ and not os.isatty(2)
    plain = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_JournalFormatter() if journal else plain)
    logging.basicConfig(level=logging.INFO, handlers=[handler])
