"""Reports for programs: CSV and JSON, with the same keys. Jobs are written as they are read."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import islice
from typing import Final, TextIO, Union

from slurm_fraction.accounting.report.source import Source
from slurm_fraction.accounting.report.totals import Summary, Totals
from slurm_fraction.accounting.report.usage import IDLE, Usage
from slurm_fraction.terminal import printable

Row = tuple[Union[str, float, None], ...]

JOB_KEYS = (
    *("job_id", "name", "user", "account", "state", "start", "elapsed_s", "wait_s"),
    *("mode", "cap", "gpus", "req_mib", "limit_mib", "peak_mib", "avg_mib", "sm_pct", "end"),
    *("peak_pct", "sm_of_share_pct", "gib_hours", "gpu_hours_saved", "idle", "next_gres"),
)
GROUP_KEYS = (
    *("jobs", "req_mib", "peak_mib", "peak_pct", "sm_pct", "sm_of_share_pct"),
    *("gib_hours", "spare_gib_hours", "gpu_hours_saved", "mean_wait_s", "max_wait_s"),
    *("idle_jobs", "idle_gib_hours", "stopped_jobs", "unmeasured_jobs"),
)

_TEXTS: Final = 5
# Also after a semicolon, where spreadsheets in many countries start a new cell.
_FORMULA = re.compile(r'(^|;)(?=[ "]*[-=+@\uff0b\uff0d\uff1d\uff20])')


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)


def _hours(value: float | None) -> float | None:
    return None if value is None else round(value * 10000) / 10000


def _job(usage: Usage) -> Row:
    return (
        *usage[:8],
        *usage.record[:9],
        _whole(usage.peak_pct),
        _whole(usage.sm_of_share_pct),
        _hours(usage.gib_hours),
        _hours(usage.gpu_hours_saved),
        usage.finding == IDLE,
        usage.next_gres,
    )


def _group(totals: Totals) -> Row:
    return tuple((_hours if "hours" in key else _whole)(getattr(totals, key)) for key in GROUP_KEYS)


def _inert(text: str) -> str:
    """Text that a spreadsheet shows rather than runs."""
    return _FORMULA.sub(r"\1'", printable(text))


def write_csv(source: Source, summary: Summary, out: TextIO) -> None:
    writer = csv.writer(out, lineterminator="\n")
    if summary.by == "job":
        writer.writerow(JOB_KEYS)
        for usage in summary.passing(source):
            row, texts = _job(usage), ";".join(usage[:_TEXTS])
            if not texts.isprintable() or _FORMULA.search(texts):
                row = (*map(_inert, usage[:_TEXTS]), *row[_TEXTS:])
            writer.writerow(row)
    else:
        summary.take(source)
        writer.writerow((summary.by, *GROUP_KEYS))
        writer.writerows((_inert(name), *_group(totals)) for name, totals in summary.groups)


def write_json(source: Source, summary: Summary, out: TextIO) -> None:
    rows: Iterator[dict[str, object]]
    if summary.by == "job":
        rows = (dict(zip(JOB_KEYS, _job(usage))) for usage in summary.passing(source))
    else:
        summary.take(source)
        keys = (summary.by, *GROUP_KEYS)
        rows = (dict(zip(keys, (name, *_group(totals)))) for name, totals in summary.groups)
    out.write(f'{{"version": 1, "by": "{summary.by}", "{summary.by}s": [')
    for number, batch in enumerate(_batches(rows)):
        out.write(("," if number else "") + "\n" + json.dumps(batch, check_circular=False)[1:-1])
    total = json.dumps(dict(zip(GROUP_KEYS, _group(summary.total))))
    out.write(f'\n], "total": {total},\n"skipped": {json.dumps(asdict(source.skipped))}}}\n')


def _batches(rows: Iterable[dict[str, object]]) -> Iterator[list[dict[str, object]]]:
    remaining = iter(rows)
    while batch := list(islice(remaining, 200)):
        yield batch
