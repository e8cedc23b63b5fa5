"""What every step is given: a directory, and the time that it has."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Step:
    #: All steps of a run share it, and the jobs' users can read it.
    work: Path
    #: By `time.monotonic`. A step that waits no longer still has time to report before it is stopped.
    deadline: float

    def left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def within(self, seconds: float) -> Step:
        """The same step, for a wait that must leave time for others."""
        return Step(self.work, min(self.deadline, time.monotonic() + seconds))

    @property
    def logs(self) -> Path:
        """What lies here goes into the archive of logs, even if the step never ends."""
        return self.work / "log"
