"""The values in a trace's rows. A row that cannot be read is an error, never passed over."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from slurm_fraction.core.errors import FractionError
from slurm_fraction.text.table import Table

# Three digits after a point could be thousands, so `1.000` does not match.
_WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,15})(?:[.,]0{1,2}|[.,]0{4,})?")
_EXPONENT = re.compile(r"[0-9](?:\.[0-9]{1,15})?e\+?[0-9]{1,2}", re.IGNORECASE)
_PERCENT = re.compile(
    r"\+?([0-9]{1,15}(?:[.,][0-9]{0,20})?|[.,][0-9]{1,20})(e[-+]?[0-9]{1,2})?", re.IGNORECASE
)
_TOTALS = ("total", "totals", "sum", "grand total")
_EMPTY = ("", "na", "n/a", "nan", "null", "none")


def whole_number(name: str, text: str) -> int:
    """Read a whole number, even as `12.0` or `1.2e+04`. Raises ValueError for anything else."""
    text = text.strip()
    if match := _WHOLE_NUMBER.fullmatch(text):
        return int(match[1])
    if _EXPONENT.fullmatch(text) and float(text).is_integer() and float(text) < 1e15:
        return int(float(text))
    found = repr(text[:40]) if text else "empty"
    raise ValueError(f"{name} is {found}: give a whole number of 0 or more, in plain digits")


class TraceRow:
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

    def percent(self, column: str) -> float | None:
        """Read a percentage such as `45`, `45%` or `45,5`. None where the value or the column is missing."""
        text = self.text(column)
        if text in ("", "-"):
            return None
        digits = text.removesuffix("%").strip()
        if _PERCENT.fullmatch(digits) and (value := float(digits.replace(",", "."))) <= 100:
            return value
        raise self.fault(f"{column} is {text[:40]!r}: give a percentage from 0 to 100, or leave it empty")

    def number(self, column: str) -> int:
        """Read a whole number. It is 0 where the table lacks the column."""
        try:
            return whole_number(column, self._values.get(column, "0"))
        except ValueError as error:
            raise self.fault(str(error)) from None


def rows(table: Table, columns: Sequence[str]) -> Iterator[TraceRow]:
    places = {name: at for name in columns if (at := table.column(name)) is not None}
    for values in table.rows():
        if table.broken:
            break
        row = TraceRow(f"{table.name}:{table.line}", {name: values[at] for name, at in places.items()})
        if values[0].strip(" :").lower() in _TOTALS:
            raise row.fault("this looks like a row of totals; remove it")
        yield row
    if table.broken:
        raise FractionError(f"{table.name}:{table.first_broken_line}: {table.first_broken_cause}")
