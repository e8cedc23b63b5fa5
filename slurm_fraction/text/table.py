"""Reading `sacct -P` output or CSV row by row, also after an editor or a spreadsheet has had it."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import BinaryIO

from slurm_fraction.core.errors import FractionError

#: The columns that a job's owner writes. Slurm prints them raw, so they may hold the delimiter or a line
#: break.
FREE_TEXT = frozenset(
    (
        *("jobname", "comment", "workdir", "submitline", "constraints", "extra", "wckey", "container"),
        *("stdin", "stdout", "stderr", "licenses", "mcslabel", "qosreq", "reqreservation"),
    )
)
_JOB_ID = ("jobid", "jobidraw")
#: The random kind of delimiter that `report` gives sacct, which no user can put into a job's text.
_UNGUESSABLE_DELIMITER = re.compile(r"\|[0-9a-f]{8,}\|")
_MOST_COLUMNS = 1000
_HEADER_WITHIN = 20
_LONGEST_ROW = 1 << 20
#: Slurm allows a comment 1,024 characters, and each may be a line break.
_MOST_LINES_IN_ROW = 2000


def _key(column: str) -> str:
    return re.sub(r"[\s_-]", "", column).lower()


class Table:
    """A table whose columns are found by name, in any order and letter case.

    `name` is what messages call the source. The header is the first line that has the `required` columns. If
    none are required, the table is taken for sacct's, and the header is the first line with JobID.
    """

    def __init__(self, stream: BinaryIO, name: str, required: Sequence[str] = ()) -> None:
        self._required = required
        self.name = name
        #: The line that the latest row ended on.
        self.line = 0
        #: Rows that could not be split into the header's columns, and where the first one was.
        self.broken = 0
        self.first_broken_line: int | None = None
        self.first_broken_cause = ""
        #: How much of the current row has been read.
        self._length = 0
        self._lines = self._read_lines(decoded(stream))
        self._delimiter, self._header, self._quoting = self._find_header()
        self._keys = [_key(column) for column in self._header]
        self._free = [at for at, key in enumerate(self._keys) if key in FREE_TEXT and not required]
        self._used: set[int] = set()

    def column(self, *names: str) -> int | None:
        """The position of the first of these columns that the table has. Ask before reading rows."""
        for key in map(_key, names):
            if self._keys.count(key) > 1:
                raise FractionError(f"{self.name}:{self.line}: the column {key} appears twice")
            if key in self._keys:
                self._used.add(self._keys.index(key))
                return self._keys.index(key)
        return None

    def positions(self, *columns: str) -> list[int]:
        """The position of each column, or -1. An argument may give several names, separated by blanks."""
        return [-1 if (at := self.column(*names.split())) is None else at for names in columns]

    @property
    def forgeable_columns(self) -> list[str]:
        """The columns in which a user's text could pass for the end of its row and for further rows."""
        is_safe = _UNGUESSABLE_DELIMITER.fullmatch(self._delimiter)
        return [] if is_safe else [self._header[at] for at in self._free]

    def require(self, *names: str) -> int:
        at = self.column(*names)
        if at is None:
            raise FractionError(f"{self.name} has no column {' or '.join(names)}: add it to sacct's --format")
        return at

    def rows(self) -> Iterator[list[str]]:
        """Each row's values. Blank lines and repeated headers are passed over, and broken rows counted."""
        header, width = self._header, len(self._header)
        job_id = next((at for at, key in enumerate(self._keys) if key in _JOB_ID), 0)
        head: list[str] | None = None
        head_line = 0
        for values in self._split():
            if head is not None:
                # A line break in a free-text column: the row goes on here, unless this is a whole row.
                if len(values) != width or len(head) == 1 or not values[job_id][:1].isdigit():
                    values = [*head[:-1], f"{head[-1]}\n{values[0]}", *values[1:]]
                else:
                    self._count_broken(head)
                    head_line = 0
                head = None
            elif (len(values) != width or values[job_id][:1] > "9") and self._is_another_header(values):
                self._length = 0
                continue
            if len(values) == width:
                if (values[0].strip() or "".join(values).strip()) and values != header:
                    yield values
            elif len(values) > width and (mended := self._mend(values)):
                yield mended
            elif any(value.strip() for value in values):
                head_line = head_line or self.line
                if len(values) < width and self._may_go_on(values, self.line - head_line):
                    head = values
                    continue
                self._count_broken(values)
            self._length = head_line = 0
        if head is not None:
            self._count_broken(head)

    def _is_another_header(self, values: list[str]) -> bool:
        """Whether this line is the header of a further export, whose delimiter then applies.

        A line counts as a header only where no user can have written it.
        """
        # A line of text in the first or last column cannot be told from one between two rows.
        has_text_at_an_end = not {0, len(self._header) - 1}.isdisjoint(self._free)
        if self._required or self.forgeable_columns or has_text_at_an_end:
            return False
        line = self._delimiter.join(values).lstrip("\ufeff")
        delimiter = next(iter(_UNGUESSABLE_DELIMITER.findall(line)), self._delimiter)
        keys = [_key(column) for column in line.split(delimiter if delimiter in line else "|")]
        if not set(keys).intersection(_JOB_ID) or len(keys) < 2 or any(key[:1].isdigit() for key in keys):
            return False
        is_as_safe = not self._free or _UNGUESSABLE_DELIMITER.search(line)
        if keys != self._keys or not is_as_safe:
            raise FractionError(
                f"{self.name}:{self.line}: this header differs from the first. Exports can be joined only if "
                "they were saved with the same columns and the same kind of delimiter"
            )
        self._delimiter = delimiter if delimiter in line else "|"
        return True

    def _read_lines(self, text: io.TextIOWrapper) -> Iterator[str]:
        while line := text.readline(_LONGEST_ROW + 1):
            self.line += 1
            self._length += len(line)
            if self._length > _LONGEST_ROW:
                raise FractionError(
                    f"{self.name}:{self.line}: the row is over the limit of {_LONGEST_ROW:,} characters"
                )
            yield line

    def _find_header(self) -> tuple[str, list[str], bool]:
        """The delimiter, the columns, and whether values may be quoted, which sacct itself never does."""
        nearest = (1, list(self._required))
        for whole_line in islice(self._lines, _HEADER_WITHIN):
            line, self._length = whole_line.rstrip("\n"), 0
            for delimiter in filter(line.__contains__, [*_UNGUESSABLE_DELIMITER.findall(line)[:1], *"|,;\t"]):
                if line.count(delimiter) >= _MOST_COLUMNS:
                    raise FractionError(
                        f"{self.name}:{self.line}: more than the limit of {_MOST_COLUMNS:,} columns"
                    )
                header = [column.strip('" ') for column in line.split(delimiter)]
                keys = set(map(_key, header))
                missing = [name for name in self._required if _key(name) not in keys]
                if not missing and (self._required or keys.intersection(_JOB_ID)):
                    return delimiter, header, bool(self._required) or "|" not in delimiter or '"|"' in line
                if len(missing) < len(nearest[1]):
                    nearest = (self.line, missing)
        if self._required:
            raise FractionError(
                f"{self.name}:{nearest[0]}: found no header with the column {', '.join(nearest[1])}"
            )
        raise FractionError(
            f"{self.name} has no header with a JobID column: save `sacct -P` output, without --noheader"
        )

    def _split(self) -> Iterator[list[str]]:
        if self._quoting:
            try:
                named = max(at for at, key in enumerate(self._keys, 1) if key)
                strict = bool(self._required)
                for values in csv.reader(
                    self._lines, delimiter=self._delimiter, skipinitialspace=True, strict=strict
                ):
                    # A spreadsheet may leave the header's trailing empty cells out of a row.
                    missing = len(self._keys) - len(values) if len(values) >= named else 0
                    yield values + [""] * missing or [""]
            except csv.Error as error:
                raise FractionError(f"{self.name}:{self.line}: {error}") from None
        else:
            for line in self._lines:
                yield line.rstrip("\n").split(self._delimiter)

    def _may_go_on(self, head: list[str], lines: int) -> bool:
        """Whether a short row may have been cut by a line break in a column of free text."""
        return bool(self._free) and len(head) > self._free[0] and lines < _MOST_LINES_IN_ROW

    def _mend(self, values: list[str]) -> list[str] | None:
        """Rejoin free text that held the delimiter. Returns None if that leaves a used column in doubt."""
        width = len(self._header)
        if not self._free or self._quoting:
            return None if "".join(values[width:]).strip() else values[:width]
        first, last = self._free[0], self._free[-1]
        if any(first < at < last and at not in self._free for at in self._used):
            return None
        end = first + len(values) - width + 1
        return [*values[:first], self._delimiter.join(values[first:end]), *values[end:]]

    def _count_broken(self, values: list[str]) -> None:
        if not self.broken:
            self.first_broken_line = self.line
            self.first_broken_cause = (
                f"has {len(values)} values, but the header has {len(self._keys)} columns"
            )
        self.broken += 1


def decoded(stream: BinaryIO) -> io.TextIOWrapper:
    """Read a stream as UTF-8, UTF-16 or UTF-32, whichever its first bytes show."""
    buffered = stream if isinstance(stream, io.BufferedReader) else io.BufferedReader(stream)  # type: ignore[type-var]
    return io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)), errors="replace")
