"""Returning the held fractions to plain Slurm, such that the modes stay apart with no planner running."""

from __future__ import annotations

from collections import Counter

from slurm_fraction.planner import hold
from slurm_fraction.planner.chooser import Chooser
from slurm_fraction.planner.cluster import Cluster
from slurm_fraction.planner.live.decision import Decision, send
from slurm_fraction.planner.live.picture import Pending, Picture, tasks
from slurm_fraction.planner.live.setbacks import Setbacks
from slurm_fraction.planner.live.snapshot import Snapshot
from slurm_fraction.planner.model import PlannedJob, Room, Shape
from slurm_fraction.planner.rules import Offer, Rule

#: Each GPU is given this many units, so that the jobs queued for it can be counted as if they ran there.
_ENDLESS = 1 << 40


class _ShortestQueue(Rule):
    def offer(self, room: Room, shape: Shape, usable: list[int]) -> Offer:
        gpus = sorted(usable, key=lambda gpu: -room.free[gpu])[: shape.gpus]
        return -min(room.free[gpu] for gpu in gpus), tuple(sorted(gpus))


def release(snapshot: Snapshot, *, steering: bool, shard_mib: int) -> list[Decision]:
    """Queue each held fraction for GPUs that only its own mode will use, and undo Order's site factors."""
    picture = Picture(snapshot, Setbacks(), steering=steering, shard_mib=shard_mib, now=False)
    nodes = [node._replace(units=(_ENDLESS,) * len(node.units)) for node in picture.hardware(picture.modes)]
    cluster = Cluster(nodes)
    decisions, held = [], []
    for shape, slot, _ in picture.running:
        cluster.start(PlannedJob("", Shape(shape.gpus, shape.size or 1)), (slot,), 0)
    for job in picture.pending:
        if job.steerable and (job.target is None or job.entry.id in picture.misdirected):
            held += [(name, job) for name in tasks(job.entry.address)]
        elif job.entry.site_factor:
            reason = "its priority is Slurm's own again"
            decisions.append(
                Decision(job.entry.address, "wait", reason, site_factor=0, updates=(("SiteFactor=0",),))
            )
    chooser = Chooser(cluster, _ShortestQueue())
    for name, job in _modes_in_turn(held):
        shape = picture.shape(job)._replace(cpu=0, ram=0)
        # A drained node may stay drained, so it is the last resort.
        is_open = {at: cluster.rooms[at] for at in job.eligible if snapshot.nodes[at].open}
        placement = chooser.best_among(shape, is_open) or chooser.best(shape)
        begin = max(job.own_begin, int(snapshot.now))
        take_back = () if job.held else ((f"StartTime=uts{begin + hold.HOLD_SECONDS}",),)
        if placement is None:
            reason = (
                "every GPU that could take it serves the other mode; release again once those jobs have ended"
            )
            decisions.append(Decision(name, "hold", reason, updates=take_back))
            continue
        cluster.start(PlannedJob(name, shape), placement, 0)
        assert shape.mode
        decisions.append(
            Decision(
                name,
                "queue",
                f"only {shape.mode.value} jobs are sent there",
                tuple(picture.node_names(slot.node for slot in placement)),
                tuple(picture.types(placement[0])),
                updates=(*take_back, send(picture, job, placement, f"uts{begin}")),
            )
        )
    return decisions


def _modes_in_turn(jobs: list[tuple[str, Pending]]) -> list[tuple[str, Pending]]:
    """Interleave the modes, widest jobs first, so that each gets its part of the GPUs that are still open."""
    totals = Counter(job.shape.mode for _, job in jobs)
    seen: Counter[object] = Counter()
    keyed: list[tuple[float, int, str, Pending]] = []
    for name, job in sorted(jobs, key=lambda item: -item[1].shape.gpus * item[1].shape.nodes):
        keyed.append((seen[job.shape.mode] / totals[job.shape.mode], len(keyed), name, job))
        seen[job.shape.mode] += 1
    return [(name, job) for _, _, name, job in sorted(keyed)]
