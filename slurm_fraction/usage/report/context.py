"""What the page compares a period with: the cluster's GPUs, and the period before."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import datetime, timezone
from typing import NamedTuple

from slurm_fraction.core.errors import FractionError
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.nodes import node_entry
from slurm_fraction.slurm.nodes.capacity import gpu_count
from slurm_fraction.usage.report.figures.months import month_start
from slurm_fraction.usage.report.figures.timeline import Timeline
from slurm_fraction.usage.report.figures.totals import Totals
from slurm_fraction.usage.report.figures.usage import YEAR_3000
from slurm_fraction.usage.report.sacct.selection import Selection
from slurm_fraction.usage.report.source import Source


class PeriodBefore(NamedTuple):
    since: int
    until: int
    total: Totals
    timeline: Timeline


class PageContext(NamedTuple):
    title: str | None = None
    capacity: int | None = None
    before: PeriodBefore | None = None


def capacity(slurm: SlurmClient, selection: Selection) -> int | None:
    """How many GPUs the selected nodes have today. None if sinfo cannot tell."""
    if selection.jobs or selection.clusters:
        return None
    flags = (("partition", selection.partition), ("nodes", selection.nodelist))
    try:
        nodes = node_entry.entries(slurm, *(f"--{flag}={text}" for flag, text in flags if text))
    except FractionError:
        return None
    return sum(map(gpu_count, nodes)) or None


def period_before(
    selection: Selection, read: Callable[[Selection], AbstractContextManager[Source]]
) -> PeriodBefore | None:
    """The totals of the period before the selected one: as many calendar months, or else as many seconds.

    Returns None unless a job ended in that period, since a saved file may not reach back so far.
    """
    since, until = selection.since, selection.until or int(time.time())
    if selection.jobs or since is None or not 0 < since < until < YEAR_3000:
        return None
    first, last = datetime.fromtimestamp(since), datetime.fromtimestamp(until)
    start = max(2 * since - until, 1)
    if start > 1 and (since, until) == (
        month_start(first.year, first.month),
        month_start(last.year, last.month),
    ):
        start = month_start(first.year, 2 * first.month - last.month - 12 * (last.year - first.year))
    starttime, endtime = (datetime.fromtimestamp(at, timezone.utc).isoformat() for at in (start, since))
    total, timeline = Totals(), Timeline()
    with read(replace(selection, starttime=starttime, endtime=endtime)) as source:
        source.on_unlisted = timeline.add
        for usage in source:
            total.add(usage)
            timeline.add(usage)
    return PeriodBefore(start, since, total, timeline) if timeline.first_end < since else None
