"""The nodes, and the jobs that hold parts of them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slurm_fraction.planner.model import Hardware, Placement, PlannedJob, Room, Shape


class Tenant(NamedTuple):
    """A job's hold on one node, until its time limit at the latest."""

    end: float
    shape: Shape
    gpus: tuple[int, ...]


class Cluster:
    """The nodes and their jobs. Each change advances `clock`, so results for unchanged nodes can be kept."""

    def __init__(self, nodes: Sequence[Hardware]) -> None:
        self.rooms = [Room.empty(hardware) for hardware in nodes]
        self.tenants: list[dict[PlannedJob, Tenant]] = [{} for _ in nodes]
        self.units_per_gpu = max((units for node in nodes for units in node.units), default=1)
        self._smallest_gpu = min((units for node in nodes for units in node.units), default=1)
        #: The most units free on any one GPU of each node.
        self.largest_gap = [max(node.units, default=0) for node in nodes]
        #: The free units, by zone and GPU model.
        self.free_units: Counter[tuple[int, str]] = Counter()
        for node in nodes:
            for model, units in zip(node.models, node.units):
                self.free_units[node.zone, model] += units
        self.clock = 1
        #: The clock at each node's last change, with the oldest change first.
        self.changed = dict.fromkeys(range(len(nodes)), self.clock)
        self._earliest: dict[int, tuple[int, Shape, float]] = {}

    def start(self, job: PlannedJob, placement: Placement, now: float) -> None:
        for node, gpus in placement:
            self.tenants[node][job] = Tenant(now + job.limit, job.shape, gpus)
            self._set(node, self.rooms[node].take(job.shape, gpus))

    def finish(self, job: PlannedJob, placement: Placement) -> None:
        for node, gpus in placement:
            del self.tenants[node][job]
            self._set(node, self.rooms[node].give_back(job.shape, gpus))

    def changed_since(self, clock: int, least_gap: int) -> Iterator[int]:
        """Of the nodes that have changed, those that have a GPU with this much free."""
        gaps = self.largest_gap
        for node, change in reversed(self.changed.items()):
            if change <= clock:
                return
            if gaps[node] >= least_gap:
                yield node

    def gap_needed(self, shape: Shape) -> int:
        return (shape.size or self._smallest_gpu) if shape.gpus else 0

    def room_at(self, node: int, time: float) -> Room:
        """What will be free at that time if every job runs to its limit."""
        room = self.rooms[node]
        for end, shape, gpus in self.tenants[node].values():
            if end <= time:
                room = room.give_back(shape, gpus)
        return room

    def earliest(self, node: int, shape: Shape) -> float:
        """When the running jobs' time limits let the shape fit on this node: -inf for now, inf for never."""
        known = self._earliest.get(node)
        if known and known[:2] == (self.changed[node], shape):
            return known[2]
        time, room = -math.inf, self.rooms[node]
        leaving = sorted(self.tenants[node].values(), key=lambda tenant: -tenant.end)
        while room.usable(shape) is None:
            if not leaving:
                time = math.inf
                break
            time, gone, gpus = leaving.pop()
            room = room.give_back(gone, gpus)
        self._earliest[node] = (self.changed[node], shape, time)
        return time

    def _set(self, node: int, room: Room) -> None:
        for model, before, after in zip(room.hardware.models, self.rooms[node].free, room.free):
            if after != before:
                self.free_units[room.hardware.zone, model] += after - before
        self.largest_gap[node] = max(room.free, default=0)
        self.rooms[node] = room
        self.clock += 1
        del self.changed[node]
        self.changed[node] = self.clock
