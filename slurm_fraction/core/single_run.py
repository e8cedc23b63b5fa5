"""What one run says of the size that its job needs. `report`, `why` and `simulate` all go by this."""

from __future__ import annotations

from functools import lru_cache

from slurm_fraction.core import headroom, outcome
from slurm_fraction.core.record import Record
from slurm_fraction.core.sm_use import BUSY_PCT

#: A larger fraction leaves no room for another, and may be more than the driver leaves of the GPU.
_LARGEST_PCT = 90


def needed_mib(record: Record, state: str, elapsed_s: int | None) -> int | None:
    """The size that the job needs. It is 0 if it needs no GPU, and None if the run does not show it."""
    seconds = outcome.length_s(record, elapsed_s)
    found = outcome.of(record, state, seconds)
    if found is None:
        return 0 if _needs_no_gpu(record, state, seconds) else None
    return _after(*found, outcome.counted_bound_mib(record, found[0]))


@lru_cache(maxsize=1 << 12)
def _after(ending: str, mib: int, had_mib: int, bound_mib: int) -> int | None:
    size = headroom.next_size([headroom.HistoryRun("", ending, mib, had_mib, 0, bound_mib=bound_mib)])
    return size.mib if size.is_enough else None


def _needs_no_gpu(record: Record, state: str, seconds: int) -> bool:
    """Whether a long run never used its GPU. A short one may only have printed its help and exited."""
    is_unused = record.peak_mib == 0 and record.end == "ok" and not record.starved
    return is_unused and seconds >= headroom.LONG_S and (not state or outcome.did_its_work(state, seconds))


def largest_fraction_mib(whole: Record) -> int:
    """The most that is advised on the GPUs of a whole-GPU job. It is 0 if their size is unknown."""
    return min(whole.req_mib * _LARGEST_PCT // 100, whole.number("offered_mib") or whole.req_mib)


def kept_gpus_busy(whole: Record) -> bool:
    return (whole.sm_pct or 0) >= BUSY_PCT


def could_be_fraction(whole: Record, mib: int) -> bool:
    """Whether a whole-GPU job that needs this much memory could have shared its GPUs."""
    return max(mib, 1) <= largest_fraction_mib(whole) and not kept_gpus_busy(whole)
