"""Reading `sacct -P` output row by row, fresh or saved, also after an editor or a spreadsheet has had it."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from itertools import islice
from typing import BinaryIO

from slurm_fraction.core.errors import FractionError

# Slurm prints these raw, so they may hold the delimiter or a line break.
_FREE_TEXT = {"jobname", "comment", "workdir", "submitline", "constraints", "extra", "wckey", "container"}
_JOB_ID = ("jobid", "jobidraw")
_DELIMITER = re.compile(r"\|[0-9a-f]{8,}\||[|,;\t]")
_SPREADSHEET = (",", ";", "\t")
_HEADER_WITHIN = 20
_LONGEST_ROW = 1 << 20
_MOST_LINES_IN_ROW = 1000
_NO_TIME = ("", "unknown", "none", "n/a")
_DURATION = re.compile(r"(?:(\d{1,5})-)?(?:(\d{1,6}):)?(\d{1,2}):(\d\d)(?:\.\d+)?")
# sacct's times and durations end like this. Looking the end up, and the hour before it, is several times
# quicker than parsing the whole.
_PAST_THE_HOUR = {f":{second // 60:02}:{second % 60:02}": second for second in range(3600)}


def _key(column: str) -> str:
    return re.sub(r"[\s_]", "", column).lower()


class SacctTable:
    """Columns are found by name, in any order and letter case. `name` is the source, for messages."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self.name = name
        #: The line that the latest row ended on.
        self.line = 0
        #: Rows that could not be split into the header's columns, and where the first one was.
        self.broken = 0
        self.first_broken_line: int | None = None
        #: How much of the current row has been read.
        self._length = 0
        self._lines = self._read_lines(_decoded(stream))
        self._delimiter, self._header, self._quoting = self._find_header()
        self._keys = [_key(column) for column in self._header]
        self._free = [at for at, key in enumerate(self._keys) if key in _FREE_TEXT]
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

    def require(self, *names: str) -> int:
        at = self.column(*names)
        if at is None:
            raise FractionError(f"{self.name} has no column {' or '.join(names)}: add it to sacct's --format")
        return at

    def rows(self) -> Iterator[list[str]]:
        """Each row's values. Blank lines and repeated headers are passed over, and broken rows counted."""
        header, width = self._header, len(self._header)
        job_id = next(at for at, key in enumerate(self._keys) if key in _JOB_ID)
        head: list[str] | None = None
        head_line = 0
        for values in self._split():
            if head is not None:
                # A line break in a free-text column: the row goes on here, unless this is a whole row.
                if len(values) != width or len(head) == 1 or not values[job_id][:1].isdigit():
                    values = [*head[:-1], f"{head[-1]}\n{values[0]}", *values[1:]]
                else:
                    self._count_broken()
                    head_line = 0
                head = None
            if len(values) == width:
                if (values[0] or any(values)) and values != header:
                    yield values
            elif len(values) > width and (mended := self._mend(values)):
                yield mended
            elif any(value.strip() for value in values):
                head_line = head_line or self.line
                if len(values) < width and self._may_go_on(values, self.line - head_line):
                    head = values
                    continue
                self._count_broken()
            self._length = head_line = 0
        if head is not None:
            self._count_broken()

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
        for whole_line in islice(self._lines, _HEADER_WITHIN):
            line, self._length = whole_line.rstrip("\n"), 0
            delimiter = _DELIMITER.search(line)
            if delimiter:
                header = [column.strip('" ') for column in line.split(delimiter[0])]
                if any(_key(column) in _JOB_ID for column in header):
                    return delimiter[0], header, delimiter[0] in _SPREADSHEET or '"|"' in line
        raise FractionError(
            f"{self.name} has no header with a JobID column: save `sacct -P` output, without --noheader"
        )

    def _split(self) -> Iterator[list[str]]:
        delimiter = self._delimiter
        if self._quoting:
            try:
                for values in csv.reader(self._lines, delimiter=delimiter, skipinitialspace=True):
                    yield values or [""]
            except csv.Error as error:
                raise FractionError(f"{self.name}:{self.line}: {error}") from None
        else:
            for line in self._lines:
                yield line.rstrip("\n").split(delimiter)

    def _may_go_on(self, head: list[str], lines: int) -> bool:
        return bool(self._free) and len(head) > self._free[0] and lines < _MOST_LINES_IN_ROW

    def _mend(self, values: list[str]) -> list[str] | None:
        """Give the surplus delimiters back to the free text, if that leaves no doubt about a used column."""
        width = len(self._header)
        if not self._free or self._quoting:
            return None if any(values[width:]) else values[:width]
        first, last = self._free[0], self._free[-1]
        if any(first < at < last and at not in self._free for at in self._used):
            return None
        end = first + len(values) - width + 1
        return [*values[:first], self._delimiter.join(values[first:end]), *values[end:]]

    def _count_broken(self) -> None:
        self.broken += 1
        self.first_broken_line = self.first_broken_line or self.line


def _decoded(stream: BinaryIO) -> io.TextIOWrapper:
    buffered = stream if isinstance(stream, io.BufferedReader) else io.BufferedReader(stream)  # type: ignore[type-var]
    wide = buffered.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(buffered, "utf-16" if wide else "utf-8-sig", errors="replace")


class RepeatedTime(int):
    """The first of the two moments that a local time means when the clocks have gone back."""

    later: int


def _local_or_offset(text: str) -> int:
    moment = datetime.fromisoformat(text)
    first, second = (int(moment.replace(fold=fold).timestamp()) for fold in (0, 1))
    if second <= first:
        return first
    repeated = RepeatedTime(first)
    repeated.later = second
    return repeated


@lru_cache(maxsize=1024)
def _hour(text: str) -> int | None:
    """When an hour begins. None if the clocks change in it."""
    try:
        first, last = _local_or_offset(f"{text}:00"), _local_or_offset(f"{text}:59")
    except (ValueError, OverflowError, OSError):
        return None
    return first if last - first == 59 * 60 and RepeatedTime not in (type(first), type(last)) else None


def parse_time(text: str) -> int | None:
    """Read ISO 8601, local unless it has an offset, or Unix seconds. None for `Unknown`; else ValueError."""
    if len(text) == 19 and (seconds := _PAST_THE_HOUR.get(text[13:])) is not None:
        hour = _hour(text[:13])
        if hour is not None:
            return hour + seconds
    if text.isdecimal() and len(text) < 12:
        return int(text)
    if text in ("", "Unknown", "None"):
        return None
    try:
        return _local_or_offset(text)
    except (ValueError, OverflowError, OSError):
        bare = text.strip()
        if bare.lower() in _NO_TIME:
            return None
        if bare != text or bare.endswith("Z"):
            return parse_time(re.sub("Z$", "+00:00", bare))
        raise ValueError(f"{text[:40]!r} is not a time such as 2026-01-31T23:59:00") from None


def parse_duration(text: str) -> int:
    """Read `[DD-][HH:]MM:SS`, or plain seconds, as seconds. ValueError for anything else."""
    if len(text) == 8 and text[:2].isdecimal() and (past := _PAST_THE_HOUR.get(text[2:])) is not None:
        return int(text[:2]) * 3600 + past
    text = text.strip()
    if text.isdecimal() and len(text) < 12:
        return int(text)
    match = _DURATION.fullmatch(text)
    if not match:
        raise ValueError(f"{text[:40]!r} is not a duration such as 1-02:03:04")
    days, hours, minutes, seconds = match.groups("0")
    return ((int(days) * 24 + int(hours)) * 60 + int(minutes)) * 60 + int(seconds)


def parse_tres(text: str) -> dict[str, str]:
    """Read `cpu=2,gres/shard=80,mem=4G` as names and values."""
    return {
        name.strip(): value.strip() for name, _, value in (i.partition("=") for i in text.split(",")) if value
    }
