"""What to compare: a policy, and how GPUs may be shared under it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from slurm_fraction.core.request import Mode
from slurm_fraction.planner.model import WHOLE, Hardware, Shape
from slurm_fraction.planner.simulator.workload import UNITS

#: Under `mixed` any fractions share a GPU. Under `dynamic` a GPU's first job sets its mode, under `pools` its
#: mode is fixed, and under `whole` nothing is shared.
Sharing = Literal["mixed", "dynamic", "pools", "whole"]


class Scenario(NamedTuple):
    policy: str
    sharing: Sharing = "mixed"
    #: The size of the `sm` pool, under `pools`.
    sm_gpus: int = 0
    #: Whether the planner spreads while there is room, as `spread` in fraction.yaml has it do.
    spread: bool = True

    @property
    def label(self) -> str:
        return self.policy + {"pools": ", pools", "whole": ", whole GPUs"}.get(self.sharing, "")

    def shape(self, asked: Shape) -> Shape:
        if self.sharing == "whole":
            return asked._replace(size=WHOLE, mode=None)
        return asked._replace(mode=None) if self.sharing == "mixed" and asked.mode else asked

    def hardware(self, nodes: Sequence[Hardware]) -> list[Hardware]:
        """The `sm` pool takes the last GPUs of the list."""
        if self.sharing != "pools":
            return list(nodes)
        first_sm = sum(len(node.units) for node in nodes) - self.sm_gpus
        pooled, seen = [], 0
        for node in nodes:
            numbers = range(seen, seen + len(node.units))
            pools = tuple(Mode.SM if number >= first_sm else Mode.TIMESLICE for number in numbers)
            pooled.append(node._replace(pools=pools))
            seen += len(node.units)
        return pooled


def suggest_sm_gpus(jobs: Iterable[tuple[Shape, float]], gpus: int) -> int | None:
    """Split the GPUs in proportion to the GPU time that each mode's fractions take up among their like.

    Each job comes with its run time. Whole-GPU jobs can use either pool. None if there are no fractions.
    """
    taken = dict.fromkeys(Mode, 0.0)
    for shape, run in jobs:
        if shape.mode:
            taken[shape.mode] += max(run, 1) * shape.nodes * shape.gpus / (UNITS // shape.size)
    if not all(taken.values()):
        return gpus if taken[Mode.SM] else 0 if taken[Mode.TIMESLICE] else None
    return min(gpus - 1, max(1, round(gpus * taken[Mode.SM] / sum(taken.values()))))
