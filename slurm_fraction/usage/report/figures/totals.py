"""Sums over jobs, in constant space. A mean leaves out the jobs whose figure was not measured."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Literal, NamedTuple

from slurm_fraction.core.errors import FractionError
from slurm_fraction.usage.report.figures import months, names
from slurm_fraction.usage.report.figures.prices import Prices
from slurm_fraction.usage.report.figures.sizing import NextSize
from slurm_fraction.usage.report.figures.slowed import running_part
from slurm_fraction.usage.report.figures.usage import (
    CANCELLED_IDLE,
    EVICTED,
    IDLE,
    LOST,
    OUT_OF_MEMORY,
    OVER_LIMIT,
    UNMEASURED,
    RunUsage,
    in_blocks,
)
from slurm_fraction.usage.report.sacct.selection import UNFINISHED

By = Literal["job", "user", "account", "name", "qos", "partition", "month"]
PLURALS = {by: f"{by}s" for by in ("job", "user", "account", "name", "partition", "month")} | {"qos": "qos"}
#: What a saved file must have for a grouping.
NEEDED_COLUMNS = {"name": ["JobName"], "qos": ["QOS"], "partition": ["Partition"], "month": ["Start"]}

_MOST_GROUPS = 100_000
_MOST_IDS = 1000
# Means are weighted by time held. A job of no known length still counts, as one second.
_LEAST_HOURS = 1 / 3600


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


@dataclass
class Totals:
    #: Each run of a requeued job counts as a job here. `reruns` counts the runs that are not their job's
    #: first.
    jobs: int = 0
    reruns: int = 0
    #: How many jobs have a known size and length, the GiB-hours that they held, and those that the advice
    #: would have freed.
    timed_jobs: int = 0
    held_sum: float = 0
    spare_sum: float = 0
    idle_jobs: int = 0
    idle_sum: float = 0
    stopped_jobs: int = 0
    unmeasured_jobs: int = 0
    oom_jobs: int = 0
    #: How many jobs have a known share of a GPU, how many have a known saving, and the GPU-hours saved.
    sized_jobs: int = 0
    saving_jobs: int = 0
    saved_sum: float = 0
    #: How many jobs have known GPU-hours, and the sum of those.
    billed_jobs: int = 0
    billed_sum: float = 0
    #: How many jobs have a known cost, the sum of that, and what their saved hours would have cost.
    priced_jobs: int = 0
    cost_sum: float = 0
    saved_cost_sum: float = 0
    #: How many jobs `gpu_hours` or `cost` leaves out, and the ids of the first of them.
    unbilled_jobs: int = 0
    unbilled_ids: list[str] = field(default_factory=list)
    waits: int = 0
    wait_sum: int = 0
    wait_max: int = 0
    peak_weight: float = 0
    peak_sum: float = 0
    req_sum: float = 0
    #: The most that was seen of a job whose peak is unknown.
    seen_max: int = 0
    sm_weight: float = 0
    sm_sum: float = 0
    sized_sm_sum: float = 0
    sized_sm_share: float = 0
    #: Of the jobs whose slowdown is known: the time that they ran, and what they would have taken alone.
    shared_sum: float = 0
    alone_sum: float = 0

    def add(self, usage: RunUsage) -> None:
        wait, record, share, hours, finding, advised = usage[7:13]
        _, _, _, req, _, peak, _, sm, _, _ = record
        weight = hours or _LEAST_HOURS
        self.jobs += 1
        self.reruns += usage.is_rerun
        if hours is not None and req:
            self.timed_jobs += 1
            self.held_sum += hours * req / 1024
            if advised is not None and advised < req:
                self.spare_sum += hours * (req - advised) / 1024
        if finding in (IDLE, CANCELLED_IDLE):
            self.idle_jobs += 1
            self.stopped_jobs += finding == CANCELLED_IDLE
            self.idle_sum += usage.gib_hours or 0
        elif finding:
            self.stopped_jobs += finding in (OVER_LIMIT, EVICTED)
            self.unmeasured_jobs += finding in (LOST, UNMEASURED)
            self.oom_jobs += record.oom and finding in (OUT_OF_MEMORY, OVER_LIMIT, EVICTED)
        if wait is not None:
            self.waits += 1
            self.wait_sum += wait
            if wait > self.wait_max:
                self.wait_max = wait
        if peak is not None and req:
            self.peak_weight += weight
            self.peak_sum += weight * peak
            self.req_sum += weight * req
        elif peak is None:
            self.seen_max = max(self.seen_max, record.least_mib)
        if sm is not None:
            self.sm_weight += weight
            self.sm_sum += weight * sm
        if slowdown := usage.slowdown:
            ran = weight * running_part(record)
            self.shared_sum += ran
            self.alone_sum += ran / slowdown
        if usage.unbilled:
            self.unbilled_jobs += 1
            if len(self.unbilled_ids) < _MOST_IDS:
                self.unbilled_ids.append(usage.job_id)
        if share is not None:
            self.sized_jobs += 1
            rate = usage.rate
            if hours is not None:
                self.billed_jobs += 1
                self.billed_sum += hours * share
                if rate is not None:
                    self.priced_jobs += 1
                    self.cost_sum += hours * share * rate
            if (saved := usage.gpu_hours_saved) is not None:
                self.saving_jobs += 1
                self.saved_sum += saved
                self.saved_cost_sum += saved * (rate or 0)
            if sm is not None:
                self.sized_sm_sum += weight * sm
                self.sized_sm_share += weight * share

    @classmethod
    def of_all(cls, groups: Iterable[Totals]) -> Totals:
        total = cls()
        for group in groups:
            for key, value in vars(group).items():
                so_far = getattr(total, key)
                setattr(total, key, max(so_far, value) if key.endswith("_max") else so_far + value)
        return total

    def _if_timed(self, total: float) -> float | None:
        return total if self.timed_jobs or not self.jobs else None

    @property
    def gib_hours(self) -> float | None:
        return self._if_timed(self.held_sum)

    @property
    def gpu_hours(self) -> float | None:
        return self.billed_sum if self.billed_jobs or not self.jobs else None

    @property
    def cost(self) -> float | None:
        """The cost. It is a lower bound if some jobs are unbilled."""
        return self.cost_sum if self.priced_jobs or not self.jobs else None

    @property
    def unbilled(self) -> str | None:
        """The ids of the unbilled jobs, with blanks between them."""
        ids = self.unbilled_ids[:_MOST_IDS]
        return " ".join([*ids, "..."] if self.unbilled_jobs > len(ids) else ids) or None

    @property
    def spare_gib_hours(self) -> float | None:
        return self._if_timed(self.spare_sum)

    @property
    def idle_gib_hours(self) -> float | None:
        return self._if_timed(self.idle_sum)

    @property
    def req_mib(self) -> float | None:
        return _ratio(self.req_sum, self.peak_weight)

    @property
    def noun(self) -> str:
        """The word for what `jobs` and the other counts count."""
        return "run" if self.reruns else "job"

    @property
    def seen_mib(self) -> int | None:
        """The most memory seen, if no job that used the GPU has a known peak.

        A mean peak of 0 would then mislead.
        """
        return None if self.peak_sum else self.seen_max or None

    @property
    def peak_mib(self) -> float | None:
        return None if self.seen_mib else _ratio(self.peak_sum, self.peak_weight)

    @property
    def peak_pct(self) -> float | None:
        return None if self.seen_mib else _ratio(100 * self.peak_sum, self.req_sum)

    @property
    def sm_pct(self) -> float | None:
        return _ratio(self.sm_sum, self.sm_weight)

    @property
    def sm_of_share_pct(self) -> float | None:
        return _ratio(self.sized_sm_sum, self.sized_sm_share)

    @property
    def gpu_hours_saved(self) -> float | None:
        """The least that was saved. It is 0 only if no job's saving is unknown."""
        return self.saved_sum if self.saved_sum or 0 < self.saving_jobs == self.jobs else None

    @property
    def saving_unknown_jobs(self) -> int:
        return self.jobs - self.saving_jobs

    @property
    def slowdown(self) -> float | None:
        return _ratio(self.shared_sum, self.alone_sum)

    @property
    def mean_wait_s(self) -> float | None:
        return _ratio(self.wait_sum, self.waits)

    @property
    def max_wait_s(self) -> int | None:
        return self.wait_max if self.waits else None


class Group(NamedTuple):
    name: str
    totals: Totals
    #: These two are set only when jobs are grouped by name. Each user's names are kept apart.
    user: str = ""
    next_gres: str | None = None


class Summary:
    """The totals of each group and of all jobs, gathered as the jobs pass by.

    A report that lists single jobs groups them by user.
    """

    def __init__(self, by: By, prices: Prices | None = None, currency: str = "", min_mib: int = 0) -> None:
        self.by, self.prices, self.currency = by, prices, currency
        self._groups: defaultdict[str | tuple[str, str], Totals] = defaultdict(Totals)
        self._sizes: defaultdict[str | tuple[str, str], NextSize] = defaultdict(lambda: NextSize(min_mib))
        #: The name of the group for each of Snakemake's rules, by its user and its key.
        self._rules: dict[tuple[str, int], str] = {}
        #: A job counts in each month that it ran in, so the overall totals are kept apart.
        self._of_months = Totals()

    def cost(self, totals: Totals) -> float | None:
        return totals.cost if self.prices else None

    def passing(self, usages: Iterable[RunUsage]) -> Iterator[RunUsage]:
        """Yield the runs, and add each to the totals on its way."""
        return in_blocks(self._adding(usages))

    def _adding(self, usages: Iterable[RunUsage]) -> Iterator[RunUsage]:
        groups, by = self._groups, "user" if self.by == "job" else self.by
        key_of: Callable[[RunUsage], str] = attrgetter(by)
        for usage in usages:
            if by == "month":
                self._of_months.add(usage)
                for month, piece in months.pieces(usage):
                    groups[month].add(piece)
            elif by == "name":
                work = self._work_of(usage)
                key = (usage.name if work is None else work, usage.user)
                groups[key].add(usage)
                if work is not None:
                    self._sizes[key].add(usage)
            else:
                groups[key_of(usage)].add(usage)
            if len(groups) > _MOST_GROUPS:
                raise FractionError(f"the jobs have more than the limit of {_MOST_GROUPS:,} {PLURALS[by]}")
            yield usage

    def add_unlisted(self, usage: RunUsage) -> None:
        """Note an unlisted whole-GPU job, since it may need more than the measured jobs of its name."""
        if self.by == "name" and usage.record.peak_mib is None and usage.state not in UNFINISHED:
            work = self._work_of(usage)
            if work is not None and ((work, usage.user) in self._sizes or len(self._sizes) < _MOST_GROUPS):
                self._sizes[work, usage.user].has_unlisted = True

    def _work_of(self, usage: RunUsage) -> str | None:
        """The name that `gpu_mem:auto` files the job under, if any.

        A record has only the key of a Snakemake rule, so such a group is named after its first job.
        """
        work = names.work_of(usage.name)
        if work is not None:
            return work
        prefix, key = names.before_uuid(usage.name), usage.record.number("name_key")
        if prefix is None or key is None:
            return None
        return self._rules.setdefault((usage.user, key), f"{prefix}rule of job {usage.job_id}")

    def take(self, usages: Iterable[RunUsage]) -> None:
        """Add all these runs to the totals."""
        for _ in self._adding(usages):
            pass

    @cached_property
    def groups(self) -> list[Group]:
        """The groups, once all jobs have passed. Months come in order, and other groups by GiB-hours held."""
        groups = []
        for key, totals in self._groups.items():
            if isinstance(key, str):
                groups.append(Group(key, totals))
            else:
                sizing = self._sizes[key]
                totals.spare_sum = sizing.spare_gib_hours
                groups.append(Group(key[0], totals, key[1], sizing.next_gres))
        by_month = self.by == "month"
        return sorted(
            groups, key=lambda group: (0 if by_month else -group.totals.held_sum, group.name, group.user)
        )

    @cached_property
    def total(self) -> Totals:
        return self._of_months if self.by == "month" else Totals.of_all(group.totals for group in self.groups)
