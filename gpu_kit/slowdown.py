"""Whether `probe work` is a fixed amount of work, and whether the record knows how much it was slowed."""

from __future__ import annotations

import contextlib
import statistics
from typing import NamedTuple

from gpu_kit import cluster
from gpu_kit.cluster import Cluster
from gpu_kit.programs import USERS
from gpu_kit.results import Status, attempt, report
from gpu_kit.step import Step
from slurm_fraction.core.record import record_in

#: How far a job's speed by its record may be from its measured speed, where 1 is its speed alone.
_TOLERANCE = 0.15


class _Mix(NamedTuple):
    jobs: int
    sm_pct: int
    seconds: float
    #: The least and the most that the work may take, over `seconds`, if the jobs take turns.
    expected: tuple[float, float]


_MIXES = {
    "alone": _Mix(1, 100, 2, (0.95, 1.2)),
    "busy": _Mix(3, 100, 3, (2, 4)),
    "light": _Mix(4, 20, 4, (0.95, 1.6)),
}


def run(step: Step) -> None:
    with cluster.start(step, "slowdown", "timeslice") as c:
        jobs = {}
        for name, mix in _MIXES.items():
            with attempt(f"slowdown.{name}.work"):
                jobs[name] = _work(c, name, mix)
        for name, ended in jobs.items():
            with attempt(f"slowdown.{name}.record"):
                _compare_records(name, _MIXES[name], ended)


def _work(c: Cluster, name: str, mix: _Mix) -> list[cluster.Job]:
    argv = c.workload("probe", "work", mix.seconds, mix.sm_pct)
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(contextlib.closing(c.sbatch(2, USERS[0], argv))) for _ in range(mix.jobs)]
        took = [job.wait_for("took") for job in jobs]
        for job in jobs:
            job.wait_ended()
    factor, (least, most) = statistics.mean(took) / mix.seconds, mix.expected
    detail = (
        f"{mix.seconds:g} s of work at {mix.sm_pct}% took {factor:.2f} times as long with {mix.jobs - 1} "
        f"neighbours; {least:g} to {most:g} is expected"
    )
    report(f"slowdown.{name}.work", "pass" if least <= factor <= most else "fail", detail, took=took)
    return jobs


def _compare_records(name: str, mix: _Mix, jobs: list[cluster.Job]) -> None:
    """The record is of the whole job, so the truth includes the time that the job takes to start."""
    true = [
        said["lived"] / (said["lived"] - said["took"] + mix.seconds) for said in map(cluster.Job.said, jobs)
    ]
    records = [job.record() for job in jobs]
    known = [record.slowdown for record in map(record_in, records) if record and record.slowdown]
    if len(known) < len(jobs):
        report(f"slowdown.{name}.record", "fail", "a record has no slowdown", true=true, records=records)
        return
    measured, recorded = statistics.mean(true), statistics.mean(known)
    status: Status = "pass" if abs(1 / measured - 1 / recorded) <= _TOLERANCE else "fail"
    detail = f"the records say {recorded:.2f}, and the jobs took {measured:.2f} times as long as alone"
    report(f"slowdown.{name}.record", status, detail, true=true, records=records)
