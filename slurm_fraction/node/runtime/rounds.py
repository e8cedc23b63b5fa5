"""The agent's regular rounds. Each only notices things, and leaves what could hang to the background."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from slurm_fraction.node.runtime.background import succeeds
from slurm_fraction.node.runtime.clock import Clock


class Round(NamedTuple):
    every_s: float
    chore: Callable[[], object]


def run(rounds: Sequence[Round], clock: Clock, stop: threading.Event) -> None:
    """Do each chore at once, and then again whenever it is due."""
    due = [0.0] * len(rounds)
    while True:
        for position, (every_s, chore) in enumerate(rounds):
            if clock.monotonic() >= due[position]:
                due[position] = clock.monotonic() + every_s
                succeeds("finish a regular round", chore)
        if clock.wait(stop, max(0.0, min(due) - clock.monotonic())):
            return
