"""One size for many jobs, such as an array or a sweep."""

from __future__ import annotations

from slurm_fraction.core.headroom import fitting_mib
from slurm_fraction.usage.report.usage import Usage


class Sizing:
    """The size fits the largest member. One that did not finish still shows the least that is needed."""

    __slots__ = ("_advised", "_hours", "_largest", "_need", "jobs", "peak_mib", "unknown_jobs")

    def __init__(self) -> None:
        self.jobs = self.unknown_jobs = self.peak_mib = 0
        self._need = -1
        self._advised = -1
        self._largest: Usage | None = None
        #: Hours held, by the size held.
        self._hours: dict[int, float] = {}

    def add(self, usage: Usage) -> None:
        basis, need = usage.basis, usage.next_mib
        self.jobs += 1
        if need is None:
            if basis.peak_mib is None or basis.starved:
                self.unknown_jobs += 1
                return
            need = fitting_mib(basis.peak_mib)
        else:
            self._advised = max(self._advised, need)
        if need > self._need:
            self._need, self._largest = need, usage
        self.peak_mib = max(self.peak_mib, basis.least_mib)
        size = usage.record.req_mib
        self._hours[size] = self._hours.get(size, 0) + (usage.held_hours or 0)

    @property
    def of_known(self) -> Usage | None:
        """The largest member whose peak is known, with the size for them all as its advice."""
        if self._largest is None or self._advised < min(self._need, 1):
            return None
        return self._largest._replace(next_mib=self._need)

    @property
    def next_gres(self) -> str | None:
        largest = None if self.unknown_jobs else self.of_known
        return largest.next_gres if largest else None

    @property
    def spare_gib_hours(self) -> float:
        if self.next_gres is None:
            return 0
        return sum(hours * max(size - self._need, 0) for size, hours in self._hours.items()) / 1024
