"""Opening a job or node list, and its limits. It is never held in memory whole."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import BinaryIO, TextIO

from slurm_fraction.core import text_file
from slurm_fraction.core.errors import FractionError
from slurm_fraction.text import table

MOST_MIB = 512
MOST_LINES = 5_000_000
#: A replay of this many jobs takes about 700 MB.
MOST_ROWS = 500_000
LONGEST_LINE = 1 << 20


def opened(path: Path) -> AbstractContextManager[BinaryIO]:
    return text_file.opened(path, MOST_MIB)


def refuse_excess(path: Path, file: BinaryIO, rows: str, mark: str = "") -> None:
    """Refuse a file that is too large, which is much quicker than parsing it.

    Only lines that hold `mark` count towards the limit on rows, and `rows` is the word for them.
    """
    marked = 0
    with decoded(file) as text:
        for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE + 1), ""), 1):
            marked += mark in line.lower()
            if len(line) > LONGEST_LINE:
                raise FractionError(f"{path}:{number}: longer than the limit of {LONGEST_LINE:,} characters")
            if marked > MOST_ROWS + (not mark):
                raise FractionError(f"{path}: more than the limit of {MOST_ROWS:,} {rows}")
            if number > MOST_LINES:
                raise FractionError(f"{path}: more than the limit of {MOST_LINES:,} lines")


@contextlib.contextmanager
def decoded(file: BinaryIO) -> Iterator[TextIO]:
    """The text from its start. Afterwards the file is still open, and at its start again."""
    text = table.decoded(file)
    try:
        yield text
    finally:
        text.detach()
        file.seek(0)
