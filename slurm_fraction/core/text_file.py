"""Reading a small text file that a person wrote, with whatever editor."""

from __future__ import annotations

import codecs
import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.sizes import MIB


@contextlib.contextmanager
def opened(path: Path, limit_mib: int) -> Iterator[BinaryIO]:
    """Open a regular file. A larger file is refused unread, and a pipe without waiting on it."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise FractionError(f"{path}: not a regular file")
            if status.st_size > limit_mib * MIB:
                raise FractionError(f"{path}: larger than the limit of {limit_mib} MiB")
            with open(descriptor, "rb", closefd=False) as file:
                yield file
        finally:
            os.close(descriptor)
    except OSError as error:
        raise FractionError(f"cannot read {path}: {error.strerror}") from None


def read_bytes(path: Path, limit_mib: int) -> bytes:
    with opened(path, limit_mib) as file:
        return file.read()


def decode(data: bytes, path: Path) -> str:
    """Decode UTF-8, keeping any other byte so that `encode` gives it back. Comments are often Latin-1."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise FractionError(f"{path}:1: the file is saved as UTF-16; save it as UTF-8")
    if b"\0" in data:
        line = data.count(b"\n", 0, data.index(b"\0")) + 1
        raise FractionError(f"{path}:{line}: holds a NUL byte; save the file as plain UTF-8 text")
    return data.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
