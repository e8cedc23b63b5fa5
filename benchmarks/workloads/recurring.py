"""Two made-up workloads of job names that come again and again, for `auto_size.py`.

Both have the same kinds of name. They differ in how peaks move, in the sizes of sweeps and in proportions.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

GPU_MIB, NAMES = 79360, 200
_MINUTE, _HOUR = 60, 3600


class Job(NamedTuple):
    kind: str
    #: It is refused in less. 0 if it never reaches the GPU.
    need_mib: int
    seconds: int
    limit_minutes: int
    #: How long it runs in a size that is too small.
    refused_after_s: int
    #: The part of its size that it takes, whatever it needs. At 1 it allocates until it is refused.
    fills: float = 0


#: Jobs that are submitted together. The next batch of their name follows when all have ended.
Batch = list[Job]


def wandering(chance: random.Random) -> Iterator[float]:
    """A random walk with noise, as when a model is tuned."""
    level = math.exp(chance.uniform(math.log(2000), math.log(30000)))
    step, noise = chance.uniform(0, 0.03), chance.uniform(0, 0.05)
    for _ in range(chance.randint(10, 150)):
        level *= chance.lognormvariate(0, step)
        yield level * chance.lognormvariate(0, noise)


def growing(chance: random.Random) -> Iterator[float]:
    """A trend, as when data grows, with a new batch size now and then, and a rare large input."""
    level, trend = chance.triangular(1500, 32000, 6000), chance.uniform(-0.003, 0.008)
    for _ in range(10 + int(chance.expovariate(1 / 60))):
        level *= (1 + trend) * (chance.choice((0.7, 1.4)) if chance.random() < 0.01 else 1)
        yield level * chance.uniform(0.96, 1.04) * (1.25 if chance.random() < 0.005 else 1)


class Workload(NamedTuple):
    seed: int
    peaks: Callable[[random.Random], Iterator[float]]
    #: How many names in 100 are plain, under development, sweeps, and programs that fill what they get.
    names: tuple[int, int, int, int]
    #: The chances that a test, and that a dry run, precedes a run of a name under development.
    test: float
    dry: float
    #: A sweep's sizes, over its largest.
    members: tuple[float, ...]


WORKLOADS = {
    "wandering": Workload(1, wandering, (45, 30, 15, 10), 0.25, 0.1, (0.4, 0.6, 0.8, 1)),
    "growing": Workload(2, growing, (40, 35, 15, 10), 0.3, 0.15, (0.35, 0.55, 1)),
}


def _job(chance: random.Random, kind: str, mib: float, seconds: float, minutes: int, fills: float = 0) -> Job:
    """Four refusals in five come as the model is loaded, and the fifth at any time."""
    length = max(1, round(min(seconds, minutes * _MINUTE)))
    early = chance.random() < 0.8
    refused_after = min(chance.uniform(10, 180), length) if early else chance.uniform(0, length)
    need = min(max(round(mib), 600), GPU_MIB) if mib else 0
    return Job(kind, need, length, minutes, math.ceil(refused_after), fills)


def _batches(chance: random.Random, workload: Workload) -> Iterator[Batch]:
    (sort,) = chance.choices(("plain", "developed", "sweep", "filler"), workload.names)
    usual_s = math.exp(chance.uniform(math.log(5 * _MINUTE), math.log(12 * _HOUR)))
    minutes = 60 * math.ceil(usual_s * chance.uniform(2, 6) / _HOUR)
    # JAX takes three quarters, vLLM nine tenths, and a caching allocator all.
    fills = chance.choice((0.75, 0.9, 1))
    tasks = chance.randint(4, 12)

    def real(kind: str, mib: float, fills: float = 0) -> Job:
        return _job(chance, kind, mib, usual_s * chance.lognormvariate(0, 0.3), minutes, fills)

    for number, peak in enumerate(workload.peaks(chance)):
        if sort == "sweep":
            # A sweep is repeated less often than a single job.
            if number % 6 == 0:
                yield [real("sweep", peak * chance.choice(workload.members)) for _ in range(tasks)]
        elif sort == "filler":
            yield [real("filler", peak, fills)]
        elif sort == "plain":
            yield [real("plain", peak)]
        else:
            if chance.random() < workload.dry:
                yield [_job(chance, "dry run", 0, chance.uniform(1, 20), minutes)]
            tests = chance.randint(1, 3) if number == 0 else int(chance.random() < workload.test)
            for _ in range(tests):
                # Half of the tests keep the script's time limit.
                limit = chance.choice((10, minutes))
                yield [_job(chance, "test", peak * chance.uniform(0.1, 0.6), chance.uniform(5, 120), limit)]
            yield [real("after tests", peak)]


def names(workload: str) -> list[list[Batch]]:
    chance = random.Random(WORKLOADS[workload].seed)
    return [list(_batches(chance, WORKLOADS[workload])) for _ in range(NAMES)]
