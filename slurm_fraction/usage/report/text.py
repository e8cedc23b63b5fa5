"""Reports for people: a table of jobs or groups, or one job in full."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import chain, islice

import click

from slurm_fraction.core.record import NOT_MEASURED, Record
from slurm_fraction.text import terminal
from slurm_fraction.text.terminal import MISSING, Column, amount, clip, count, printable
from slurm_fraction.usage.report.advice import HEADROOM_PCT
from slurm_fraction.usage.report.source import Source
from slurm_fraction.usage.report.totals import Summary, Totals
from slurm_fraction.usage.report.usage import EVICTED, IDLE, LOST, OUT_OF_MEMORY, OVER_LIMIT, Usage

# With -j, up to this many runs are shown in full.
_IN_FULL = 3
_COLOURS = {IDLE: "yellow", OVER_LIMIT: "red", EVICTED: "red", LOST: "red", OUT_OF_MEMORY: "red"}

_JOB_COLUMNS = (
    Column("JOB"),
    Column("USER", expendable=1),
    Column("NAME", expendable=2),
    Column("STATE", expendable=4),
    Column("WAITED", right=True, expendable=6),
    Column("RAN", right=True, expendable=3),
    Column("ASKED", right=True),
    Column("PEAK", right=True),
    Column("", expendable=8),
    Column("SM", right=True),
    Column("SM/SHARE", right=True, expendable=7),
    Column("GiB-H", right=True, expendable=5),
    Column("NOTE", colours=_COLOURS),
    Column("ASK NEXT TIME"),
)
_GROUP_COLUMNS = (
    Column("JOBS", right=True),
    Column("ASKED", right=True),
    Column("PEAK", right=True),
    Column("", expendable=5),
    Column("SM", right=True),
    Column("SM/SHARE", right=True, expendable=3),
    Column("GiB-H", right=True),
    Column("SPARE GiB-H", right=True),
    Column("GPU-H SAVED", right=True, expendable=1),
    Column("MEAN WAIT", right=True, expendable=2),
    Column("IDLE JOBS", right=True),
    Column("STOPPED", right=True, expendable=4),
)

# Most values come again and again, and formatting them is most of the time that a long table takes.
_remembered = lru_cache(maxsize=1 << 13)
gib, duration, percent = map(_remembered, (terminal.gib, terminal.duration, terminal.percent))
_word = _remembered(partial(clip, length=16))


def lines(source: Source, summary: Summary, *, in_full: bool, width: int | None) -> Iterator[str]:
    """The report. `width` is a terminal's, where nothing may be printed while the progress bar shows."""
    usages = summary.passing(source)
    if summary.by != "job":
        summary.take(source)
        groups = [(clip(name, 32) or MISSING, *_group_cells(totals)) for name, totals in summary.groups]
        yield from terminal.table((Column(summary.by.upper()), *_GROUP_COLUMNS), groups, width)
    else:
        first = list(islice(usages, _IN_FULL + 1))
        if in_full and 0 < len(first) <= _IN_FULL:
            yield from [line for usage in first for line in ("", *_in_full(usage, width))][1:]
            return
        table = terminal.table(_JOB_COLUMNS, map(_job_cells, chain(first, usages)), width)
        yield from list(table) if width else table
    if not source.jobs:
        yield "No finished fractional job matches."
        return
    yield ""
    for line in _conclusions(summary.total):
        yield from textwrap.wrap(line, width or 200)


@_remembered
def _bar(pct: float | None) -> str:
    return "" if pct is None else f"{terminal.bar(pct / 100, 8)} {pct:3.0f}%"


def _peak(record: Record) -> str:
    if record.peak_mib is None and record.least_mib:
        return f">={terminal.gib(record.least_mib)}"
    return terminal.gib(record.peak_mib)


def _job_cells(usage: Usage) -> tuple[str, ...]:
    job_id, name, user, _, state, _, elapsed, wait, record, _, _, finding, _, _, _ = usage
    peak_pct, sm_pct = usage.peak_pct, usage.sm_of_share_pct
    return (
        printable(job_id),
        _word(user),
        clip(name, 20),
        _word(state),
        duration(wait),
        duration(elapsed if not elapsed or elapsed < 3600 else elapsed - elapsed % 60),
        gib(record.req_mib) if record.gpus == 1 else f"{record.gpus}x{gib(record.req_mib)}",
        _peak(record),
        _bar(peak_pct and round(peak_pct)),
        percent(record.sm_pct),
        percent(sm_pct and round(sm_pct)),
        amount(usage.gib_hours),
        finding,
        usage.next_gres or "",
    )


def _group_cells(totals: Totals) -> tuple[str, ...]:
    return (
        f"{totals.jobs:,}",
        gib(totals.req_mib),
        gib(totals.peak_mib),
        _bar(totals.peak_pct),
        percent(totals.sm_pct),
        percent(totals.sm_of_share_pct),
        amount(totals.gib_hours),
        amount(totals.spare_gib_hours),
        amount(totals.gpu_hours_saved),
        duration(totals.mean_wait_s),
        f"{totals.idle_jobs:,}",
        f"{totals.stopped_jobs:,}",
    )


def _conclusions(total: Totals) -> Iterator[str]:
    did = [] if total.gib_hours is None else [f"held {amount(total.gib_hours)} GiB-hours"]
    if total.peak_pct is not None:
        did.append(f"peaked at {percent(total.peak_pct)} of the memory asked for")
    yield f"{count(total.jobs, 'job')} {' and '.join(did) or 'ran'}."
    if total.gpu_hours_saved is not None:
        yield f"Against a whole GPU each, sharing saved {amount(total.gpu_hours_saved)} GPU-hours."
    yield from gaps(total)
    if total.spare_gib_hours:
        yield f"Asking for the suggested sizes would have freed {amount(total.spare_gib_hours)} GiB-hours."
    if total.idle_jobs:
        held = "" if total.idle_gib_hours is None else f" on {amount(total.idle_gib_hours)} GiB-hours"
        yield f"{count(total.idle_jobs, 'job')} sat idle{held}."
    if total.oom_jobs:
        yield f"{count(total.oom_jobs, 'job')} ran out of GPU memory."
    if total.mean_wait_s is not None:
        yield f"The mean wait was {duration(total.mean_wait_s)}, the longest {duration(total.max_wait_s)}."


def gaps(total: Totals) -> Iterator[str]:
    """Which jobs the sums of hours do not cover."""
    if total.timed_jobs < total.jobs:
        untimed = count(total.jobs - total.timed_jobs, "job")
        yield f"Hours leave out {untimed} of unknown length or size; Start, End and AllocTRES supply them."
    if total.saving_jobs < total.timed_jobs:
        unknown = count(total.timed_jobs - total.saving_jobs, "job")
        remedy = "; --gpu-memory supplies a size" if total.sized_jobs < total.jobs else ""
        yield f"GPU-hours saved leave out {unknown} whose SM use or GPU size is unknown{remedy}."


def omissions(source: Source) -> Iterator[str]:
    """What the report leaves out, other than jobs that plainly had no fraction."""
    skipped = source.skipped
    reasons = [
        count(number, noun) + rest
        for number, noun, rest in (
            (skipped.running, "running fraction", " (see `slurm-fraction status`)"),
            (skipped.never_started, "job", " that never started"),
            (skipped.foreign, "job", " with a foreign comment and no record"),
            (skipped.untrusted, "record", " in Comment only, which users can write (see --trust-comment)"),
            (skipped.damaged, "damaged record", ""),
            (skipped.unreadable, "unreadable row", ""),
        )
        if number
    ]
    if reasons:
        yield f"Skipped {', '.join(reasons)}."
    if source.ambiguous:
        yield (
            f"The length of {count(source.ambiguous, 'job')} is ambiguous, because the clocks went back "
            "and repeated an hour. Save the file with SLURM_TIME_FORMAT=%s, or add ElapsedRaw."
        )
    if source.sized_from_shards:
        yield (
            f"Without a record, {count(source.sized_from_shards, 'job')} counted at "
            f"{terminal.gib(source.assume.shard_mib)} for each shard held."
        )
    if source.first_problem:
        yield f"The first fault: {printable(source.first_problem)}"


def _in_full(usage: Usage, width: int | None) -> Iterator[str]:
    record = usage.record
    owner = " / ".join(printable(text) for text in (usage.user, usage.account) if text)
    yield click.style(f"Job {printable(usage.job_id)}  {clip(usage.name, 60)}".rstrip(), bold=True)
    held = f"{gib(record.req_mib)} on " + ("one GPU" if record.gpus == 1 else f"each of {record.gpus} GPUs")
    if record.limit_mib > record.req_mib:
        held += f", bursting to {gib(record.limit_mib)}"
    if record.mode != NOT_MEASURED:
        held += f", mode {record.mode}" + ("" if record.cap == NOT_MEASURED else f", {record.cap} limit")
    peak = _memory(record.peak_mib, record.req_mib)
    if record.peak_mib is None and record.least_mib:
        peak += f"; at least {gib(record.least_mib)}"
    sm = None if record.sm_pct is None else _meter(record.sm_pct, 100, f"{record.sm_pct}% of the time")
    if sm and usage.share and usage.sm_of_share_pct is not None:
        sm += f", {percent(usage.sm_of_share_pct)} of its {percent(100 * usage.share)} share"
    cost = "" if usage.gib_hours is None else f"{amount(usage.gib_hours)} GiB-hours"
    if usage.gpu_hours_saved is not None:
        cost += f"; {amount(usage.gpu_hours_saved)} GPU-hours saved against whole GPUs"
    gres = usage.next_gres
    for label, text in (
        ("Owner", owner),
        ("State", ", ".join(filter(None, (printable(usage.state), usage.finding)))),
        ("Time", f"waited {duration(usage.wait_s)}, ran {duration(usage.elapsed_s)}"),
        ("Held", held),
        ("Peak memory", peak),
        ("Mean memory", _memory(record.avg_mib, record.req_mib)),
        ("SM use", sm or "not measured"),
        ("Cost", cost),
        ("Next time", gres and click.style(f"--gres={gres}" if usage.next_mib else gres, bold=True)),
    ):
        if text:
            yield f"  {label:<12} {text}"
    yield ""
    yield from textwrap.wrap(
        _advice(usage), min(width or 100, 100), initial_indent="  ", subsequent_indent="  "
    )


def _meter(value: int, of: int, text: str) -> str:
    return f"{terminal.bar(value / of if of else 0, 20)}  {text}"


def _memory(mib: int | None, req_mib: int) -> str:
    if mib is None:
        return "not measured"
    return _meter(
        mib, req_mib, f"{gib(mib)}, {percent(100 * mib / req_mib if req_mib else None)} of the request"
    )


def _advice(usage: Usage) -> str:
    own, record, advised = usage.record, usage.basis, usage.next_mib
    asked = f"You asked for {gib(record.req_mib)} and peaked at {_peak(record)}"
    asked += "." if record.least_mib == own.least_mib else " in another run."
    if record.end == "over_limit":
        return (
            f"The job was stopped for passing its limit of {gib(record.limit_mib)}. It may need more still."
        )
    if record.starved:
        return f"{asked} A neighbour took more than its share, so this job may have run short within its own."
    if record.oom:
        return (
            f"The job ran out of GPU memory with a limit of {gib(record.limit_mib)}. It may need more still."
        )
    if record.end == "evicted":
        return f"{asked} A neighbour took the burst memory back: have the peak guaranteed."
    if (advised or 0) > record.req_mib and usage.state == "FAILED":
        return f"{asked} It failed close to its limit, so it probably ran out of GPU memory."
    if usage.finding == LOST:
        return "A node was lost, and its measurements with it."
    if own.end is None:
        return "No usage is on record. It arrives within seconds of a job's end, unless its node was lost."
    if own.peak_mib is None:
        return "The job may have used more memory than was measured, so there is no advice."
    if record.peak_mib is None:
        return "The peak of another run of this job is not known, so there is no advice."
    if advised is None:
        return f"{asked} The job did not complete, so the peak may be less than it needs."
    if advised == 0:
        return "The job never touched the GPU. Without --gres it would wait less."
    if advised > record.req_mib:
        return f"{asked} Memory past the guarantee is not certain to be there: have the peak guaranteed."
    if advised < record.req_mib:
        asked += f" {gib(advised)} leaves at least {HEADROOM_PCT}% to spare, and fits on more GPUs."
        if record.mode == "sm" and not record.number("sm_max"):
            asked += " Its share of the SMs shrinks with it, unless you add gpu_sm."
    else:
        asked += " That is a good fit."
    return asked + (" It held memory but ran next to no kernels." if usage.finding == IDLE else "")
