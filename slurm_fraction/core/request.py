"""What a fractional job asked for, once job_submit.lua has normalised it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


class Mode(str, Enum):
    """How a fraction shares its GPU's compute."""

    TIMESLICE = "timeslice"
    SM = "sm"


class Level(str, Enum):
    """How a fraction's memory limit is enforced."""

    HARD = "hard"
    WATCHED = "watched"
    #: A whole-GPU job, which is only observed.
    NONE = "none"


@dataclass(frozen=True)
class Request:
    """The options of a fraction. Its size is not among them: that comes from the allocated shards."""

    mode: Mode = Mode.TIMESLICE
    burst_mib: int | None = None
    sm_max_pct: int | None = None
    weight: int | None = None
    #: How much longer than others it may leave its GPU idle.
    idle_hours: int | None = None
    #: How many more times it may run again at twice the size, and the size that it must not grow beyond.
    retries: int = 0
    most_mib: int = 0
    #: The size at which an earlier run was refused memory, if this run is a retry.
    was_mib: int | None = None
    #: The size that it began with, from its second retry on.
    first_mib: int | None = None
    #: What job_submit files its runs under, for gpu_mem:auto. None if its name says nothing of its work.
    history_key: int | None = None
