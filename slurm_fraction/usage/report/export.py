"""Reports for programs: CSV and JSON, with the same keys. Jobs are written as they are read."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from json.encoder import encode_basestring_ascii
from typing import Final, TextIO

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

_TEXTS: Final = 5
_FIGURES = dict.fromkeys(JOB_KEYS[_TEXTS : JOB_KEYS.index("next_gres")], "%s")
_CSV_FIGURES = ",".join(_FIGURES.values())
_JSON_TEXTS = ", ".join(f'"{key}": %s' for key in JOB_KEYS[:_TEXTS])
_JSON_FIGURES = ", ".join(
    f'"{key}": "{form}"' if key in ("mode", "cap", "end") else f'"{key}": {form}'
    for key, form in _FIGURES.items()
)
_HARMLESS = re.compile(",".join([r"(?:\w[\w.+-]*)?"] * _TEXTS), re.ASCII)
# Also after a semicolon, where spreadsheets in many countries start a new cell.
_FORMULA = re.compile(r'(^|;)(?=[ "]*[-=+@\uff0b\uff0d\uff1d\uff20])')


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)


def _hours(value: float | None) -> float | None:
    return None if value is None else round(float(value), 4)


def _figures(usage: Usage, template: str, missing: str) -> str:
    """The values from `start` to `idle`. None needs quoting, and one format is far quicker than a library."""
    peak_pct, sm_pct, saved = usage.peak_pct, usage.sm_of_share_pct, usage.gpu_hours_saved
    held = usage.gib_hours
    values = (
        usage[_TEXTS:8]
        + usage.record[:9]
        + (
            None if peak_pct is None else round(peak_pct),
            None if sm_pct is None else round(sm_pct),
            None if held is None else f"{held:.4f}",
            None if saved is None else f"{saved:.4f}",
            "true" if usage.finding == IDLE else "false",
        )
    )
    text = template % values
    return text.replace("None", missing) if None in values else text


def _evidence(usage: Usage, missing: str) -> tuple[int | str, str]:
    """The values of `seen_mib` and `oom`."""
    record = usage.record
    return (record.peak_mib is None and record.least_mib) or missing, "true" if record.oom else "false"


def _group(totals: Totals) -> tuple[float | None, ...]:
    return tuple((_hours if "hours" in key else _whole)(getattr(totals, key)) for key in GROUP_KEYS)


def _inert(text: str) -> str:
    """Text that a spreadsheet shows rather than runs."""
    return _FORMULA.sub(r"\1'", printable(text))


def _cell(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if "," in text or '"' in text else text


def write_csv(source: Source, summary: Summary, out: TextIO) -> None:
    if summary.by != "job":
        summary.take(source)
        writer = csv.writer(out, lineterminator="\n")
        writer.writerow((summary.by, *GROUP_KEYS))
        writer.writerows((_inert(name), *_group(totals)) for name, totals in summary.groups)
        return
    out.write(",".join(JOB_KEYS) + "\n")
    for usage in source:
        texts = ",".join(usage[:_TEXTS])
        if not _HARMLESS.fullmatch(texts):
            texts = ",".join(_cell(_inert(text)) for text in usage[:_TEXTS])
        seen, oom = _evidence(usage, "")
        out.write(
            f"{texts},{_figures(usage, _CSV_FIGURES, '')},{_cell(usage.next_gres or '')},{seen},{oom}\n"
        )


def _json_job(usage: Usage) -> str:
    figures, gres = _figures(usage, _JSON_FIGURES, "null"), usage.next_gres
    if usage.record.end is None:
        figures = figures.replace('"end": "null"', '"end": null')
    texts = _JSON_TEXTS % tuple(map(encode_basestring_ascii, usage[:_TEXTS]))
    advised, (seen, oom) = encode_basestring_ascii(gres) if gres else "null", _evidence(usage, "null")
    return f'{{{texts}, {figures}, "next_gres": {advised}, "seen_mib": {seen}, "oom": {oom}}}'


def write_json(source: Source, summary: Summary, out: TextIO) -> None:
    rows: Iterator[str]
    if summary.by == "job":
        rows = map(_json_job, summary.passing(source))
    else:
        summary.take(source)
        keys = (summary.by, *GROUP_KEYS)
        rows = (json.dumps(dict(zip(keys, (name, *_group(totals))))) for name, totals in summary.groups)
    out.write(f'{{"version": 1, "by": "{summary.by}", "{summary.by}s": [\n{next(rows, "")}')
    out.writelines(map(",\n".__add__, rows))
    total = json.dumps(dict(zip(GROUP_KEYS, _group(summary.total))))
    out.write(f'\n],\n"total": {total},\n"skipped": {json.dumps(asdict(source.skipped))}}}\n')
