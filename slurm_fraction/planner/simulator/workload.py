"""What a simulation is given: nodes, and jobs with their true run times."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from slurm_fraction.core.request import Mode
from slurm_fraction.planner.model import TOP_WEIGHT, WHOLE, Hardware, Shape

#: A simulated GPU has this many units, whatever its model.
UNITS = 1000
HOUR = 3600
_DAY = 24 * HOUR
_USUAL_LIMITS = (HOUR // 4, HOUR, 4 * HOUR, _DAY)


class Timing(NamedTuple):
    submit: float
    #: The job's run time when it has its GPUs to itself.
    run: float
    #: None where the input has no time limits.
    limit: float | None = None


class Entry(NamedTuple):
    name: str
    shape: Shape
    weight: float = 1
    #: None for a job that never ran, or where the input has no times.
    timing: Timing | None = None
    #: How busy the job keeps each of its GPUs when alone. None if that is unknown.
    sm_pct: float | None = None
    #: Whether its time limit ended it, so that it had more work than its run time shows.
    cut_off: bool = False


@dataclass
class Workload:
    entries: list[Entry]
    #: Whether the input states each fraction's mode. Otherwise the modes are assumed.
    modes_known: bool = False
    #: What was assumed or left out, as sentences for the user.
    notes: list[str] = field(default_factory=list)


def node(gpus: int, cpu: int = 0, ram: int = 0, model: str = "") -> Hardware:
    return Hardware(cpu, ram, (UNITS,) * gpus, (model,) * gpus, (None,) * gpus)


def usual_limit(run: float) -> float:
    """The limit that a careful user would give: 15 minutes, 1 hour, 4 hours, or whole days."""
    return next((limit for limit in _USUAL_LIMITS if run <= limit), math.ceil(run / _DAY) * _DAY)


def with_generated_times(entries: Sequence[Entry], gpus: int, seed: int) -> list[Entry]:
    """Give the jobs heavy-tailed run times, and random arrivals that offer the GPUs 120% of their time."""
    draw = random.Random(seed)
    runs = [min(_DAY, max(30, round(draw.lognormvariate(math.log(1200), 1.6)))) for _ in entries]
    span = sum(entry.shape.demand(UNITS) * run for entry, run in zip(entries, runs)) / (1.2 * gpus)
    submits = sorted(round(draw.uniform(0, span)) for _ in entries)
    return [entry._replace(timing=Timing(*times)) for entry, *times in zip(entries, submits, runs)]


def generated_nodes(count: int) -> list[Hardware]:
    return [node(8, cpu=96_000, ram=768 * 1024) for _ in range(count)]


def generated_jobs(count: int, seed: int) -> Workload:
    """A research cluster's mix: half notebooks and inference on fractions, half training on 1 to 8 GPUs."""
    draw = random.Random(seed)
    requests = {(1, 125): 10, (1, 200): 8, (1, 250): 12, (1, 400): 8, (1, 500): 8, (1, 700): 6}
    requests.update({(1, WHOLE): 38, (2, WHOLE): 6, (4, WHOLE): 3, (8, WHOLE): 1})
    entries = []
    for number, (gpus, size) in enumerate(draw.choices(list(requests), list(requests.values()), k=count)):
        cpus = math.ceil(gpus * (size or UNITS) / UNITS * draw.choice((4, 8, 12, 12 if gpus > 1 else 20)))
        mode = (Mode.SM if draw.random() < 0.3 else Mode.TIMESLICE) if size else None
        shape = Shape(gpus, size, cpus * 1000, cpus * draw.choice((4096, 8192)), mode)
        entries.append(Entry(f"job-{number}", shape, draw.choice((1, 1, 2, TOP_WEIGHT))))
    return Workload(entries, modes_known=True, notes=["The jobs are generated; give your own with --jobs."])
