"""Reading a CSV file by column name, also after an editor or a spreadsheet has had it."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from slurm_fraction.core.errors import FractionError
from slurm_fraction.planner.simulator.input_file import LONGEST_LINE

MOST_COLUMNS = 1000
_HEADER_WITHIN = 20
# Three digits after a point could be thousands, so `1.000` does not match.
_WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,15})(?:[.,]0{1,2}|[.,]0{4,})?")
_EXPONENT = re.compile(r"[0-9](?:\.[0-9]{1,15})?e\+?[0-9]{1,2}", re.IGNORECASE)
_TOTALS = ("total", "totals", "sum", "grand total")
_EMPTY = ("", "na", "n/a", "nan", "null", "none")


def whole_number(name: str, text: str) -> int:
    """Also `12.0` and `1.2e+04`, as other programs save them. ValueError for anything else."""
    text = text.strip()
    if match := _WHOLE_NUMBER.fullmatch(text):
        return int(match[1])
    if _EXPONENT.fullmatch(text) and float(text).is_integer() and float(text) < 1e15:
        return int(float(text))
    found = repr(text[:40]) if text else "empty"
    raise ValueError(f"{name} is {found}: give a whole number of 0 or more, in plain digits")


class Row:
    def __init__(self, where: str, values: dict[str, str]) -> None:
        self._where, self._values = where, values

    def fault(self, cause: str) -> FractionError:
        return FractionError(f"{self._where}: {cause}")

    def text(self, column: str) -> str:
        """Empty where the value or the column is missing."""
        value = self._values.get(column, "").strip()
        return "" if value.lower() in _EMPTY else value

    def optional(self, column: str) -> int | None:
        return self.number(column) if self.text(column) else None

    def number(self, column: str) -> int:
        """0 where the table lacks the column."""
        try:
            return whole_number(column, self._values.get(column, "0"))
        except ValueError as error:
            raise self.fault(str(error)) from None


class CsvTable:
    """Columns may come in any order and letter case, under a title, split by commas, semicolons or tabs."""

    def __init__(self, path: Path, text: TextIO, required: Sequence[str]) -> None:
        self._path = path
        self._stream = text
        self._row_length = 0
        nearest: tuple[int, int, list[str]] = (0, 1, [])
        for self._header_line in range(1, _HEADER_WITHIN + 1):
            line = self._stream.readline()
            for self._delimiter in ",;\t|":
                if line.count(self._delimiter) >= MOST_COLUMNS:
                    raise FractionError(
                        f"{path}:{self._header_line}: more than the limit of {MOST_COLUMNS:,} columns"
                    )
                self.columns = [_key(name) for name in line.split(self._delimiter)]
                found = sum(name in self.columns for name in required)
                if found == len(required):
                    self._refuse_repeats()
                    return
                if found > nearest[0]:
                    nearest = (found, self._header_line, self.columns)
        missing = ", ".join(name for name in required if name not in nearest[2])
        raise FractionError(f"{path}:{nearest[1]}: found no header with the column {missing}")

    def _refuse_repeats(self) -> None:
        for name in self.columns:
            if name and self.columns.count(name) > 1:
                raise FractionError(f"{self._path}:{self._header_line}: the column {name} appears twice")

    def _lines(self) -> Iterator[str]:
        """Quotes can join any number of lines into one row."""
        for line in self._stream:
            self._row_length += len(line)
            if self._row_length > LONGEST_LINE:
                raise csv.Error(f"the row is longer than the limit of {LONGEST_LINE:,} characters")
            yield line

    def rows(self) -> Iterator[Row]:
        reader = csv.reader(self._lines(), delimiter=self._delimiter, skipinitialspace=True, strict=True)
        width = max(at for at, name in enumerate(self.columns, 1) if name)
        try:
            for values in reader:
                self._row_length = 0
                if not "".join(values).strip() or all(map(_same, values, self.columns)):
                    continue
                row = Row(
                    f"{self._path}:{self._header_line + reader.line_num}", dict(zip(self.columns, values))
                )
                if len(values) < width or "".join(values[len(self.columns) :]).strip():
                    raise row.fault(f"has {len(values)} values, but the header has {width} columns")
                if values[0].strip(" :").lower() in _TOTALS:
                    raise row.fault("this looks like a row of totals; remove it")
                yield row
        except csv.Error as error:
            raise FractionError(f"{self._path}:{self._header_line + reader.line_num}: {error}") from None


def _key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip('"').strip().lower())


def _same(value: str, column: str) -> bool:
    return _key(value) == column
