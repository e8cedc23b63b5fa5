"""A job on this node: a fraction as the ledger keeps it, or a whole-GPU job that is observed."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from slurm_fraction.core.request import Level, Request
from slurm_fraction.core.stored import member, rebuild
from slurm_fraction.node.state.part import End, Part, Run, shared_fields
from slurm_fraction.node.state.phase import TRANSITIONS, ForbiddenTransition, Phase
from slurm_fraction.node.state.refusals import Refusals
from slurm_fraction.node.state.usage import Usage


class Layout(str, Enum):
    """Which MPS processes stand between a job and its GPUs."""

    NONE = "none"
    #: A v2 daemon for the job.
    OWN_DAEMON = "own_daemon"
    #: A multi-user v2 daemon for the GPU, or for several.
    GPU_DAEMON = "gpu_daemon"
    #: A v3 server for the job.
    OWN_SERVER = "own_server"
    #: A v3 server for the GPU, or for several, with a namespace for the job.
    GPU_SERVER = "gpu_server"


@dataclass(frozen=True)
class Server:
    """An MPS server that `sm` jobs share."""

    name: str
    #: Its GPUs, in NVML's order.
    uuids: tuple[str, ...]

    @property
    def spans_gpus(self) -> bool:
        return len(self.uuids) > 1


@dataclass
class Share:
    """A job's part of one GPU."""

    #: Slurm's index on the node.
    index: int
    uuid: str
    device_file: str
    #: The guarantee, from the shards that Slurm allocated.
    mib: int
    #: The guarantee, or the burst ceiling if there is one.
    limit_mib: int
    #: The size of all the GPU's shards together.
    gpu_mib: int
    usage: Usage = field(default_factory=Usage)
    #: The job's part of the GPU's memory that no shard stands for.
    spare_mib: int = 0
    #: What the job takes that no limit counts: its MPS server, and part of a context.
    overhead_mib: int = 0
    #: When the job was admitted, a trial had shown that the driver evicts a borrower on this GPU.
    driver_evicts: bool = False
    #: A bursting job's last processes here, which the driver may evict while no agent runs.
    pids: list[int] = field(default_factory=list)

    @property
    def charge_mib(self) -> int:
        """What comes off its limit, so that a GPU full of small jobs still keeps every guarantee."""
        return max(0, self.overhead_mib - self.spare_mib)

    @property
    def net_mib(self) -> int:
        return self.mib - self.charge_mib

    @property
    def net_limit_mib(self) -> int:
        return self.limit_mib - self.charge_mib


def _mean(values: list[float | None]) -> int | None:
    known = [value for value in values if value is not None]
    return round(sum(known) / len(known)) if len(known) == len(values) else None


@dataclass(eq=False)
class LedgerEntry:
    run: Run
    uid: int
    request: Request
    level: Level
    layout: Layout
    shares: list[Share]
    boot_id: str
    #: In Unix time.
    admitted_at: float
    #: The job's cgroup at the hard level, once it has appeared.
    cgroup: str | None = None
    #: An `sm` job's MPS servers. The last takes its new processes. Any before that has failed, and may still
    #: have old ones.
    servers: list[Server] = field(default_factory=list)
    #: The pid of its own v3 server, whose account an agent needs before it has asked the daemon anything.
    server_pid: int | None = None
    sm_partition: str | None = None
    #: Its time slice, as a percentage of the site's, where the driver can set one.
    turn_pct: int | None = None
    end: End = End.OK
    phase: Phase = Phase.ADMITTED
    refusals: Refusals = field(default_factory=Refusals)
    #: The size with which it was requeued, or else what kept it from growing.
    retry_mib: int | None = None
    no_retry: str | None = None
    #: The pids that were stopped when it first took more than its share. A second time ends the job.
    first_violators: list[int] = field(default_factory=list)
    #: A neighbour took more than its share, and this job may have been refused part of its own.
    starved: bool = False
    #: It has run a GPU process outside MPS, so its GPUs lend no idle memory for as long as it runs.
    left_mps: bool = False
    partition: str = ""
    qos: str = ""
    #: The longest time without GPU work, once that has passed the idle guard's `warn_after`.
    idle_s: int | None = None
    #: Only a whole-GPU job has these: its name, and when it gave up its GPUs, in Unix time.
    name: str = ""
    ended_at: float | None = None

    @property
    def id(self) -> int:
        return self.run.job_id

    @property
    def active(self) -> bool:
        """Whether it holds its shares."""
        return self.phase in (Phase.ADMITTED, Phase.LIMITED)

    @property
    def is_whole(self) -> bool:
        return self.level is Level.NONE

    def age(self, now: float) -> float:
        return min(now, self.ended_at or math.inf) - self.admitted_at

    def distrust_accounts(self) -> None:
        """NVML's accounts may lack one of its processes, so its peak cannot be known from them."""
        for share in self.shares:
            share.usage.accounted = False

    def enter(self, phase: Phase) -> None:
        """Only the agent calls this."""
        if phase not in TRANSITIONS[self.phase]:
            raise ForbiddenTransition(f"job {self.id} cannot go from {self.phase.value} to {phase.value}")
        self.phase = phase

    @property
    def uuids(self) -> list[str]:
        return [share.uuid for share in self.shares]

    @property
    def server(self) -> Server:
        return self.servers[-1]

    @property
    def size_mib(self) -> int:
        return max(share.mib for share in self.shares)

    def share(self, uuid: str) -> Share:
        return next(share for share in self.shares if share.uuid == uuid)

    def sm_ceiling(self, site_max_pct: int) -> int:
        """Return the percentage of SMs that the job asked for, or else its share of the memory."""
        share = self.shares[0]
        return min(self.request.sm_max_pct or -(-100 * share.mib // share.gpu_mib), site_max_pct)

    @property
    def slowdown(self) -> float | None:
        """The work on a job's GPUs usually goes in step, so the slowest sets the pace."""
        if self.is_whole:
            return 1
        known = [factor for share in self.shares if (factor := share.usage.slowdown)]
        return round(max(known), 2) if len(known) == len(self.shares) else None

    def part(self, node: str) -> Part:
        usages = [share.usage for share in self.shares]
        largest = max(self.shares, key=lambda share: share.mib)
        fullest = max(usages, key=lambda usage: usage.peak_mib)
        peak = fullest.peak_mib
        known = all(usage.peak_is_known for usage in usages)
        bounds = [usage.bound_mib for usage in usages if usage.bound_mib is not None]
        after_refusal = max(usage.held_at for usage in usages) - self.refusals.last_at
        return Part(
            run=self.run,
            node=node,
            request=self.request,
            level=self.level,
            gpus=len(self.shares),
            req_mib=largest.mib,
            limit_mib=largest.limit_mib,
            peak_mib=peak if known else None,
            avg_mib=_mean([usage.avg_mib for usage in usages]),
            sm_pct=_mean([usage.sm_pct for usage in usages]),
            end=self.end,
            gpu_mib=largest.gpu_mib,
            seen_mib=None if known else peak or None,
            bound_mib=max(bounds) if len(bounds) == len(usages) else None,
            oom=self.refusals.seen > 0,
            refusals=self.refusals.count,
            after_refusal_s=max(0, int(after_refusal)) if self.refusals.seen else None,
            retry_mib=self.retry_mib,
            no_retry=self.no_retry,
            starved=self.starved,
            idle_s=self.idle_s,
            slowdown=self.slowdown,
            working_slowdown=round(max(usage.waits.working_slowdown for usage in usages), 2),
            uid=self.uid,
            job_name=self.name,
            series=fullest.series.keys(largest.limit_mib),
        )

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> LedgerEntry:
        # The first release stored two flags in place of the phase.
        flagged = "refused" if stored.get("refused") else "ending" if stored.get("ending") else "admitted"
        phase = stored.get("phase", flagged)
        # Release 0.1.0 had plain contexts as a layout of their own, and named a shared server after its GPU.
        layout = Layout.NONE if stored["layout"] == "plain" else member(Layout, stored["layout"])
        is_shared = layout in (Layout.GPU_DAEMON, Layout.GPU_SERVER)
        by_gpu = [{"name": str(s["index"]), "uuids": [s["uuid"]]} for s in stored["shares"] if is_shared]
        rebuilt = {
            **shared_fields(stored),
            "refusals": rebuild(Refusals, stored.get("refusals", {"seen": int(stored.get("oom", 0))})),
            "layout": layout,
            "servers": [rebuild(Server, s, uuids=tuple(s["uuids"])) for s in stored.get("servers", by_gpu)],
            "shares": [rebuild(Share, s, usage=Usage.from_stored(s["usage"])) for s in stored["shares"]],
            # For a later release's phase, the job's directory and Slurm tell how far it has come.
            "phase": Phase(phase) if phase in list(Phase) else Phase.ADMITTED,
        }
        return rebuild(cls, stored, **rebuilt)


def unallocated_mib(jobs: Iterable[LedgerEntry], uuid: str) -> int:
    """Return what is guaranteed to none of a GPU's jobs, and so may be borrowed."""
    shares = [job.share(uuid) for job in jobs]
    return max(0, shares[0].gpu_mib - sum(share.mib for share in shares)) if shares else 0
