"""How many GPU-hours whole-GPU jobs would have freed as fractions. This is never counted as hours saved."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from slurm_fraction.core.headroom import fitting_mib
from slurm_fraction.core.record import Record
from slurm_fraction.core.sm_use import BUSY_PCT, most_sm_pct, unseen_part
from slurm_fraction.slurm.gpu_models import model_in, whole_gpus
from slurm_fraction.slurm.nodes.capacity import GpuNode
from slurm_fraction.usage.report.figures.hosts import HostNeeds, Hosts, per_node_of
from slurm_fraction.usage.report.figures.sizing import Sizing
from slurm_fraction.usage.report.figures.slowed import has_run, running_part
from slurm_fraction.usage.report.figures.usage import RunUsage

#: The most job names that get a suggestion. Jobs of further names still count in the sums.
_MOST_NAMES = 100_000
#: The part of a shared GPU's places that is taken to be filled. Jobs of mixed sizes and lengths leave gaps.
_FILLED = 0.7


class Suggestion(NamedTuple):
    """The advice for one user's jobs of one name. All were measured, so `unmeasured_jobs` is always 0."""

    user: str
    name: str
    jobs: int
    unmeasured_jobs: int
    peak_mib: int
    #: The highest of the jobs' mean SM uses.
    sm_pct: int | None
    gpu_hours_freed: float | None
    next_gres: str


def _freed_part(mib: int, gpu_mib: int, sm_pct: int, host_places: float = math.inf) -> float:
    """The least part of its GPUs that a job frees as a fraction, where other jobs wait for the room.

    Jobs do not slow each other until their SM use adds up to a whole GPU (`planner/slowdown.py`), so a GPU
    has places for as many such jobs as fit its memory, its time, and its node's CPUs and RAM.
    """
    places = min(gpu_mib // max(mib, fitting_mib(1)), 100 // max(sm_pct, 1), host_places)
    return 1 - 1 / (places * _FILLED) if places * _FILLED > 1 else 0


def _most_sm_pct(record: Record) -> int | None:
    """A job's mean SM use while it ran, or else its highest sample if that is low enough to show a saving."""
    if (mean := most_sm_pct(record)) is not None:
        # The mean also covers the time in which the job was suspended.
        while_running = round(mean / running_part(record), 3)
        return min(math.ceil(while_running), 100) if unseen_part(record) < 1 and has_run(record) else None
    highest = record.number("sm_peak_pct")
    return highest if highest is not None and highest <= 50 else None


class _Name:
    """One user's jobs of one name."""

    __slots__ = ("hours", "sizing", "sm_pct")

    def __init__(self) -> None:
        self.sizing = Sizing()
        self.sm_pct: int | None = None
        #: The hours of the jobs whose saving is known, by the other arguments of `_freed_part`.
        self.hours: dict[tuple[int, int, float], float] = defaultdict(float)

    def gpu_hours_freed(self, mib: int) -> float | None:
        parts = [hours * _freed_part(mib, *key) for key, hours in self.hours.items()]
        return sum(parts) if parts else None


class WholeGpus:
    def __init__(self, read_nodes: Callable[[], Sequence[GpuNode]] = tuple) -> None:
        self.jobs = self.measured_jobs = self.unsized_jobs = self.tasks_unknown_jobs = 0
        self.gpu_hours = self.measured_gpu_hours = 0.0
        #: Of the jobs whose peak is known: those that kept their GPUs busy, and those that may have.
        self.busy_jobs = self.sm_unknown_jobs = 0
        #: The GPU-hours freed if CPUs and RAM never ran out. None until some job's peak, SM use, length and
        #: GPU are all known.
        self.gpu_hours_freed_at_most: float | None = None
        #: The CPUs and RAM that the measured jobs on unknown nodes would need.
        self.needs = HostNeeds()
        #: The size that was taken for each GPU model from its name.
        self.assumed_mib: dict[str, int] = {}
        self._names: dict[tuple[str, str], _Name] = {}
        self._hosts = Hosts(read_nodes)
        #: For each set of nodes, the GPU-hours freed, and those that other jobs leave without CPUs or RAM.
        self._freed: dict[frozenset[GpuNode], float] = defaultdict(float)
        self._stranded: dict[frozenset[GpuNode], float] = defaultdict(float)

    @property
    def gpu_hours_freed(self) -> float | None:
        """The GPU-hours freed if each job had its own suggested size."""
        if self.gpu_hours_freed_at_most is None:
            return None
        on_known_nodes = sum(max(hours - self._stranded[nodes], 0) for nodes, hours in self._freed.items())
        return self.needs.gpu_hours_freed + on_known_nodes

    @property
    def cpus_needed_per_gpu(self) -> int | None:
        return self.needs.cpus

    @property
    def ram_mib_needed_per_gpu(self) -> int | None:
        return self.needs.ram_mib

    @property
    def gpu_hours_freed_not_busy(self) -> float | None:
        """The same as `gpu_hours_freed`, which counts no hour in which the GPU was busy.

        The JSON has both keys.
        """
        return self.gpu_hours_freed

    def add(self, usage: RunUsage, tres: str) -> None:
        """Count a whole-GPU run. `tres` is its AllocTRES."""
        record, hours, key = usage.record, usage.gpu_hours, (usage.user, usage.name)
        self.jobs += 1
        self.gpu_hours += hours or 0
        if key not in self._names and len(self._names) < _MOST_NAMES:
            self._names[key] = _Name()
        if name := self._names.get(key):
            name.sizing.add(usage)
            if record.sm_pct is not None:
                name.sm_pct = max(name.sm_pct or 0, record.sm_pct)
        ask = per_node_of(tres, whole_gpus(tres) or record.gpus)
        room = self._hosts.room(ask, usage.partition, model_in(tres))
        if room and hours:
            self._stranded[room.nodes] += hours * room.stranded_gpus
        if record.peak_mib is None:
            self.tasks_unknown_jobs += bool(record.number("tasks_unknown"))
            return
        sm_pct = _most_sm_pct(record)
        self.measured_jobs += 1
        self.measured_gpu_hours += hours or 0
        self.unsized_jobs += not record.req_mib or usage.share is None
        self.sm_unknown_jobs += sm_pct is None
        self.busy_jobs += (sm_pct or 0) >= BUSY_PCT
        if hours is None:
            return
        if record.req_mib and record.number("size_assumed") and len(self.assumed_mib) < 20:
            self.assumed_mib[usage.gpu_model] = record.req_mib
        freed = 0.0
        if record.req_mib and sm_pct is not None:
            mib = record.req_mib if usage.next_mib is None else usage.next_mib
            ran_hours = hours * running_part(record)
            at_most = ran_hours * _freed_part(mib, record.req_mib, sm_pct)
            self.gpu_hours_freed_at_most = (self.gpu_hours_freed_at_most or 0) + at_most
            kind = (record.req_mib, sm_pct, room.places if room else math.inf)
            freed = ran_hours * _freed_part(mib, *kind)
            if name and usage.next_mib is not None:
                name.hours[kind] += ran_hours
        if room:
            self._freed[room.nodes] += freed
        else:
            # A MIG slice has its CPUs and RAM for only a part of a GPU.
            self.needs.add(ask._replace(gpus=ask.gpus * (usage.share or 1)), hours, freed)

    @property
    def partly_known_names(self) -> int:
        """How many job names get no suggestion because only some of their jobs were measured."""
        sizings = (name.sizing for name in self._names.values())
        return sum(s.has_gaps and s.of_known is not None and not s.checked(s.of_known) for s in sizings)

    @property
    def suggestions(self) -> list[Suggestion]:
        """The job names that could do with less than a GPU. Those that would free the most come first."""
        found = []
        # GPUs that are left without CPUs or RAM free nothing, and all names bear that loss in proportion.
        before_loss = self.needs.gpu_hours_freed + sum(self._freed.values())
        left = (self.gpu_hours_freed or 0) / before_loss if before_loss else 1
        for key, name in self._names.items():
            sizing = name.sizing
            largest = sizing.checked(sizing.of_known)
            if largest and (gres := largest.next_gres) and not largest.needs_whole_gpus:
                counts = (sizing.jobs, sizing.unknown_jobs, sizing.peak_mib)
                freed = name.gpu_hours_freed(largest.next_mib or 0)
                found.append(Suggestion(*key, *counts, name.sm_pct, freed and freed * left, gres))
        return sorted(found, key=lambda each: (-(each.gpu_hours_freed or 0), -each.jobs, each[:2]))
