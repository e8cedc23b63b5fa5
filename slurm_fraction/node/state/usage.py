"""The running totals of what one job has used of one GPU."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from slurm_fraction.core.record import tolerance_mib
from slurm_fraction.core.stored import rebuild
from slurm_fraction.node.state.series import Point, Series

#: A mean is unknown if more of a job's time was not seen than both of these: a share, and seconds.
_UNSEEN_SHARE, _UNSEEN_SECONDS = 0.05, 1.0


@dataclass
class Waits:
    """For how many seconds the job has waited for its neighbours' turns."""

    #: The job's age at the last look.
    age: float = 0
    seen: float = 0
    unseen: float = 0
    #: The part of `seen` in which it waited for neighbours.
    waited: float = 0
    #: The time in which its kernels ran, and that time with each look's slowdown as a factor.
    worked: float = 0
    worked_slowly: float = 0

    def add(self, age: float, seconds: float = 0, share: float = 0, sm_pct: float = 0) -> None:
        """Note that the job waited for this share of the last `seconds`.

        Any other time since the last look was not seen.
        """
        passed, self.age = max(0.0, age - self.age), age
        seconds = max(0.0, min(seconds, passed))
        self.seen += seconds
        self.unseen += passed - seconds
        self.waited += share * seconds
        self.worked += seconds * sm_pct / 100
        self.worked_slowly += seconds * sm_pct / 100 / (1 - share)

    def covered_by(self, seconds: float) -> bool:
        """Whether a mean over so many seconds stands for all the job's time.

        A little unseen time, as for a restart of the agent, is taken to have been like the rest.
        """
        life = self.seen + self.unseen
        return seconds > 0 and life - seconds <= max(_UNSEEN_SHARE * life, _UNSEEN_SECONDS)

    @property
    def slowdown(self) -> float | None:
        return self.seen / (self.seen - self.waited) if self.covered_by(self.seen) else None

    @property
    def working_slowdown(self) -> float:
        """Each look counts by the work done in it, so time without GPU work does not dilute this."""
        return self.worked_slowly / self.worked if self.worked else 1


def sm_is_known(percent: float, unplaced_pct: float) -> bool:
    """Whether work that may have been the job's would add no more than 5%, or half a point."""
    return unplaced_pct <= max(percent / 20, 0.5)


@dataclass
class Usage:
    peak_mib: int = 0
    seconds: float = 0
    mib_seconds: float = 0
    sm_seconds: float = 0
    sm_pct_seconds: float = 0
    #: Up to when NVML's accounts have been read, in Unix time. It is stored first, so it is never ahead.
    settled_at: float = 0
    #: Those accounts have had every process that the job ran, so nothing between samples was missed.
    accounted: bool = False
    #: The most that the job can have held, going by the accounts that were read.
    most_mib: int = 0
    #: The limit that the driver holds the job to, at the hard level.
    cap_mib: int | None = None
    #: No other job has had a share of the GPU in this job's time.
    alone: bool = False
    #: When a sample last showed the job with memory, in Unix time.
    held_at: float = 0
    series: Series = field(default_factory=Series)
    waits: Waits = field(default_factory=Waits)
    #: The driver gives each MPS client an account of its own, so a server's can only repeat theirs.
    clients_have_accounts: bool = False
    #: As `sm_pct_seconds`, for work that is no known job's and so may have been this one's.
    unplaced_pct_seconds: float = 0

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Usage:
        series = stored.get("series", {})
        points = [rebuild(Point, point) for point in series.get("points", ())]
        waits = rebuild(Waits, stored.get("waits", {}))
        return rebuild(cls, stored, series=rebuild(Series, series, points=points), waits=waits)

    def add_sm(self, at: float, seconds: float, percent: float, unplaced_pct: float = 0) -> None:
        """Add the mean SM use of the `seconds` before `at`, which counts from the job's start."""
        self.sm_seconds += seconds
        self.sm_pct_seconds += percent * seconds
        self.unplaced_pct_seconds += unplaced_pct * seconds
        if sm_is_known(percent, unplaced_pct):
            self.series.add_sm(at, seconds, percent)

    @property
    def peak_is_known(self) -> bool:
        """Whether the job cannot have held clearly more than `peak_mib`. Samples alone never show that."""
        tolerance = tolerance_mib(self.peak_mib)
        if self.cap_mib and abs(self.cap_mib - self.peak_mib) <= tolerance:
            return True
        return self.accounted and self.most_mib <= self.peak_mib + tolerance

    @property
    def bound_mib(self) -> int | None:
        """The most that its peak can be, whether or not that is close to `peak_mib`."""
        if self.accounted:
            return max(self.most_mib, self.peak_mib)
        return self.peak_mib + tolerance_mib(self.peak_mib) if self.peak_is_known else None

    @property
    def measured(self) -> bool:
        return self.peak_mib > 0 or self.peak_is_known

    @property
    def _missed_by_samples(self) -> bool:
        """Only the accounts show that it held memory, so a mean of 0 would be no measurement."""
        return self.peak_mib > 0 and not self.mib_seconds

    @property
    def avg_mib(self) -> float | None:
        if not self.measured or not self.seconds or self._missed_by_samples:
            return None
        return self.mib_seconds / self.seconds

    @property
    def sm_pct(self) -> float | None:
        if not self.measured:
            return None
        if self.peak_mib == 0:
            return 0
        if not self.waits.covered_by(self.sm_seconds) or (
            self._missed_by_samples and not self.sm_pct_seconds
        ):
            return None
        percent = self.sm_pct_seconds / self.sm_seconds
        return percent if sm_is_known(percent, self.unplaced_pct_seconds / self.sm_seconds) else None

    @property
    def slowdown(self) -> float | None:
        return 1 if self.peak_mib == 0 and self.peak_is_known else self.waits.slowdown
