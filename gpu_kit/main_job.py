"""The main job: a program meets its limit and recovers, its neighbour finishes, and sacct has its peak."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Iterator
from pathlib import Path

from gpu_kit import cluster, host
from gpu_kit.cluster import Cluster, events
from gpu_kit.results import attempt, report
from slurm_fraction.nvidia.nvml import Driver, NvmlError

_PEAK_TOLERANCE = 0.05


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


def run(mode: str, work: Path) -> None:
    with cluster.start(work, mode) as c, _peaks(c.uuid) as peaks:
        gib, stop = min(20, c.gib // 2), c.directory / "stop"
        neighbour = c.sbatch(max(2, gib // 2), host.USERS[1], c.workload("probe", "neighbour", stop))
        c.wait_for(neighbour, "working")
        jobs = {
            name: c.sbatch(gib, user, c.workload(name, "fill", gib * 1024))
            for name, user in (host.frameworks(work) or {"probe": host.USERS[0]}).items()
        }
        for name, job in jobs.items():
            with attempt(f"main_job.{mode}.{name}"):
                _judge(c, f"main_job.{mode}.{name}", job, gib * 1024, peaks)
        stop.touch()
        state, output = c.wait_ended(neighbour), c.output(neighbour)
        finished = state == "COMPLETED" and "finished" in events(output)
        detail = f"the job of {host.USERS[1]}, which worked on that GPU throughout, is {state}"
        report(f"main_job.{mode}.neighbour", "pass" if finished else "fail", detail, output=output)


def _judge(c: Cluster, name: str, job: str, limit_mib: int, peaks: dict[int, int]) -> None:
    state, output, record = c.wait_ended(job), c.output(job), c.record(job)
    said = events(output)
    held = said.get("held_mib", 0)
    recovered = state == "COMPLETED" and said.get("out_of_memory") and said.get("recovered")
    report(
        f"{name}.limit",
        "pass" if recovered and limit_mib * 0.8 <= held <= limit_mib else "fail",
        f"{state}; it got {held} of {limit_mib} MiB, then {said.get('error', 'no out-of-memory error')!r}, "
        f"and {'went on' if recovered else 'did not go on'}",
        output=output,
    )
    seen, found = peaks.get(said.get("pid", 0)), re.search(r"peak_mib=(\d+)", record)
    peak = int(found[1]) if found else None
    report(
        f"{name}.peak",
        "pass" if seen and peak and abs(peak - seen) <= _PEAK_TOLERANCE * seen else "fail",
        f"sacct has {peak} MiB and NVML showed {seen}, under a limit of {limit_mib}",
        record=record,
        sacct_peak_mib=peak,
        nvml_peak_mib=seen,
    )
