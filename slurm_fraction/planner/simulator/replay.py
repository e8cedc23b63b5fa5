"""Running jobs through a queue in simulated time. Nothing is preempted, and sharing slows no job."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from slurm_fraction.planner import policies
from slurm_fraction.planner.cluster import Cluster
from slurm_fraction.planner.model import Hardware, Placement, PlannedJob
from slurm_fraction.planner.scheduler import Scheduler
from slurm_fraction.planner.simulator.scenario import Scenario
from slurm_fraction.planner.simulator.workload import HOUR, UNITS, Entry, usual_limit

_CURVE_STEPS = 100


class Task(NamedTuple):
    """A job, and the run time that is kept from the policy."""

    job: PlannedJob
    run: float


class Run(NamedTuple):
    task: Task
    start: float
    placement: Placement = ()


@dataclass(frozen=True)
class Outcome:
    """Waits cover every job. The rest counts only what happened before the horizon."""

    utilization_pct: float
    #: Unused memory on GPUs that hold a job, of all GPU memory.
    fragmented_pct: float
    mean_wait_hours: float
    p95_wait_hours: float
    max_wait_hours: float
    #: The mean wait of the jobs that need several GPUs at once.
    multi_gpu_wait_hours: float | None
    jobs_completed: float
    weighted_completions: float
    weighted_gpu_hours: float
    #: For each hundredth of the horizon.
    utilization_curve: tuple[float, ...]
    waiting_curve: tuple[float, ...]


def timeline(entries: Sequence[Entry], gpus: int, load: float | None) -> tuple[list[Task], float]:
    """The jobs in order of arrival from time 0, and the horizon, which is the last arrival.

    With `load`, arrivals move closer or apart until the work offered is that multiple of the GPUs' time.
    """
    timed = sorted(((e, e.timing) for e in entries if e.timing), key=lambda pair: pair[1].submit)
    first = timed[0][1].submit
    span = timed[-1][1].submit - first
    work = sum(entry.shape.demand(UNITS) * timing.run for entry, timing in timed)
    horizon = max(1, round(work / (load * gpus)) if load else span or round(work / gpus))
    tasks = []
    for entry, (submit, run, limit) in timed:
        arrival = (submit - first) * horizon // span if span else 0
        job = PlannedJob(entry.name, entry.shape, arrival, limit or usual_limit(run), entry.weight)
        tasks.append(Task(job, run))
    return tasks, horizon


def replay(nodes: Sequence[Hardware], tasks: Sequence[Task], scenario: Scenario) -> list[Run]:
    """At each moment jobs finish, then jobs arrive, then the policy makes one pass.

    Every job must fit the empty cluster.
    """
    cluster = Cluster(scenario.hardware(nodes))
    seen = {
        PlannedJob(job.name, scenario.shape(job.shape), job.submit, job.limit, job.weight): Task(job, run)
        for job, run in tasks
    }
    scheduler = Scheduler(cluster, policies.named(scenario.policy, cluster, (job.shape for job in seen)))
    coming = list(seen)[::-1]
    running: list[tuple[float, int, PlannedJob, Placement]] = []
    runs: list[Run] = []
    while coming or running:
        now = min(coming[-1].submit if coming else math.inf, running[0][0] if running else math.inf)
        while running and running[0][0] <= now:
            cluster.finish(*heapq.heappop(running)[2:])
        while coming and coming[-1].submit <= now:
            scheduler.submit(coming.pop())
        for job, placement in scheduler.plan(now).starts:
            heapq.heappush(running, (now + seen[job].run, len(runs), job, placement))
            runs.append(Run(seen[job], now, placement))
    return runs


def measure(runs: Sequence[Run], gpus: int, horizon: float) -> Outcome:
    waits = sorted((start - task.job.submit) / HOUR for task, start, _ in runs)
    multi = [
        (start - job.submit) / HOUR for (job, _), start, _ in runs if job.shape.gpus * job.shape.nodes > 1
    ]
    done = [job.weight for (job, run), start, _ in runs if start + run <= horizon]
    busy = [(start, start + run, job.shape.demand(UNITS)) for (job, run), start, _ in runs]
    weighted = [(start, end, size * run.task.job.weight) for (start, end, size), run in zip(busy, runs)]
    used = [100 * level / gpus for level in _levels(busy, horizon)]
    occupied = 100 * fmean(_levels(_occupied(runs), horizon)) / gpus
    return Outcome(
        utilization_pct=fmean(used),
        fragmented_pct=max(0, occupied - fmean(used)),
        mean_wait_hours=fmean(waits),
        p95_wait_hours=waits[math.ceil(0.95 * len(waits)) - 1],
        max_wait_hours=waits[-1],
        multi_gpu_wait_hours=fmean(multi) if multi else None,
        jobs_completed=len(done),
        weighted_completions=sum(done),
        weighted_gpu_hours=fmean(_levels(weighted, horizon)) * horizon / HOUR,
        utilization_curve=tuple(used),
        waiting_curve=tuple(_levels([(task.job.submit, start, 1) for task, start, _ in runs], horizon)),
    )


def _occupied(runs: Sequence[Run]) -> list[tuple[float, float, float]]:
    """The spans in which a GPU holds at least one job."""
    until: dict[tuple[int, int], float] = {}
    spans = []
    for task, start, placement in sorted(runs, key=lambda run: run.start):
        for node, gpus in placement:
            for gpu in gpus:
                begin = max(start, until.get((node, gpu), 0))
                until[node, gpu] = max(begin, start + task.run)
                spans.append((begin, until[node, gpu], 1.0))
    return spans


def _levels(spans: Sequence[tuple[float, float, float]], horizon: float) -> list[float]:
    """The mean height of the stacked spans in each step of the horizon."""
    step = horizon / _CURVE_STEPS
    levels = [0.0] * _CURVE_STEPS
    for begin, end, height in spans:
        for at in range(int(begin / step), min(_CURVE_STEPS, math.ceil(end / step))):
            levels[at] += height * (min(end / step, at + 1) - max(begin / step, at))
    return levels
