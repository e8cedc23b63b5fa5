"""What `why` says. The fields are the keys of its JSON."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class LiveUse:
    """A running job's use of one GPU. None means not measured."""

    node: str
    gpu_uuid: str
    mode: str
    req_mib: int
    limit_mib: int
    used_mib: int | None
    peak_mib: int | None
    sm_pct: int | None
    #: Of all other jobs on the GPU together.
    neighbours_sm_pct: int | None
    #: About how many times as long its work takes as alone: in the last seconds, and since its start.
    slowdown: float | None = None
    slowdown_so_far: float | None = None
    #: The highest `gpu_weight`, where weights work on this GPU and the job has a lower one.
    higher_weight: int | None = None
    #: How many refusals of GPU memory the driver has logged for the job on this node so far.
    refusals: int | None = None


@dataclass(frozen=True)
class Member:
    """A task of an array, a range of tasks that have not started, or a heterogeneous job's component."""

    job_id: str
    state: str


@dataclass(frozen=True)
class Answer:
    job_id: str
    #: Slurm's word.
    state: str
    #: docs/usage.md lists them.
    cause: str
    #: Whole sentences, the most important first.
    why: list[str]
    advice: str | None = None
    next_gres: str | None = None
    #: About how many times as long as alone its work takes.
    slowdown: float | None = None
    live: list[LiveUse] = field(default_factory=list)
    #: Where the id names several jobs: all of them. The rest is about `job_id`, but a size fits its array.
    members: list[Member] = field(default_factory=list)
