"""Logging for the services."""

from __future__ import annotations

import logging
import os

_SYSLOG_PRIORITY = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


class _JournalFormatter(logging.Formatter):
    """journald adds the time itself, and reads the priority from a prefix on each line."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"<{_SYSLOG_PRIORITY.get(record.levelno, 2)}>"
        return "\n".join(prefix + line for line in super().format(record).splitlines())


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    journal = "JOURNAL_STREAM" in os.environ and not os.isatty(2)
    plain = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_JournalFormatter() if journal else plain)
    logging.basicConfig(level=logging.INFO, handlers=[handler])
