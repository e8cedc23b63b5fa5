"""When running jobs end, given that the jobs on one GPU slow each other."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from dataclasses import dataclass

from slurm_fraction.planner.model import Placement
from slurm_fraction.planner.slowdown import speeds

_Gpu = tuple[int, int]


@dataclass
class _RunningJob:
    sm_pct: float
    #: Its speed on each of its GPUs. It runs at the lowest.
    speeds: dict[_Gpu, float]
    #: When it ends if its speed stays as it is.
    end: float
    speed: float = 1


class RunningJobs:
    """The running jobs, each known by a number."""

    def __init__(self) -> None:
        self._jobs: dict[int, _RunningJob] = {}
        self._on: dict[_Gpu, dict[int, _RunningJob]] = defaultdict(dict)
        self._changed: set[_Gpu] = set()
        #: A heap of ends and job numbers. It also holds ends that have moved since.
        self._ends: list[tuple[float, int]] = []

    def __len__(self) -> int:
        return len(self._jobs)

    def start(self, number: int, placement: Placement, sm_pct: float, end_alone: float) -> None:
        """An idle job neither slows nor is slowed, so its GPUs are not followed."""
        gpus = [(node, gpu) for node, indices in placement for gpu in indices] if sm_pct else []
        job = self._jobs[number] = _RunningJob(sm_pct, dict.fromkeys(gpus, 1), end_alone)
        for gpu in gpus:
            self._on[gpu][number] = job
        self._changed.update(gpus)
        heapq.heappush(self._ends, (job.end, number))

    def finish_by(self, now: float) -> list[int]:
        """Remove the jobs that have ended, and return their numbers."""
        ended = []
        while self.next_end() <= now:
            _, number = heapq.heappop(self._ends)
            ended.append(number)
            for gpu in self._jobs.pop(number).speeds:
                del self._on[gpu][number]
                self._changed.add(gpu)
        return ended

    def next_end(self) -> float:
        while self._ends:
            end, number = self._ends[0]
            if number in self._jobs and self._jobs[number].end == end:
                return end
            heapq.heappop(self._ends)
        return math.inf

    def update_speeds(self, now: float) -> None:
        """Call this once the jobs of this moment have ended and started."""
        affected: dict[int, _RunningJob] = {}
        for gpu in self._changed:
            jobs = self._on[gpu]
            for job, speed in zip(jobs.values(), speeds([job.sm_pct for job in jobs.values()])):
                job.speeds[gpu] = speed
            affected.update(jobs)
        self._changed.clear()
        for number, job in affected.items():
            speed = min(job.speeds.values())
            if speed != job.speed:
                job.end, job.speed = now + (job.end - now) * job.speed / speed, speed
                heapq.heappush(self._ends, (job.end, number))
        if len(self._ends) > 4 * len(self._jobs):
            self._ends = sorted((job.end, number) for number, job in self._jobs.items())
