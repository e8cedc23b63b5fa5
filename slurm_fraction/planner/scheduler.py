"""One planning pass: which waiting jobs start now, and where. Shared by the simulator and the service."""

from __future__ import annotations

import heapq
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from slurm_fraction.planner.backlog import Backlog
from slurm_fraction.planner.chooser import Chooser
from slurm_fraction.planner.cluster import Cluster
from slurm_fraction.planner.model import Placement, PlannedJob, Room, Shape
from slurm_fraction.planner.rules import Rule

#: The oldest job is never passed over for one that was submitted more than this many of its own time limits
#: later.
_PATIENCE = 10


@dataclass(frozen=True)
class Policy:
    """Jobs start in turn until one does not fit. That one gets a reservation, and others may backfill.

    `merit` and `pace` may depend on a job's shape, limit and weight, and on nothing else.
    """

    rule: Rule
    #: Backfill tries the highest merit first, then the oldest. None means no backfill.
    merit: Callable[[PlannedJob], float] | None
    #: How fast a job's wait counts towards its turn. None means oldest first.
    pace: Callable[[PlannedJob], float] | None = None
    #: Whether the order of turns also goes by merit, as it goes by priority in Slurm.
    merit_first: bool = False
    #: This rule replaces `rule` while more jobs wait than can fit.
    packing_rule: Rule | None = None

    def observe(self, shape: Shape) -> None:
        """Learn of a job that has arrived."""
        self.rule.observe(shape)
        if self.packing_rule:
            self.packing_rule.observe(shape)


class KeptPlace(NamedTuple):
    """The place that is kept for the first job that does not fit, and the latest time it will be free."""

    job: PlannedJob
    time: float
    placement: Placement


@dataclass
class Plan:
    starts: list[tuple[PlannedJob, Placement]] = field(default_factory=list)
    reservation: KeptPlace | None = None
    #: The started jobs that went ahead of the blocked job.
    backfilled: set[PlannedJob] = field(default_factory=set)
    #: The started jobs that were placed by a rule that spreads.
    spread: set[PlannedJob] = field(default_factory=set)


class _Line:
    """Waiting jobs that differ only in age. If the first cannot start, none can."""

    __slots__ = ("jobs", "key", "merit", "pace")

    def __init__(self, key: tuple[Shape, float, float], merit: float, pace: float) -> None:
        self.key, self.merit, self.pace = key, merit, pace
        self.jobs: deque[tuple[int, PlannedJob]] = deque()


class Scheduler:
    def __init__(self, cluster: Cluster, policy: Policy) -> None:
        self.cluster, self.policy = cluster, policy
        self._usual = Chooser(cluster, policy.rule)
        self._packing = Chooser(cluster, policy.packing_rule) if policy.packing_rule else None
        self._backlog = Backlog(cluster)
        self._lines: dict[tuple[Shape, float, float], _Line] = {}
        self._by_age: OrderedDict[PlannedJob, _Line] = OrderedDict()
        self._arrivals = 0

    def submit(self, job: PlannedJob) -> None:
        """Add a job, which must be no older than those before it."""
        self.policy.observe(job.shape)
        key = (job.shape, job.limit, job.weight)
        line = self._lines.get(key)
        if line is None:
            merit, pace = self.policy.merit, self.policy.pace
            line = self._lines[key] = _Line(key, merit(job) if merit else 1, pace(job) if pace else 1)
        self._arrivals += 1
        line.jobs.append((self._arrivals, job))
        self._by_age[job] = line
        self._backlog.add(job.shape)

    def plan(self, now: float) -> Plan:
        """Start on the cluster every job that should start now."""
        plan = Plan()
        blocked = self._start_by_pace(plan, now) if self.policy.pace else self._start_in_order(plan, now)
        if blocked and self.policy.merit:
            plan.reservation = self._reserve(blocked, now)
            self._backfill(plan, now)
        return plan

    def _chooser(self, shape: Shape) -> Chooser:
        if self._packing and self._backlog.overflows(shape):
            return self._packing
        return self._usual

    def _start_in_order(self, plan: Plan, now: float) -> PlannedJob | None:
        """Start jobs in the order of their age or merit, and return the first that does not fit."""
        while self._by_age:
            if self.policy.merit_first:
                line = min(self._lines.values(), key=lambda line: (-line.merit, line.jobs[0][0]))
            else:
                line = next(iter(self._by_age.values()))
            job = line.jobs[0][1]
            placement = self._chooser(job.shape).best(job.shape)
            if placement is None:
                return job
            self._start(plan, line, placement, now)
        return None

    def _start_by_pace(self, plan: Plan, now: float) -> PlannedJob | None:
        """Start jobs in the order of their paced waits, and return the first that does not fit.

        It takes long to gather several idle GPUs on one node. So a job that needs N GPUs gets an early try at
        any that are idle already, as if it had waited N times as long.
        """
        oldest = next(iter(self._by_age), None)
        if oldest is None:
            return None
        too_new = oldest.submit + _PATIENCE * oldest.limit

        def turn(line: _Line, factor: int) -> tuple[bool, float, int, int, _Line]:
            arrival, job = line.jobs[0]
            return job.submit > too_new, (job.submit - now - 1) * line.pace * factor, arrival, factor, line

        turns = [turn(line, 1) for line in self._lines.values()]
        turns += [turn(line, key[0].gpus) for key, line in self._lines.items() if key[0].gpus > 1]
        heapq.heapify(turns)
        while turns:
            _, _, arrival, factor, line = heapq.heappop(turns)
            if line.jobs and line.jobs[0][0] == arrival:
                placement = self._chooser(line.key[0]).best(line.key[0])
                if placement is None:
                    if factor == 1:
                        return line.jobs[0][1]
                    continue
                self._start(plan, line, placement, now)
            if line.jobs:
                heapq.heappush(turns, turn(line, factor))
        return None

    def _start(self, plan: Plan, line: _Line, placement: Placement, now: float) -> None:
        _, job = line.jobs.popleft()
        if not line.jobs:
            del self._lines[line.key]
        del self._by_age[job]
        if self._chooser(job.shape).rule.spreads:
            plan.spread.add(job)
        self._backlog.remove(job.shape)
        self.cluster.start(job, placement, now)
        plan.starts.append((job, placement))

    def _reserve(self, job: PlannedJob, now: float) -> KeptPlace | None:
        """Keep the place where the running jobs' time limits first make room for the job."""
        cluster, shape = self.cluster, job.shape
        earliest = [cluster.earliest(node, shape) for node in range(len(cluster.rooms))]
        for time in self._moments(earliest, shape):
            rooms = {node: cluster.room_at(node, time) for node, fits in enumerate(earliest) if fits <= time}
            placement = self._chooser(shape).best_among(shape, rooms)
            if placement:
                return KeptPlace(job, max(time, now), placement)
        return None

    def _moments(self, earliest: list[float], shape: Shape) -> Iterator[float]:
        """The first time at which enough nodes have room, then each later end of a job."""
        first = heapq.nsmallest(shape.nodes, earliest)
        if len(first) == shape.nodes and first[-1] < math.inf:
            yield first[-1]
            ends = {tenant.end for tenants in self.cluster.tenants for tenant in tenants.values()}
            yield from sorted(end for end in ends if end > first[-1])

    def _backfill(self, plan: Plan, now: float) -> None:
        """Start other jobs where that cannot delay the job for which a place is kept."""
        cluster, reserved = self.cluster, plan.reservation
        #: What the reserved nodes will have to spare once the blocked job has started.
        spare: dict[int, Room] = {}
        if reserved:
            for node, gpus in reserved.placement:
                spare[node] = cluster.room_at(node, reserved.time).take(reserved.job.shape, gpus)
        narrowed = {node: cluster.rooms[node].overlap(room) for node, room in spare.items()}
        largest = max(cluster.largest_gap, default=0)
        heads = [
            (-line.merit, line.jobs[0][0], line)
            for (shape, _, _), line in self._lines.items()
            if cluster.gap_needed(shape) <= largest
        ]
        heapq.heapify(heads)
        blocked: set[tuple[Shape, bool]] = set()
        while heads:
            line = heapq.heappop(heads)[2]
            shape, limit, _ = line.key
            outlasts = reserved is not None and now + limit > reserved.time
            if (shape, outlasts) in blocked:
                continue
            placement = self._chooser(shape).best(shape, narrowed if outlasts else None)
            if placement is None:
                blocked.update([(shape, outlasts), (shape, True)])
                continue
            plan.backfilled.add(line.jobs[0][1])
            self._start(plan, line, placement, now)
            for node, gpus in placement:
                if node in spare:
                    if outlasts:
                        spare[node] = spare[node].take(shape, gpus)
                    narrowed[node] = cluster.rooms[node].overlap(spare[node])
            if line.jobs:
                heapq.heappush(heads, (-line.merit, line.jobs[0][0], line))
