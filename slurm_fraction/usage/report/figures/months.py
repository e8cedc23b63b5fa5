"""Cutting a run at the ends of calendar months, in local time."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache

from slurm_fraction.usage.report.figures.usage import QUARTER, YEAR_3000, RunUsage, span_totals


def month_start(year: int, month: int) -> int:
    """`month` may lie outside 1 to 12."""
    return int(datetime(year + (month - 1) // 12, (month - 1) % 12 + 1, 1).timestamp())


@lru_cache(maxsize=1 << 16)
def _month(quarter: int) -> tuple[str, int]:
    """The name and the end of the month that this quarter hour since 1970 falls in."""
    day = datetime.fromtimestamp(quarter * QUARTER)
    return f"{day:%Y-%m}", max(month_start(day.year, day.month + 1), (quarter + 1) * QUARTER)


def pieces(usage: RunUsage) -> Iterator[tuple[str, RunUsage]]:
    """Each month's name and its part of the run. A run without a start comes whole, with an empty name."""
    begin = usage.start
    if not begin or not 0 < begin <= (end := begin + (usage.elapsed_s or 0)) < YEAR_3000:
        yield "", usage
        return
    name, until = _month(begin // QUARTER)
    if end <= until:
        yield name, usage
        return
    while begin < end:
        name, until = _month(begin // QUARTER)
        spans = [
            (max(start, begin), max(min(start + (seconds or 0), until) - max(start, begin), 0), gpus)
            for start, seconds, gpus in usage.spans
            if start
        ]
        elapsed, gpu_seconds = span_totals(spans)
        hours = None if gpu_seconds is None else gpu_seconds / 3600
        yield name, usage._replace(start=begin, elapsed_s=elapsed, held_hours=hours, spans=spans)
        begin = until
