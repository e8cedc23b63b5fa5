"""The report as one HTML page that needs no script, font or network."""

from __future__ import annotations

import heapq
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from functools import partial

import jinja2

from slurm_fraction.core.headroom import HEADROOM_PCT
from slurm_fraction.text import terminal
from slurm_fraction.text.terminal import amount, duration, gib
from slurm_fraction.usage.report.context import PageContext
from slurm_fraction.usage.report.figures import series
from slurm_fraction.usage.report.figures.timeline import Timeline
from slurm_fraction.usage.report.figures.totals import Summary
from slurm_fraction.usage.report.figures.usage import QUARTER, YEAR_3000, RunUsage
from slurm_fraction.usage.report.output import charts, detail, text
from slurm_fraction.usage.report.output.charts import Chart, ChartColumn
from slurm_fraction.usage.report.sacct.selection import Selection
from slurm_fraction.usage.report.source import Source

_JOBS_LISTED = 500
_JOBS_TO_SHRINK = 10
_COMPARED = 12
_SUGGESTIONS = 50
_CLUSTERS_NAMED = 4
_HEADINGS = {"job": "user", "qos": "QOS", "name": "job name"}


class _Largest:
    """The jobs with the highest scores, without keeping the rest."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._heap: list[tuple[float, int, RunUsage]] = []

    def offer(self, score: float, number: int, usage: RunUsage) -> None:
        if len(self._heap) < self._limit:
            heapq.heappush(self._heap, (score, -number, usage))
        elif score > self._heap[0][0]:
            heapq.heapreplace(self._heap, (score, -number, usage))

    def jobs(self) -> list[RunUsage]:
        return [usage for _, _, usage in sorted(self._heap, reverse=True)]


class _Gathered:
    """What the page needs beside the totals."""

    def __init__(self) -> None:
        self.biggest, self.roomiest = _Largest(_JOBS_LISTED), _Largest(_JOBS_TO_SHRINK)
        self.timeline = Timeline()
        self.clusters: set[str] = set()
        self.fits = [0] * 11
        #: GiB-hours used, unused and not measured, by the quarter hour in which their jobs started.
        self.started: defaultdict[int, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])

    def add_time(self, usage: RunUsage) -> None:
        self.timeline.add(usage)
        if usage.cluster and len(self.clusters) < _CLUSTERS_NAMED:
            self.clusters.add(usage.cluster)

    def add(self, number: int, usage: RunUsage) -> None:
        held, peak_pct, mean = usage.gib_hours or 0, usage.peak_pct, usage.record.avg_mib
        self.add_time(usage)
        self.biggest.offer(held, number, usage)
        if spare := usage.spare_gib_hours:
            self.roomiest.offer(spare, number, usage)
        if peak_pct is not None:
            self.fits[10 if peak_pct > 100 else min(int(peak_pct // 10), 9)] += 1
        if usage.held_hours is not None and usage.start and 0 < usage.start < YEAR_3000:
            sums = self.started[usage.start // QUARTER]
            if mean is None:
                sums[2] += held
            else:
                used = min(usage.held_hours * mean / 1024, held)
                sums[0] += used
                sums[1] += held - used


def render(source: Source, summary: Summary, selection: Selection, context: PageContext) -> str:
    """Read every job, and return the page's HTML."""
    found = _Gathered()

    def add_unlisted(usage: RunUsage) -> None:
        found.add_time(usage)
        summary.add_unlisted(usage)

    source.on_unlisted = add_unlisted
    for number, usage in enumerate(summary.passing(source)):
        found.add(number, usage)
    jobs, groups, total = found.biggest.jobs(), summary.groups, summary.total
    sizes: list[tuple[str, float | None, float | None]]
    if summary.by == "job":
        sizes = [(f"{job.job_id} {job.name}", job.record.req_mib, job.record.peak_mib) for job in jobs]
    else:
        sizes = [(group.name, group.totals.req_mib, group.totals.peak_mib) for group in groups]
    in_full = jobs if selection.jobs and total.jobs <= text.IN_FULL else []
    period, before = _period(selection, found.timeline), context.before
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for shown in (amount, terminal.clip, terminal.count, duration, gib, terminal.percent):
        environment.filters[shown.__name__] = shown
    environment.filters.update(factor=text.factor, saved=text.saved_text, asked=detail.asked_text)
    environment.filters.update(jobs=text.jobs_text, peak_of_group=text.peak_text)
    environment.filters["money"] = partial(terminal.money, currency=summary.currency)
    environment.filters["cost"] = partial(text.cost_text, currency=summary.currency)
    return environment.get_template("page.html.j2").render(
        title=context.title or ", ".join(sorted(found.clusters)),
        by=_HEADINGS.get(summary.by, summary.by),
        summary=summary,
        groups=groups,
        total=total,
        jobs=jobs,
        in_full=[(job, detail.advice(job), _over_time(job)) for job in in_full],
        compared=[size for size in sizes if size[1] and size[2] is not None][:_COMPARED],
        to_shrink=found.roomiest.jobs(),
        fits=_fits(found.fits),
        period=period and _period_text(*period),
        in_use=period and found.timeline.gpu_seconds / max(period[1] - period[0], 1),
        use_chart=period and _in_use(found.timeline, period, context.capacity),
        memory_chart=period and _by_start(found.started, period),
        capacity=context.capacity,
        before=before,
        period_before=before and _period_text(before.since, before.until),
        in_use_before=before and before.timeline.gpu_seconds / max(before.until - before.since, 1),
        whole=source.whole,
        unlisted=source.unlisted,
        whole_text=list(text.whole_gpu_conclusions(source.whole)) if source.whole.jobs else [],
        suggestions=source.whole.suggestions[:_SUGGESTIONS],
        left_out=list(text.left_out(source)),
        omissions=[*text.gaps(total), *text.omissions(source)],
        headroom=HEADROOM_PCT,
    )


def _period(selection: Selection, timeline: Timeline) -> tuple[int, int] | None:
    """The period that was asked for, widened to cover all jobs. None if no job has times."""
    if not timeline.last_end:
        return None
    now = int(time.time())
    since = selection.since if selection.since and selection.since > 0 else timeline.first_start
    until = max(min(selection.until or 0, now), timeline.last_end)
    return min(since, timeline.first_start), until


def _period_text(since: int, until: int) -> str:
    first, last = datetime.fromtimestamp(since), datetime.fromtimestamp(max(until - 1, since))
    return f"{first:%Y-%m-%d}" + ("" if first.date() == last.date() else f" to {last:%Y-%m-%d}")


def _in_use(timeline: Timeline, period: tuple[int, int], capacity: int | None) -> Chart:
    unit, edges, labels = charts.time_axis(*period)
    lengths = [max(min(end, period[1]) - max(begin, period[0]), 1) for begin, end in zip(edges, edges[1:])]
    columns = []
    for label, length, *seconds in zip(
        labels, lengths, timeline.fractions.sums(edges), timeline.whole.sums(edges)
    ):
        shared, whole = (round(each / length, 6) for each in seconds)
        columns.append(
            ChartColumn(
                label, f"{label}: {amount(shared)} GPUs in fractions, {amount(whole)} whole", (shared, whole)
            )
        )
    key = (("used", "held in fractions"), ("whole", "held whole"))
    line = (capacity, f"capacity, {terminal.count(capacity, 'GPU')}") if capacity else None
    return Chart(unit.capitalize(), "GPUs held, on average", key, columns, line)


def _by_start(started: dict[int, list[float]], period: tuple[int, int]) -> Chart:
    unit, edges, labels = charts.time_axis(*period)
    sums = [[0.0, 0.0, 0.0] for _ in labels]
    for quarter, parts in started.items():
        at = min(max(bisect_right(edges, quarter * QUARTER) - 1, 0), len(sums) - 1)
        sums[at] = [so_far + part for so_far, part in zip(sums[at], parts)]
    columns = [
        ChartColumn(label, f"{label}: {amount(sum(parts))} GiB-hours held, {amount(parts[0])} used", parts)
        for label, parts in zip(labels, sums)
    ]
    key = (("used", "used"), ("held", "held but unused"), ("unknown", "not measured"))
    return Chart(f"{unit.capitalize()} in which the jobs started", "GiB-hours", key, columns)


def _fits(numbers: Sequence[int]) -> Chart:
    labels = [*(f"{10 * at}%" for at in range(10)), "over"]
    columns = [
        ChartColumn(label, terminal.count(number, "job"), (number,)) for label, number in zip(labels, numbers)
    ]
    return Chart("Peak memory, as a share of the request", "Jobs", (("used", ""),), columns, least_step=1)


def _over_time(usage: RunUsage) -> list[tuple[str, Chart]]:
    found, limit = series.of(usage.record), usage.record.limit_mib
    if found is None:
        return []

    def chart(points: Sequence[int | None], scale: float, y_title: str, line: str) -> Chart:
        columns = []
        for at, point in enumerate(points):
            label = duration(at * found.every_s)
            value = "not measured" if point is None else amount(point * scale)
            parts = (0, 100 * scale) if point is None else (point * scale, 0)
            columns.append(ChartColumn(label, f"{label}: {value}", parts))
        key = [("used", "used"), ("unknown", "not measured" if None in points else "")]
        return Chart("Time since the start", y_title, key, columns, (100 * scale, line))

    drawn = [
        ("Memory over time", chart(found.mem_series, limit / 102400, "GiB, at most", f"limit, {gib(limit)}"))
    ]
    if found.sm_series:
        drawn.append(("SM use over time", chart(found.sm_series, 1, "% of the time", "always busy")))
    return drawn
