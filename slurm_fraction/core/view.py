"""The agent's state at one moment, for `status` and the metrics. None means not measured."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class FractionView:
    """One job's share of one GPU."""

    job_id: int
    uid: int
    gpu_uuid: str
    mode: str
    level: str
    req_mib: int
    limit_mib: int
    used_mib: int | None
    peak_mib: int | None
    sm_pct: int | None
    #: The job's part of the GPU's shards, from 0 to 1.
    share: float
    #: The SM use of all other jobs on the GPU together.
    neighbours_sm_pct: int | None = None
    #: Further labels for the metrics.
    labels: dict[str, str] = field(default_factory=dict)
    #: About how many times as long its work takes as alone: in the last seconds, and since its start.
    slowdown: float | None = None
    slowdown_so_far: float | None = None
    #: The site's `max_gpu_weight`, where weights work on this GPU and the job has a lower one.
    higher_weight: int | None = None
    #: How many refusals of GPU memory the driver has logged for the job on this node so far.
    refusals: int | None = None
    #: The size that an earlier run outgrew, if this run is a retry.
    was_mib: int | None = None
    #: If the idle guard has warned the job and it is still idle: for how many seconds, and in how many
    #: it is cancelled. The second is None where the guard only warns.
    idle_s: int | None = None
    cancel_in_s: int | None = None


@dataclass(frozen=True)
class GpuView:
    #: Slurm's index on the node.
    index: int
    uuid: str
    total_mib: int
    used_mib: int | None
    #: The level that a new fraction would get, or None if the GPU is faulty or has yet to be tried.
    level: str | None
    #: The mode of the jobs on it, or None if it holds no fraction.
    mode: str | None
    #: Whether a job has it whole, or its fractions leave no room for another.
    full: bool = False
    faulty: bool = False


@dataclass(frozen=True)
class NodeView:
    node: str
    gpus: tuple[GpuView, ...]
    fractions: tuple[FractionView, ...]
    #: These counts start with the agent. They cover every user's jobs, so an ordinary user gets None.
    over_limit_total: int | None = None
    evictions_total: int | None = None
    mps_restarts_total: int | None = None
    spool_depth: int | None = None
    refusals_total: int | None = None
    #: Whether the metrics must leave out the series of single jobs.
    hides_jobs: bool = False
