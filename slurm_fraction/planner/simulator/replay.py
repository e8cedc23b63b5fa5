"""Running jobs through a queue in simulated time. Nothing is preempted."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from slurm_fraction.planner import policies
from slurm_fraction.planner.cluster import Cluster
from slurm_fraction.planner.model import Hardware, Placement, PlannedJob
from slurm_fraction.planner.scheduler import Scheduler
from slurm_fraction.planner.simulator.running import RunningJobs
from slurm_fraction.planner.simulator.scenario import Scenario
from slurm_fraction.planner.simulator.workload import HOUR, UNITS, Entry, usual_limit

_CURVE_STEPS = 100


class Task(NamedTuple):
    """A job, and what the policy may not see: its run time and its SM use when it has a GPU to itself."""

    job: PlannedJob
    run: float
    sm_pct: float = 0
    #: Whether the time limit comes from the input. A limit that we made up ends no job.
    has_limit: bool = False
    #: Whether it has more work than `run`, by an unknown amount.
    cut_off: bool = False


class ReplayedRun(NamedTuple):
    task: Task
    start: float
    end: float
    placement: Placement = ()

    @property
    def slowdown(self) -> float:
        slowed = self.end > self.start + self.task.run
        return (self.end - self.start) / self.task.run if slowed else 1

    @property
    def timed_out(self) -> bool:
        """Whether Slurm would have killed the job at a time limit that it keeps when alone."""
        task, took = self.task, round(self.end - self.start, 3)
        if task.cut_off and task.run < task.job.limit == took:
            return task.has_limit
        return task.has_limit and task.run <= task.job.limit < took


@dataclass(frozen=True)
class Outcome:
    """Waits, turnaround, slowdown and timeouts cover every job. The rest ends at the horizon."""

    #: A slowed job counts for its run time alone, here and in `weighted_gpu_hours`.
    utilization_pct: float
    #: Unused memory on GPUs that hold a job, of all GPU memory.
    fragmented_pct: float
    #: From submission to end.
    mean_turnaround_hours: float
    #: The jobs' summed run time, over their summed run time alone.
    slowdown: float
    #: These jobs do not count as completed. None if no job has a time limit of its own.
    jobs_timed_out: float | None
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
        tasks.append(Task(job, run, entry.sm_pct or 0, has_limit=bool(limit), cut_off=entry.cut_off))
    return tasks, horizon


def replay(nodes: Sequence[Hardware], tasks: Sequence[Task], scenario: Scenario) -> list[ReplayedRun]:
    """At each moment jobs finish, then jobs arrive, then the policy makes one pass.

    Every job must fit the empty cluster. A job that is slowed past its time limit runs on to its end, since
    killing it would shorten its turnaround and so reward the policy that slowed it.
    """
    cluster = Cluster(scenario.hardware(nodes))
    seen = {replace(task.job, shape=scenario.shape(task.job.shape)): task for task in tasks}
    policy = policies.named(scenario.policy, cluster, (job.shape for job in seen), spread=scenario.spread)
    scheduler = Scheduler(cluster, policy)
    coming = list(seen)[::-1]
    running = RunningJobs()
    starts: list[tuple[PlannedJob, float, Placement]] = []
    ends: dict[int, float] = {}
    while coming or running:
        now = min(coming[-1].submit if coming else math.inf, running.next_end())
        for number in running.finish_by(now):
            job, _, placement = starts[number]
            cluster.finish(job, placement)
            ends[number] = now
        while coming and coming[-1].submit <= now:
            scheduler.submit(coming.pop())
        for job, placement in scheduler.plan(now).starts:
            running.start(len(starts), placement, seen[job].sm_pct, now + seen[job].run)
            starts.append((job, now, placement))
        running.update_speeds(now)
    return [
        ReplayedRun(seen[job], start, ends[at], placement)
        for at, (job, start, placement) in enumerate(starts)
    ]


def measure(runs: Sequence[ReplayedRun], gpus: int, horizon: float) -> Outcome:
    waits = sorted((start - task.job.submit) / HOUR for task, start, _, _ in runs)
    multi = [
        (start - task.job.submit) / HOUR
        for task, start, _, _ in runs
        if task.job.shape.gpus * task.job.shape.nodes > 1
    ]
    done = [run.task.job.weight for run in runs if run.end <= horizon and not run.timed_out]
    held = [(start, end, task.job.shape.demand(UNITS)) for task, start, end, _ in runs]
    work = [(start, end, size / run.slowdown) for (start, end, size), run in zip(held, runs)]
    weighted = [(start, end, size * run.task.job.weight) for (start, end, size), run in zip(work, runs)]
    used = [100 * level / gpus for level in _levels(work, horizon)]
    unused = fmean(_levels(_occupied(runs), horizon)) - fmean(_levels(held, horizon))
    alone = sum(run.task.run for run in runs)
    has_limits = any(run.task.has_limit for run in runs)
    return Outcome(
        utilization_pct=fmean(used),
        fragmented_pct=max(0, 100 * unused / gpus),
        mean_turnaround_hours=fmean(run.end - run.task.job.submit for run in runs) / HOUR,
        slowdown=sum(run.task.run * run.slowdown for run in runs) / alone if alone else 1,
        jobs_timed_out=sum(run.timed_out for run in runs) if has_limits else None,
        mean_wait_hours=fmean(waits),
        p95_wait_hours=waits[math.ceil(0.95 * len(waits)) - 1],
        max_wait_hours=waits[-1],
        multi_gpu_wait_hours=fmean(multi) if multi else None,
        jobs_completed=len(done),
        weighted_completions=sum(done),
        weighted_gpu_hours=fmean(_levels(weighted, horizon)) * horizon / HOUR,
        utilization_curve=tuple(used),
        waiting_curve=tuple(_levels([(task.job.submit, start, 1) for task, start, _, _ in runs], horizon)),
    )


def _occupied(runs: Sequence[ReplayedRun]) -> list[tuple[float, float, float]]:
    """The spans in which a GPU holds at least one job."""
    until: dict[tuple[int, int], float] = {}
    spans = []
    for _, start, end, placement in sorted(runs, key=lambda run: run.start):
        for node, gpus in placement:
            for gpu in gpus:
                begin = max(start, until.get((node, gpu), 0))
                until[node, gpu] = max(begin, end)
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
