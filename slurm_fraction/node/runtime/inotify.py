"""The kernel's notices of what happens to files."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Iterator
from pathlib import Path

MODIFY, OPEN = 0x02, 0x20
_EVENT = struct.Struct("iIII")


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Inotify:
    """Raises OSError where the kernel has no instance or watch left to give."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._handle = _checked(self._libc.inotify_init1(os.O_CLOEXEC))

    def watch(self, path: Path, events: int) -> int:
        """Return the watch's number, which stays the same for one file. It ends with the file."""
        return _checked(self._libc.inotify_add_watch(self._handle, bytes(path), events))

    def read(self) -> Iterator[tuple[int, str]]:
        """Wait for events. Each has its watch's number, and the file's name if that watches a directory."""
        data = os.read(self._handle, 65536)
        while data:
            number, _, _, length = _EVENT.unpack_from(data)
            end = _EVENT.size + length
            yield number, os.fsdecode(data[_EVENT.size : end].rstrip(b"\0"))
            data = data[end:]
