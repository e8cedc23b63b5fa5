"""Reports for people: a table of jobs or groups, and what it comes to."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, islice
from operator import itemgetter

from slurm_fraction.text import terminal
from slurm_fraction.text.terminal import MISSING, Column, amount, clip, count, printable
from slurm_fraction.usage.report.figures.prices import Prices
from slurm_fraction.usage.report.figures.totals import Group, Summary, Totals
from slurm_fraction.usage.report.figures.usage import (
    CANCELLED_IDLE,
    EVICTED,
    IDLE,
    LOST,
    OUT_OF_MEMORY,
    OVER_LIMIT,
    RETRIED,
    RunUsage,
)
from slurm_fraction.usage.report.figures.whole import WholeGpus
from slurm_fraction.usage.report.output import detail
from slurm_fraction.usage.report.source import Source

# With -j, up to this many runs are shown in full.
IN_FULL = 3
_SUGGESTIONS_SHOWN = 15
_COLOURS = {
    IDLE: "yellow",
    RETRIED: "yellow",
    **dict.fromkeys((OVER_LIMIT, EVICTED, LOST, OUT_OF_MEMORY, CANCELLED_IDLE), "red"),
}

_JOB_COLUMNS = (
    Column("JOB"),
    Column("USER", expendable=1),
    Column("NAME", expendable=2),
    Column("STATE", expendable=4),
    Column("WAITED", right=True, expendable=7),
    Column("RAN", right=True, expendable=3),
    Column("ASKED", right=True),
    Column("PEAK", right=True),
    Column("", expendable=9),
    Column("SM", right=True),
    Column("SM/SHARE", right=True, expendable=8),
    Column("SLOWDOWN", right=True, expendable=5),
    Column("GiB-H", right=True, expendable=6),
    Column("NOTE", colours=_COLOURS),
    Column("ASK NEXT TIME"),
)
_GROUP_COLUMNS = (
    Column("USER"),
    Column("JOBS", right=True),
    Column("ASKED", right=True),
    Column("PEAK", right=True),
    Column("", expendable=9),
    Column("SM", right=True, expendable=1),
    Column("SM/SHARE", right=True, expendable=7),
    Column("SLOWDOWN", right=True, expendable=5),
    Column("GPU-H", right=True),
    Column("COST", right=True),
    Column("GiB-H", right=True, expendable=4),
    Column("SPARE GiB-H", right=True, expendable=2),
    Column("GPU-H SAVED", right=True, expendable=5),
    Column("MEAN WAIT", right=True, expendable=6),
    Column("IDLE JOBS", right=True, expendable=3),
    Column("STOPPED", right=True, expendable=8),
    Column("ASK NEXT TIME"),
)
_SUGGESTION_COLUMNS = (
    Column("USER"),
    Column("NAME"),
    Column("JOBS", right=True, expendable=1),
    Column("PEAK", right=True),
    Column("SM", right=True, expendable=2),
    Column("WOULD FREE GPU-H", right=True),
    Column("ASK NEXT TIME"),
)

# Most values come again and again, and formatting them is most of the time that a long table takes.
_cached = lru_cache(maxsize=1 << 13)
gib, duration, percent = map(_cached, (terminal.gib, terminal.duration, terminal.percent))
factor = _cached(detail.factor_text)
_word = _cached(partial(clip, length=16))


def lines(source: Source, summary: Summary, *, in_full: bool, width: int | None) -> Iterator[str]:
    """The lines of the report.

    `width` is set for a terminal. The table is then built first, since nothing may be printed while the
    progress bar shows.
    """
    usages = summary.passing(source)
    if summary.by != "job":
        summary.take(source)
        groups = [_group_cells(group, summary) for group in summary.groups]
        counted = f"{summary.total.noun.upper()}S"
        titled = (replace(column, title=column.title.replace("JOBS", counted)) for column in _GROUP_COLUMNS)
        columns = (Column(summary.by.upper()), *titled)
        # The table leaves out empty columns only where it is short.
        unused = {"COST"} if summary.prices is None else set()
        unused |= set() if summary.by == "name" else {"USER", "ASK NEXT TIME"}
        kept = [at for at, column in enumerate(columns) if not at or column.title not in unused]
        yield from terminal.table([columns[at] for at in kept], map(itemgetter(*kept), groups), width)
    else:
        first = list(islice(usages, IN_FULL + 1))
        if in_full and 0 < len(first) <= IN_FULL:
            yield from [line for usage in first for line in ("", *detail.lines(usage, summary, width))][1:]
            yield from _wrapped(left_out(source), width)
            return
        table = terminal.table(_JOB_COLUMNS, map(_job_cells, chain(first, usages)), width)
        yield from list(table) if width else table
    if source.jobs:
        yield ""
        yield from _wrapped(_conclusions(summary), width)
    else:
        state = "" if source.assume.count_running else "finished "
        yield f"No {state}{'GPU' if source.assume.list_whole_gpus else 'fractional'} job matches."
    yield from _wrapped(left_out(source), width)
    whole = source.whole
    if whole.measured_jobs:
        yield ""
        yield from _wrapped(whole_gpu_conclusions(whole), width)
        yield from _suggestions(whole, width)
    elif whole.jobs:
        yield from _wrapped(whole_gpu_conclusions(whole), width)


def _wrapped(sentences: Iterator[str], width: int | None) -> Iterator[str]:
    return chain.from_iterable(textwrap.wrap(sentence, width or 200) for sentence in sentences)


def _suggestions(whole: WholeGpus, width: int | None) -> Iterator[str]:
    suggestions = whole.suggestions
    rows = [
        (
            _word(each.user) or MISSING,
            clip(each.name, 24) or MISSING,
            f"{each.jobs:,}",
            gib(each.peak_mib),
            percent(each.sm_pct),
            amount(each.gpu_hours_freed),
            each.next_gres,
        )
        for each in suggestions[:_SUGGESTIONS_SHOWN]
    ]
    if rows:
        yield ""
        yield from terminal.table(_SUGGESTION_COLUMNS, rows, width)
    if len(suggestions) > len(rows):
        yield f"--json lists {len(suggestions) - len(rows):,} more."


def _freed(whole: WholeGpus) -> Iterator[str]:
    freed, at_most, needs = whole.gpu_hours_freed, whole.gpu_hours_freed_at_most, whole.needs
    if freed is None or at_most is None:
        return
    condition = ""
    if needs.gpu_hours_freed:
        cpus = count(needs.cpus, "CPU") if needs.cpus else "enough CPUs"
        ram = f"{gib(needs.ram_mib)} of RAM" if needs.ram_mib else "enough RAM"
        condition = f", but only on nodes with {cpus} and {ram} for each GPU"
    yield (
        f"Going by memory and SM use, fractions would have freed {amount(freed)} of those jobs' "
        f"{amount(whole.measured_gpu_hours)} GPU-hours, given enough jobs to share the GPUs{condition}."
    )
    if amount(freed) != amount(at_most):
        yield f"The nodes' CPUs or RAM run out first. Jobs that asked for less could free {amount(at_most)}."


def whole_gpu_conclusions(whole: WholeGpus) -> Iterator[str]:
    held = f"{count(whole.jobs, 'job')} held whole GPUs" + (
        f" for {amount(whole.gpu_hours)} GPU-hours" if whole.gpu_hours else ""
    )
    if whole.measured_jobs:
        yield f"{held}. The peak memory of {whole.measured_jobs:,} of them is known."
    else:
        yield (
            f"{held}, and their peak memory is unknown. A report can take it from Jobstats, from "
            "observe_whole_gpus, or from TRESUsageInMax in the rows of steps, which sacct -X leaves out."
        )
    yield from _freed(whole)
    if whole.busy_jobs:
        yield f"Sharing would only slow the {count(whole.busy_jobs, 'job')} that kept whole GPUs busy."
    if whole.sm_unknown_jobs:
        yield (
            f"Hours freed leave out {count(whole.sm_unknown_jobs, 'job')} whose mean SM use is unknown; "
            "Jobstats or observe_whole_gpus supplies it."
        )
    if whole.unsized_jobs:
        unsized = count(whole.unsized_jobs, "job")
        yield f"Hours freed and sizes leave out {unsized} on GPUs of unknown size; --gpu-memory supplies one."
    if names := whole.partly_known_names:
        yield (
            f"There is no suggestion for {count(names, 'job name')} with a job whose peak or GPU size is "
            "unknown, since that job may need more than the others."
        )
    if whole.assumed_mib:
        sizes = ", ".join(
            f"{clip(model, 32)} has {gib(mib)}" for model, mib in sorted(whole.assumed_mib.items())
        )
        yield f"It is assumed that {sizes}; --gpu-memory sets another size."
    if whole.tasks_unknown_jobs:
        yield (
            f"The peak of {count(whole.tasks_unknown_jobs, 'job')} is unknown, because TRESUsageInMax "
            "covers only one task; NTasks or TRESUsageInTot supplies the others."
        )


@_cached
def _bar(pct: float | None) -> str:
    return "" if pct is None else f"{terminal.bar(pct / 100, 8)} {pct:3.0f}%"


def _job_cells(usage: RunUsage) -> tuple[str, ...]:
    job_id, name, user, _, state, _, elapsed, wait, record, _, _, finding = usage[:12]
    peak_pct, sm_pct = usage.peak_pct, usage.sm_of_share_pct
    return (
        printable(job_id),
        _word(user),
        clip(name, 20),
        _word(state),
        duration(wait),
        duration(elapsed if not elapsed or elapsed < 3600 else elapsed - elapsed % 60),
        detail.asked_text(usage),
        detail.peak_text(record),
        _bar(peak_pct and round(peak_pct)),
        percent(record.sm_pct),
        percent(sm_pct and round(sm_pct)),
        factor(usage.slowdown),
        amount(usage.gib_hours),
        finding,
        usage.next_gres or "",
    )


def _group_cells(group: Group, summary: Summary) -> tuple[str, ...]:
    totals = group.totals
    return (
        clip(group.name, 32) or MISSING,
        _word(group.user) or MISSING,
        f"{totals.jobs:,}",
        gib(totals.req_mib),
        peak_text(totals),
        _bar(totals.peak_pct),
        percent(totals.sm_pct),
        percent(totals.sm_of_share_pct),
        factor(totals.slowdown),
        amount(totals.gpu_hours),
        cost_text(totals, summary.currency),
        amount(totals.gib_hours),
        amount(totals.spare_gib_hours),
        saved_text(totals),
        duration(totals.mean_wait_s),
        f"{totals.idle_jobs:,}",
        f"{totals.stopped_jobs:,}",
        group.next_gres or MISSING,
    )


def peak_text(totals: Totals) -> str:
    return f">={gib(totals.seen_mib)}" if totals.seen_mib else gib(totals.peak_mib)


def jobs_text(totals: Totals) -> str:
    jobs = count(totals.jobs - totals.reruns, "job")
    return f"{jobs} in {count(totals.jobs, 'run')}" if totals.reruns else jobs


def cost_text(totals: Totals, currency: str) -> str:
    """The cost, marked as a lower bound if some jobs are unbilled."""
    is_partial = totals.unbilled_jobs and totals.cost is not None
    return (">=" if is_partial else "") + terminal.money(totals.cost, currency)


def saved_text(totals: Totals) -> str:
    """The GPU-hours saved, marked as a lower bound if some jobs' savings are unknown."""
    saved = totals.gpu_hours_saved
    return (">=" if saved and saved >= 0.005 and totals.saving_unknown_jobs else "") + amount(saved)


def _conclusions(summary: Summary) -> Iterator[str]:
    total = summary.total
    did = [] if total.gib_hours is None else [f"held {amount(total.gib_hours)} GiB-hours"]
    if total.peak_pct is not None:
        did.append(f"peaked at {percent(total.peak_pct)} of the memory asked for")
    yield f"{jobs_text(total)} {' and '.join(did) or 'ran'}."
    if total.gpu_hours is not None:
        cost = "" if summary.cost(total) is None else cost_text(total, summary.currency)
        price = cost and f", which cost {cost.replace('>=', 'at least ', 1)}"
        yield f"That is {amount(total.gpu_hours)} GPU-hours{price}."
    if total.gpu_hours_saved is not None:
        saved = saved_text(total).replace(">=", "at least ")
        yield f"Against a whole GPU each, sharing saved {saved} GPU-hours."
    yield from gaps(total)
    if total.slowdown is not None:
        yield f"Where slowdown was measured, jobs ran up to {total.slowdown:.2f} times as long as alone."
    if total.spare_gib_hours:
        yield f"Asking for the suggested sizes would have freed {amount(total.spare_gib_hours)} GiB-hours."
    if total.idle_jobs:
        held = "" if total.idle_gib_hours is None else f" on {amount(total.idle_gib_hours)} GiB-hours"
        yield f"{count(total.idle_jobs, total.noun)} sat idle{held}."
    if total.oom_jobs:
        yield f"{count(total.oom_jobs, 'job')} ran out of GPU memory."
    if total.mean_wait_s is not None:
        yield f"The mean wait was {duration(total.mean_wait_s)}, the longest {duration(total.max_wait_s)}."


def gaps(total: Totals) -> Iterator[str]:
    """A sentence on the jobs whose saving is unknown, if there are any."""
    if total.saving_unknown_jobs:
        unknown = count(total.saving_unknown_jobs, total.noun)
        remedy = "; --gpu-memory supplies a size" if total.sized_jobs < total.jobs else ""
        yield f"The saving of {unknown} is unknown, for lack of slowdown, SM use, length or GPU size{remedy}."


def left_out(source: Source) -> Iterator[str]:
    """The jobs that GPU-hours or the cost do not cover, by name."""
    is_priced = source.assume.prices is not None
    yield from source.unbilled.sentences(priced=is_priced)
    if is_priced and source.skipped.unreadable:
        yield f"The cost leaves out {count(source.skipped.unreadable, 'row')} that could not be read."
    if is_priced and source.unlisted:
        yield "The cost leaves out whole-GPU jobs that have no record; --whole-gpus adds them."


def _unused_prices(prices: Prices) -> Iterator[str]:
    """Name the prices that no job used. A misspelt model would otherwise get the bare price unnoticed."""
    unused, others = (
        ", ".join(clip(name, 40) for name in sorted(names))
        for names in (prices.by_model.keys() - prices.used, prices.at_other)
    )
    if unused:
        served = f" The bare price served {others}." if others and prices.other is not None else ""
        yield f"No job ran on {unused}, which --price names.{served}"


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
            (skipped.damaged, "damaged record", " (its job counts by its allocation, if that is known)"),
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
    if source.duplicates:
        yield f"The file has {count(source.duplicates, 'row')} more than once, and each job counts once."
    for shard_mib, number in source.sized_from_shards.items():
        yield f"Without a record, {count(number, 'job')} counted at {gib(shard_mib)} for each shard held."
    if source.sized_by_partition:
        yield (
            f"For {count(source.sized_by_partition, 'job')}, the GPU's size is that of the other jobs in the "
            "same partition. The column NodeList would settle it."
        )
    if source.assume.prices:
        yield from _unused_prices(source.assume.prices)
    if source.first_problem:
        yield f"The first fault: {printable(source.first_problem)}"
