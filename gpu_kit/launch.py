"""Starting `workload.py` without Slurm, and following what it says there or in a job."""

from __future__ import annotations

import abc
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gpu_kit import programs
from gpu_kit.step import Step
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.waiting import wait_until

#: The state of a launch that has not ended, in Slurm's words.
UNFINISHED = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING")


def workload(step: Step, framework: str, *arguments: object, python: str = sys.executable) -> list[str]:
    return [python, str(step.work / "workload.py"), framework, *map(str, arguments)]


class Launch(abc.ABC):
    """One run of the workload. No wait outlasts the step's time."""

    def __init__(self, step: Step, name: str, output_file: Path) -> None:
        self._step, self._name, self._output_file = step, name, output_file

    @abc.abstractmethod
    def state(self) -> str: ...

    def output(self) -> str:
        return self._output_file.read_text(errors="replace") if self._output_file.exists() else ""

    def said(self) -> dict[str, Any]:
        """All that the workload has said so far. Frameworks print beside it."""
        found: dict[str, Any] = {}
        for line in self.output().splitlines(keepends=True):
            if line.startswith("workload: ") and line.endswith("\n"):
                found.update(json.loads(line.partition(" ")[2]))
        return found

    def wait_for(self, fact: str, seconds: float = 120) -> Any:
        """Return the fact's value. Raises if the workload ends without saying it, or takes too long."""
        within = self._step.within(seconds)
        # A job's state costs a call of squeue, so it is read less often than the output.
        while not wait_until(lambda: fact in self.said(), 0.5):
            state = self.state()
            if fact not in self.said() and (state not in UNFINISHED or not within.left()):
                raise FractionError(f"{self._name} is {state}, and said: {self.output()[-2000:]}")
        return self.said()[fact]

    def wait_ended(self) -> str:
        """Return its last state, which is an unfinished one if the step's time has run out."""
        while (state := self.state()) in UNFINISHED and self._step.left():
            time.sleep(0.25)
        return state


class Bare(Launch):
    """A process outside Slurm. It reaches no MPS daemon unless `env` names one."""

    def __init__(self, step: Step, name: str, argv: Sequence[str], user: str, env: Mapping[str, str]) -> None:
        environment = {
            **programs.user_environment(step.work, user),
            "CUDA_MPS_PIPE_DIRECTORY": str(step.work / "none"),
            # As in a fraction. JAX would otherwise take three quarters of the GPU as it starts.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            **env,
        }
        with tempfile.NamedTemporaryFile(
            "wb", dir=step.logs, prefix=f"{name}-", suffix=".out", delete=False
        ) as log:
            super().__init__(step, name, Path(log.name))
            self._process = subprocess.Popen(
                argv,
                env=environment,
                cwd=environment["HOME"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **programs.identity(user),
            )

    def state(self) -> str:
        status = self._process.poll()
        if status is None:
            return "RUNNING"
        return f"FAILED ({status})" if status else "COMPLETED"

    def close(self) -> None:
        self._process.kill()
        # A process that is stuck in the driver outlives SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
