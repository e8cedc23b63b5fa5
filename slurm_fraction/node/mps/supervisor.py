"""Setting up each job's MPS processes, starting again those that die, and taking them away."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.processes import Process
from slurm_fraction.node.mps import v3
from slurm_fraction.node.mps.backend import Backend
from slurm_fraction.node.mps.v2 import V2Backend
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.state.entry import Layout, LedgerEntry, Server
from slurm_fraction.node.state.jobdir import JobDir
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.nvidia.mps_features import MpsFeatures, probe_mps

log = logging.getLogger(__name__)


class TrialClient(NamedTuple):
    """The Unix times between which a pid was the agent's own client of a shared server."""

    since: float
    until: float


class Supervisor:
    """Callers hold the locks of the GPUs concerned, except for reading and for `end_clients`."""

    def __init__(self, run_dir: Path, config: Config, ledger: Ledger, clock: Clock) -> None:
        self._clock = clock
        self._run_dir = run_dir
        self._config = config
        self._ledger = ledger
        self._v2 = V2Backend(run_dir, ledger, self.features)
        self._v3 = v3.V3Backend(run_dir, config, ledger, self.features)
        self._features: MpsFeatures | None = None
        self._needed: dict[int, list[Process]] = {}
        self._lost: set[Process] = set()
        #: Jobs that have no GPU in common can share a server that spans GPUs. It comes after the GPUs' locks.
        self._spanning_lock = threading.RLock()
        self.restarts = 0
        #: The latest clients that tried a shared server, with their pids. What they held is no job's.
        self.trial_clients: deque[tuple[int, TrialClient]] = deque(maxlen=1000)
        #: GPUs on which an MPS server has failed since their last trial.
        self.lost_servers: set[str] = set()

    def features(self, uuid: str) -> MpsFeatures:
        """Probe the driver once. Until then each GPU probes under its own lock, and waits for no other."""
        if self._features is None:
            self._features = probe_mps(self._run_dir / f"probe{uuid[4:10]}", uuid)
            log.info("this driver offers %s", self._features)
        return self._features

    def backend(self, job: LedgerEntry) -> Backend | None:
        """Return None also for a later release's layout, whose MPS processes are left as they are."""
        if job.layout in (Layout.GPU_DAEMON, Layout.GPU_SERVER) and not job.servers:
            return None  # Its server has yet to be chosen.
        if job.layout in (Layout.OWN_DAEMON, Layout.GPU_DAEMON):
            return self._v2
        return self._v3 if job.layout in v3.LAYOUTS else None

    def locked(self, job: LedgerEntry) -> contextlib.AbstractContextManager[object]:
        spans_gpus = any(server.spans_gpus for server in job.servers)
        return self.spanning_locked() if spans_gpus else contextlib.nullcontext()

    def spanning_locked(self) -> contextlib.AbstractContextManager[None]:
        return self._clock.holding(self._spanning_lock)

    def ensure(self, job: LedgerEntry, started: bool) -> None:
        with self.locked(job):
            self._ensure(job, started)

    def _ensure(self, job: LedgerEntry, started: bool) -> None:
        if not started and job.layout not in list(Layout):
            raise FractionError(f"only a later release can set up its MPS layout, {job.layout.value}")
        for process in self._needed.pop(job.id, ()):
            if not process.alive():
                log.warning("job %d: its MPS process %d has ended; starting another", job.id, process.pid)
                # Several jobs can share one process, whose end is one restart.
                self.restarts += process not in self._lost
                self._lost.add(process)
        self._lost &= {process for needed in list(self._needed.values()) for process in needed}
        processes = []
        if backend := self.backend(job):
            processes = backend.ensure(job, started)
            JobDir(self._run_dir, job.id).link_pipes(backend.pipe_dir(job))
        self._needed[job.id] = processes

    def expect_repair(self, jobs: Collection[LedgerEntry]) -> None:
        """Their server is about to be replaced, which counts as one restart."""
        for job in jobs:
            self.mark_for_repair(job)
        self.restarts += 1

    def mark_for_repair(self, job: LedgerEntry) -> None:
        self._needed.pop(job.id, None)

    def in_need_of_repair(self, jobs: Collection[LedgerEntry]) -> list[LedgerEntry]:
        """The jobs whose MPS processes have ended, or that this agent has not yet set up."""
        needed = dict(self._needed)
        processes = {process for job in jobs for process in needed.get(job.id, ())}
        dead = {process for process in processes if not process.alive()}
        return [job for job in jobs if job.id not in needed or dead.intersection(needed[job.id])]

    def remove(self, job: LedgerEntry) -> None:
        with self.locked(job):
            self._needed.pop(job.id, None)
            if backend := self.backend(job):
                is_last = not (job.servers and self._ledger.running_with(job.server))
                if backend is self._v2 and is_last:
                    self.note_lost_server(job, backend)
                backend.remove(job)

    def note_lost_server(self, job: LedgerEntry, backend: Backend) -> None:
        """Look into the daemon's log, which is about to be deleted or lies where nobody looks."""
        if (daemon := backend.daemon(job)).lost_a_server():
            log.error("job %d: an MPS server failed. The log ends: %s", job.id, daemon.log_tail())
            self.lost_servers.update(job.uuids)

    def end_clients(self, job: LedgerEntry, pids: Collection[int]) -> None:
        try:
            if backend := self.backend(job):
                backend.end_clients(job, pids)
        except FractionError as error:
            log.warning("job %d: cannot end its MPS clients safely: %s", job.id, describe(error))

    def serves_only(self, job: LedgerEntry, process: Process) -> bool:
        backend = self.backend(job)
        return bool(backend and backend.serves_only(job, process))

    def client_log(self, job: LedgerEntry) -> Path | None:
        """Where the job's MPS clients are logged. None if no server stands between it and its GPUs."""
        backend = self.backend(job)
        return backend.daemon(job).output if backend else None

    def is_trial_client(self, pid: int) -> bool:
        trial_client = dict(self.trial_clients).get(pid)
        return bool(trial_client and self._clock.now() < trial_client.until)

    def evicted_by_driver(self, pid: int) -> bool:
        return self._v3.evicted(pid)

    def maintain(self) -> None:
        for job in self._ledger.running():
            if self.backend(job) is self._v2:
                self._v2.daemon(job).trim_logs()
        self._v3.maintain()
        for backend in (self._v2, self._v3):
            self._end_unknown_servers(backend)

    def _end_unknown_servers(self, backend: Backend) -> None:
        """A lost ledger leaves a server that spans GPUs behind, since no later job takes its name."""
        spanning = {name for name in backend.server_names() if not name.isdecimal()}
        # Only now, since a server enters the ledger before it has files.
        for name in spanning - {server.name for job in self._ledger.jobs() for server in job.servers}:
            server = Server(name, ())
            with contextlib.suppress(CommandError):
                if backend.shared_pipe_dir(server) and not backend.has_clients(server):
                    backend.tear_down(server)
