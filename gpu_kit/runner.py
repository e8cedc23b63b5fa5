"""Running the steps one after another, each in a process of its own and with a time limit."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from gpu_kit import parts
from gpu_kit.logs import Logs
from gpu_kit.parts import Planned
from gpu_kit.results import Results
from slurm_fraction.core.processes import Process
from slurm_fraction.core.waiting import wait_until

_PACKAGES = Path(__file__).parents[1]
#: A step's time includes these. It stops waiting and reports, is told to stop and tidies up, and is killed.
_REPORTING_SECONDS, _TIDYING_SECONDS, _KILLING_SECONDS = 3, 4, 2
_SHORTEST = 1 + _REPORTING_SECONDS + _TIDYING_SECONDS + _KILLING_SECONDS


def _children() -> set[Process]:
    return {process for process in Process.all() if process.parent == os.getpid()}


class Runner:
    """This process never calls the driver, so it goes on writing results when the driver hangs."""

    def __init__(self, work: Path, results: Results, logs: Logs) -> None:
        self._work, self._results, self._logs = work, results, logs
        self._spared = _children()

    def run_all(self, planned: Sequence[Planned], deadline: float) -> None:
        """The first part gets what time there is. A later part's step starts only if all its time is left."""
        began = time.monotonic()
        end = deadline - parts.LAST_SECONDS
        self._run(None, "host", min(parts.FIRST_SECONDS, max(_SHORTEST, end - began)))
        part_began = {each.part: began for each in planned[:1]}
        for index, (part, step, seconds) in enumerate(planned):
            now = time.monotonic()
            part_end = part_began.setdefault(part, now) + parts.PART_SECONDS - parts.LAST_SECONDS
            left = min(end, part_end) - now
            if part != planned[0].part and left < seconds:
                break
            if left < _SHORTEST:
                self._fail(step, "no time was left for it")
            else:
                self._run(part, step, parts.allowance(planned[index:], left))
        self._run(None, "after", parts.LAST_SECONDS)

    def _fail(self, step: str, detail: str) -> None:
        self._results.add(step, {"name": step, "status": "fail", "detail": detail})

    def _run(self, part: str | None, step: str, seconds: float) -> None:
        began = time.monotonic()
        try:
            self._supervise(step, seconds - _TIDYING_SECONDS - _KILLING_SECONDS)
        finally:
            self._end_orphans()
        self._results.end_step(part, step, time.monotonic() - began)
        self._logs.save()

    def _supervise(self, step: str, seconds: float) -> None:
        deadline = time.monotonic() + seconds - _REPORTING_SECONDS
        argv = [sys.executable, "-m", "gpu_kit.steps", step, str(self._work), str(deadline)]
        with (self._work / "log" / f"{step}.log").open("w") as log:
            process = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, cwd=_PACKAGES
            )

        def collect() -> None:
            for line in process.stdout or ():
                # A library of the driver's may print too, and whoever reads our own output may have gone.
                with contextlib.suppress(ValueError, TypeError, KeyError, BrokenPipeError):
                    self._results.add(step, json.loads(line))

        collector = threading.Thread(target=collect, daemon=True)
        collector.start()
        try:
            problem = process.wait(seconds) and f"its process exited {process.returncode}"
        except subprocess.TimeoutExpired:
            problem = f"it was stopped after {seconds:.0f} s"
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_TIDYING_SECONDS)
            collector.join(0.5)
        if problem:
            self._fail(step, problem)

    def _end_orphans(self) -> None:
        """Whatever a step leaves becomes our child, and would keep the GPU from the next step."""

        def none_left() -> bool:
            left = _children() - self._spared
            for process in left:
                process.kill()
            return not left

        # The dmesg that an archive is waiting for is our child too.
        with self._logs.saving:
            wait_until(none_left, _KILLING_SECONDS - 0.5)
