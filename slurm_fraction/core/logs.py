"""Logging for the services."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import threading

_SYSLOG_PRIORITY = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}
_MOST_WAITING = 10_000
_WRITE_TIMEOUT, _FLUSH_TIMEOUT = 0.25, 2.0


class _JournalFormatter(logging.Formatter):
    """journald adds the time itself, and reads the priority from a prefix on each line."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"<{_SYSLOG_PRIORITY.get(record.levelno, 2)}>"
        return "\n".join(prefix + line for line in super().format(record).splitlines())


class _QueuedStderr(logging.Handler):
    """Writes from a thread, so that callers go on while journald stops reading because its disk stalls."""

    def __init__(self) -> None:
        super().__init__()
        self._messages: queue.Queue[str] = queue.Queue(_MOST_WAITING)
        self._all_written = threading.Event()
        self._all_written.set()
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        message, is_stalled = self.format(record), not self._all_written.is_set()
        self._all_written.clear()
        with contextlib.suppress(queue.Full):
            self._messages.put_nowait(message)
        # A message is normally written before its caller goes on, so that a crash does not lose it.
        if not is_stalled:
            self._all_written.wait(_WRITE_TIMEOUT)

    def _write(self) -> None:
        while True:
            message = self._messages.get()
            # This avoids sys.stderr, since a blocked write would hold a lock that Python needs in order to
            # exit.
            with contextlib.suppress(OSError):
                os.write(2, f"{message}\n".encode(errors="backslashreplace"))
            if self._messages.empty():
                self._all_written.set()

    def flush(self) -> None:
        self._all_written.wait(_FLUSH_TIMEOUT)


def log_to_stderr() -> None:
    handler = _QueuedStderr()
    journal = "JOURNAL_STREAM" in os.environ and not os.isatty(2)
    plain = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_JournalFormatter() if journal else plain)
    logging.basicConfig(level=logging.INFO, handlers=[handler])
