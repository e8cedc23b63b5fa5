"""Whether a GPU's bursting jobs may borrow what their neighbours have been given but do not use.

Memory has no owner: what one idle job lends, another may find missing. So a GPU lends only while every job
on it can have a borrower evicted by the driver, and every borrower can be. For each job that means:

- It is at the hard level, under the node's v3 daemon, and a trial had shown eviction when it came.
- Its guarantee reads back from the driver.
- The daemon lives, answers, and lists each of the job's GPU processes as its client.
- It has never been seen to start a GPU process outside MPS.

Otherwise a job may borrow only what is guaranteed to nobody.
"""

from __future__ import annotations

import logging
import threading
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.processes import Process
from slurm_fraction.core.request import Level
from slurm_fraction.node.limit import burst
from slurm_fraction.node.limit.burst import Loan
from slurm_fraction.node.measure.sample import Holding
from slurm_fraction.node.mps import v3
from slurm_fraction.node.mps.supervisor import Supervisor
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.runtime.settings import Settings
from slurm_fraction.node.state.entry import LedgerEntry
from slurm_fraction.node.state.gpus import Gpus
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.node.state.phase import Phase
from slurm_fraction.nvidia.cgroups import Hierarchy
from slurm_fraction.nvidia.daemon import Daemon
from slurm_fraction.nvidia.mps3 import Mps3

log = logging.getLogger(__name__)

#: How often the daemon and the caps are checked while no process arrives.
_CHECK_EVERY = 2.0
#: The GPU's watchdog waits for the daemon's answer.
_ANSWER_TIMEOUT = 5.0


@dataclass
class _Findings:
    """What the last check has found of whether the driver could evict on one GPU."""

    #: A process that started before this Unix time may have found no MPS to join.
    sound_since: float
    daemon: Process | None = None
    checked_at: float = 0.0
    checked: set[Process] = field(default_factory=set)
    #: The daemon's clients by its last answer, and by the one before.
    clients: set[Process] = field(default_factory=set)
    earlier_clients: set[Process] = field(default_factory=set)
    #: Why no job could have a borrower evicted.
    fault: str | None = None
    obstacle: str | None = None


@dataclass
class Lending:
    settings: Settings
    ledger: Ledger
    gpus: Gpus
    cgroups: Hierarchy
    mps: Supervisor
    clock: Clock

    def __post_init__(self) -> None:
        self._loans: dict[str, Loan] = {}
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._findings: dict[str, _Findings] = {}
        #: The agent is about to stop, so borrowers keep what they hold and get no more.
        self.frozen = False

    def loan(self, uuid: str) -> Loan:
        return self._loans.get(uuid, burst.NO_LOAN)

    def is_wanted(self, uuid: str) -> bool:
        return uuid in self._findings

    def lost_daemon(self, uuid: str) -> bool:
        findings = self._findings.get(uuid)
        return bool(findings and (daemon := findings.daemon) and not daemon.alive())

    def review(self, uuid: str, holdings: Collection[Holding], free_mib: int) -> None:
        """Decide on the GPU's loan, from a sample that has just been taken."""
        with self._locks[uuid]:
            jobs = self.ledger.running_on(uuid)
            if self.settings.config.lend_idle_memory and burst.want_more(jobs, uuid) and _suit(jobs, uuid):
                holdings = [holding for holding in holdings if holding.job in jobs]
                self._loans[uuid] = self._decide(uuid, jobs, holdings, free_mib)
            else:
                self._findings.pop(uuid, None)
                self._loans.pop(uuid, None)

    def _decide(self, uuid: str, jobs: list[LedgerEntry], holdings: list[Holding], free_mib: int) -> Loan:
        findings = self._findings.setdefault(uuid, _Findings(self.clock.now()))
        on_gpu = [holding.job for holding in holdings if holding.processes]
        # The others' tasks wait for their caps and their servers, and so ask for nothing yet.
        started = [job for job in jobs if job.phase is Phase.LIMITED or job in on_gpu]
        self._check(
            findings, uuid, started, {process for holding in holdings for process in holding.processes}
        )
        in_repair = bool(self.mps.in_need_of_repair(started))
        if findings.fault or in_repair:
            findings.sound_since = self.clock.now()
        stranded = (
            started if findings.fault else [h.job for h in holdings if self._is_outside(h, findings, uuid)]
        )
        obstacle = findings.fault
        for job in jobs:
            if job in stranded or job.left_mps:
                obstacle = obstacle or f"job {job.id} has had a process outside the node's MPS daemon"
        # A loan outlasts the repair that a new agent makes of every job, but none begins during one.
        obstacle = obstacle or (findings.obstacle if in_repair else None)
        if obstacle != findings.obstacle:
            log.info("%s: %s", uuid, f"idle memory is not lent: {obstacle}" if obstacle else "lending again")
            findings.obstacle = obstacle
        if obstacle:
            return Loan(stranded=stranded)
        return burst.loan({holding.job: holding.mib for holding in holdings}, uuid, free_mib, self.frozen)

    def _check(
        self, findings: _Findings, uuid: str, started: list[LedgerEntry], present: set[Process]
    ) -> None:
        backend = self.mps.backend(started[0]) if started else None
        daemon = backend.daemon(started[0]) if backend else None
        process = daemon.process() if daemon else None
        is_recent = self.clock.monotonic() - findings.checked_at < _CHECK_EVERY
        if (
            process
            and process == findings.daemon
            and is_recent
            and (findings.fault or present <= findings.checked)
        ):
            return
        if process != findings.daemon:
            findings.clients, findings.sound_since = set(), self.clock.now()
        findings.daemon, findings.checked, findings.earlier_clients = process, present, findings.clients
        try:
            pids = _clients_of(daemon) if daemon else set()
            findings.clients = {each for each in present if each.pid in pids}
            for job in started:
                self._confirm_cap(job, uuid)
            findings.fault = None
        except (FractionError, OSError) as error:
            findings.fault = describe(error)
        findings.checked_at = self.clock.monotonic()

    def _confirm_cap(self, job: LedgerEntry, uuid: str) -> None:
        cgroup = Path(str(job.cgroup))
        limit = self.gpus.device(uuid).limit(cgroup)
        if limit.soft_mib != job.share(uuid).net_mib and job.active:
            raise FractionError(f"the driver has lost the guarantee of job {job.id}")
        self.cgroups.expose_borrowers(cgroup)

    def _is_outside(self, holding: Holding, findings: _Findings, uuid: str) -> bool:
        """Whether the job has a process outside MPS. One that left by itself is marked, as it may again."""
        # A client that is ending leaves the daemon's list before it leaves NVML's.
        outside = set(holding.processes) - findings.clients - findings.earlier_clients
        listed = self.gpus.device(uuid).processes() if outside else {}
        outside = {process for process in outside if process.pid in listed and process.alive()}
        if not holding.job.left_mps and any(each.start_time() > findings.sound_since for each in outside):
            holding.job.left_mps = True
            self.ledger.save_soon(holding.job)
        return bool(outside)


def _suit(jobs: list[LedgerEntry], uuid: str) -> bool:
    can_evict = all(job.level is Level.HARD and job.layout in v3.LAYOUTS for job in jobs)
    return can_evict and all(job.share(uuid).driver_evicts for job in jobs)


def _clients_of(daemon: Daemon) -> set[int]:
    if not daemon.process():
        raise FractionError("the node's MPS daemon has ended")
    return Mps3(daemon.directory).all_clients(_ANSWER_TIMEOUT)
