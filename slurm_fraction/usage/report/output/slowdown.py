"""What `report` and `why` say to the owner of a job that its neighbours have slowed."""

from __future__ import annotations

import math
from collections.abc import Iterator

from slurm_fraction.core.record import Record
from slurm_fraction.text.terminal import duration
from slurm_fraction.usage.report.figures.slowed import lacked_a_whole_gpu, was_slowed, working_slowdown

WHOLE_GPU = "If its speed matters, ask for a whole GPU instead, since it may keep one busy by itself."
#: Slurm may show this time limit for a job that has none.
YEAR = 365 * 86400


def time_limit(seconds: float) -> str:
    """As --time takes it, rounded up to a minute, or from an hour on to a quarter of one."""
    if seconds >= YEAR:
        return "UNLIMITED"
    step = 1 if seconds <= 3600 else 15
    hours, minutes = divmod(max(math.ceil(seconds / 60 / step), 1) * step, 60)
    days, hours = divmod(hours, 24)
    return f"{days}-{hours:02}:{minutes:02}:00" if days else f"{hours}:{minutes:02}:00"


def longer_time(seconds: float, slowdown: float) -> str:
    """The option to ask for, and why, for work that takes `seconds` alone."""
    return (
        f"--time={time_limit(seconds * slowdown)}, which allows for the work of {duration(seconds)} alone "
        "beside such neighbours"
    )


def in_words(record: Record) -> str:
    """A sentence on how much a run was slowed.

    It says "up to", because on a GPU that never rests the agent takes light jobs for busy ones.
    """
    text = f"it ran up to about {record.slowdown:.1f} times as long as it would have alone"
    if (working := working_slowdown(record)) >= 1.1 * (record.slowdown or 1):
        text += f", and its GPU work took up to about {working:.1f} times as long"
    return f"Busy neighbours slowed it: {text}."


def remedy(record: Record) -> str:
    """What `why` advises for a slowed run that did not time out."""
    allow = "Allow for busy neighbours in --time."
    if record.number("weight") == 1:
        allow += " A gpu_weight above 1, if your site allows one, would give it longer turns."
    return f"{allow} {WHOLE_GPU}" if lacked_a_whole_gpu(record) else allow


def brief_remedy(record: Record, *, timed_out: bool) -> str:
    """What `report` advises, in one sentence that follows `in_words`."""
    if not lacked_a_whole_gpu(record):
        return "Allow for that in --time."
    condition = "" if timed_out else " instead if its speed matters"
    return f"It may keep a GPU busy by itself, so ask for a whole one{condition}."


def cost_of_less(record: Record) -> Iterator[str]:
    """A sentence, if a smaller size would also give the job less compute."""
    if record.mode == "sm" and not record.number("sm_max"):
        yield "Its share of the SMs shrinks with its size, unless you add gpu_sm."
    elif record.mode == "timeslice" and was_slowed(record):
        yield (
            "From driver 620 its turns on the GPU shrink with its size, so beside busy neighbours it would "
            "be slower still, unless you raise gpu_weight."
        )
