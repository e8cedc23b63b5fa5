"""A file of sacct's output: reading it more than once, and whether an invoice can rest on it."""

from __future__ import annotations

import contextlib
import io
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from slurm_fraction.core.errors import FractionError
from slurm_fraction.text.table import Table
from slurm_fraction.usage.report.sacct.selection import Selection

_COLUMNS = (
    "JobID,JobName,User,Account,QOS,Partition,Cluster,NodeList,State,Submit,Start,End,ElapsedRaw,Suspended,"
    "AllocTRES,AdminComment,SystemComment"
)


class SavedOutput:
    """sacct's output in a file or a pipe, which several tables can each read from its start.

    A pipe is copied to `spool` as far as it has been read.
    """

    def __init__(self, stream: BinaryIO, name: str, spool: BinaryIO | None = None) -> None:
        self.name = name
        self._file, self._pipe = spool or stream, stream if spool else None
        self._first = self._file.tell()

    def reader(self) -> BinaryIO:
        return io.BufferedReader(_Reader(self), 1 << 16)

    def table(self) -> Table:
        return Table(self.reader(), self.name)

    @property
    def size(self) -> int:
        """The size in bytes. For a pipe, that is how much has been read so far."""
        return self._file.seek(0, io.SEEK_END) - self._first

    def read_at(self, offset: int, size: int) -> bytes:
        self._file.seek(self._first + offset)
        data = self._file.read(size)
        if not data and self._pipe:
            data = self._pipe.read(size)
            self._file.write(data)
            if not data:
                self._pipe = None
        return data


class _Reader(io.RawIOBase):
    def __init__(self, saved: SavedOutput) -> None:
        self._saved, self._offset = saved, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def readinto(self, buffer: Any) -> int:
        data = self._saved.read_at(self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[SavedOutput]:
    """Open a saved file, or standard input for `-`."""
    with contextlib.ExitStack() as stack:
        is_stdin = str(path) == "-"
        stream = sys.stdin.buffer if is_stdin else stack.enter_context(path.open("rb"))
        spool = None if stream.seekable() else stack.enter_context(tempfile.TemporaryFile())
        yield SavedOutput(stream, "standard input" if is_stdin else str(path), spool)


def safe_command(selection: Selection) -> str:
    """The command that saves all columns that an invoice can use, with a delimiter that no user can guess."""
    flags = [flag for flag in selection.sacct_flags() if flag.startswith(("--starttime", "--endtime"))]
    return (
        f'SLURM_TIME_FORMAT=%s sacct -aXDP --delimiter="|$(openssl rand -hex 8)|" {" ".join(flags)} '
        f"-o {_COLUMNS} >jobs.txt"
    )


def forgeable(saved: SavedOutput, columns: Sequence[str], selection: Selection) -> FractionError:
    """The error for a file that has columns in which users could have forged rows.

    A forged row looks just like a true one, so only the file's form can rule it out.
    """
    return FractionError(
        f"--price will not read {saved.name}: users write its {' and '.join(columns)}, where a line break "
        "and delimiters can imitate a row of any account. Deleting a column leaves such rows in place, so "
        f"save the file again with this command:\n  {safe_command(selection)}"
    )
