"""The policies by name."""

from __future__ import annotations

import math
from collections.abc import Iterable

from slurm_fraction.planner.cluster import Cluster
from slurm_fraction.planner.model import PlannedJob, Shape
from slurm_fraction.planner.rules import BestFit, FewestJobs, Fgd, LeastLoaded, LeastLoadedInNode, Rule
from slurm_fraction.planner.scheduler import Policy
from slurm_fraction.planner.waste import LeastWaste

NAMES = (
    "fifo",
    "backfill",
    "spread-in-node",
    "spread",
    "priority",
    "first-fit",
    "best-fit",
    "fgd",
    "planner",
)


def named(name: str, cluster: Cluster, workload: Iterable[Shape], *, spread: bool = True) -> Policy:
    """The policy of this name. Only `fgd` looks at the workload, because its published form does."""
    if name == "planner":
        return planner(cluster, spread=spread)
    if name == "priority":
        return Policy(Rule(), merit=lambda job: job.weight, merit_first=True)
    nodes = [room.hardware for room in cluster.rooms]
    rule = Rule()
    if name == "spread":
        rule = LeastLoaded()
    elif name == "spread-in-node":
        rule = LeastLoadedInNode()
    elif name == "best-fit":
        rule = BestFit(max(node.cpu for node in nodes), max(sum(node.units) for node in nodes))
    elif name == "fgd":
        rule = Fgd(workload, cluster.units_per_gpu)
    return Policy(rule, merit=None if name == "fifo" else lambda job: 1)


def planner(cluster: Cluster, *, spread: bool = True) -> Policy:
    """Without `spread`, it packs fractions even where there is room."""

    def merit(job: PlannedJob) -> float:
        # Weight per unit of time finishes the most weight soonest; large before small leaves fewer gaps.
        return job.weight * math.sqrt(job.shape.demand(cluster.units_per_gpu)) / job.limit

    def pace(job: PlannedJob) -> float:
        # The cube root keeps the waits of all kinds of job within a small factor of each other.
        return float((math.sqrt(job.weight) / job.limit) ** (1 / 3))

    rule = LeastWaste([room.hardware for room in cluster.rooms], cluster.units_per_gpu)
    if spread:
        return Policy(FewestJobs(), merit, pace, packing_rule=rule)
    return Policy(rule, merit, pace)
