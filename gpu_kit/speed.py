"""What a fraction costs a job that runs alone, and what sharing gains for small jobs."""

from __future__ import annotations

import statistics
from pathlib import Path

from gpu_kit import cluster, host
from gpu_kit.cluster import Cluster, events
from gpu_kit.results import attempt, report

_GOAL = 0.99
_JOBS = (2, 4, 7)
#: The probe's kernel waits for the GPU's clock, so it takes as long on a busy GPU as on an idle one.
_NO_FIGURE = "the jobs ran, but only PyTorch's work would show a speed"


def run(mode: str, work: Path) -> None:
    user = host.frameworks(work).get("torch")
    framework = "torch" if user else "probe"
    with cluster.start(work, mode) as c:
        if mode == "timeslice":
            with attempt("speed.matmul"):
                _matmul(c, framework, user or host.USERS[0])
        with attempt(f"speed.{mode}.first_context"):
            _first_context(c)
        _throughput(c, framework, user or host.USERS[0])


def _rate(c: Cluster, job: str) -> float:
    c.wait_for(job, "per_second")
    c.wait_ended(job)
    return float(events(c.output(job))["per_second"])


def _matmul(c: Cluster, framework: str, user: str) -> None:
    """The bare GPU runs before and after, since its clock falls as it warms."""
    argv = c.workload(framework, "matmul")
    before = c.on_bare_gpu(argv, user)["per_second"]
    fraction = _rate(c, c.sbatch(min(20, c.gib // 2), user, argv))
    after = c.on_bare_gpu(argv, user)["per_second"]
    ratio = fraction / statistics.mean([before, after])
    if framework == "probe":
        report("speed.matmul", "skip", _NO_FIGURE)
    else:
        detail = f"alone in a fraction it runs at {ratio:.3f} of the bare GPU; the goal is {_GOAL}"
        figures = {"ratio": ratio, "bare_per_second": [before, after], "fraction_per_second": fraction}
        report("speed.matmul", "pass" if ratio >= _GOAL else "fail", detail, **figures)


def _first_context(c: Cluster) -> None:
    """A job's first process also waits for its MPS server to start."""
    first, later = c.workload("probe", "context", "first"), c.workload("probe", "context", "later")
    bare = statistics.median(c.on_bare_gpu(first, host.USERS[0])["first"] for _ in range(3))
    job = c.sbatch(2, host.USERS[0], first, later)
    c.wait_for(job, "later")
    c.wait_ended(job)
    said = events(c.output(job))
    detail = (
        f"{said['first']:.2f} s for a job's first process, {said['later']:.2f} for its next, {bare:.2f} bare"
    )
    report(f"speed.{c.mode}.first_context", "note", detail, bare=bare, **said)


def _throughput(c: Cluster, framework: str, user: str) -> None:
    """Jobs in turn have the throughput of one job on the bare GPU."""
    in_turn = c.on_bare_gpu(c.workload(framework, "train", c.directory), user)["per_second"]
    for count in _JOBS:
        name, go = f"speed.{c.mode}.{count}_jobs", c.directory / f"go-{count}"
        if c.gib // count < 2:
            report(name, "skip", "the GPU is too small")
            continue
        with attempt(name):
            jobs = [c.sbatch(c.gib // count, user, c.workload(framework, "train", go)) for _ in range(count)]
            try:
                for job in jobs:
                    c.wait_for(job, "ready")
            finally:
                go.touch()
            rates = [_rate(c, job) for job in jobs]
            if framework == "probe":
                report(name, "skip", _NO_FIGURE)
            else:
                ratio = sum(rates) / in_turn
                detail = f"together they do {ratio:.2f} times the work of running in turn"
                report(name, "note", detail, ratio=ratio, steps_per_second=rates, in_turn_per_second=in_turn)
