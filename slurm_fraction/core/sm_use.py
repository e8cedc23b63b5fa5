"""How busy a job may have kept its GPU, where its record covers only a part of the run."""

from __future__ import annotations

from slurm_fraction.core.record import NOT_MEASURED, Record

#: A job with this much SM use keeps a GPU busy by itself, so any working neighbour slows it.
BUSY_PCT = 80


def unseen_part(record: Record) -> float:
    """The part of the run, from 0 to 1, that `sm_pct` does not cover. It is 1 if the record cannot tell."""
    if record.end == "lost" or record.text("seen"):
        return 1
    points = (record.text("sm_series") or "").split(",")
    if len(points) > 1 and points[-1] == NOT_MEASURED != points[-2]:
        # A job often ends so early in its last interval that no sample of SM use falls into it.
        points.pop()
    return points.count(NOT_MEASURED) / len(points)


def most_sm_pct(record: Record) -> float | None:
    """The mean SM use if the job was busy whenever it was not seen."""
    if record.sm_pct is None:
        return None
    return record.sm_pct + (100 - record.sm_pct) * unseen_part(record)
