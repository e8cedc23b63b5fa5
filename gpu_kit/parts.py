"""The kit's parts, the order of their steps, and the time that each step gets."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

#: No part takes longer, with the steps that every run has. What remains of nine minutes is for tidying up.
PART_SECONDS = 525

#: The seconds that are reserved for each step, the most valuable first.
PARTS = {
    "main": {"frameworks": 110, "main_job.timeslice": 130, "bare_mps": 80, "main_job.sm": 110, "replies": 40},
    "speed": {"frameworks": 110, "speed.matmul": 150, "speed.timeslice": 110, "speed.sm": 100},
    "neighbours": {"slowdown": 120},
    # Managed memory can hang a GPU, so nothing is left to lose when it is tried.
    "driver": {"limits": 100, "questions": 100, "selftest": 220, "managed": 40},
}
#: Every run begins and ends with these, so that its results stand alone.
FIRST_SECONDS, LAST_SECONDS = 35, 15

NAMES = [*PARTS, "host", *dict.fromkeys(step for steps in PARTS.values() for step in steps)]
_WITHOUT_FRAMEWORKS = ("replies", "slowdown", *PARTS["driver"])


class Planned(NamedTuple):
    part: str
    step: str
    seconds: int


def plan(only: Collection[str]) -> list[Planned]:
    """The steps between the first and the last, for these names of parts and steps, or for none."""
    planned: dict[str, Planned] = {}
    for part, steps in PARTS.items():
        chosen = {step for step in steps if not only or part in only or step in only}
        if chosen.difference(_WITHOUT_FRAMEWORKS):
            chosen.add("frameworks")
        for step, seconds in steps.items():
            if step in chosen:
                planned.setdefault(step, Planned(part, step, seconds))
    return list(planned.values())


def allowance(steps: Sequence[Planned], left: float) -> float:
    """The time for the first of these steps, when `left` remains for its part.

    It may also have what earlier steps did not use, up to twice its own, but nothing of a later step's.
    """
    first, *later = steps
    reserved = sum(step.seconds for step in later if step.part == first.part)
    return min(left, max(first.seconds, min(2 * first.seconds, left - reserved)))
