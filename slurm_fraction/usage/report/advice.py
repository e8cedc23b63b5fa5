"""How much memory a job should ask for next time. Where the record leaves doubt, there is no advice."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from slurm_fraction.core import headroom, outcome
from slurm_fraction.core.record import Record
from slurm_fraction.usage.report.slowed import BUSY_PCT, SLOWDOWN_KEYS, lacked_a_whole_gpu
from slurm_fraction.usage.report.usage import ANY_SIZE, WHOLE


class Ended(NamedTuple):
    """One run of a job."""

    record: Record
    state: str
    seconds: int | None


def advisable_mib(size: headroom.Size) -> int | None:
    return size.mib if size.is_enough else None


@lru_cache(maxsize=1 << 16)
def _after_one_run(ending: str, mib: int, had_mib: int) -> int | None:
    return advisable_mib(headroom.next_size([headroom.Run("", ending, mib, had_mib, 0)]))


def mib_for_speed(record: Record, state: str) -> int | None:
    """A whole GPU, for a job that timed out because it had to share one."""
    is_shared = state == "TIMEOUT" and lacked_a_whole_gpu(record) and record.number("gpu_mib")
    return ANY_SIZE if is_shared else None


def _needs_no_gpu(record: Record, state: str, seconds: int) -> bool:
    """A short run may only have printed its usage, or found its work done."""
    is_unused = record.peak_mib == 0 and record.end == "ok" and not record.starved
    return is_unused and seconds >= headroom.LONG_S and (not state or outcome.did_its_work(state, seconds))


def next_mib(record: Record, state: str, elapsed_s: int | None, min_mib: int) -> int | None:
    """The guarantee to ask for after a job's only run: 0 for no GPU, None for no advice."""
    if state == "TIMEOUT" and (gpu_mib := mib_for_speed(record, state)):
        return gpu_mib
    seconds = outcome.length_s(record, elapsed_s)
    found = outcome.of(record, state, seconds)
    if found is None:
        return 0 if _needs_no_gpu(record, state, seconds) else None
    return _as_advice(_after_one_run(*found), record, min_mib)


def _as_advice(mib: int | None, record: Record, min_mib: int) -> int | None:
    if mib is None:
        return None
    if record.cap == WHOLE and (record.sm_pct or 0) >= BUSY_PCT:
        return max(mib, record.req_mib)
    return mib if mib > min_mib else min_mib


def of_job(runs: Sequence[Ended], min_mib: int, *, every_run: bool) -> tuple[Record, int | None]:
    """The record that the advice rests on, and the advice. `every_run` says that no run is missing."""
    last = runs[-1]
    if len(runs) == 1 and every_run:
        return last.record, next_mib(*last, min_mib)
    kept: list[headroom.Run] = []
    for record, state, seconds in runs:
        if found := outcome.of(record, state, length := outcome.length_s(record, seconds)):
            headroom.add(kept, headroom.Run("", *found, length, ended=1))
    size = headroom.next_size(kept)
    basis = _worst([run.record for run in runs], size, every_run=every_run)
    if gpu_mib := mib_for_speed(basis, last.state):
        return basis, gpu_mib
    is_grown = size.reason == headroom.OOM or basis.end == "evicted"
    if not is_grown and (basis.peak_mib is None or basis.starved):
        return basis, None
    if not kept:
        return basis, next_mib(basis, last.state, last.seconds, min_mib)
    return basis, _as_advice(advisable_mib(size), basis, min_mib)


def _worst(records: Sequence[Record], size: headroom.Size, *, every_run: bool) -> Record:
    """The last run's record with the worst of them all, apart from refusals that the job has outgrown."""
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
