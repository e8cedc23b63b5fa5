"""The report as one HTML page that needs no script, font or network."""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import dataclass
from datetime import date, timedelta
from functools import lru_cache

import jinja2

from slurm_fraction.text import terminal
from slurm_fraction.usage.report import text
from slurm_fraction.usage.report.advice import HEADROOM_PCT
from slurm_fraction.usage.report.source import Source
from slurm_fraction.usage.report.totals import Summary
from slurm_fraction.usage.report.usage import Usage

_JOBS_LISTED = 500
_JOBS_TO_SHRINK = 10
_COMPARED = 12
_MOST_COLUMNS = 45
# Every time zone's midnight falls on a quarter hour.
_QUARTER = 900
_YEAR_3000 = 32_503_680_000


@dataclass
class Period:
    first: date
    held: float = 0
    used: float = 0
    unmeasured: float = 0


class _Largest:
    """The jobs with the highest scores, without keeping the rest."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._heap: list[tuple[float, int, Usage]] = []

    def offer(self, score: float, number: int, usage: Usage) -> None:
        if len(self._heap) < self._limit:
            heapq.heappush(self._heap, (score, -number, usage))
        elif score > self._heap[0][0]:
            heapq.heapreplace(self._heap, (score, -number, usage))

    def jobs(self) -> list[Usage]:
        return [usage for _, _, usage in sorted(self._heap, reverse=True)]


@lru_cache(maxsize=1 << 16)
def _day(quarter: int) -> date:
    return date.fromtimestamp(quarter * _QUARTER)


def render(source: Source, summary: Summary) -> str:
    """Read every job, then give the page."""
    biggest, roomiest = _Largest(_JOBS_LISTED), _Largest(_JOBS_TO_SHRINK)
    fits = [0] * 11
    days: defaultdict[date, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    for number, usage in enumerate(summary.passing(source)):
        held, peak_pct, mean = usage.gib_hours or 0, usage.peak_pct, usage.record.avg_mib
        biggest.offer(held, number, usage)
        if spare := usage.spare_gib_hours:
            roomiest.offer(spare, number, usage)
        if peak_pct is not None:
            fits[10 if peak_pct > 100 else min(int(peak_pct // 10), 9)] += 1
        if usage.held_hours is not None and usage.start and 0 < usage.start < _YEAR_3000:
            sums = days[_day(usage.start // _QUARTER)]
            sums[0] += held
            if mean is None:
                sums[2] += held
            else:
                sums[1] += min(usage.held_hours * mean / 1024, held)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for shown in (terminal.amount, terminal.clip, terminal.duration, terminal.gib, terminal.percent):
        environment.filters[shown.__name__] = shown
    step, periods = _periods(days)
    sizes: list[tuple[str, float | None, float | None]]
    if summary.by == "job":
        sizes = [
            (f"{job.job_id} {job.name}", job.record.req_mib, job.record.peak_mib) for job in biggest.jobs()
        ]
    else:
        sizes = [(name, totals.req_mib, totals.peak_mib) for name, totals in summary.groups]
    return environment.get_template("page.html.j2").render(
        by="account" if summary.by == "account" else "user",
        groups=summary.groups,
        total=summary.total,
        by_job=summary.by == "job",
        jobs=biggest.jobs(),
        compared=[size for size in sizes if size[2] is not None][:_COMPARED],
        to_shrink=roomiest.jobs(),
        fits=fits,
        step=step,
        periods=periods,
        dates=(min(days), max(days)) if days else None,
        omissions=[*text.gaps(summary.total), *text.omissions(source)],
        headroom=HEADROOM_PCT,
    )


def _periods(days: dict[date, list[float]]) -> tuple[int, list[Period]]:
    """The days, gathered into as few whole weeks per column as a chart needs."""
    if not days:
        return 1, []
    first, span = min(days), (max(days) - min(days)).days + 1
    step = 1 if span <= _MOST_COLUMNS else -(-span // (7 * _MOST_COLUMNS)) * 7
    periods = [Period(first + timedelta(offset)) for offset in range(0, span, step)]
    for day, (held, used, unmeasured) in days.items():
        period = periods[(day - first).days // step]
        period.held += held
        period.used += used
        period.unmeasured += unmeasured
    return step, periods
