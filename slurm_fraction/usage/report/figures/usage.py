"""One run of a job as reports see it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import NamedTuple, Optional, TypeVar

from slurm_fraction.core.outcome import survived_refusal, was_retried
from slurm_fraction.core.record import Record
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.usage.report.figures.slowed import ran_no_kernels, running_part, was_slowed

_T = TypeVar("_T")

#: A stretch of a run in which it kept its size: its start, its seconds and the GPUs that it held.
Span = tuple[Optional[int], Optional[int], Optional[float]]

NO_GPU = "no GPU"
#: The `cap` of a job that held whole GPUs. Its `req_mib` is the GPU's size, or 0 if that is unknown.
WHOLE = "none"
#: Stands for the size of a whole GPU where that is unknown. As advice, it means that no fraction will do.
ANY_SIZE = 1 << 30
#: Every time zone's midnight falls on a quarter hour.
QUARTER = 900
YEAR_3000 = 32_503_680_000

IDLE, OVER_LIMIT, EVICTED, LOST, UNMEASURED = "idle", "over limit", "evicted", "node lost", "not measured"
OUT_OF_MEMORY, CANCELLED_IDLE, RETRIED = "out of memory", "cancelled idle", "retried"
#: A shorter job may still have been starting when it was stopped, and samples of SM use may have missed all
#: its work.
_START_UP_SECONDS = 60
_FINDINGS = {"over_limit": OVER_LIMIT, "evicted": EVICTED, "lost": LOST, "idle": CANCELLED_IDLE}


class RunUsage(NamedTuple):
    job_id: str
    name: str
    user: str
    account: str
    state: str
    #: In Unix seconds. The start and every figure of time held cover only the period that was asked for.
    start: int | None
    elapsed_s: int | None
    #: From submission to start.
    wait_s: int | None
    record: Record
    #: The part of each GPU that the run held, from 0 to 1: its request over what the GPU offers, or a MIG
    #: slice's part of its card.
    share: float | None
    #: The elapsed hours times the number of GPUs on which the run held a fraction.
    held_hours: float | None
    #: One of the findings above, or empty.
    finding: str
    #: The guarantee to ask for next time: 0 for no GPU, None for no advice.
    next_mib: int | None
    gpu_mib: int | None
    #: The record that the advice rests on, which has the worst figures of all the job's runs.
    basis: Record
    qos: str = ""
    partition: str = ""
    gpu_model: str = ""
    cluster: str = ""
    spans: Sequence[Span] = ()
    #: The record's slowdown, kept here so that it is parsed only once. It is taken to hold throughout the
    #: run.
    slowdown: float | None = None
    #: Whether the report has an earlier run of the same job.
    is_rerun: bool = False
    #: The price of one of its GPU-hours, if prices were given.
    rate: float | None = None
    #: Why its GPU-hours or its cost are unknown, as one of the reasons in `unbilled.py`.
    unbilled: str = ""

    @property
    def gib_hours(self) -> float | None:
        hours, mib = self.held_hours, self.record.req_mib
        return None if hours is None or not mib else hours * mib / 1024

    @property
    def gpu_hours(self) -> float | None:
        return None if self.held_hours is None or self.share is None else self.held_hours * self.share

    @property
    def cost(self) -> float | None:
        return None if self.rate is None or (hours := self.gpu_hours) is None else hours * self.rate

    @property
    def needs_whole_gpus(self) -> bool:
        """Whether the advice is to ask for whole GPUs."""
        mib, record = self.next_mib or 0, self.record
        if record.cap == WHOLE:
            return mib >= (record.req_mib or ANY_SIZE)
        # The advice doubles after a refusal, so twice the largest fraction means that even a whole GPU's
        # memory was too small.
        return mib >= ANY_SIZE or mib >= 2 * self._largest_mib

    @property
    def _largest_mib(self) -> int:
        """The largest fraction of the GPU that the job ran on last."""
        return (self.basis is not self.record and self.basis.number("gpu_mib")) or self.gpu_mib or ANY_SIZE

    @property
    def gpu_hours_saved(self) -> float | None:
        """The hours that the job would have held whole GPUs alone, less what it held or kept busy."""
        hours, share, sm_pct, slowdown = self.held_hours, self.share, self.record.sm_pct, self.slowdown
        if hours is None or share is None:
            return None
        taken = sm_pct / 100 if sm_pct and sm_pct > 100 * share else share
        left = running_part(self.record) / (slowdown or 1) - taken
        if left <= 0:
            # A missing figure could only lower the saving, so it is known to be none.
            return 0
        # A job that ran no kernels never waited for the GPU. Any other may have been slowed.
        return hours * left if (sm_pct and slowdown) or ran_no_kernels(self.record) else None

    @property
    def peak_pct(self) -> float | None:
        peak, request = self.record.peak_mib, self.record.req_mib
        return None if peak is None or not request else 100 * peak / request

    @property
    def sm_of_share_pct(self) -> float | None:
        return None if self.record.sm_pct is None or not self.share else self.record.sm_pct / self.share

    @property
    def spare_gib_hours(self) -> float:
        """What following the advice would have freed."""
        if self.next_mib is None or self.held_hours is None:
            return 0
        return self.held_hours * max(self.record.req_mib - self.next_mib, 0) / 1024

    @property
    def next_gres(self) -> str | None:
        """The `--gres` for `next_mib`, with the job's other options."""
        record, mib = self.record, self.next_mib
        if not mib:
            return None if mib is None else NO_GPU
        if mib >= record.req_mib and self.needs_whole_gpus:
            return f"gpu:{_per_node(record)}"
        largest = self._largest_mib
        gres = _gpu_mem(min(mib, largest))
        if record.gpus > 1 and _per_node(record) > 1:
            gres = f"gpu:{_per_node(record)},{gres}"
        if record.limit_mib > record.req_mib and record.limit_mib > mib:
            gres += f",gpu_mem_limit:{format_mib(record.limit_mib)}"
        if record.mode == "sm":
            gres += ",mode:sm"
        if "sm_max" in record.extra or "weight" in record.extra:
            weight = record.number("weight")
            # A job that its neighbours have slowed is not advised to keep the lowest weight.
            if weight == 1 and was_slowed(record):
                weight = None
            options = (("gpu_sm", record.number("sm_max")), ("gpu_weight", weight))
            gres += "".join(f",{name}:{value}" for name, value in options if value)
        if "idle_h=" in record.extra and (hours := record.number("idle_h")):
            gres += f",gpu_idle:{hours}"
        if ";retry=" in self.basis.extra and mib < largest and (retries := self.basis.number("retry")):
            gres += f",gpu_retry:{retries}"
        return gres


@lru_cache(maxsize=1024)
def _gpu_mem(mib: int) -> str:
    return f"gpu_mem:{format_mib(mib)}"


def _per_node(record: Record) -> int:
    return max(record.gpus // (record.number("nodes") or 1), 1)


def span_totals(spans: Sequence[Span]) -> tuple[int | None, float | None]:
    """The seconds, and the seconds times the GPUs. Each is None unless every span has it."""
    elapsed = 0
    gpu_seconds: float | None = 0
    for _, seconds, gpus in spans:
        if seconds is None:
            return None, None
        elapsed += seconds
        gpu_seconds = None if gpus is None or gpu_seconds is None else gpu_seconds + seconds * gpus
    return elapsed, gpu_seconds


def in_blocks(items: Iterator[_T]) -> Iterator[_T]:
    """Yield the same items, but fetch them in blocks.

    Each stage of the report then runs many times in a row, which takes a quarter less time.
    """
    return chain.from_iterable(iter(lambda: list(islice(items, 250)), []))


def finding_of(record: Record, state: str, elapsed_s: int | None, basis: Record) -> str:
    if was_retried(record):
        return RETRIED
    if record.oom and record.end not in ("over_limit", "evicted") and not survived_refusal(record, state):
        return OUT_OF_MEMORY
    if record.end != "ok":
        return _FINDINGS.get(record.end, "") if record.end else UNMEASURED
    if record.peak_mib is None:
        return UNMEASURED
    if elapsed_s is not None and elapsed_s < _START_UP_SECONDS:
        # A job that has requeued itself may find its work done, and so touch the GPU only in an earlier run.
        never_touched_gpu = record.peak_mib == 0 and not basis.least_mib
        return IDLE if state == "COMPLETED" and never_touched_gpu else ""
    # Busy neighbours can press a job's SM use down to nothing, and such a job is not idle.
    return IDLE if record.peak_mib == 0 or (ran_no_kernels(record) and not was_slowed(record)) else ""
