"""The frames that the stand-ins and the daemon exchange. `c/link.h` is the other end."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

FS = "\x1f"
RS = "\x1e"
SOCKET_NAME = "driver.sock"

_HEAD = struct.Struct("=ii")


class Refusal(Exception):
    """A request fails with this NVML code, CUDA code, errno or exit status."""

    def __init__(self, code: int, text: str = "") -> None:
        super().__init__(text)
        self.code = code
        self.text = text


def fields(*values: object) -> str:
    return FS.join(map(str, values))


def send(line: socket.socket, code: int, text: str) -> None:
    body = os.fsencode(text)
    line.sendall(_HEAD.pack(code, len(body)) + body)


def receive(line: socket.socket) -> tuple[int, str]:
    code, size = _HEAD.unpack(_read(line, _HEAD.size))
    return code, os.fsdecode(_read(line, size))


def _read(line: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        part = line.recv(min(size - len(data), 1 << 16))
        if not part:
            raise ConnectionResetError("the other end hung up")
        data += part
    return data


@contextlib.contextmanager
def socket_path(root: Path) -> Iterator[str]:
    """A name for the daemon's socket that fits a socket address, however deep `root` is."""
    # Some builds of Python have no O_PATH.
    directory = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{directory}/{SOCKET_NAME}"
    finally:
        os.close(directory)
