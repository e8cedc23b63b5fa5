"""What a fraction costs a job that runs alone, and what sharing gains for small jobs."""

from __future__ import annotations

import contextlib
import math
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gpu_kit import cluster, frameworks
from gpu_kit.cluster import Cluster
from gpu_kit.frameworks import Framework
from gpu_kit.launch import Launch
from gpu_kit.programs import USERS
from gpu_kit.results import Status, attempt, report
from gpu_kit.step import Step

GOAL = 0.99
#: So many jobs are compared with as many bare processes, each in so many pairs of turns.
_LAUNCHES, _PAIRS = 4, 10
_MATMUL_SECONDS = 0.75
_JOBS = (2, 4, 7)
_TRAIN_TURNS, _TRAIN_SECONDS = 3, 2.0
#: The probe's kernel runs one warp, which says nothing of a framework's speed. Its jobs only rehearse the
#: step, and one kernel for each turn does that.
_PROBE_SECONDS = 0.01


def compare(ratios: Sequence[float]) -> tuple[Status, float, float]:
    """Return the verdict on the goal, the mean ratio, and the half-width of its 95% confidence interval."""
    mean, freedom = statistics.mean(ratios), len(ratios) - 1
    # Student's t, to within 1% from 9 degrees of freedom on.
    margin = (1.96 + 2.6 / freedom) * statistics.stdev(ratios) / math.sqrt(len(ratios))
    if mean - margin >= GOAL:
        return "pass", mean, margin
    return "fail" if mean + margin < GOAL else "note", mean, margin


class _Turns:
    """The workload's task `turns`, for processes that are to work at the same moments."""

    def __init__(self, c: Cluster, framework: Framework, work: str, count: int, seconds: float) -> None:
        directory = Path(tempfile.mkdtemp(dir=c.directory))
        directory.chmod(0o755)
        self._go = directory / "go"
        seconds = _PROBE_SECONDS if framework is frameworks.PROBE else seconds
        self.argv = c.workload(framework.name, "turns", work, self._go, count, seconds)

    def take(self, turn: int, *launches: Launch) -> float:
        """Return the steps per second of these processes together."""
        Path(f"{self._go}.{turn}").touch()
        return sum(float(launch.wait_for(f"per_second_{turn}", 20)) for launch in launches)

    def end(self, *launches: Launch) -> None:
        Path(f"{self._go}.end").touch()
        for launch in launches:
            launch.wait_ended()


def _framework(step: Step) -> Framework:
    torch = frameworks.find(step.work, "torch")
    return frameworks.PROBE if torch.obstacle else torch


def _report_speed(step: Step, name: str, status: Status, detail: str, **figures: Any) -> None:
    if obstacle := frameworks.find(step.work, "torch").obstacle:
        report(name, "skip", f"the jobs ran, but only PyTorch's work would show a speed, and {obstacle}")
    else:
        report(name, status, detail, **figures)


def matmul(step: Step) -> None:
    """Runs of a few seconds differ by more than the goal allows, so many short ones are compared in pairs."""
    framework, pairs = _framework(step), []
    with cluster.start(step, "speed.matmul", "timeslice") as c:
        with attempt("speed.matmul.launch"):
            for number in range(_LAUNCHES):
                new = list(_pairs(c, framework))
                pairs += new
                detail = f"the ratio is {statistics.mean(fraction / bare for fraction, bare in new):.3f}"
                _report_speed(step, f"speed.matmul.launch_{number}", "note", detail, per_second=new)
        if pairs:
            status, ratio, margin = compare([fraction / bare for fraction, bare in pairs])
            detail = (
                f"alone in a fraction it runs at {ratio:.3f} +/- {margin:.3f} of the bare GPU, "
                f"in {len(pairs)} pairs of turns; the goal is {GOAL}"
            )
            if status == "note":
                detail += ", and these turns do not decide it"
            _report_speed(step, "speed.matmul", status, detail, ratio=ratio, margin=margin, per_second=pairs)


def _pairs(c: Cluster, framework: Framework) -> Iterator[tuple[float, float]]:
    """The rates of a job and of a bare process. They take turns at going first, as a GPU slows when warm."""
    inside, outside = (_Turns(c, framework, "matmul", _PAIRS, _MATMUL_SECONDS) for _ in range(2))
    with (
        contextlib.closing(c.sbatch(min(20, c.gib // 2), framework.user, inside.argv)) as job,
        c.on_bare_gpu(framework.user, outside.argv) as bare,
    ):
        job.wait_for("ready")
        bare.wait_for("ready")
        for turn in range(_PAIRS):
            if turn % 2:
                yield inside.take(turn, job), outside.take(turn, bare)
            else:
                bare_rate = outside.take(turn, bare)
                yield inside.take(turn, job), bare_rate
        inside.end(job)


def sharing(mode: str, step: Step) -> None:
    framework = _framework(step)
    with cluster.start(step, f"speed.{mode}", mode) as c:
        with attempt(f"speed.{mode}.first_context"):
            _first_context(c)
        # Jobs that run one after another have the throughput of one job on the bare GPU.
        turns = _Turns(c, framework, "train", _TRAIN_TURNS, _TRAIN_SECONDS)
        with c.on_bare_gpu(framework.user, turns.argv) as bare:
            alone = _train(turns, [bare])
        for count in _JOBS:
            with attempt(name := f"speed.{mode}.{count}_jobs"):
                _throughput(c, name, framework, count, alone)


def _first_context(c: Cluster) -> None:
    """A job's first process also waits for its MPS server to start."""
    first, later = c.workload("probe", "context", "first"), c.workload("probe", "context", "later")
    times = []
    for _ in range(3):
        with c.on_bare_gpu(USERS[0], first) as process:
            times.append(process.wait_for("first", 20))
    with contextlib.closing(c.sbatch(2, USERS[0], first, later)) as job:
        job.wait_for("later", 30)
        job.wait_ended()
    said, bare = job.said(), statistics.median(times)
    detail = (
        f"{said['first']:.2f} s for a job's first process, {said['later']:.2f} for its next, {bare:.2f} bare"
    )
    report(f"speed.{c.mode}.first_context", "note", detail, bare=bare, **said)


def _train(turns: _Turns, launches: Sequence[Launch]) -> list[float]:
    for launch in launches:
        launch.wait_for("ready")
    rates = [turns.take(turn, *launches) for turn in range(_TRAIN_TURNS)]
    turns.end(*launches)
    return rates


def _throughput(c: Cluster, name: str, framework: Framework, count: int, alone: list[float]) -> None:
    if c.gib // count < 2:
        report(name, "skip", "the GPU is too small")
        return
    turns = _Turns(c, framework, "train", _TRAIN_TURNS, _TRAIN_SECONDS)
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(contextlib.closing(c.sbatch(c.gib // count, framework.user, turns.argv)))
            for _ in range(count)
        ]
        together = _train(turns, jobs)
    ratio = statistics.median(together) / statistics.median(alone)
    detail = (
        f"together they do {ratio:.2f} times the work of running in turn "
        f"({min(together) / max(alone):.2f} to {max(together) / min(alone):.2f} in {_TRAIN_TURNS} turns)"
    )
    _report_speed(
        c.step, name, "note", detail, ratio=ratio, together_per_second=together, alone_per_second=alone
    )
