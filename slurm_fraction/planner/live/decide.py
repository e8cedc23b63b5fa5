"""One pass over a snapshot of Slurm, with no I/O."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from dataclasses import dataclass, replace

from slurm_fraction.planner import hold, policies
from slurm_fraction.planner.chooser import possible
from slurm_fraction.planner.live.decision import Action, Decision, send
from slurm_fraction.planner.live.picture import Pending, Picture, tasks, throttle
from slurm_fraction.planner.live.setbacks import Setbacks, is_shared_limit
from slurm_fraction.planner.live.snapshot import Snapshot
from slurm_fraction.planner.model import Placement, PlannedJob, Room, Shape, Slot, weight_of
from slurm_fraction.planner.scheduler import Plan, Scheduler
from slurm_fraction.text import terminal

#: Slurm's reasons that mean only a lack of room, or that it has not looked yet.
_ORDINARY = ("None", "Priority", "Resources", "BeginTime", "Nodes required", "ReqNodeNotAvail", "Cleaning")
#: The most tasks of one array that are planned in one pass.
_MOST_TASKS = 200
# Shares of the largest site factor. A fraction goes first, or Slurm might give its GPU to a whole-GPU job.
_FRACTION_STARTS, _WHOLE_STARTS, _RESERVED, _BEST_OTHER = 1.0, 0.95, 0.9, 0.8
#: The range of merit, in powers of two, that is spread over the site factors of the other jobs.
_LEAST_MERIT, _MOST_MERIT = -20, -2


@dataclass(frozen=True)
class Switches:
    order: bool
    place: bool
    #: Whether job_submit holds fractions for a planner, whether or not this one places them.
    steering: bool
    max_boost: int
    shard_mib: int
    spread: bool = True


def decide(snapshot: Snapshot, switches: Switches, setbacks: Setbacks) -> list[Decision]:
    """A decision for each waiting GPU job, the most pressing first."""
    return _Pass(snapshot, switches, setbacks).run()


class _Pass:
    def __init__(self, snapshot: Snapshot, switches: Switches, setbacks: Setbacks) -> None:
        self._switches, self._setbacks, self._now = switches, setbacks, snapshot.now
        self._picture = Picture(snapshot, setbacks, steering=switches.steering, shard_mib=switches.shard_mib)
        self._cluster = self._picture.cluster()
        nodes = [room.hardware for room in self._cluster.rooms]
        self._possible = possible(nodes, map(self._picture.shape, self._picture.pending))
        self._policy = policies.planner(self._cluster, spread=switches.spread)
        self._source: dict[PlannedJob, Pending] = {}
        self._decisions: dict[str, Decision] = {}

    def run(self) -> list[Decision]:
        picture = self._picture
        sent = (job.entry for job in picture.pending if job.steerable and not job.held)
        self._setbacks.begin_pass(picture.snapshot.jobs, sent, self._now)
        waiting, aside = self._admit()
        picture.close_unexplained(self._cluster)
        # Without Order, jobs take their turns by Slurm's priority, as Slurm itself will start them.
        policy = (
            self._policy if self._switches.order else replace(self._policy, merit=lambda job: 1, pace=None)
        )
        scheduler = Scheduler(self._cluster, policy)
        for shape, _, _ in picture.running:
            policy.observe(shape)
        for job in waiting:
            scheduler.submit(job)
        self._follow(scheduler.plan(self._now), waiting)
        starting = {job: made.nodes for job, made in self._decisions.items() if made.action == "start"}
        self._setbacks.end_pass(starting, self._now)
        return [*self._decisions.values(), *aside]

    def _admit(self) -> tuple[list[PlannedJob], list[Decision]]:
        """The jobs to plan, and the decisions for those that cannot start whatever is free."""
        picture = self._picture
        highest = max((job.entry.priority for job in picture.pending), default=0)
        active = Counter(job.address.partition("_")[0] for job in picture.snapshot.jobs if not job.pending)
        active.update(job.entry.address.partition("_")[0] for job in picture.pending if job.target)
        by_priority = sorted(picture.pending, key=lambda job: (-job.entry.priority, job.entry.id))
        waiting, aside = [], []
        for pending in by_priority:
            entry, shape = pending.entry, picture.shape(pending)
            obstacle = self._obstacle(pending, shape)
            most = min(
                _MOST_TASKS, (throttle(entry.address) or math.inf) - active[entry.address.partition("_")[0]]
            )
            if not obstacle and most <= 0:
                obstacle = "its array runs as many tasks as it may"
            # Tasks that Slurm places itself share one priority, so the first stands for them all.
            names = tasks(entry.address) if pending.steerable else iter([entry.address])
            admitted = 0
            for name in () if obstacle else itertools.islice(names, int(most)):
                obstacle = self._setbacks.resting(name)
                if pending.held and not obstacle:
                    obstacle = self._setbacks.over_limit(entry.owner)
                if obstacle:
                    break
                admitted += 1
                job = PlannedJob(name, shape, entry.submit, entry.limit, weight_of(entry.priority, highest))
                self._source[job] = pending
                if pending.target and self._fits(shape, pending.target):
                    self._cluster.start(job, pending.target, self._now)
                    self._decide(job, "start", "Slurm is about to start it", _FRACTION_STARTS, pending.target)
                else:
                    waiting.append(job)
            if obstacle and not admitted:
                aside.append(self._set_aside(pending, obstacle))
        if self._switches.order:
            waiting.sort(key=lambda job: (job.submit, self._source[job].entry.id))
        return waiting, aside

    def _obstacle(self, job: Pending, shape: Shape) -> str | None:
        entry = job.entry
        if entry.unreadable:
            return f"its request cannot be read: {entry.unreadable}"
        # Slurm holds a job that cannot run on the node it was sent to, until the job is next updated.
        if entry.priority == 0 and not (job.target and entry.reason == "BadConstraints"):
            return "it is on hold"
        if entry.reason.startswith("Dependency") or "(unfulfilled)" in entry.dependency:
            return "it waits for a dependency"
        if job.own_begin > self._now + 1:
            return "its begin time has not come"
        if job.held and not self._switches.place:
            return "it waits for a planner with Place switched on"
        if job.steerable and not job.held and (job.target is None or entry.id in self._picture.misdirected):
            return "it could start beside the other mode"
        if job.steerable and self._picture.is_unfit(job.target or ()):
            return "it was sent to a GPU that is unfit"
        if not job.held and not entry.reason.startswith(_ORDINARY):
            if job.steerable and not is_shared_limit(entry.reason):
                nodes = self._picture.node_names(slot.node for slot in job.target or ())
                self._setbacks.rest(entry.address, self._now, f"Slurm said {entry.reason}", nodes)
            return f"Slurm says {entry.reason}"
        if shape not in self._possible:
            return "the nodes that could take it are drained, reserved, or promised to the other mode"
        return None

    def _fits(self, shape: Shape, placement: Placement) -> bool:
        rooms = self._cluster.rooms
        return all(set(gpus) <= set(rooms[node].usable(shape) or ()) for node, gpus in placement)

    def _follow(self, plan: Plan, waiting: list[PlannedJob]) -> None:
        for job, placement in plan.starts:
            self._picture.commit(job.shape.mode, placement)
            share = _FRACTION_STARTS if job.shape.size else _WHOLE_STARTS
            self._decide(job, "start", self._why_here(job, placement, plan), share, placement)
        watched: set[int] = set()
        if reserved := plan.reservation:
            reason = (
                f"it is next, and has room in {terminal.duration(reserved.time - self._now)} at the latest"
            )
            watched.update(slot.node for slot in reserved.placement)
            self._queue_or_wait(reserved.job, reason, _RESERVED, reserved.placement)
        others = [job for job in waiting if job.name not in self._decisions]
        if self._switches.order:
            others.sort(key=lambda job: -self._boost_share(job))
        # Slurm hands a freed GPU to a whole-GPU job at once. A fraction that ranks higher must be in its
        # queue to prevent that, and one for each node is enough.
        rivals = (at for at, job in enumerate(others) if not self._source[job].steerable)
        ahead = next(rivals, 0) if self._switches.place else 0
        for at, job in enumerate(others):
            place = self._next_free(job, watched) if at < min(ahead, 2 * len(self._cluster.rooms)) else None
            watched.update(slot.node for slot in place or ())
            reason = "it ranks above the waiting whole-GPU jobs" if place else self._why_not(plan)
            self._queue_or_wait(job, reason, self._boost_share(job), place)

    def _next_free(self, job: PlannedJob, watched: set[int]) -> Placement | None:
        """Where to queue a fraction: where it is queued already, or where the limits first make room."""
        target, cluster = self._source[job].target, self._cluster
        if job.shape.nodes > 1:
            return None
        if target and target[0].node not in watched and target[0].node in self._source[job].eligible:
            return target
        for node in sorted(self._source[job].eligible - watched):
            if (time := cluster.earliest(node, job.shape)) < math.inf:
                modes = tuple(
                    self._picture.modes.get((node, gpu)) for gpu in range(len(cluster.rooms[node].free))
                )
                room: Room = cluster.room_at(node, max(time, self._now))._replace(modes=modes)
                if time > -math.inf and (usable := room.usable(job.shape)):
                    return (Slot(node, tuple(usable[: job.shape.gpus])),)
        return None

    def _queue_or_wait(self, job: PlannedJob, reason: str, share: float, placement: Placement | None) -> None:
        steered = self._switches.place and self._source[job].steerable
        placement = None if self._picture.is_unfit(placement or ()) else placement
        if placement and steered and self._picture.commit(job.shape.mode, placement):
            self._decide(job, "queue", reason, share, placement)
        else:
            self._decide(job, "wait", reason, share, None)

    def _boost_share(self, job: PlannedJob) -> float:
        """A waiting job's part of the largest site factor.

        It depends on the job alone, so that a long queue needs no updates from pass to pass.
        """
        assert self._policy.merit
        level = (round(2 * math.log2(self._policy.merit(job))) / 2 - _LEAST_MERIT) / (
            _MOST_MERIT - _LEAST_MERIT
        )
        return _BEST_OTHER * min(1, max(0, level))

    def _why_here(self, job: PlannedJob, placement: Placement, plan: Plan) -> str:
        turn = "it is its turn"
        if plan.reservation and job in plan.backfilled:
            turn = f"it does not delay job {plan.reservation.job.name}"
        if not self._source[job].steerable:
            return f"it fits, and {turn}"
        left = min(self._cluster.rooms[node].free[gpu] for node, gpus in placement for gpu in gpus)
        merit = "has the fewest jobs" if job in plan.spread else "wastes least"
        return f"{turn}, and this place {merit} ({terminal.gib(left * self._switches.shard_mib)} stay free)"

    @staticmethod
    def _why_not(plan: Plan) -> str:
        return (
            f"no room for it without delaying job {plan.reservation.job.name}"
            if plan.reservation
            else "no room"
        )

    def _decide(
        self, job: PlannedJob, action: Action, reason: str, share: float, placement: Placement | None
    ) -> None:
        pending, switches = self._source[job], self._switches
        factor = round(share * switches.max_boost) if switches.order else None
        boost = () if factor is None else (f"SiteFactor={factor}",)
        reboost = (boost,) if boost and factor != pending.entry.site_factor else ()
        if not (switches.place and pending.steerable):
            self._decisions[job.name] = Decision(
                job.name, action, reason, site_factor=factor, updates=reboost
            )
        elif placement is None:
            self._decisions[job.name] = replace(self._set_aside(pending, reason), job=job.name)
        else:
            placement = tuple(sorted(placement))
            updates: tuple[tuple[str, ...], ...] = reboost
            if placement != pending.target:
                updates = (
                    *self._take_back(pending),
                    (*send(self._picture, pending, placement, "now"), *boost),
                )
            nodes = tuple(self._picture.node_names(slot.node for slot in placement))
            gpus = tuple(self._picture.types(placement[0]))
            self._decisions[job.name] = Decision(job.name, action, reason, nodes, gpus, factor, updates)

    def _set_aside(self, job: Pending, reason: str) -> Decision:
        updates = self._take_back(job)
        name = job.entry.address
        return Decision(name, "hold" if updates else "wait", reason, updates=updates)

    def _take_back(self, job: Pending) -> tuple[tuple[str, ...], ...]:
        """The update that holds a fraction again.

        Slurm refuses it once the job runs, and the updates after it are then not sent.
        """
        if job.held or not (job.steerable and self._switches.place):
            return ()
        begin = int(max(job.entry.begin, self._now)) + hold.HOLD_SECONDS
        if self._switches.order:
            return ((f"StartTime=uts{begin}", "SiteFactor=0"),)
        return ((f"StartTime=uts{begin}",),)
