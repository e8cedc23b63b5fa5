"""Finding a rule's best place for a job without asking every node each time."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from slurm_fraction.planner.cluster import Cluster
from slurm_fraction.planner.model import Hardware, Placement, Room, Shape, Slot
from slurm_fraction.planner.rules import Offer, Rule

#: A cost, the node, the cluster's clock at that node's last change, and the GPUs.
_Entry = tuple[float, int, int, tuple[int, ...]]
#: What a second MPS server on a GPU adds to a cost. It is so little that it only breaks ties.
_SECOND_SERVER = 1e-6


@dataclass
class _Offers:
    """The nodes' offers for one shape, best first. Those of nodes that have changed since are skipped."""

    heap: list[_Entry] = field(default_factory=list)
    clock: int = 0


class Chooser:
    def __init__(self, cluster: Cluster, rule: Rule) -> None:
        self.cluster, self.rule = cluster, rule
        self._offers: dict[Shape, _Offers] = {}
        self._edition = rule.edition

    def best(self, shape: Shape, narrowed: Mapping[int, Room] | None = None) -> Placement | None:
        """The best place now. `narrowed` has the nodes on which the job may use only part of what is free."""
        narrowed = narrowed or {}
        heap, changed = self._current(shape), self.cluster.changed
        if not heap:
            return None
        if shape.nodes > 1:
            rooms = {node: self.cluster.rooms[node] for _, node, change, _ in heap if change == changed[node]}
            return self.best_among(shape, {**rooms, **narrowed})
        entries: list[_Entry] = []
        aside = []
        while heap and not entries:
            _, node, change, _ = heap[0]
            if change != changed[node]:
                heapq.heappop(heap)
            elif node in narrowed:
                aside.append(heapq.heappop(heap))
            else:
                entries.append(heap[0])
        for entry in aside:
            heapq.heappush(heap, entry)
            offer = self._offer(narrowed[entry[1]], shape)
            if offer:
                entries.append((offer[0], entry[1], 0, offer[1]))
        if not entries:
            return None
        _, node, _, gpus = min(entries)
        return (Slot(node, gpus),)

    def best_among(self, shape: Shape, rooms: Mapping[int, Room]) -> Placement | None:
        """The best place if these nodes, with this much free, were all there is."""
        offers = ((self._offer(room, shape), node) for node, room in rooms.items())
        ranked = [Slot(node, gpus) for _, node, gpus in sorted((o[0], n, o[1]) for o, n in offers if o)]
        if len(ranked) < shape.nodes:
            return None
        if shape.nodes == 1 or not shape.size:
            return tuple(ranked[: shape.nodes])
        usable = {node: rooms[node].usable(shape) or [] for node, _ in ranked}
        if self.rule.spreads:
            empty = {node: [gpu for gpu in usable[node] if not rooms[node].jobs[gpu]] for node in usable}
            if placement := _aligned(shape, ranked, rooms, empty):
                return placement
        return _aligned(shape, ranked, rooms, usable)

    def _offer(self, room: Room, shape: Shape) -> Offer | None:
        usable = room.usable(shape)
        if usable is None:
            return None
        if self.rule.joins_servers and shape.spans_server:
            return _joining_a_server(self.rule, room, shape, usable)
        return self.rule.offer(room, shape, usable)

    def _current(self, shape: Shape) -> list[_Entry]:
        cluster = self.cluster
        if self._edition != self.rule.edition:
            self._offers, self._edition = {}, self.rule.edition
        offers = self._offers.get(shape)
        if offers is None:
            offers = self._offers[shape] = _Offers()
        if offers.clock == cluster.clock:
            return offers.heap
        rooms, changed = cluster.rooms, cluster.changed
        if len(offers.heap) > 3 * len(rooms):
            offers.heap = sorted(entry for entry in offers.heap if entry[2] == changed[entry[1]])
        alike: dict[Room, Offer | None] = {}
        for node in cluster.changed_since(offers.clock, cluster.gap_needed(shape)):
            room = rooms[node]
            try:
                offer = alike[room]
            except KeyError:
                offer = alike[room] = self._offer(room, shape)
            if offer:
                heapq.heappush(offers.heap, (offer[0], node, changed[node], offer[1]))
        offers.clock = cluster.clock
        return offers.heap


def possible(nodes: Sequence[Hardware], shapes: Iterable[Shape]) -> set[Shape]:
    """Those of the shapes that would fit if these nodes were empty."""
    distinct = set(shapes)
    widest = max((shape.nodes for shape in distinct), default=1)
    sample = [hardware for hardware, alike in Counter(nodes).items() for _ in range(min(alike, widest))]
    chooser = Chooser(Cluster(sample), Rule())
    return {shape for shape in distinct if chooser.best(shape)}


def _joining_a_server(rule: Rule, room: Room, shape: Shape, usable: list[int]) -> Offer:
    """Prefer GPUs on which the job can join a running MPS server.

    A job can join a server only if that has all of the job's GPUs. Two servers on one GPU take turns.
    """
    cost, gpus = rule.offer(room, shape, usable)
    if not any(room.jobs[gpu] for gpu in gpus):
        return cost, gpus
    covered = ([gpu for gpu in usable if gpu in span] for span in room.spans)
    joining = [rule.offer(room, shape, each) for each in covered if len(each) >= shape.gpus]
    return min([(cost + _SECOND_SERVER, gpus), *joining])


def _aligned(
    shape: Shape, ranked: list[Slot], rooms: Mapping[int, Room], allowed: Mapping[int, list[int]]
) -> Placement | None:
    """Place a fraction on the same GPUs of each node, since a job names its GRES once for all its nodes."""
    usable = {node: {(gpu, rooms[node].hardware.models[gpu]) for gpu in allowed[node]} for node, _ in ranked}
    tried = set()
    for first, preferred in ranked:
        offered = sorted(usable[first], key=lambda item: (item[0] not in preferred, item))
        for start in range(len(offered) - shape.gpus + 1):
            wanted = frozenset(offered[start : start + shape.gpus])
            if wanted in tried:
                continue
            tried.add(wanted)
            nodes = [node for node, _ in ranked if wanted <= usable[node]]
            if len(nodes) >= shape.nodes:
                gpus = tuple(sorted(gpu for gpu, _ in wanted))
                return tuple(Slot(node, gpus) for node in nodes[: shape.nodes])
    return None
