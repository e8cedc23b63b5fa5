"""Reports for programs: CSV and JSON, with the same keys. Jobs are written as they are read."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from typing import TextIO

from slurm_fraction.text.terminal import printable
from slurm_fraction.usage.report.figures import series
from slurm_fraction.usage.report.figures.totals import PLURALS, Summary, Totals
from slurm_fraction.usage.report.figures.usage import CANCELLED_IDLE, IDLE, RunUsage
from slurm_fraction.usage.report.figures.whole import WholeGpus
from slurm_fraction.usage.report.source import Source

JOB_KEYS = (
    *("job_id", "name", "user", "account", "state", "start", "elapsed_s", "wait_s"),
    *("mode", "cap", "gpus", "req_mib", "limit_mib", "peak_mib", "avg_mib", "sm_pct", "end"),
    *("peak_pct", "sm_of_share_pct", "gib_hours", "gpu_hours_saved", "idle", "next_gres"),
    *("seen_mib", "oom", "qos", "partition", "gpu_model", "idle_s", "gpu_hours", "cost", "slowdown"),
    *("refusals", "retry_mib", "no_retry", "unbilled", "bound_mib"),
)
GROUP_KEYS = (
    *("jobs", "req_mib", "peak_mib", "peak_pct", "sm_pct", "sm_of_share_pct"),
    *("gib_hours", "spare_gib_hours", "gpu_hours_saved", "mean_wait_s", "max_wait_s"),
    *("idle_jobs", "idle_gib_hours", "stopped_jobs", "unmeasured_jobs", "oom_jobs", "gpu_hours", "cost"),
)
#: These end every group's row, also after `next_gres`, since a script may read CSV by position.
LAST_GROUP_KEYS = ("slowdown", "saving_unknown_jobs", "unbilled")
_WHOLE_KEYS = (
    "jobs",
    "gpu_hours",
    "measured_jobs",
    "measured_gpu_hours",
    "gpu_hours_freed",
    "gpu_hours_freed_not_busy",
    "busy_jobs",
    "sm_unknown_jobs",
    "cpus_needed_per_gpu",
    "ram_mib_needed_per_gpu",
)

# Finds where a spreadsheet would see the start of a formula. That is also so after a semicolon, where
# spreadsheets in many countries start a new cell.
_FORMULA = re.compile(r'(^|;)(?=[ "]*[-=+@\uff0b\uff0d\uff1d\uff20])')


def _rounded(value: float | None) -> int | None:
    return None if value is None else round(value)


def _hours(value: float | None) -> float | None:
    return None if value is None else round(float(value), 4)


def _job(usage: RunUsage) -> tuple[object, ...]:
    """The values of `JOB_KEYS`."""
    record, gpu_hours = usage.record, usage.gpu_hours
    return (
        *usage[:8],
        *(record[:9] if record.req_mib else (*record[:2], record.gpus or None, None, None, *record[5:9])),
        _rounded(usage.peak_pct),
        _rounded(usage.sm_of_share_pct),
        _hours(usage.gib_hours),
        _hours(usage.gpu_hours_saved),
        usage.finding in (IDLE, CANCELLED_IDLE),
        usage.next_gres,
        (record.peak_mib is None and record.least_mib) or None,
        record.oom,
        usage.qos or None,
        usage.partition or None,
        usage.gpu_model or None,
        record.number("idle_s") if ";idle_s=" in record.extra else None,
        _hours(gpu_hours),
        None if usage.rate is None else _hours(usage.cost),
        usage.slowdown,
        record.refusals,
        record.number("retry_mib") if ";retry_mib=" in record.extra else None,
        record.text("no_retry") if ";no_retry=" in record.extra else None,
        usage.unbilled or None,
        record.bound_mib,
    )


def _group(totals: Totals, summary: Summary, *between: str | None) -> tuple[object, ...]:
    """The values of `GROUP_KEYS`, then `between`, then those of `LAST_GROUP_KEYS`."""
    figures = ((_hours if "hours" in key else _rounded)(getattr(totals, key)) for key in GROUP_KEYS[:-1])
    last = (totals.slowdown and round(totals.slowdown, 2), totals.saving_unknown_jobs, totals.unbilled)
    return (*figures, _hours(summary.cost(totals)), *between, *last)


def _series(usage: RunUsage) -> dict[str, object]:
    found = series.of(usage.record)
    return found._asdict() if found else dict.fromkeys(series.RecordedSeries._fields)


def _whole_gpus(whole: WholeGpus) -> dict[str, object]:
    return {
        **{key: (_hours if "hours" in key else _rounded)(getattr(whole, key)) for key in _WHOLE_KEYS},
        "suggestions": [
            each._replace(gpu_hours_freed=_hours(each.gpu_hours_freed))._asdict()
            for each in whole.suggestions
        ],
    }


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
    if summary.by == "name":
        rows = ((g.name, g.user, *_group(g.totals, summary, g.next_gres)) for g in summary.groups)
        return ("name", "user", *GROUP_KEYS, "next_gres", *LAST_GROUP_KEYS), rows
    rows = ((g.name, *_group(g.totals, summary)) for g in summary.groups)
    return (summary.by, *GROUP_KEYS, *LAST_GROUP_KEYS), rows


def write_csv(source: Source, summary: Summary, out: TextIO) -> None:
    keys, rows = _table(source, summary)
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(keys)
    writer.writerows(map(_cell, row) for row in rows)


def write_json(source: Source, summary: Summary, out: TextIO, *, with_series: bool = False) -> None:
    if with_series and summary.by == "job":
        jobs = summary.passing(source)
        rows = (json.dumps({**dict(zip(JOB_KEYS, _job(job))), **_series(job)}) for job in jobs)
    else:
        keys, values = _table(source, summary)
        rows = (json.dumps(dict(zip(keys, row))) for row in values)
    out.write(f'{{"version": 1, "by": "{summary.by}", "{PLURALS[summary.by]}": [\n{next(rows, "")}')
    out.writelines(map(",\n".__add__, rows))
    rest = {
        "total": dict(zip(GROUP_KEYS + LAST_GROUP_KEYS, _group(summary.total, summary))),
        "whole_gpus": _whole_gpus(source.whole),
        "skipped": asdict(source.skipped),
        "unbilled": [job._asdict() for job in source.unbilled.jobs],
    }
    out.write("\n],\n" + ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in rest.items()) + "}\n")
