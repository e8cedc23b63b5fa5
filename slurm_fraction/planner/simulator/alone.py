"""A finished job's run time and SM use alone. A replay gives it other neighbours, and never suspends it."""

from __future__ import annotations

from typing import NamedTuple

from slurm_fraction.core.record import Record
from slurm_fraction.core.sm_use import most_sm_pct, unseen_part

# Notes for the user. Each takes a number of jobs.
_PARTLY_SEEN = "Taken to be 100% busy whenever their records did not see them: {}."
_SHORTENED = (
    "Given their run time and SM use alone, because their records show a slowdown: {}. A record's slowdown "
    "is too high for a light job on a GPU that never rests, which makes whole GPUs look better than they are."
)
_TAKEN_AS_ALONE = (
    "Taken to have run at full speed, because their records give SM use but no slowdown: {}. That is a best "
    "case for sharing, since a job that was slowed is busier alone, and quicker on a whole GPU."
)


class Held(NamedTuple):
    """The seconds from a job's start to its end, and those of them in which it was suspended."""

    seconds: int
    suspended: int

    def alone(self, sm_pct: float | None, slowdown: float = 1) -> tuple[float, float | None]:
        """The run time and SM use alone. Both arguments are means over all the time, suspended or not."""
        kernels = self.seconds * (sm_pct or 0) / 100
        at_least = min(kernels, (self.seconds - self.suspended) / slowdown)
        run = max(self.seconds / slowdown - self.suspended, at_least)
        if sm_pct is None:
            return run, None
        return run, min(100, sm_pct * (self.seconds / run if self.suspended and run else slowdown))


def slowdown_of(record: Record) -> float | None:
    """A record's slowdown.

    None for a job whose node was lost, since its figure covers only part of the run.
    """
    return None if unseen_part(record) == 1 else record.slowdown


def by_record(held: Held, record: Record) -> tuple[float, float | None]:
    return held.alone(most_sm_pct(record), slowdown_of(record) or 1)


def assumptions(record: Record) -> list[str]:
    """The notes that apply to a job with this record."""
    notes = []
    if record.sm_pct is not None and unseen_part(record):
        notes.append(_PARTLY_SEEN)
    slowdown = slowdown_of(record)
    if slowdown is not None and slowdown > 1:
        notes.append(_SHORTENED)
    elif slowdown is None and record.sm_pct is not None and record.cap != "none":
        notes.append(_TAKEN_AS_ALONE)
    return notes
