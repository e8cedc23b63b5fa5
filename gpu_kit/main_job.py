"""The main job: a program meets its limit and recovers, its neighbour finishes, and sacct has its peak.

Each job is followed on a thread of its own, so one that fails or hangs costs only its own results.
"""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Iterator
from functools import partial

from gpu_kit import cluster, filling, frameworks
from gpu_kit.cluster import Cluster, Job
from gpu_kit.frameworks import Framework
from gpu_kit.programs import USERS
from gpu_kit.results import attempt, attempt_together, report
from gpu_kit.step import Step
from slurm_fraction.nvidia.nvml import Driver, NvmlError

_PEAK_TOLERANCE = 0.05
_NEIGHBOUR_START_SECONDS = 30
#: Kept for the neighbour to finish in, even if another job hangs.
_NEIGHBOUR_END_SECONDS = 5


@contextlib.contextmanager
def _peaks(uuid: str) -> Iterator[dict[int, int]]:
    """The most that NVML has shown for each pid, read apart from the agent and far more often."""
    [device] = (device for device in Driver().devices() if device.uuid == uuid)
    peaks: dict[int, int] = {}
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            with contextlib.suppress(NvmlError):
                for pid, mib in device.processes().items():
                    peaks[pid] = max(peaks.get(pid, 0), mib or 0)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peaks
    finally:
        done.set()


def run(mode: str, step: Step) -> None:
    name = f"main_job.{mode}"
    with cluster.start(step, name, mode) as c, _peaks(c.uuid) as peaks:
        gib, stop = min(20, c.gib // 2), c.directory / "stop"
        neighbour = None
        with attempt(f"{name}.neighbour"):
            job = c.sbatch(max(2, gib // 2), USERS[1], c.workload("probe", "neighbour", stop))
            job.wait_for("working", min(_NEIGHBOUR_START_SECONDS, step.left() / 3))
            neighbour = job
        jobs = {}
        for framework in (frameworks.PROBE, *(frameworks.find(step.work, each) for each in frameworks.NAMES)):
            label = f"{name}.{framework.name}"
            if framework.obstacle:
                report(label, "skip", framework.obstacle)
                continue
            jobs[label] = partial(_fill, c, label, framework, gib, peaks, own_limit=False)
            if framework.name == "cupy":
                label += ".own_limit"
                jobs[label] = partial(_fill, c, label, framework, gib, peaks, own_limit=True)
        c.step = step.within(step.left() - _NEIGHBOUR_END_SECONDS)
        attempt_together(jobs)
        stop.touch()
        if neighbour:
            _judge_neighbour(f"{name}.neighbour", neighbour)


def _fill(
    c: Cluster, name: str, framework: Framework, gib: int, peaks: dict[int, int], own_limit: bool
) -> None:
    argv = c.workload(framework.name, "fill", gib * 1024)
    if framework.name == "cupy" and not own_limit:
        # A fraction gets this variable, and CuPy would stop there without meeting the limit of MPS.
        argv = ["env", "-u", "CUPY_GPU_MEMORY_LIMIT", *argv]
    job = c.sbatch(gib, framework.user, argv)
    filling.judge(f"{name}.limit", job, gib * 1024, own_limit=own_limit)
    if pid := job.said().get("pid"):
        _judge_record(f"{name}.peak", job.record(), peaks.get(pid), gib * 1024)
    else:
        report(f"{name}.peak", "fail", "the program never reached the GPU")


def _judge_record(name: str, record: str, seen_mib: int | None, limit_mib: int) -> None:
    # The kit leaves accounting mode as it is, and without that a record has only the highest sample.
    found = re.search(r"\b(?:peak|seen)_mib=(\d+)", record)
    peak = int(found[1]) if found else None
    close = seen_mib and peak and abs(peak - seen_mib) <= _PEAK_TOLERANCE * seen_mib
    report(
        name,
        "pass" if close and f";limit_mib={limit_mib};" in record and ";end=ok" in record else "fail",
        f"NVML showed {seen_mib or 'no'} MiB, and sacct has {record or 'no record'}",
        record=record,
        sacct_peak_mib=peak,
        nvml_peak_mib=seen_mib,
    )


def _judge_neighbour(name: str, job: Job) -> None:
    state = job.wait_ended()
    finished = state == "COMPLETED" and "finished" in job.said()
    detail = f"the job of {USERS[1]}, which worked on that GPU before the others began, is {state}"
    report(name, "pass" if finished else "fail", detail, output=job.output())
