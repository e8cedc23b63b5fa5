"""What a record's slowdown means for its job. `report` and `why` go by the same rules."""

from __future__ import annotations

from slurm_fraction.core.record import Record
from slurm_fraction.core.sm_use import BUSY_PCT, unseen_part
from slurm_fraction.usage.report.figures import series

#: A job that takes less than this many times as long as alone is not called slowed.
SLOWED = 1.2
#: `without_suspension` adds this key to a record, and no stored record has it. It is the time for which a run
#: held its GPU, divided by the time in which it was not suspended.
_HELD_OVER_RAN = "held_over_ran"
#: That key has this value for a run that was suspended throughout.
_NEVER_RAN = 999_999
#: The optional keys that `lacked_a_whole_gpu` reads.
SLOWDOWN_KEYS = ("slowdown", "working_slowdown", _HELD_OVER_RAN, "every_s", "mem_series", "sm_series")
#: The most by which a record's slowdown is off, since it has two decimals.
_ROUNDING = 0.005


def while_running(slowdown: float, held_s: float, ran_s: float) -> float | None:
    """Turn a slowdown over all of `held_s` into that over the `ran_s` in which the job was not suspended.

    The agent takes suspended time for time without waits. Returns None if the waits do not fit into `ran_s`.
    """
    alone = ran_s - held_s * (1 - 1 / slowdown)
    return max(ran_s / alone, 1) if alone > 0 else None


def without_suspension(record: Record, held_s: int, suspended_s: int) -> Record:
    """The record with its slowdown corrected for suspended time, and with the key for `running_part`."""
    ran_s, slowdown = max(held_s - suspended_s, 1), record.slowdown
    if ran_s >= held_s:
        return record
    if slowdown:
        if working := record.factor("working_slowdown"):
            # After a long suspension the rounding is much of the slowdown, so the highest possible value is
            # taken.
            slowdown = min(while_running(slowdown + _ROUNDING, held_s, ran_s) or working, working)
        else:
            slowdown = while_running(slowdown, held_s, ran_s)
        own = f";slowdown={record.text('slowdown')}"
        record = record._replace(extra=record.extra.replace(own, "", 1))
    factors = {
        "slowdown": f"{slowdown:.2f}" if slowdown else None,
        _HELD_OVER_RAN: f"{min(held_s / ran_s, _NEVER_RAN) if suspended_s < held_s else _NEVER_RAN:.6f}",
    }
    return record.plus(**factors)


def running_part(record: Record) -> float:
    """The part of the time held in which the job was not suspended."""
    return 1 / (record.factor(_HELD_OVER_RAN) or 1) if _HELD_OVER_RAN in record.extra else 1


def has_run(record: Record) -> bool:
    return running_part(record) > 1 / _NEVER_RAN


def was_slowed(record: Record) -> bool:
    return (record.slowdown or 1) >= SLOWED


def sm_pct_has_gaps(record: Record) -> bool:
    """Whether `sm_pct` may stand for only part of the run. Version 0.1.0 wrote it however little it saw."""
    if record.slowdown or record.text("source"):
        return False
    return record.peak_mib is None or unseen_part(record) > 0


def ran_no_kernels(record: Record) -> bool:
    return record.sm_pct == 0 and not sm_pct_has_gaps(record)


def sm_pct_alone(record: Record) -> int | None:
    """The SM use that the job would have had alone, where it would have run the same kernels in less time."""
    sm_pct, slowdown = record.sm_pct, record.slowdown
    return (
        None
        if sm_pct is None or slowdown is None
        else min(round(sm_pct * slowdown / running_part(record)), 100)
    )


def working_slowdown(record: Record) -> float:
    """The slowdown of the job's GPU work, which its set-up time does not dilute. 1 if it is unknown."""
    slowdown = record.slowdown
    return max(slowdown, record.factor("working_slowdown") or 1) if slowdown else 1


def _sm_points(record: Record) -> list[int]:
    over_time = series.of(record)
    return [point for point in (over_time and over_time.sm_series) or () if point is not None]


def was_held_up(record: Record) -> bool:
    """Whether neighbours slowed the whole run, or the GPU work that the job was still doing at its end."""
    # The last point may cover only the moments after the job's processes had ended.
    return was_slowed(record) or (working_slowdown(record) >= SLOWED and any(_sm_points(record)[-2:]))


def lacked_a_whole_gpu(record: Record) -> bool:
    """Whether neighbours held up a job that, while it works, may keep a GPU busy by itself."""
    if not was_held_up(record):
        return False
    # As in `working_slowdown`, each point counts by the work done in it.
    points = _sm_points(record) if record.factor("working_slowdown") else []
    working_pct = sum(point * point for point in points) / (sum(points) or 1)
    return max(sm_pct_alone(record) or 0, working_pct * working_slowdown(record)) >= BUSY_PCT
