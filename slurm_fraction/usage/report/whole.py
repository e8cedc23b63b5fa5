"""What fractions would have freed of the GPUs that jobs held whole. It is never part of the hours saved."""

from __future__ import annotations

from typing import NamedTuple

from slurm_fraction.usage.report.sizing import Sizing
from slurm_fraction.usage.report.usage import Usage

#: Further names still count in the sums.
_MOST_NAMES = 100_000


class Suggestion(NamedTuple):
    """For one user's jobs of one name. It covers those that were measured."""

    user: str
    name: str
    jobs: int
    unmeasured_jobs: int
    peak_mib: int
    #: The highest of the jobs' means.
    sm_pct: int | None
    gpu_hours_freed: float | None
    next_gres: str


class WholeGpus:
    def __init__(self) -> None:
        self.jobs = self.measured_jobs = self.unsized_jobs = self.tasks_assumed_jobs = 0
        self.gpu_hours = self.measured_gpu_hours = 0.0
        #: With each job at its own suggested size. None until a job's peak, length and GPU are known.
        self.gpu_hours_freed: float | None = None
        #: The part of that in which the GPU was not busy either, for the jobs whose SM use is known.
        self.gpu_hours_freed_not_busy: float | None = None
        #: The size that was taken for each GPU model from its name.
        self.assumed_mib: dict[str, int] = {}
        self._names: dict[tuple[str, str], Sizing] = {}
        self._busiest: dict[tuple[str, str], int] = {}

    def add(self, usage: Usage) -> None:
        record, hours, key = usage.record, usage.held_hours, (usage.user, usage.name)
        self.jobs += 1
        self.gpu_hours += hours or 0
        if key not in self._names and len(self._names) < _MOST_NAMES:
            self._names[key] = Sizing()
        if key in self._names:
            self._names[key].add(usage)
            if record.sm_pct is not None:
                self._busiest[key] = max(self._busiest.get(key, 0), record.sm_pct)
        if record.peak_mib is None:
            return
        self.measured_jobs += 1
        self.measured_gpu_hours += hours or 0
        self.tasks_assumed_jobs += bool(record.number("tasks_assumed"))
        if not record.req_mib:
            self.unsized_jobs += 1
        elif hours is not None:
            if record.number("size_assumed") and len(self.assumed_mib) < 20:
                self.assumed_mib[usage.gpu_model] = record.req_mib
            share = 1 if usage.next_mib is None else min(usage.next_mib / record.req_mib, 1)
            self.gpu_hours_freed = (self.gpu_hours_freed or 0) + hours * (1 - share)
            busy = record.number("sm_peak_pct") if record.sm_pct is None else record.sm_pct
            if busy is not None:
                left = max(1 - max(share, busy / 100), 0)
                self.gpu_hours_freed_not_busy = (self.gpu_hours_freed_not_busy or 0) + hours * left

    @property
    def suggestions(self) -> list[Suggestion]:
        """Who could do with less than a GPU. Those who would free the most come first."""
        found = []
        for key, sizing in self._names.items():
            largest = sizing.of_known
            if largest and (gres := largest.next_gres) and not largest.needs_whole_gpus:
                counts = (sizing.jobs, sizing.unknown_jobs, sizing.peak_mib)
                found.append(Suggestion(*key, *counts, self._busiest.get(key), sizing.spare_part_hours, gres))
        return sorted(found, key=lambda each: (-(each.gpu_hours_freed or 0), -each.jobs, each[:2]))
