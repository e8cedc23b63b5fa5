"""The columns and axes of the page's charts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from slurm_fraction.usage.report.figures.usage import QUARTER

_MOST_COLUMNS = 62
_HOUR, _DAY = 3600, 86400


class ChartColumn(NamedTuple):
    label: str
    #: The text that is shown when the pointer is over the column.
    title: str
    #: The heights of the parts, stacked from the bottom in the order of the chart's key.
    parts: Sequence[float]


class Chart(NamedTuple):
    x_title: str
    y_title: str
    #: Each part's style and meaning.
    key: Sequence[tuple[str, str]]
    columns: Sequence[ChartColumn]
    #: A level to draw across, and its meaning.
    line: tuple[float, str] | None = None
    least_step: float = 0

    @property
    def ticks(self) -> list[float]:
        """Round values from 0 to the top."""
        highest = max(self.line[0] if self.line else 0, *(sum(column.parts) for column in self.columns)) or 1
        power = 10.0 ** math.floor(math.log10(highest / 5))
        step = max(next(power * k for k in (1, 2, 5, 10, 20) if highest <= 5 * power * k), self.least_step)
        return [round(step * at, 12) for at in range(math.ceil(highest / step - 1e-9) + 1)]


class TimeAxis(NamedTuple):
    """A period in columns. There is one more edge than columns."""

    unit: str
    edges: list[int]
    labels: list[str]


def time_axis(since: int, until: int) -> TimeAxis:
    """Divide a period into quarter hours, hours, local days or weeks, whichever is the shortest that fits."""
    for unit, length in (("quarter hour", QUARTER), ("hour", _HOUR)):
        if until - since <= 48 * length:
            start = int(datetime.fromtimestamp(since).replace(minute=0, second=0).timestamp())
            start += (since - start) // length * length
            edges = list(range(start, max(until, since + 1) + length, length))
            return TimeAxis(unit, edges, [f"{datetime.fromtimestamp(edge):%H:%M}" for edge in edges[:-1]])
    first = datetime.fromtimestamp(since).replace(hour=0, minute=0, second=0)
    span = (datetime.fromtimestamp(until - 1) - first).days + 1
    step = 1 if span <= _MOST_COLUMNS else -(-span // (7 * _MOST_COLUMNS)) * 7
    days = [first + timedelta(offset) for offset in range(0, span + step, step)]
    form = "%b %d" if span <= 366 else "%Y-%m"
    unit = "day" if step == 1 else "week" if step == 7 else f"{step // 7} weeks"
    return TimeAxis(unit, [int(day.timestamp()) for day in days], [day.strftime(form) for day in days[:-1]])
