"""Reading a small text file that a person wrote, and replacing a file in one step."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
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
    if b"\0" in data:
        line = data.count(b"\n", 0, data.index(b"\0")) + 1
        raise FractionError(f"{path}:{line}: holds a NUL byte, as UTF-16 does; save it as plain UTF-8 text")
    return data.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _let_all_read(descriptor: int) -> None:
    os.fchmod(descriptor, 0o644)


def replace(path: Path, text: str, finish: Callable[[int], object] = _let_all_read) -> None:
    """No reader sees half of the text. `finish` gets the descriptor of the new file, which is private."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    draft.unlink(missing_ok=True)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(encode(text))
            file.flush()
            finish(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(directory: Path) -> None:
    """Remove what `replace` has left in a directory when its process was killed."""
    for draft in directory.glob("*.tmp"):
        draft.unlink(missing_ok=True)
