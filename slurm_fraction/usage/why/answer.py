"""What `why` says. The fields are the keys of its JSON."""

from __future__ import annotations

from dataclasses import dataclass, field

from slurm_fraction.usage.status.live import LiveUse


@dataclass(frozen=True)
class Member:
    """A task of an array, a range of tasks that have not started, or a heterogeneous job's component."""

    job_id: str
    state: str


@dataclass(frozen=True)
class Answer:
    job_id: str
    #: The job's state, as Slurm names it.
    state: str
    #: docs/reference/json.md lists them.
    cause: str
    #: Whole sentences, the most important first.
    why: list[str]
    advice: str | None = None
    next_gres: str | None = None
    #: About how many times as long as alone its work takes.
    slowdown: float | None = None
    live: list[LiveUse] = field(default_factory=list)
    #: All the jobs that the id names, if it names several. The other fields are about `job_id` alone, except
    #: that an advised size fits its whole array.
    members: list[Member] = field(default_factory=list)
