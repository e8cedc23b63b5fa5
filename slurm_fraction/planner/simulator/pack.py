"""The packing experiment of Weng et al.: jobs arrive and never leave, until demand is well past capacity."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from slurm_fraction.planner import policies
from slurm_fraction.planner.chooser import Chooser
from slurm_fraction.planner.cluster import Cluster
from slurm_fraction.planner.model import Hardware, PlannedJob, Shape
from slurm_fraction.planner.simulator.scenario import Scenario
from slurm_fraction.planner.simulator.workload import UNITS

DEMAND_PCT = 130


@dataclass(frozen=True)
class Packing:
    """Percentages are of all GPU memory. Only what a job asked for counts as allocated."""

    allocated_pct: float
    allocated_at_100_pct: float
    #: Unused, on GPUs that hold a job.
    fragmented_pct: float
    #: On GPUs that hold none.
    idle_pct: float
    jobs_placed: float
    jobs_dropped: float
    #: The allocation at each whole percentage of demand, from 0.
    curve: tuple[float, ...]


def arrivals(shapes: Sequence[Shape], gpus: int, draw: random.Random) -> list[Shape]:
    """Every job in random order, then random repeats, until one more would take demand past the end."""
    shuffled = list(shapes)
    draw.shuffle(shuffled)
    offered: list[Shape] = []
    demand = 0.0
    while True:
        shape = shuffled[len(offered)] if len(offered) < len(shuffled) else draw.choice(shapes)
        demand += shape.demand(UNITS)
        if demand > gpus * DEMAND_PCT / 100:
            return offered
        offered.append(shape)


def pack(nodes: Sequence[Hardware], shapes: Sequence[Shape], scenario: Scenario, seed: int) -> Packing:
    """Offer each job once. A job that fits nowhere is dropped; one that fits is never refused."""
    gpus = sum(len(node.units) for node in nodes)
    draw = random.Random(seed)
    offered = arrivals(shapes, gpus, draw)
    hardware = scenario.hardware(nodes)
    draw.shuffle(hardware)
    cluster = Cluster(hardware)
    policy = policies.named(scenario.policy, cluster, map(scenario.shape, shapes))
    # More is on offer than can fit, which is when the planner packs.
    rule = policy.packing_rule or policy.rule
    chooser = Chooser(cluster, rule)
    demand = allocated = 0.0
    placed = 0
    samples = defaultdict(list)
    for asked in offered:
        shape, share = scenario.shape(asked), 100 * asked.demand(UNITS) / gpus
        rule.observe(shape)
        placement = chooser.best(shape)
        if placement:
            cluster.start(PlannedJob("", shape), placement, 0)
            allocated += share
            placed += 1
        demand += share
        samples[round(demand)].append(allocated)
    curve, level = [], 0.0
    for percent in range(DEMAND_PCT + 1):
        curve.append(fmean(samples.get(percent, [level])))
        level = samples.get(percent, [level])[-1]
    idle = 100 * sum(room.free.count(UNITS) for room in cluster.rooms) / gpus
    fragmented = max(0, 100 - allocated - idle)
    return Packing(curve[-1], curve[100], fragmented, idle, placed, len(offered) - placed, tuple(curve))
