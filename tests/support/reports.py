"""Rows of a saved `sacct -P`, for `report` to read."""

from slurm_fraction.core.record import Record

HEADER = "JobID|JobName|User|Account|State|Submit|Start|End|AdminComment"
TIMES = "2026-03-02T09:50:00|2026-03-02T10:00:00|2026-03-02T12:00:00"


def record(req=40960, peak=9216, sm=20, end="ok", gpus=1, mode="timeslice", limit=None, **extra):
    usage = (peak, peak and peak // 2, sm, end)
    return Record(mode, "hard", gpus, req, limit or req, *usage).plus(**{"gpu_mib": 81920, **extra})


def row(job=1, comment=None, name="train", user="alice", state="COMPLETED", times=TIMES):
    return f"{job}|{name}|{user}|lab|{state}|{times}|{record() if comment is None else comment}"
