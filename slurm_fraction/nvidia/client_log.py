"""The clients that an MPS daemon has logged. Where NVML credits the server, it can miss a short client."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

_NEW_CLIENT = re.compile(r"\] NEW CLIENT ([0-9]{1,10}) from user ([0-9]{1,10})")
_LONGEST_READ = 8 << 20


class LoggedClient(NamedTuple):
    pid: int
    uid: int


class ClientLog:
    """Reads a daemon's output, and remembers how far it has read."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        #: NVIDIA does not promise the line's wording, so we trust the log only once a line has matched.
        self.has_named_a_client = False

    def read(self) -> list[LoggedClient] | None:
        """The clients that have connected since the last call, or None if some may have been missed."""
        try:
            with open(os.open(self._path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
                size = os.fstat(file.fileno()).st_size
                is_complete = 0 <= size - self._offset <= _LONGEST_READ
                start = file.seek(self._offset if is_complete else max(0, size - _LONGEST_READ))
                text = file.read(size - start)
        except OSError:
            return None
        # The daemon may be in the middle of a line.
        end = text.rfind(b"\n") + 1
        self._offset = start + end
        lines = text[:end].decode(errors="replace")
        clients = [LoggedClient(int(pid), int(uid)) for pid, uid in _NEW_CLIENT.findall(lines)]
        self.has_named_a_client |= bool(clients)
        return clients if is_complete else None
