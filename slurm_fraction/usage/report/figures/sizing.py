"""One size for many jobs, such as an array or a sweep."""

from __future__ import annotations

import heapq

from slurm_fraction.core import headroom, outcome, single_run
from slurm_fraction.usage.report.figures import advice
from slurm_fraction.usage.report.figures.usage import ANY_SIZE, WHOLE, RunUsage
from slurm_fraction.usage.report.sacct.selection import UNFINISHED

#: `gpu_mem:auto` learns of runs in the order in which they end, and sacct lists them by submission. This many
#: of a name's latest runs are kept so that they can be reordered.
_REORDERED = 64


class Sizing:
    """A size that fits the largest of many jobs. A job that did not finish still gives a lower bound."""

    __slots__ = (
        "_advised",
        "_hours",
        "_largest",
        "_need",
        "_room",
        "_whole",
        "has_gaps",
        "jobs",
        "peak_mib",
        "unknown_jobs",
    )

    def __init__(self) -> None:
        self.jobs = self.unknown_jobs = self.peak_mib = 0
        #: Whether the peak of a whole-GPU member, or the size of its GPUs, is unknown.
        self.has_gaps = False
        self._need = -1
        self._advised = -1
        self._largest: RunUsage | None = None
        #: A whole-GPU job that could not be a fraction, if there is one, and the largest fraction that fits
        #: on the GPUs of all whole-GPU jobs.
        self._whole: RunUsage | None = None
        self._room = ANY_SIZE
        #: The hours held at each size.
        self._hours: dict[int, float] = {}

    def add(self, usage: RunUsage) -> None:
        basis, need, is_whole = usage.basis, usage.next_mib, usage.record.cap == WHOLE
        if need is None and basis.peak_mib is None and usage.state in UNFINISHED:
            return
        self.jobs += 1
        if need is None:
            if basis.peak_mib is None or basis.starved or not basis.req_mib:
                self.unknown_jobs += 1
                self.has_gaps = self.has_gaps or is_whole
                return
            need = headroom.fitting_mib(basis.peak_mib)
        else:
            self._advised = max(self._advised, need)
        if is_whole:
            self._room = min(self._room, single_run.largest_fraction_mib(usage.record))
            if usage.needs_whole_gpus or need > single_run.largest_fraction_mib(usage.record):
                self._whole = usage
        if need > self._need:
            self._need, self._largest = need, usage
        self.peak_mib = max(self.peak_mib, basis.least_mib)
        size = usage.record.req_mib
        self._hours[size] = self._hours.get(size, 0) + (usage.held_hours or 0)

    @property
    def of_known(self) -> RunUsage | None:
        """The largest member whose peak is known, with the size for them all as its advice."""
        if self._largest is None or self._advised < min(self._need, 1):
            return None
        return self._largest._replace(next_mib=self._need)

    def checked(self, advised: RunUsage | None) -> RunUsage | None:
        """Return the advice only if it also holds for each whole-GPU job, whatever the size of its GPUs."""
        if advised is None:
            return None
        if self._whole:
            return self._whole._replace(next_mib=ANY_SIZE)
        if self.has_gaps:
            return None
        return advised if advised.needs_whole_gpus or (advised.next_mib or 0) <= self._room else None

    def spare_at(self, mib: int) -> float:
        """The GiB-hours that this size would have freed, or the largest member's if that is more."""
        mib = max(mib, self._need)
        return sum(hours * max(size - mib, 0) for size, hours in self._hours.items()) / 1024


class NextSize:
    """What the next job of a name should ask for. For fractions, that is what `gpu_mem:auto` gives."""

    __slots__ = ("_floor", "_last", "_latest", "_runs", "_sizing", "has_unlisted")

    def __init__(self, min_mib: int) -> None:
        self._sizing = Sizing()
        self._runs: list[headroom.HistoryRun] = []
        #: A heap of the runs that are not in `_runs` yet, by their end and then their arrival.
        self._latest: list[tuple[int, int, headroom.HistoryRun]] = []
        #: The last fraction that `gpu_mem:auto` would have learnt from.
        self._last: RunUsage | None = None
        #: A lower bound from what `gpu_mem:auto` does not consider: the site's least size, the needs of
        #: whole-GPU jobs, and a whole GPU for speed.
        self._floor = min_mib
        #: Whether the name has further jobs, which were neither measured nor added.
        self.has_unlisted = False

    def add(self, usage: RunUsage) -> None:
        record, start, advised = usage.record, usage.start or 0, usage.next_mib
        self._sizing.add(usage)
        if record.cap == WHOLE:
            self._floor = max(self._floor, advised or headroom.fitting_mib(record.least_mib))
            return
        self._floor = max(self._floor, advice.mib_for_speed(record, usage.state) or 0)
        times = (start - (usage.wait_s or 0), start, outcome.length_s(record, usage.elapsed_s))
        if run := outcome.run_of(usage.job_id, record, usage.state, *times):
            self._last = usage
            heapq.heappush(self._latest, (run.ended, self._sizing.jobs, run))
            if len(self._latest) > _REORDERED:
                headroom.add(self._runs, heapq.heappop(self._latest)[-1])

    @property
    def advised(self) -> RunUsage | None:
        """One of the runs, with the size for them all as its advice."""
        if self._last is None:
            is_unknown = self._sizing.unknown_jobs or self.has_unlisted
            return None if is_unknown else self._sizing.checked(self._sizing.of_known)
        runs = self._runs.copy()
        for *_, run in sorted(self._latest):
            headroom.add(runs, run)
        mib = advice.advisable_mib(headroom.next_size(runs))
        largest = self._sizing.of_known or self._last
        return None if mib is None else self._sizing.checked(largest._replace(next_mib=max(mib, self._floor)))

    @property
    def next_gres(self) -> str | None:
        advised = self.advised
        return advised.next_gres if advised else None

    @property
    def spare_gib_hours(self) -> float:
        advised = self.advised
        return self._sizing.spare_at(advised.next_mib or 0) if advised else 0
