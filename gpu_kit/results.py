"""One result as a step reports it, and the file that collects them."""

from __future__ import annotations

import contextlib
import json
import platform
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from slurm_fraction import __version__
from slurm_fraction.core.errors import describe

Status = Literal["pass", "fail", "skip", "note"]


def report(name: str, status: Status, detail: str, **data: Any) -> None:
    """Hand a result from a step's process to the kit's, which writes it down at once."""
    print(json.dumps({"name": name, "status": status, "detail": detail, "data": data}), flush=True)


@contextlib.contextmanager
def attempt(name: str) -> Iterator[None]:
    """Make an error the result of this name, and go on."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        report(name, "fail", describe(error))


class Results:
    def __init__(self, path: Path, simulated: bool) -> None:
        self._path, self._simulated, self._began = path, simulated, time.time()
        self._results: list[dict[str, Any]] = []
        self.write(complete=False)

    @property
    def passed(self) -> bool:
        return all(result["status"] != "fail" for result in self._results)

    def add(self, step: str, result: dict[str, Any]) -> None:
        self._results.append({"step": step, "data": {}, **result})
        self.write(complete=False)
        print(f"{result['status']}  {result['name']}: {result['detail']}".rstrip(": "), flush=True)

    def write(self, complete: bool) -> None:
        summary = {
            "simulated": self._simulated,
            "slurm_fraction": __version__,
            "kernel": platform.release(),
            "started": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._began)),
            "seconds": round(time.time() - self._began, 1),
            "complete": complete,
            "passed": complete and self.passed,
            "results": self._results,
        }
        draft = self._path.with_suffix(".new")
        draft.write_text(json.dumps(summary, indent=1) + "\n")
        draft.replace(self._path)
