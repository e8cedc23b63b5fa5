"""Whether so many jobs wait that the planner should pack fractions instead of spreading them."""

from __future__ import annotations

from collections import Counter

from slurm_fraction.planner.cluster import Cluster
from slurm_fraction.planner.model import Shape


class Backlog:
    """The GPU memory that the waiting jobs ask for, by the zones and GPU models that they may use.

    Jobs for several GPUs are left out. They wait for GPUs to drain even on a cluster with much room, and
    packing for their sake slows the fractions by more than it gains.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._units: Counter[tuple[frozenset[int] | None, frozenset[str] | None]] = Counter()

    def add(self, shape: Shape) -> None:
        self._units[shape.zones, shape.models] += self._counted(shape)

    def remove(self, shape: Shape) -> None:
        self._units[shape.zones, shape.models] -= self._counted(shape)

    def overflows(self, shape: Shape) -> bool:
        """Whether the waiting jobs that may use the same GPUs as this shape ask for more than is free."""
        free = sum(
            units
            for (zone, model), units in self._cluster.free_units.items()
            if (shape.zones is None or zone in shape.zones)
            and (shape.models is None or model in shape.models)
        )
        return self._units[shape.zones, shape.models] > free

    def _counted(self, shape: Shape) -> int:
        return self._cluster.gap_needed(shape) if shape.gpus * shape.nodes == 1 else 0
