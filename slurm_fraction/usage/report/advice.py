"""How much memory a job should ask for next time. Where the record leaves doubt, there is no advice."""

from __future__ import annotations

from collections.abc import Sequence

from slurm_fraction.core.headroom import did_its_work, failed_near_limit, fitting_mib
from slurm_fraction.core.record import Record
from slurm_fraction.usage.report.slowed import BUSY_PCT, SLOWDOWN_KEYS, lacked_a_whole_gpu
from slurm_fraction.usage.report.usage import WHOLE


def of_all_runs(records: Sequence[Record], *, every_run: bool) -> Record:
    """The last run's record with the worst of them all. `every_run` says that no run is missing."""
    ends = {record.end for record in records}
    least = max(record.least_mib for record in records)
    known = every_run and all(r.peak_mib is not None and r.end not in (None, "lost") for r in records)
    worst = records[-1]._replace(
        limit_mib=max(record.limit_mib for record in records),
        peak_mib=least if known else None,
        end=next((end for end in ("over_limit", "evicted") if end in ends), records[-1].end),
        extra="",
    )
    return worst.plus(
        seen_mib=least,
        oom=1 if any(record.oom for record in records) else None,
        starved=1 if any(record.starved for record in records) else None,
        **{key: records[-1].text(key) for key in SLOWDOWN_KEYS},
        gpu_mib=records[-1].number("gpu_mib"),
    )


def _ran_out(record: Record, state: str) -> bool:
    """Whether the job's use shows where it was stopped, rather than what it needs."""
    if record.end == "over_limit" or record.oom:
        return True
    return failed_near_limit(state, record.least_mib, record.limit_mib)


def next_mib(record: Record, state: str, elapsed_s: int | None, min_mib: int) -> int | None:
    """The guarantee to ask for: 0 for no GPU, None for no advice.

    Only a job that got to do its work, and whose peak is known, shows that less is enough.
    """
    _, cap, _, req, limit, peak, _, sm_pct, end, _ = record
    seen = record.least_mib if peak is None else peak
    fits = fitting_mib(seen)
    if fits < min_mib:
        fits = min_mib
    if state == "TIMEOUT" and lacked_a_whole_gpu(record) and (gpu_mib := record.number("gpu_mib")):
        return gpu_mib
    if record.starved and end != "over_limit":
        return None
    if _ran_out(record, state):
        return max(fits, -(-limit * 3 // 2048) * 1024)
    if end == "evicted":
        return max(fits, limit if peak is None else req)
    if peak is None or end != "ok" or (state and not did_its_work(state, elapsed_s or 0)):
        return None
    if peak == 0:
        return 0
    if cap == WHOLE and (sm_pct or 0) >= BUSY_PCT:
        return req
    # A job that could burst, and came near its guarantee, may have passed it between two samples.
    borrowed = peak > req or (fits > req and limit > req)
    return fits if borrowed or fits * 10 <= req * 9 else req
