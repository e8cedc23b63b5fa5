"""Whether a GPU's bursting jobs may borrow what their neighbours have been given but do not use.

Memory has no owner: what one idle job lends, another may find missing. So a GPU lends only while every job
on it can have a borrower evicted by the driver, and every borrower can be.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.processes import Process
from slurm_fraction.core.request import Level
from slurm_fraction.node.context import Node
from slurm_fraction.node.limit import burst
from slurm_fraction.node.limit.burst import Loan
from slurm_fraction.node.limit.verdict import Holding
from slurm_fraction.node.mps import v3
from slurm_fraction.node.state.entry import LedgerEntry, Phase
from slurm_fraction.nvidia.cgroups import Hierarchy
from slurm_fraction.nvidia.daemon import Daemon
from slurm_fraction.nvidia.mps3 import Mps3

log = logging.getLogger(__name__)

#: How often the daemon and the caps are checked while no process arrives.
_CHECK_EVERY = 2.0
#: The GPU's watchdog waits for the daemon's answer.
_ANSWER_TIMEOUT = 5.0


@dataclass
class _Reach:
    """What the last check of one GPU found."""

    daemon: Process | None = None
    checked_at: float = 0.0
    checked: set[Process] = field(default_factory=set)
    #: The daemon's clients by its last answer, and by the one before.
    clients: set[Process] = field(default_factory=set)
    earlier_clients: set[Process] = field(default_factory=set)
    #: Why no job can reach an eviction.
    fault: str | None = None
    #: A process that started before this Unix time may have found no MPS to join.
    sound_since: float = field(default_factory=lambda: time.time())
    obstacle: str | None = None


class Lending:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._cgroups = Hierarchy(node.paths.cgroup_root)
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._reach: dict[str, _Reach] = {}
        #: The agent is about to stop, so borrowers keep what they hold and get no more.
        self.frozen = False

    def is_wanted(self, uuid: str) -> bool:
        return uuid in self._reach

    def lost_daemon(self, uuid: str) -> bool:
        reach = self._reach.get(uuid)
        return bool(reach and (daemon := reach.daemon) and not daemon.alive())

    def review(self, uuid: str, holdings: Collection[Holding], free_mib: int) -> None:
        """Decide on the GPU's loan, from a sample that has just been taken."""
        with self._locks[uuid]:
            jobs = self._node.ledger.running_on(uuid)
            if self._node.config.lend_idle_memory and burst.want_more(jobs, uuid) and _suit(jobs, uuid):
                holdings = [holding for holding in holdings if holding.job in jobs]
                self._node.loans[uuid] = self._decide(uuid, jobs, holdings, free_mib)
            else:
                self._reach.pop(uuid, None)
                self._node.loans.pop(uuid, None)

    def _decide(self, uuid: str, jobs: list[LedgerEntry], holdings: list[Holding], free_mib: int) -> Loan:
        reach = self._reach.setdefault(uuid, _Reach())
        on_gpu = [holding.job for holding in holdings if holding.processes]
        # The others' tasks wait for their caps and their servers, and so ask for nothing yet.
        started = [job for job in jobs if job.phase is Phase.LIMITED or job in on_gpu]
        self._check(reach, uuid, started, {process for holding in holdings for process in holding.processes})
        in_repair = bool(self._node.mps.in_need_of_repair(started))
        if reach.fault or in_repair:
            reach.sound_since = time.time()
        stranded = started if reach.fault else [h.job for h in holdings if self._is_outside(h, reach, uuid)]
        obstacle = reach.fault
        for job in jobs:
            if job in stranded or job.left_mps:
                obstacle = obstacle or f"job {job.id} has had a process outside the node's MPS daemon"
        # A loan outlasts the repair that a new agent makes of every job, but none begins during one.
        obstacle = obstacle or (reach.obstacle if in_repair else None)
        if obstacle != reach.obstacle:
            log.info("%s: %s", uuid, f"idle memory is not lent: {obstacle}" if obstacle else "lending again")
            reach.obstacle = obstacle
        if obstacle:
            return Loan(stranded=stranded)
        return burst.loan({holding.job: holding.mib for holding in holdings}, uuid, free_mib, self.frozen)

    def _check(self, reach: _Reach, uuid: str, started: list[LedgerEntry], present: set[Process]) -> None:
        backend = self._node.mps.backend(started[0]) if started else None
        daemon = backend.daemon(started[0]) if backend else None
        process = daemon.process() if daemon else None
        is_recent = time.monotonic() - reach.checked_at < _CHECK_EVERY
        if process and process == reach.daemon and is_recent and (reach.fault or present <= reach.checked):
            return
        if process != reach.daemon:
            reach.clients, reach.sound_since = set(), time.time()
        reach.daemon, reach.checked, reach.earlier_clients = process, present, reach.clients
        try:
            pids = _clients_of(daemon) if daemon else set()
            reach.clients = {each for each in present if each.pid in pids}
            for job in started:
                self._confirm_cap(job, uuid)
            reach.fault = None
        except (FractionError, OSError) as error:
            reach.fault = describe(error)
        reach.checked_at = time.monotonic()

    def _confirm_cap(self, job: LedgerEntry, uuid: str) -> None:
        cgroup = Path(str(job.cgroup))
        limit = self._node.gpus.device(uuid).limit(cgroup)
        if limit.soft_mib != job.share(uuid).net_mib and job.active:
            raise FractionError(f"the driver has lost the guarantee of job {job.id}")
        self._cgroups.expose_borrowers(cgroup)

    def _is_outside(self, holding: Holding, reach: _Reach, uuid: str) -> bool:
        """Also marks a job that has left MPS of its own accord, as it is likely to do again."""
        # A client that is ending leaves the daemon's list before it leaves NVML's.
        outside = set(holding.processes) - reach.clients - reach.earlier_clients
        listed = self._node.gpus.device(uuid).processes() if outside else {}
        outside = {process for process in outside if process.pid in listed and process.alive()}
        if not holding.job.left_mps and any(each.start_time() > reach.sound_since for each in outside):
            holding.job.left_mps = True
            self._node.ledger.save_soon(holding.job)
        return bool(outside)


def _suit(jobs: list[LedgerEntry], uuid: str) -> bool:
    can_evict = all(job.level is Level.HARD and job.layout in v3.LAYOUTS for job in jobs)
    return can_evict and all(job.share(uuid).driver_evicts for job in jobs)


def _clients_of(daemon: Daemon) -> set[int]:
    if not daemon.process():
        raise FractionError("the node's MPS daemon has ended")
    return Mps3(daemon.directory).all_clients(_ANSWER_TIMEOUT)
