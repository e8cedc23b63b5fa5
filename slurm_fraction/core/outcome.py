"""Classifying a finished run by its record and its state, into the outcomes that `headroom` works with."""

from __future__ import annotations

from slurm_fraction.core import headroom
from slurm_fraction.core.headroom import LONG_S, fitting_mib
from slurm_fraction.core.record import Record

#: A program that a refusal has killed lets go of its memory sooner than this.
_SURVIVED_S = 10
_SURVIVED_PCT = 80
#: The `cap` of a job that held whole GPUs.
_WHOLE = "none"


def did_its_work(state: str, elapsed_s: int) -> bool:
    """Whether a run in this state counts as finished.

    A long run counts even if it was cancelled or requeued. Notebooks and servers end by being cancelled, and
    long work may requeue itself.
    """
    return state in ("COMPLETED", "TIMEOUT") or (
        state.startswith(("CANCELLED", "REQUEUED")) and elapsed_s >= LONG_S
    )


def was_retried(record: Record) -> bool:
    return ";retry_mib=" in record.extra


def survived_refusal(record: Record, state: str) -> bool:
    """Whether the job reached its limit and went on, as an allocator does that frees its cache."""
    return (
        record.oom
        and record.end == "ok"
        and state != "FAILED"
        and not was_retried(record)
        and (record.number("after_refusal_s") or 0) >= _SURVIVED_S
        and record.least_mib * 100 >= record.limit_mib * _SURVIVED_PCT
    )


def failed_near_limit(record: Record, state: str) -> bool:
    """Whether the job failed close to its limit, which suggests a refusal where the driver logs none."""
    return state == "FAILED" and record.least_mib * 10 >= record.limit_mib * 9 > 0 and record.refusals is None


def _worked_to_its_end(record: Record) -> bool:
    """Whether either of the last two samples shows SM use. The last may lie after the processes' end."""
    return any(point.isdecimal() and point.strip("0") for point in _points(record, "sm_series")[-2:])


def _points(record: Record, key: str) -> list[str]:
    return (record.text(key) or "").split(",")


def length_s(record: Record, elapsed_s: int | None) -> int:
    """How long the run took. Without Slurm's times, the length of the memory series gives a lower bound."""
    if elapsed_s is not None:
        return elapsed_s
    return (record.number("every_s") or 0) * (len(_points(record, "mem_series")) - 1)


def has_room_above_bound(record: Record) -> bool:
    """Whether a fraction's unknown peak is clearly below its request, so that a size can rest on that."""
    bound = record.bound_mib
    return bound is not None and record.cap != _WHOLE and fitting_mib(bound) <= record.req_mib


def of(record: Record, state: str, elapsed_s: int) -> tuple[str, int, int] | None:
    """Return the run's outcome, the MiB that it was seen to use, and the size that it ran in.

    Returns None if the run is not known to have reached the GPU. `state` is empty if a saved file lacks it.
    """
    _, cap, _, req, limit, peak, _, _, end, _ = record
    used = record.least_mib if peak is None else peak
    if end == "over_limit" or was_retried(record):
        return headroom.OOM, used, limit
    if record.starved:
        return (headroom.PARTIAL, used, limit) if used else None
    if record.oom or failed_near_limit(record, state):
        return headroom.FULL if survived_refusal(record, state) else headroom.OOM, used, limit
    if end == "evicted":
        return headroom.EVICTED, used, limit if peak is None else req
    if not used:
        return None
    # A job that could burst, and came near its guarantee, may have passed it between two samples.
    had = limit if limit > req and fitting_mib(used) > req else req
    if state == "FAILED":
        return headroom.FAILED if record.refusals is None else headroom.PARTIAL, used, had
    if end != "ok" or (state and not did_its_work(state, elapsed_s)):
        return headroom.PARTIAL, used, had
    is_sure = elapsed_s >= LONG_S or cap == _WHOLE or record.refusals == 0 or _worked_to_its_end(record)
    if peak is None:
        return headroom.BOUNDED if is_sure and has_room_above_bound(record) else headroom.PARTIAL, used, had
    return headroom.DONE if is_sure else headroom.UNSURE, used, had


def counted_bound_mib(record: Record, ending: str) -> int:
    """The `bound_mib` of a `headroom.HistoryRun` with this outcome."""
    return (record.bound_mib or 0) if ending == headroom.BOUNDED else 0


def run_of(
    job_id: str, record: Record, state: str, submit: int, start: int, seconds: int
) -> headroom.HistoryRun | None:
    """The run as `headroom` takes it, or None as for `of`. Times are Unix seconds, or 0 if unknown."""
    found = of(record, state, seconds)
    if found is None:
        return None
    submitted = 0 if record.number("restarts") else submit
    # The tasks of an array belong together even if one ends in the second of their submission.
    ended = max(start + seconds, submit + 1)
    return headroom.HistoryRun(job_id, *found, seconds, ended, submitted, counted_bound_mib(record, found[0]))
