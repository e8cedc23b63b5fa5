"""How much memory a job should ask for next time. Where the record leaves doubt, there is no advice."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from slurm_fraction.core import headroom, outcome, single_run
from slurm_fraction.core.record import Record
from slurm_fraction.usage.report.figures.slowed import SLOWDOWN_KEYS, lacked_a_whole_gpu
from slurm_fraction.usage.report.figures.usage import ANY_SIZE, WHOLE


class Ended(NamedTuple):
    """One run of a job."""

    record: Record
    state: str
    seconds: int | None


def advisable_mib(size: headroom.Size) -> int | None:
    return size.mib if size.is_enough else None


def mib_for_speed(record: Record, state: str) -> int | None:
    """Advise a whole GPU if the job timed out because it had to share one. Otherwise return None."""
    is_shared = state == "TIMEOUT" and lacked_a_whole_gpu(record) and record.number("gpu_mib")
    return ANY_SIZE if is_shared else None


def next_mib(record: Record, state: str, elapsed_s: int | None, min_mib: int) -> int | None:
    """The guarantee to ask for after a job's only run: 0 for no GPU, None for no advice."""
    if state == "TIMEOUT" and (gpu_mib := mib_for_speed(record, state)):
        return gpu_mib
    return _as_advice(single_run.needed_mib(record, state, elapsed_s), record, min_mib)


def _as_advice(mib: int | None, record: Record, min_mib: int) -> int | None:
    """Raise a needed size to the site's minimum, or to a whole GPU for a job that cannot be a fraction."""
    if not mib:
        return mib
    mib = mib if mib > min_mib else min_mib
    if record.cap != WHOLE or single_run.could_be_fraction(record, mib):
        return mib
    if record.req_mib:
        return max(mib, record.req_mib)
    # On a GPU of unknown size, any fraction may be more than it has.
    return ANY_SIZE if single_run.kept_gpus_busy(record) else None


def of_job(runs: Sequence[Ended], min_mib: int, *, every_run: bool) -> tuple[Record, int | None]:
    """The record that the advice rests on, and the advice. `every_run` says that no run is missing."""
    last = runs[-1]
    if len(runs) == 1 and every_run:
        return last.record, next_mib(*last, min_mib)
    kept: list[headroom.HistoryRun] = []
    for record, state, seconds in runs:
        if found := outcome.run_of("", record, state, 0, 0, outcome.length_s(record, seconds)):
            headroom.add(kept, found)
    size = headroom.next_size(kept)
    basis = _worst([run.record for run in runs], size, every_run=every_run)
    if gpu_mib := mib_for_speed(basis, last.state):
        return basis, gpu_mib
    is_grown = size.reason == headroom.OOM or basis.end == "evicted"
    is_known = basis.peak_mib is not None or (every_run and all(_fits(run.record, size) for run in runs))
    if not is_grown and (not is_known or basis.starved):
        return basis, None
    if not kept:
        return basis, next_mib(basis, last.state, last.seconds, min_mib)
    mib = advisable_mib(size)
    if mib and basis.end == "evicted" and not is_known:
        # The run whose peak is unknown may have used all of its limit.
        mib = max(mib, basis.limit_mib)
    return basis, _as_advice(mib, basis, min_mib)


def _fits(record: Record, size: headroom.Size) -> bool:
    """Whether the size has room for this run's peak or its bound. A run that was retried needs neither."""
    if outcome.was_retried(record):
        return True
    if record.end in (None, "lost"):
        return False
    if record.peak_mib is not None:
        return True
    return outcome.has_room_above_bound(record) and headroom.fitting_mib(record.bound_mib or 0) <= size.mib


def _worst(records: Sequence[Record], size: headroom.Size, *, every_run: bool) -> Record:
    """The last run's record, with the worst figures of all runs.

    Refusals at an outgrown size are left out.
    """
    last, least = records[-1], max(record.least_mib for record in records)
    retried = [record for record in records[:-1] if outcome.was_retried(record)]
    standing = [record for record in records[:-1] if not outcome.was_retried(record)] + [last]
    refused = [r for r in standing if size.reason == headroom.OOM and r.limit_mib == size.figure_mib]
    ends = {record.end for record in refused} | {record.end for record in standing} - {"over_limit"}
    known = every_run and all(r.peak_mib is not None and r.end not in (None, "lost") for r in standing)
    worst = last._replace(
        limit_mib=max(record.limit_mib for record in refused or standing),
        peak_mib=least if known else None,
        end=next((end for end in ("over_limit", "evicted") if end in ends), last.end),
        extra="",
    )
    return worst.plus(
        seen_mib=least,
        oom=1 if any(record.oom for record in refused) else None,
        starved=1 if any(record.starved for record in standing) else None,
        **{key: last.text(key) for key in (*SLOWDOWN_KEYS, "gpu_mib", "refusals")},
        retry=max(record.number("retry") or 0 for record in records) or None,
        retries=len(retried) or None,
        was_mib=retried[0].req_mib if retried else None,
    )
