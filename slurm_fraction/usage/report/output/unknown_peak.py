"""What is known of a peak that the record lacks, in words. `report` and `why` say the same."""

from __future__ import annotations

from slurm_fraction.core import headroom, outcome
from slurm_fraction.core.record import Record
from slurm_fraction.text.terminal import gib
from slurm_fraction.usage.report.figures.usage import WHOLE, RunUsage


def in_words(record: Record) -> str | None:
    """The known range of the peak, such as "between 4.4G and 5.9G". None if nothing is known."""
    least, bound = record.least_mib, record.bound_mib
    # The bound may be a shared MPS server's peak. If that is above the job's limit, it says nothing of the
    # job.
    if bound is None or bound > record.limit_mib:
        return f"at least {gib(least)}" if least else None
    return f"between {gib(least)} and {gib(bound)}" if least else f"at most {gib(bound)}"


def why_no_advice(usage: RunUsage) -> str:
    """A sentence on why there is no advice, for a run whose peak is unknown."""
    return f"There is no advice on its size, because {_reason(usage)}."


def _reason(usage: RunUsage) -> str:
    record, state = usage.record, usage.state
    seconds = outcome.length_s(record, usage.elapsed_s)
    if record.bound_mib is None:
        return "it may have used more between two samples, and the driver's figures do not say how much"
    if record.cap == WHOLE:
        return "a job on whole GPUs is sized only from a known peak"
    if not record.least_mib:
        return "it was not seen to reach the GPU"
    if not outcome.has_room_above_bound(record):
        return (
            "the driver's figures, which may include its neighbours', do not show that it had room to spare"
        )
    if state and not outcome.did_its_work(state, seconds):
        return "it did not complete, and may need more"
    found = outcome.of(record, state, seconds)
    if found and found[0] != headroom.PARTIAL:
        return "another run or task of this job may need more"
    return "so short a run does not show that it did its work"
