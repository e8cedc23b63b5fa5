"""Reports for programs: CSV and JSON, with the same keys. Jobs are written as they are read."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from typing import TextIO

from slurm_fraction.text.terminal import printable
from slurm_fraction.usage.report.source import Source
from slurm_fraction.usage.report.totals import Summary, Totals
from slurm_fraction.usage.report.usage import IDLE, Usage

JOB_KEYS = (
    *("job_id", "name", "user", "account", "state", "start", "elapsed_s", "wait_s"),
    *("mode", "cap", "gpus", "req_mib", "limit_mib", "peak_mib", "avg_mib", "sm_pct", "end"),
    *("peak_pct", "sm_of_share_pct", "gib_hours", "gpu_hours_saved", "idle", "next_gres"),
    *("seen_mib", "oom"),
)
GROUP_KEYS = (
    *("jobs", "req_mib", "peak_mib", "peak_pct", "sm_pct", "sm_of_share_pct"),
    *("gib_hours", "spare_gib_hours", "gpu_hours_saved", "mean_wait_s", "max_wait_s"),
    *("idle_jobs", "idle_gib_hours", "stopped_jobs", "unmeasured_jobs", "oom_jobs"),
)

# Also after a semicolon, where spreadsheets in many countries start a new cell.
_FORMULA = re.compile(r'(^|;)(?=[ "]*[-=+@\uff0b\uff0d\uff1d\uff20])')


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)


def _hours(value: float | None) -> float | None:
    return None if value is None else round(float(value), 4)


def _job(usage: Usage) -> tuple[object, ...]:
    """The values of `JOB_KEYS`."""
    record = usage.record
    return (
        *usage[:8],
        *record[:9],
        _whole(usage.peak_pct),
        _whole(usage.sm_of_share_pct),
        _hours(usage.gib_hours),
        _hours(usage.gpu_hours_saved),
        usage.finding == IDLE,
        usage.next_gres,
        (record.peak_mib is None and record.least_mib) or None,
        record.oom,
    )


def _group(totals: Totals) -> tuple[float | None, ...]:
    return tuple((_hours if "hours" in key else _whole)(getattr(totals, key)) for key in GROUP_KEYS)


def _inert(text: str) -> str:
    """Text that a spreadsheet shows rather than runs."""
    return _FORMULA.sub(r"\1'", printable(text))


def _cell(value: object) -> object:
    if type(value) is str:
        return value if value.isalnum() else _inert(value)
    return ("true" if value else "false") if type(value) is bool else value


def _table(source: Source, summary: Summary) -> tuple[tuple[str, ...], Iterator[tuple[object, ...]]]:
    """The keys, and each row's values."""
    if summary.by == "job":
        return JOB_KEYS, map(_job, summary.passing(source))
    summary.take(source)
    return (summary.by, *GROUP_KEYS), ((name, *_group(totals)) for name, totals in summary.groups)


def write_csv(source: Source, summary: Summary, out: TextIO) -> None:
    keys, rows = _table(source, summary)
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(keys)
    writer.writerows(map(_cell, row) for row in rows)


def write_json(source: Source, summary: Summary, out: TextIO) -> None:
    keys, values = _table(source, summary)
    rows = (json.dumps(dict(zip(keys, row))) for row in values)
    out.write(f'{{"version": 1, "by": "{summary.by}", "{summary.by}s": [\n{next(rows, "")}')
    out.writelines(map(",\n".__add__, rows))
    total = json.dumps(dict(zip(GROUP_KEYS, _group(summary.total))))
    out.write(f'\n],\n"total": {total},\n"skipped": {json.dumps(asdict(source.skipped))}}}\n')
