"""A job on this node: a fraction as the ledger keeps it, or a whole-GPU job that is observed."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from slurm_fraction.core.record import tolerance_mib
from slurm_fraction.core.request import Level, Request
from slurm_fraction.core.stored import member, rebuild
from slurm_fraction.node.state.part import End, Part, Run, shared_fields
from slurm_fraction.node.state.refusals import Refusals
from slurm_fraction.node.state.series import Point, Series
from slurm_fraction.node.state.waiting_time import Waits


class Phase(str, Enum):
    """Where a job is in its life on this node."""

    #: It is in the ledger, and its tasks wait while its limits are put in place.
    ADMITTED = "admitted"
    #: Its limits hold, and its tasks may run.
    LIMITED = "limited"
    #: Its figures are final. What remains is to report them and to clean up.
    ENDING = "ending"
    #: It never ran, so it has no figures. What remains is to clean up.
    REFUSED = "refused"
    #: It has left the ledger.
    RELEASED = "released"


TRANSITIONS = {
    Phase.ADMITTED: {Phase.LIMITED, Phase.ENDING, Phase.REFUSED},
    # Back, if its cgroup or its environment file has gone, so that new tasks wait again.
    Phase.LIMITED: {Phase.ADMITTED, Phase.ENDING},
    Phase.ENDING: {Phase.RELEASED},
    Phase.REFUSED: {Phase.RELEASED},
    Phase.RELEASED: set(),
}
_CHANGING_PHASE = threading.Lock()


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


def sm_is_known(percent: float, unplaced_pct: float) -> bool:
    """Whether work that may have been the job's would add no more than 5%, or half a point."""
    return unplaced_pct <= max(percent / 20, 0.5)


@dataclass
class Usage:
    """Running totals of the samples of one job on one GPU."""

    peak_mib: int = 0
    seconds: float = 0
    mib_seconds: float = 0
    sm_seconds: float = 0
    sm_pct_seconds: float = 0
    #: Up to when NVML's accounts have been read, in Unix time. It is stored first, so it is never ahead.
    settled_at: float = 0
    #: Those accounts have had every process that it ran, so nothing between samples was missed.
    accounted: bool = False
    #: The most that it can have held, by those accounts that there are.
    most_mib: int = 0
    #: The limit that the driver holds it to, at the hard level.
    cap_mib: int | None = None
    #: No other job has had a share of the GPU in its time.
    alone: bool = False
    #: When a sample last showed it with memory, in Unix time.
    held_at: float = 0
    series: Series = field(default_factory=Series)
    waits: Waits = field(default_factory=Waits)
    #: The driver gives each MPS client an account of its own, so a server's can only repeat theirs.
    clients_have_accounts: bool = False
    #: As `sm_pct_seconds`, for work that is no known job's and so may have been this one's.
    unplaced_pct_seconds: float = 0

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Usage:
        series = stored.get("series", {})
        points = [rebuild(Point, point) for point in series.get("points", ())]
        waits = rebuild(Waits, stored.get("waits", {}))
        return rebuild(cls, stored, series=rebuild(Series, series, points=points), waits=waits)

    def add_sm(self, at: float, seconds: float, percent: float, unplaced_pct: float = 0) -> None:
        """A mean over the `seconds` before `at`, which counts from the job's start."""
        self.sm_seconds += seconds
        self.sm_pct_seconds += percent * seconds
        self.unplaced_pct_seconds += unplaced_pct * seconds
        if sm_is_known(percent, unplaced_pct):
            self.series.add_sm(at, seconds, percent)

    @property
    def peak_is_known(self) -> bool:
        """Whether it cannot have held clearly more than `peak_mib`. Samples alone never show that."""
        tolerance = tolerance_mib(self.peak_mib)
        if self.cap_mib and abs(self.cap_mib - self.peak_mib) <= tolerance:
            return True
        return self.accounted and self.most_mib <= self.peak_mib + tolerance

    @property
    def bound_mib(self) -> int | None:
        """The most that its peak can be, whether or not that is close to `peak_mib`."""
        if self.accounted:
            return max(self.most_mib, self.peak_mib)
        return self.peak_mib + tolerance_mib(self.peak_mib) if self.peak_is_known else None

    @property
    def measured(self) -> bool:
        return self.peak_mib > 0 or self.peak_is_known

    @property
    def _missed_by_samples(self) -> bool:
        """Only the accounts show that it held memory, so a mean of 0 would be no measurement."""
        return self.peak_mib > 0 and not self.mib_seconds

    @property
    def avg_mib(self) -> float | None:
        if not self.measured or not self.seconds or self._missed_by_samples:
            return None
        return self.mib_seconds / self.seconds

    @property
    def sm_pct(self) -> float | None:
        if not self.measured:
            return None
        if self.peak_mib == 0:
            return 0
        if not self.waits.covered_by(self.sm_seconds) or (
            self._missed_by_samples and not self.sm_pct_seconds
        ):
            return None
        percent = self.sm_pct_seconds / self.sm_seconds
        return percent if sm_is_known(percent, self.unplaced_pct_seconds / self.sm_seconds) else None

    @property
    def slowdown(self) -> float | None:
        return 1 if self.peak_mib == 0 and self.peak_is_known else self.waits.slowdown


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
    #: All the GPU's shards.
    gpu_mib: int
    usage: Usage = field(default_factory=Usage)
    #: Its part of the GPU's memory that no shard stands for.
    spare_mib: int = 0
    #: What the job takes that no limit counts: its MPS server, and part of a context.
    overhead_mib: int = 0
    #: As it was admitted, a trial had shown that the driver evicts a borrower on this GPU.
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
    #: Unix time.
    admitted_at: float
    #: The job's cgroup at the hard level, once it has appeared.
    cgroup: str | None = None
    #: In `sm`, the last takes the job's new processes. Any before it has failed, and may still have old ones.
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
        """Move on, if the table allows it. A limit that lands as the epilog runs changes nothing."""
        with _CHANGING_PHASE:
            if phase in TRANSITIONS[self.phase]:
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
        """What it asked for, or else its share of the memory."""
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
