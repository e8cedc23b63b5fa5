"""The advice that `why` gives a slowed job, whether it runs or has ended."""

from __future__ import annotations

import math

from slurm_fraction.text.terminal import duration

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
