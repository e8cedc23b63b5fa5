"""One run of a fractional job as reports see it, and what to ask for next time."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import NamedTuple

from slurm_fraction.record import Record
from slurm_fraction.sizes import format_mib

#: Suggestions leave this much above the peak, which sampling may have missed part of.
HEADROOM_PCT = 15
NO_GPU = "no GPU"
# Notebooks and servers end by being cancelled. A job that is cancelled sooner was probably a mistake.
_SERVED_SECONDS = 600

IDLE, OVER_LIMIT, EVICTED, LOST, UNMEASURED = "idle", "over limit", "evicted", "node lost", "not measured"
_FINDINGS = {"over_limit": OVER_LIMIT, "evicted": EVICTED, "lost": LOST}


class Usage(NamedTuple):
    job_id: str
    name: str
    user: str
    account: str
    state: str
    #: Unix seconds.
    start: int | None
    elapsed_s: int | None
    #: From submission to start.
    wait_s: int | None
    record: Record
    #: The request over what one GPU offers, from 0 to 1.
    share: float | None
    #: Elapsed hours times the fractions held.
    held_hours: float
    #: One of the findings above, or empty.
    finding: str
    #: The guarantee to ask for next time: 0 for no GPU, None for no advice.
    next_mib: int | None
    gpu_mib: int | None

    @property
    def gib_hours(self) -> float:
        return self.held_hours * self.record.req_mib / 1024

    @property
    def gpu_hours_saved(self) -> float | None:
        """Against a whole GPU for each fraction."""
        return None if self.share is None else self.held_hours * (1 - self.share)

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
        if self.next_mib is None:
            return 0
        return self.held_hours * max(self.record.req_mib - self.next_mib, 0) / 1024

    @property
    def next_gres(self) -> str | None:
        """The `--gres` for `next_mib`, with the job's other options."""
        record, mib = self.record, self.next_mib
        if not mib:
            return None if mib is None else NO_GPU
        if mib > record.req_mib and self.gpu_mib and mib >= self.gpu_mib:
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


def in_blocks(usages: Iterator[Usage]) -> Iterator[Usage]:
    """The same jobs, fetched ahead. A stage that runs many times in a row takes a quarter less time."""
    return chain.from_iterable(iter(lambda: list(islice(usages, 250)), []))


def finding_of(record: Record) -> str:
    if record.end != "ok":
        return _FINDINGS.get(record.end, "") if record.end else UNMEASURED
    if record.peak_mib is None:
        return UNMEASURED
    return IDLE if record.peak_mib == 0 or record.sm_pct == 0 else ""


def next_mib(record: Record, state: str, elapsed_s: int | None, min_mib: int) -> int | None:
    """How much memory to ask for next time. Only a job that got to do its work shows that less is enough."""
    peak = record.peak_mib
    if peak is None:
        return None
    fits = -(-peak * (100 + HEADROOM_PCT) // 102400) * 1024
    if fits < min_mib:
        fits = min_mib
    if record.end == "evicted":
        return max(fits, record.req_mib)
    if record.end == "over_limit" or (state == "FAILED" and peak * 10 >= record.limit_mib * 9):
        # The peak is where the job was stopped, not what it needs.
        return max(fits, -(-record.limit_mib * 3 // 2048) * 1024)
    served = state == "CANCELLED" and (elapsed_s or 0) >= _SERVED_SECONDS
    if record.end != "ok" or not (served or state in ("COMPLETED", "TIMEOUT", "")):
        return None
    if peak == 0:
        return 0
    return fits if fits * 10 <= record.req_mib * 9 else record.req_mib
