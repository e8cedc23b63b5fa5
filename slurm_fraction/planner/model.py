"""Jobs and nodes as the policies see them.

GPU memory is counted in whole units: thousandths of a GPU in a simulation, shards on a live cluster.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from slurm_fraction.core.request import Mode

#: The size of a request for whole GPUs.
WHOLE = 0
#: Stands in for the time limit of a job that has none.
NO_LIMIT = 365 * 86400
#: The weight of the most urgent job. The least urgent has 1.
TOP_WEIGHT = 4


class Shape(NamedTuple):
    """What a job needs on each of its nodes. Jobs of one shape fit in the same places."""

    gpus: int
    #: Units on each GPU, or WHOLE.
    size: int = WHOLE
    cpu: int = 0
    ram: int = 0
    #: A job whose mode is None may share a GPU with any job.
    mode: Mode | None = None
    nodes: int = 1
    #: The GPU models and the zones that it may use. None allows all.
    models: frozenset[str] | None = None
    zones: frozenset[int] | None = None

    @property
    def spans_server(self) -> bool:
        """Whether it needs one MPS server that has several GPUs and that other jobs may join."""
        return self.gpus > 1 and self.mode is Mode.SM

    def demand(self, units_per_gpu: int) -> float:
        """The request in GPUs, over all nodes."""
        return self.nodes * self.gpus * (min(1.0, self.size / units_per_gpu) if self.size else 1.0)


@dataclass(frozen=True, eq=False)
class PlannedJob:
    """A job as the policies see it. It has no run time, since a real scheduler does not know that."""

    name: str
    shape: Shape
    submit: float = 0
    limit: float = NO_LIMIT
    weight: float = 1


class Hardware(NamedTuple):
    """What never changes about a node. The tuples have an item for each GPU."""

    cpu: int
    ram: int
    units: tuple[int, ...]
    models: tuple[str, ...]
    #: A GPU's fixed mode, or None where its first job decides.
    pools: tuple[Mode | None, ...]
    #: Nodes that the same jobs may use share a zone.
    zone: int = 0


class Slot(NamedTuple):
    """A job's GPUs on one node, by index."""

    node: int
    gpus: tuple[int, ...]


Placement = tuple[Slot, ...]


class Room(NamedTuple):
    """What is free on a node."""

    cpu: int
    ram: int
    free: tuple[int, ...]
    modes: tuple[Mode | None, ...]
    hardware: Hardware
    #: How many jobs each GPU has.
    jobs: tuple[int, ...]
    #: The GPUs of each job whose MPS server spans several.
    spans: tuple[tuple[int, ...], ...] = ()

    @classmethod
    def empty(cls, hardware: Hardware) -> Room:
        return cls(
            hardware.cpu, hardware.ram, hardware.units, hardware.pools, hardware, (0,) * len(hardware.units)
        )

    def usable(self, shape: Shape) -> list[int] | None:
        """The GPUs that could each take their part of the job, or None if it does not fit here."""
        count, size, cpu, ram, mode, _, models, zones = shape
        hardware = self.hardware
        if cpu > self.cpu or ram > self.ram or (zones is not None and hardware.zone not in zones):
            return None
        if size:
            modes = self.modes
            found = [
                gpu
                for gpu, free in enumerate(self.free)
                if free >= size and (mode is None or modes[gpu] is None or modes[gpu] is mode)
            ]
        else:
            units = hardware.units
            found = [gpu for gpu, free in enumerate(self.free) if free == units[gpu]]
        if models is not None:
            found = [gpu for gpu in found if hardware.models[gpu] in models]
        return found if len(found) >= count else None

    def take(self, shape: Shape, gpus: tuple[int, ...]) -> Room:
        free, modes, jobs = list(self.free), list(self.modes), list(self.jobs)
        for gpu in gpus:
            jobs[gpu] += 1
            free[gpu] -= shape.size or self.hardware.units[gpu]
            if shape.size and shape.mode:
                modes[gpu] = shape.mode
        cpu, ram = self.cpu - shape.cpu, self.ram - shape.ram
        spans = (*self.spans, gpus) if shape.spans_server else self.spans
        return Room(cpu, ram, tuple(free), tuple(modes), self.hardware, tuple(jobs), spans)

    def give_back(self, shape: Shape, gpus: tuple[int, ...]) -> Room:
        free, modes, hardware = list(self.free), list(self.modes), self.hardware
        jobs, spans = list(self.jobs), list(self.spans)
        if shape.spans_server:
            spans.remove(gpus)
        for gpu in gpus:
            jobs[gpu] -= 1
            free[gpu] += shape.size or hardware.units[gpu]
            if free[gpu] == hardware.units[gpu]:
                modes[gpu] = hardware.pools[gpu]
        cpu, ram = self.cpu + shape.cpu, self.ram + shape.ram
        return Room(cpu, ram, tuple(free), tuple(modes), hardware, tuple(jobs), tuple(spans))

    def overlap(self, other: Room) -> Room:
        """What is free both here and in `other`, which is the same node at another time."""
        free, modes = [], []
        for mine, theirs, my_mode, their_mode in zip(self.free, other.free, self.modes, other.modes):
            free.append(0 if my_mode and their_mode and my_mode is not their_mode else min(mine, theirs))
            modes.append(my_mode or their_mode)
        cpu, ram = min(self.cpu, other.cpu), min(self.ram, other.ram)
        return Room(cpu, ram, tuple(free), tuple(modes), self.hardware, self.jobs, self.spans)


def weight_of(priority: float, highest: float) -> float:
    """Turn a Slurm priority into a weight, in proportion to the highest, in steps of a half."""
    return max(1.0, round(2 * TOP_WEIGHT * priority / highest) / 2) if highest > 0 else 1.0
