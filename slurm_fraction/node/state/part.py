"""What one node knows of one run of a job: the agent's hand-over to accounting."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any

from slurm_fraction.core.record import Record
from slurm_fraction.core.request import Level, Mode, Request
from slurm_fraction.core.stored import member, rebuild


class End(str, Enum):
    """How a fraction ended, as far as its GPU memory goes. Slurm's own state tells the rest."""

    OK = "ok"
    OVER_LIMIT = "over_limit"
    EVICTED = "evicted"
    LOST = "lost"
    IDLE = "idle"


@dataclass(frozen=True)
class Run:
    """One run of a job. A requeued job has several, and two of them may start in the same second."""

    #: The raw id, which differs for each array task and heterogeneous component.
    job_id: int
    #: What names only this job to sacctmgr: `N`, `N_task` or `N+offset`.
    address: str
    #: Slurm's StartTime, in Unix seconds.
    start_time: int
    restart_count: int
    #: The nodes that hold a fraction for this run.
    nodes: tuple[str, ...]
    #: Slurm's SubmitTime, which each requeue advances. Unlike the restart count, every sacct shows it.
    submit_time: int = 0

    def is_named_by(self, record: Record) -> bool:
        return record.run == (self.start_time, self.restart_count)


@dataclass(frozen=True)
class Part:
    """Sizes are per GPU. None means not measured."""

    run: Run
    node: str
    request: Request
    level: Level
    gpus: int
    req_mib: int
    limit_mib: int
    peak_mib: int | None
    avg_mib: int | None
    sm_pct: int | None
    end: End
    #: What one whole GPU offers: all its shards. Reports take the job's share of the GPU from it.
    gpu_mib: int | None = None
    #: The most that was seen on any GPU, where `peak_mib` is None because the job may have used more.
    seen_mib: int | None = None
    #: The job is known to have been refused GPU memory, whatever its exit status.
    oom: bool = False
    #: A neighbour took more than its share, and this job may have been refused part of its own.
    starved: bool = False
    #: The longest time without GPU work, if the idle guard took note of it.
    idle_s: int | None = None
    #: The record's keys for its use over time, as `Series` writes them.
    series: str = ""
    #: For gpu_mem:auto. A short job's row in sacct can lack them for a while. Only whole GPUs need the name.
    uid: int | None = None
    job_name: str = ""
    #: About how many times as long the job ran as it would have alone.
    slowdown: float | None = None
    #: The same for its GPU work alone. It means nothing without `slowdown`.
    working_slowdown: float = 1
    #: How many refusals the driver logged. None if its log cannot tell.
    refusals: int | None = None
    #: For how long after its last refusal the job was still seen to hold GPU memory.
    after_refusal_s: int | None = None
    #: The size at which the job was requeued, or else what kept a job with `gpu_retry` from growing.
    retry_mib: int | None = None
    no_retry: str | None = None
    #: The most that it can have held on any GPU. It is given beside a peak too, as another node may lack one.
    bound_mib: int | None = None


def shared_fields(stored: dict[str, Any]) -> dict[str, Any]:
    """What a stored part and a stored entry of the ledger both have, in their own types."""
    return {
        "run": rebuild(Run, stored["run"], nodes=tuple(stored["run"]["nodes"])),
        "request": rebuild(Request, stored["request"], mode=member(Mode, stored["request"]["mode"])),
        "level": member(Level, stored["level"]),
        "end": member(End, stored["end"]),
    }
