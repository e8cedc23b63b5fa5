"""The well-known rules for choosing a node and its GPUs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from slurm_fraction.planner.model import Room, Shape

#: A cost, of which the lowest wins, and the GPUs to take. Ties go to the earlier node.
Offer = tuple[float, tuple[int, ...]]


class Rule:
    """First fit, as Slurm places shards without LL_SHARED_GRES: the first node, and its first GPUs."""

    #: A rule raises this number whenever its earlier offers no longer hold.
    edition = 0
    #: Whether a fraction on several nodes should look for empty GPUs first.
    spreads = False
    #: Whether, among equal places, an `sm` job for several GPUs takes one that needs no second MPS server.
    joins_servers = False

    def observe(self, shape: Shape) -> None:
        """Learn of a job that has arrived."""

    def offer(self, room: Room, shape: Shape, usable: list[int]) -> Offer:
        return 0, tuple(usable[: shape.gpus])


def fullest(room: Room, shape: Shape, usable: list[int]) -> tuple[int, ...]:
    return tuple(sorted(sorted(usable, key=room.free.__getitem__)[: shape.gpus]))


class LeastLoaded(Rule):
    """A fraction takes the GPUs with the least of their memory allocated, on whichever node they are."""

    spreads = True

    def offer(self, room: Room, shape: Shape, usable: list[int]) -> Offer:
        if not shape.size:
            return super().offer(room, shape, usable)
        loads = sorted((1 - room.free[gpu] / room.hardware.units[gpu], gpu) for gpu in usable)[: shape.gpus]
        return loads[-1][0], tuple(sorted(gpu for _, gpu in loads))


class LeastLoadedInNode(LeastLoaded):
    """The least loaded GPUs of the first node with room, as Slurm chooses in a partition without LLN."""

    spreads = False

    def offer(self, room: Room, shape: Shape, usable: list[int]) -> Offer:
        return 0, super().offer(room, shape, usable)[1]


class FewestJobs(Rule):
    """The GPUs with the fewest jobs. A job's size says little about how busy it is, so each counts as one."""

    spreads = True
    joins_servers = True

    def offer(self, room: Room, shape: Shape, usable: list[int]) -> Offer:
        gpus = sorted(usable, key=room.jobs.__getitem__)[: shape.gpus]
        return sum(room.jobs[gpu] for gpu in gpus), tuple(sorted(gpus))


class BestFit(Rule):
    """The node with the least CPU and GPU left, each against the largest node's, then its fullest GPUs.

    Scores are whole percentages, as in the Kubernetes scheduler that the published figures come from.
    """

    def __init__(self, most_cpu: int, most_units: int) -> None:
        self._cpu_scale, self._gpu_scale = 2 * max(1, most_cpu), 2 * max(1, most_units)

    def offer(self, room: Room, shape: Shape, usable: list[int]) -> Offer:
        gpus = fullest(room, shape, usable)
        units = sum(room.free) - sum(shape.size or room.free[gpu] for gpu in gpus)
        left = (room.cpu - shape.cpu) / self._cpu_scale + units / self._gpu_scale
        return -math.floor(100 * (1 - left)), gpus


class Fgd(Rule):
    """Fragmentation gradient descent (Weng et al., USENIX ATC 2023), with its rounding of scores.

    As published, it is told the whole workload's commonest shapes in advance, and ignores RAM and modes.
    """

    _COVERAGE = 0.95

    def __init__(self, workload: Iterable[Shape], units_per_gpu: int) -> None:
        counts = Counter((shape.cpu, shape.gpus, shape.size or units_per_gpu) for shape in workload)
        wanted = self._COVERAGE * sum(counts.values())
        self._typical: list[tuple[int, int, int, int]] = []
        self._total = 0
        for (cpu, gpus, size), count in counts.most_common():
            if self._total >= wanted:
                break
            self._typical.append((cpu, gpus, size, count))
            self._total += count
        self._typical.sort()
        self._units = units_per_gpu
        self._usable: dict[tuple[int, ...], list[tuple[int, int]]] = {}

    def offer(self, room: Room, shape: Shape, usable: list[int]) -> Offer:
        choices: list[tuple[int, ...]]
        if shape.size and shape.gpus == 1:
            choices = [(gpu,) for gpu in sorted({room.free[gpu]: gpu for gpu in reversed(usable)}.values())]
        else:
            choices = [fullest(room, shape, usable)]
        before = self._fragmentation(room)
        offers = []
        for gpus in choices:
            fall = (before - self._fragmentation(room.take(shape, gpus))) / self._units
            offers.append((-math.floor(100 / (1 + math.exp(-fall))), gpus))
        return min(offers)

    def _fragmentation(self, room: Room) -> float:
        """The free units that a typical job could not use, on average."""
        free = tuple(sorted(room.free))
        steps = self._usable.get(free)
        if steps is None:
            steps, usable = [], 0
            for cpu, gpus, size, count in self._typical:
                fitting = [units for units in free if units >= size]
                if 0 < gpus <= len(fitting):
                    usable += count * sum(fitting)
                    steps.append((cpu, usable))
            steps.reverse()
            self._usable[free] = steps
        for cpu, usable in steps:
            if cpu <= room.cpu:
                return sum(free) - usable / self._total
        return sum(free)
