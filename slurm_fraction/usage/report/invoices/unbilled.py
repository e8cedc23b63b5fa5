"""The jobs whose GPU-hours or cost cannot be known. Every output names them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from slurm_fraction.text.terminal import clip, count

LENGTH, SIZE, SHARDS = "unknown_length", "unknown_size", "unknown_shards"
GPU, MODEL, PRICE = "unknown_gpu", "unknown_model", "no_price"
ROWS = "missing_rows"
#: For each reason, the words for what is unknown and for what would settle it.
_EXPLAINED = {
    LENGTH: ("of unknown length", "The columns Start, End and ElapsedRaw supply that."),
    SIZE: ("with no usable record and no allocation to go by", "The column AllocTRES supplies that."),
    SHARDS: (
        "on shards of unknown size, which may be from before slurm-fraction",
        "--shards-per-gpu says how many of them made one GPU.",
    ),
    GPU: (
        "on GPUs of unknown size",
        "Give their nodes a model in fraction.yaml, which in a file needs the column NodeList, or else use "
        "--gpu-memory.",
    ),
    MODEL: (
        "on GPUs whose model, and so whose price, is unknown",
        "The column NodeList with a model for those nodes in fraction.yaml supplies it. A bare --price alone "
        "needs no model.",
    ),
    ROWS: ("whose rows from before a requeue or a resize are missing", "sacct prints them with -D."),
    PRICE: ("on GPUs that have no price", "Add --price MODEL=PRICE, or a bare --price for all other models."),
}
_MOST_KEPT = 100_000
_NAMED = 40


class Job(NamedTuple):
    job_id: str
    user: str
    account: str
    gpu_model: str
    reason: str


class Unbilled:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.jobs: list[Job] = []

    def __bool__(self) -> bool:
        return bool(self.counts)

    def add(self, job: Job) -> None:
        self.counts[job.reason] += 1
        if len(self.jobs) < _MOST_KEPT:
            self.jobs.append(job)

    def sentences(self, *, priced: bool) -> Iterator[str]:
        for reason, number in self.counts.items():
            jobs = [job for job in self.jobs if job.reason == reason][:_NAMED]
            names = ", ".join(map(_named, jobs))
            if number > len(jobs):
                names += f" and {number - len(jobs):,} more, which --json lists"
            what, remedy = _EXPLAINED[reason]
            figures = "GPU-hours and cost leave" if priced else "GPU-hours leave"
            if reason in (MODEL, PRICE):
                figures = "The cost leaves"
            part = "part of " if reason == ROWS else ""
            yield f"{figures} out {part}{count(number, 'job')} {what}: {names}. {remedy}"


def _named(job: Job) -> str:
    details = [job.account or job.user, job.gpu_model if job.reason == PRICE else ""]
    shown = ", ".join(clip(text, 40) for text in details if text)
    return clip(job.job_id, 40) + (f" ({shown})" if shown else "")
