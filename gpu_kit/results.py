"""One result as a step reports it, and the file that collects them."""

from __future__ import annotations

import contextlib
import json
import platform
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from slurm_fraction import __version__
from slurm_fraction.core.errors import describe

Status = Literal["pass", "fail", "skip", "note"]

_reporting = threading.Lock()


def report(name: str, status: Status, detail: str, **data: Any) -> None:
    """Hand a result from a step's process to the kit's, which writes it down at once."""
    line = json.dumps({"name": name, "status": status, "detail": detail, "data": data})
    with _reporting:
        # A library of the driver's may have printed a line without its end.
        print(f"\n{line}", flush=True)


@contextlib.contextmanager
def attempt(name: str) -> Iterator[None]:
    """Make an error the result of this name, and go on."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        report(name, "fail", describe(error))


def attempt_together(calls: Mapping[str, Callable[[], None]]) -> None:
    """Attempt each call on a thread of its own, under its name, and wait for all."""
    # A step that is told to stop must not wait for them, as it would for a pool's threads.
    threads = [threading.Thread(target=attempt(name)(call), daemon=True) for name, call in calls.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


class Results:
    """The file is whole at every moment, and has every result so far."""

    def __init__(self, path: Path, simulated: bool, steps: list[str]) -> None:
        self._path, self._simulated, self._began = path, simulated, time.time()
        self._results: list[dict[str, Any]] = []
        self._lock = threading.RLock()
        #: The steps that have not ended, in their order.
        self.steps_left = list(steps)
        self._steps: list[dict[str, Any]] = []
        self.write(complete=False)

    @property
    def passed(self) -> bool:
        return all(result["status"] != "fail" for result in self._results)

    def add(self, step: str, result: dict[str, Any]) -> None:
        line = f"{result['status']}  {result['name']}: {result['detail']}".rstrip(": ")
        with self._lock:
            self._results.append({"step": step, "data": {}, **result})
            self.write(complete=False)
        print(line, flush=True)

    def end_step(self, part: str | None, step: str, seconds: float) -> None:
        with self._lock:
            self.steps_left.remove(step)
            self._steps.append({"part": part, "step": step, "seconds": round(seconds, 1)})
            self.write(complete=False)

    def write(self, complete: bool) -> None:
        summary = {
            "simulated": self._simulated,
            "slurm_fraction": __version__,
            "kernel": platform.release(),
            "started": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._began)),
            "seconds": round(time.time() - self._began, 1),
            "complete": complete,
            "passed": complete and self.passed,
            "steps": self._steps,
            "steps_left": self.steps_left,
            "results": self._results,
        }
        with self._lock:
            draft = self._path.with_suffix(".new")
            draft.write_text(json.dumps(summary, indent=1) + "\n")
            draft.replace(self._path)
