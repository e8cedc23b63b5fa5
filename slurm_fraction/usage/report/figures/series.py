"""A run's memory and SM use over time, from its record."""

from __future__ import annotations

import re
from typing import NamedTuple

from slurm_fraction.core.record import NOT_MEASURED, Record

#: The most points that the agent writes.
USUAL_POINTS = 24

_POINT = rf"(?:[0-9]{{1,6}}|{NOT_MEASURED})"
_POINTS = re.compile(rf"{_POINT}(?:,{_POINT}){{0,99}}")


class RecordedSeries(NamedTuple):
    """A point for each `every_s` seconds from the start. None is not measured."""

    every_s: int
    #: The highest use in each interval, in percent of the limit.
    mem_series: list[int | None]
    sm_series: list[int | None] | None

    @property
    def top_pct(self) -> int:
        """The top of a chart of the memory, in percent of the limit."""
        return max(100, *(point or 0 for point in self.mem_series))


def of(record: Record) -> RecordedSeries | None:
    """The series in a record. None if the record has none, or a damaged one."""
    every_s, memory = record.number("every_s"), _points(record.text("mem_series"))
    return RecordedSeries(every_s, memory, _points(record.text("sm_series"))) if every_s and memory else None


def _points(text: str | None) -> list[int | None] | None:
    if not text or not _POINTS.fullmatch(text):
        return None
    return [None if point == NOT_MEASURED else int(point) for point in text.split(",")]
