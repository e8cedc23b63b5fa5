"""One run in full, for a terminal, and the advice in words."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

import click

from slurm_fraction.core.headroom import HEADROOM_PCT
from slurm_fraction.core.outcome import failed_near_limit, survived_refusal, was_retried
from slurm_fraction.core.record import NOT_MEASURED, Record
from slurm_fraction.core.sm_use import BUSY_PCT
from slurm_fraction.slurm.db import gpu_use
from slurm_fraction.text import terminal
from slurm_fraction.text.terminal import amount, clip, duration, gib, percent, printable
from slurm_fraction.usage.report.figures import series, slowed
from slurm_fraction.usage.report.figures.totals import Summary
from slurm_fraction.usage.report.figures.usage import IDLE, LOST, WHOLE, RunUsage
from slurm_fraction.usage.report.output import refusals, slowdown, unknown_peak

_SOURCES = {
    gpu_use.JOBSTATS: "Jobstats",
    gpu_use.SLURM: "Slurm's gres/gpumem, which is sampled for each task",
}
_CHART_HEIGHT = 4
#: From this SM use on, a job would notice its neighbours.
_NOTICES_PCT = 50


def peak_text(record: Record) -> str:
    if record.peak_mib is None and record.least_mib:
        return f">={terminal.gib(record.least_mib)}"
    return terminal.gib(record.peak_mib)


def asked_text(usage: RunUsage) -> str:
    """What the run held of each GPU, and how many there were."""
    record = usage.record
    if record.cap == WHOLE:
        each = "MIG" if usage.share and usage.share < 1 else "GPU"
    else:
        each = gib(record.req_mib or None)
    return f"{record.gpus}x{each}" if record.gpus > 1 and each != terminal.MISSING else each


def factor_text(factor: float | None) -> str:
    return terminal.MISSING if factor is None else f"{factor:.1f}x"


def _slowdown_text(record: Record) -> str:
    if record.slowdown is None:
        return "not measured"
    about = "up to about" if slowed.was_slowed(record) else "about"
    text = f"ran {about} {record.slowdown:.1f} times as long as it would have alone"
    alone = slowed.sm_pct_alone(record)
    return (
        f"{text}, where its SM use would be up to {alone}%" if alone and slowed.was_slowed(record) else text
    )


def _saving_text(usage: RunUsage) -> str:
    if usage.record.cap == WHOLE or usage.gpu_hours is None:
        return ""
    if usage.gpu_hours_saved is None:
        return "; the saving against whole GPUs is unknown"
    return f"; {amount(usage.gpu_hours_saved)} GPU-hours saved against whole GPUs"


def lines(usage: RunUsage, summary: Summary, width: int | None) -> Iterator[str]:
    record = usage.record
    owner = " / ".join(printable(text) for text in (usage.user, usage.account) if text)
    yield click.style(f"Job {printable(usage.job_id)}  {clip(usage.name, 60)}".rstrip(), bold=True)
    held = f"{gib(record.req_mib)} on " + ("one GPU" if record.gpus == 1 else f"each of {record.gpus} GPUs")
    if record.limit_mib > record.req_mib:
        held += f", bursting to {gib(record.limit_mib)}"
    if record.cap == WHOLE:
        held = terminal.count(record.gpus, "MIG slice" if usage.share and usage.share < 1 else "whole GPU")
        held += f" of {gib(record.req_mib)}" if record.req_mib else ""
    elif not record.req_mib:
        held = "unknown"
    elif record.mode != NOT_MEASURED:
        held += f", mode {record.mode}" + ("" if record.cap == NOT_MEASURED else f", {record.cap} limit")
    peak = _memory(record.peak_mib, record.req_mib)
    if record.peak_mib is None and (known := unknown_peak.in_words(record)):
        peak += f"; {known}"
    seen = " that was seen" if slowed.sm_pct_has_gaps(record) else ""
    sm = None if record.sm_pct is None else _meter(record.sm_pct, 100, f"{record.sm_pct}% of the time{seen}")
    if not sm and (most := record.number("sm_peak_pct")):
        sm = f"{most}% at its highest; the mean was not measured"
    elif sm and record.cap != WHOLE and usage.share and usage.sm_of_share_pct is not None:
        sm += f", {percent(usage.sm_of_share_pct)} of its {percent(100 * usage.share)} share"
    cost = [
        f"{amount(hours)} {unit}-hours"
        for hours, unit in ((usage.gib_hours, "GiB"), (usage.gpu_hours, "GPU"))
        if hours is not None
    ]
    if (price := usage.cost) is not None:
        cost.append(terminal.money(price, summary.currency))
    idle = record.number("idle_s")
    places = (("partition", usage.partition), ("QOS", usage.qos), ("GPU", usage.gpu_model))
    gres = usage.next_gres
    for label, text in (
        ("Owner", owner),
        ("State", ", ".join(filter(None, (printable(usage.state), usage.finding)))),
        ("Time", f"waited {duration(usage.wait_s)}, ran {duration(usage.elapsed_s)}"),
        ("Where", ", ".join(f"{label} {clip(name, 32)}" for label, name in places if name)),
        ("Held", held),
        ("Peak memory", peak),
        ("Mean memory", _memory(record.avg_mib, record.req_mib)),
        ("SM use", sm or "not measured"),
        ("Slowdown", None if record.cap == WHOLE else _slowdown_text(record)),
        ("Idle", idle and f"for {duration(idle)} at a stretch"),
        ("Measured by", _SOURCES.get(record.text("source") or "")),
        ("Cost", ", ".join(cost) + _saving_text(usage)),
        ("Next time", gres and click.style(f"--gres={gres}" if usage.next_mib else gres, bold=True)),
    ):
        if text:
            yield f"  {label:<12} {text}"
    if over_time := series.of(record):
        each = 2 if (width or 80) >= 72 else 1
        top = over_time.top_pct
        yield from _chart(
            "Memory", over_time.mem_series, top, gib(record.limit_mib * top / 100), over_time.every_s, each
        )
        if over_time.sm_series:
            yield from _chart("SM use", over_time.sm_series, 100, "100%", over_time.every_s, each)
    yield ""
    yield from textwrap.wrap(
        advice(usage), min(width or 100, 100), initial_indent="  ", subsequent_indent="  "
    )


def _chart(
    title: str, points: Sequence[int | None], top: int, top_text: str, every_s: int, each: int
) -> Iterator[str]:
    each *= max(series.USUAL_POINTS // len(points), 1)
    drawn = terminal.columns_chart([point and point / top for point in points], _CHART_HEIGHT, each)
    side, corner, floor = tuple(terminal.glyphs("│└─", "|+-"))
    yield ""
    for at, line in enumerate(drawn):
        label = f"{title:<7}{top_text:>6}" if at == 0 else ""
        yield f"  {label:<13}{side}{line}".rstrip()
    length, end = len(drawn[0]), duration(len(points) * every_s)
    yield f"  {'0':>13}{corner}{floor * length}"
    yield f"{'':16}{'start':<{max(length - len(end), 6)}}{end}" + (
        "  ? is not measured" if None in points else ""
    )


def _meter(value: int, of: int, text: str) -> str:
    return f"{terminal.bar(value / of if of else 0, 20)}  {text}"


def _memory(mib: int | None, req_mib: int) -> str:
    if mib is None:
        return "not measured"
    if not req_mib:
        return gib(mib)
    return _meter(mib, req_mib, f"{gib(mib)}, {percent(100 * mib / req_mib)} of the request")


def advice(usage: RunUsage) -> str:
    """The paragraph that ends a run's details: on its size, and on its slowdown if it had any."""
    record, timed_out = usage.record, usage.state == "TIMEOUT"
    if not (slowed.was_held_up(record) if timed_out else slowed.was_slowed(record)):
        return _advice_on_size(usage)
    if timed_out and slowed.lacked_a_whole_gpu(record):
        opening = "The job reached its time limit."
    else:
        opening = _advice_on_size(usage)
    return f"{opening} {slowdown.in_words(record)} {slowdown.brief_remedy(record, timed_out=timed_out)}"


def _advice_on_size(usage: RunUsage) -> str:
    return " ".join(filter(None, [_verdict(usage), *refusals.story(usage), refusals.remedy(usage)]))


def _verdict(usage: RunUsage) -> str:
    """What to say about a run's size. The first case that applies wins."""
    own, record, advised = usage.record, usage.basis, usage.next_mib
    size = "a whole GPU" if own.cap == WHOLE else gib(record.req_mib)
    had = "Its last run had" if record.number("was_mib") else "You asked for"
    between = unknown_peak.in_words(record) if record.bound_mib else None
    peaked = f"the peak was {between}" if between else f"peaked at {peak_text(record)}"
    asked = f"{had} {size} and {peaked}"
    asked += "." if record.least_mib == own.least_mib else " in another run."
    if was_retried(own):
        how = "was stopped for passing" if own.end == "over_limit" else "was refused GPU memory at"
        return f"This run {how} its limit of {gib(own.limit_mib)}."
    if record.end == "over_limit":
        return (
            f"The job was stopped for passing its limit of {gib(record.limit_mib)}. It may need more still."
        )
    if own.end == "idle":
        idle = own.number("idle_s")
        return (
            f"The job was cancelled because it left its GPU idle{f' for {duration(idle)}' if idle else ''}. "
            "End a job when its work is done, and do work that needs no GPU in a job of its own."
        )
    if record.starved:
        return f"{asked} A neighbour took more than its share, so this job may have run short within its own."
    if record.oom and not survived_refusal(record, usage.state):
        return (
            f"The job ran out of GPU memory with a limit of {gib(record.limit_mib)}. It may need more still."
        )
    if record.end == "evicted":
        return f"{asked} A neighbour took the burst memory back: have the peak guaranteed."
    if (advised or 0) > record.req_mib and failed_near_limit(record, usage.state):
        return f"{asked} It failed close to its limit, so it probably ran out of GPU memory."
    if usage.finding == LOST:
        return "A node was lost, and its measurements with it."
    if own.end is None and own.cap == WHOLE:
        return "This job's GPU memory was not measured, or only in part, so there is no advice."
    if own.end is None:
        return "No usage is on record. It arrives within seconds of a job's end, unless its node was lost."
    if survived_refusal(own, usage.state) and advised == own.limit_mib:
        return f"{asked} It takes what it is given, so it can keep its size."
    if own.peak_mib is None and advised is None:
        return unknown_peak.why_no_advice(usage)
    if record.peak_mib is None and advised is None:
        seen = f" It used at least {gib(record.least_mib)}." if record.least_mib > own.least_mib else ""
        return f"The peak of another run of this job is not known, so there is no advice.{seen}"
    if advised is None and record.peak_mib == 0:
        return "This run did not reach the GPU, so it says nothing of the size that the job needs."
    if advised is None and own.cap == WHOLE and not own.req_mib:
        return f"{asked} The size of its GPU is unknown, so there is no advice; --gpu-memory supplies one."
    if advised is None and refusals.is_unsure(usage):
        return f"{asked} So short a run does not show that the job did its work, so there is no advice."
    if advised is None or (usage.state == "FAILED" and record.number("was_mib")):
        return f"{asked} The job did not complete, so the peak may be less than it needs."
    if advised == 0:
        return "The job never touched the GPU. Without --gres it would wait less."
    if own.cap == WHOLE:
        if (record.sm_pct or 0) >= BUSY_PCT:
            return (
                f"{asked} It kept its GPU busy {record.sm_pct}% of the time, so sharing would only slow it."
            )
        if usage.needs_whole_gpus:
            return f"{asked} That is a good fit."
        asked += (
            f" A fraction of {gib(advised)} leaves at least {HEADROOM_PCT}% to spare, and may start sooner."
        )
        if (own.sm_pct or 0) >= _NOTICES_PCT:
            asked += (
                f" The job kept its GPU busy {own.sm_pct}% of the time, so busy neighbours would slow it."
            )
        elif own.sm_pct is None:
            asked += " Its mean SM use is unknown. If it keeps its GPU busy, neighbours would slow it."
        return asked
    if advised > record.req_mib:
        return f"{asked} Memory past the guarantee is not certain to be there: have the peak guaranteed."
    if advised < record.req_mib:
        asked += f" {gib(advised)} leaves at least {HEADROOM_PCT}% to spare, and fits on more GPUs."
        asked = " ".join([asked, *slowdown.cost_of_less(record)])
    else:
        asked += " That is a good fit."
    return asked + (" It held memory but ran next to no kernels." if usage.finding == IDLE else "")
