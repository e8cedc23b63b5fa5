"""How many jobs a GPU's node has CPUs and RAM for. Fractions free no GPU where those run out first."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from slurm_fraction.slurm.nodes.capacity import GpuNode

_AMOUNT = re.compile(r"(?:^|,) ?(cpu|mem|node)=(\d{1,12}(?:\.\d{1,9})?)([KMGT]?)", re.IGNORECASE)


class PerNode(NamedTuple):
    """What a job held on each of its nodes. 0 is unknown."""

    gpus: float
    cpus: float
    ram_mib: float


class HostRoom(NamedTuple):
    """The room for jobs of one size, on those of their possible nodes that have the least."""

    #: The nodes that such a job may run on. Figures are summed for each such set.
    nodes: frozenset[GpuNode]
    #: How many such jobs a node's CPUs and RAM have room for, per GPU.
    places: float

    @property
    def stranded_gpus(self) -> float:
        """For each GPU that such a job holds, the GPUs that lack the CPUs or RAM for another like it."""
        return max(1 / self.places - 1, 0)


@lru_cache(maxsize=4096)
def per_node_of(tres: str, gpus: int) -> PerNode:
    """Read what a job held on each node from its AllocTRES. Without --noconvert, 2048 CPUs are `2K` there."""
    amounts = {}
    for name, number, unit in _AMOUNT.findall(tres.lower()):
        power = "kmgt".index(unit) + (-1 if name == "mem" else 1) if unit else 0
        amounts[name] = float(number) * 1024.0**power
    nodes = amounts.get("node") or 1
    return PerNode(gpus / nodes, amounts.get("cpu", 0) / nodes, amounts.get("mem", 0) / nodes)


class Hosts:
    """The cluster's nodes, which are read only once a job needs them."""

    def __init__(self, read: Callable[[], Sequence[GpuNode]]) -> None:
        self._nodes = cache(read)
        self.room = lru_cache(maxsize=4096)(self._room)

    def _room(self, ask: PerNode, partition: str, model: str) -> HostRoom | None:
        """None if no known node could have run the job, or the job's needs are unknown."""
        nodes = frozenset(
            node
            for node in self._nodes()
            if node.partition == partition and (not model or node.models & set(model.split("+")))
        )
        taken = [
            (node.gpus, part)
            for node in nodes
            if 0 < ask.gpus <= node.gpus
            and 0 < (part := max(ask.cpus / node.cpus, ask.ram_mib / node.ram_mib)) <= 1
        ]
        if not taken:
            return None
        # The rounding keeps a job that takes a 49th of a node from fitting only 48 times.
        places = min(math.floor(round(1 / part, 6)) * ask.gpus / gpus for gpus, part in taken)
        return HostRoom(nodes, places)


class HostNeeds:
    """The CPUs and RAM that each GPU still in use would need, if fractions freed the others."""

    def __init__(self) -> None:
        self.gpu_hours_freed = self._gpu_hours_kept = self._cpu_hours = self._mib_hours = 0.0

    def add(self, ask: PerNode, gpu_hours: float, freed: float) -> None:
        self.gpu_hours_freed += freed
        if ask.gpus and (ask.cpus or ask.ram_mib):
            self._gpu_hours_kept += gpu_hours - freed
            self._cpu_hours += gpu_hours * ask.cpus / ask.gpus
            self._mib_hours += gpu_hours * ask.ram_mib / ask.gpus

    @property
    def cpus(self) -> int | None:
        return self._for_each_gpu(self._cpu_hours)

    @property
    def ram_mib(self) -> int | None:
        return self._for_each_gpu(self._mib_hours)

    def _for_each_gpu(self, hours: float) -> int | None:
        return math.ceil(round(hours / self._gpu_hours_kept, 6)) if hours and self.gpu_hours_freed else None
