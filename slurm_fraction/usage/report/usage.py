"""One run of a job as reports see it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import NamedTuple, Optional, TypeVar

from slurm_fraction.core.record import Record
from slurm_fraction.core.sizes import format_mib

_T = TypeVar("_T")

#: A stretch of a run in which it kept its size: its start, its seconds and the GPUs that it held.
Span = tuple[Optional[int], Optional[int], Optional[float]]

NO_GPU = "no GPU"
#: The `cap` of a job that held whole GPUs. Its `req_mib` is the GPU's size, or 0 if that is unknown.
WHOLE = "none"
#: Every time zone's midnight falls on a quarter hour.
QUARTER = 900
YEAR_3000 = 32_503_680_000

IDLE, OVER_LIMIT, EVICTED, LOST, UNMEASURED = "idle", "over limit", "evicted", "node lost", "not measured"
OUT_OF_MEMORY, CANCELLED_IDLE = "out of memory", "cancelled idle"
_FINDINGS = {"over_limit": OVER_LIMIT, "evicted": EVICTED, "lost": LOST, "idle": CANCELLED_IDLE}


class Usage(NamedTuple):
    job_id: str
    name: str
    user: str
    account: str
    state: str
    #: Unix seconds. This and every figure of time held cover only the period asked for.
    start: int | None
    elapsed_s: int | None
    #: From submission to start.
    wait_s: int | None
    record: Record
    #: The request over what one GPU offers, from 0 to 1.
    share: float | None
    #: Elapsed hours times the fractions held.
    held_hours: float | None
    #: One of the findings above, or empty.
    finding: str
    #: The guarantee to ask for next time: 0 for no GPU, None for no advice.
    next_mib: int | None
    gpu_mib: int | None
    #: What the advice rests on: the worst of all the job's runs.
    basis: Record
    qos: str = ""
    partition: str = ""
    gpu_model: str = ""
    cluster: str = ""
    spans: Sequence[Span] = ()

    @property
    def gib_hours(self) -> float | None:
        hours, mib = self.held_hours, self.record.req_mib
        return None if hours is None or not mib else hours * mib / 1024

    @property
    def gpu_hours(self) -> float | None:
        return None if self.held_hours is None or self.share is None else self.held_hours * self.share

    @property
    def needs_whole_gpus(self) -> bool:
        """Whether the advice is to ask for whole GPUs."""
        mib, record = self.next_mib or 0, self.record
        if record.cap == WHOLE:
            return mib >= record.req_mib > 0
        return mib > record.req_mib and mib >= (self.gpu_mib or mib + 1)

    @property
    def gpu_hours_saved(self) -> float | None:
        """The part of its GPUs that the job neither held nor kept busy, and so left to others."""
        hours, share, sm_pct = self.held_hours, self.share, self.record.sm_pct
        if hours is None or share is None or sm_pct is None:
            return None
        taken = share if 100 * share > sm_pct else sm_pct / 100
        return hours * (1 - taken) if taken < 1 else 0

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
        gres = _gpu_mem(mib)
        if record.gpus > 1 and _per_node(record) > 1:
            gres = f"gpu:{_per_node(record)},{gres}"
        if record.limit_mib > record.req_mib and record.limit_mib > mib:
            gres += f",gpu_mem_limit:{format_mib(record.limit_mib)}"
        if record.mode == "sm":
            gres += ",mode:sm"
        if "sm_max" in record.extra or "weight" in record.extra:
            options = (("gpu_sm", record.number("sm_max")), ("gpu_weight", record.number("weight")))
            gres += "".join(f",{name}:{value}" for name, value in options if value)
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
    """The same items, fetched ahead. A stage that runs many times in a row takes a quarter less time."""
    return chain.from_iterable(iter(lambda: list(islice(items, 250)), []))


def finding_of(record: Record) -> str:
    if record.oom and record.end not in ("over_limit", "evicted"):
        return OUT_OF_MEMORY
    if record.end != "ok":
        return _FINDINGS.get(record.end, "") if record.end else UNMEASURED
    if record.peak_mib is None:
        return UNMEASURED
    return IDLE if record.peak_mib == 0 or record.sm_pct == 0 else ""
