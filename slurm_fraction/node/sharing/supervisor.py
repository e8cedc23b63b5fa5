"""Keeping each job's MPS processes alive: restarting what dies, faults or wedges."""

from __future__ import annotations

import contextlib
import logging
import time
from collections import deque
from collections.abc import Collection
from pathlib import Path

from slurm_fraction.core import commands
from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.processes import Process
from slurm_fraction.node.entry import Layout, LedgerEntry
from slurm_fraction.node.ledger import Ledger
from slurm_fraction.node.peaks import Holder
from slurm_fraction.node.sharing import v3
from slurm_fraction.node.sharing.backend import Backend
from slurm_fraction.node.sharing.v2 import V2Backend
from slurm_fraction.nvidia import trial
from slurm_fraction.nvidia.client import ClientError, ClientHangs
from slurm_fraction.nvidia.cuda import SERVER_FAILURES
from slurm_fraction.nvidia.mps_features import MpsFeatures, probe_mps

log = logging.getLogger(__name__)


class Supervisor:
    """Callers hold the locks of the GPUs concerned, except for reading and for `end_clients`."""

    def __init__(self, run_dir: Path, config: Config, ledger: Ledger) -> None:
        self._run_dir = run_dir
        self._config = config
        self._ledger = ledger
        self._v2 = V2Backend(run_dir, config, ledger, self.features)
        self._v3 = v3.V3Backend(run_dir, config, ledger, self.features)
        self._features: MpsFeatures | None = None
        self._needed: dict[int, list[Process]] = {}
        self._lost: set[Process] = set()
        self.restarts = 0
        #: The latest clients that tried a shared server, with their pids. What they held is no job's.
        self.trial_clients: deque[tuple[int, Holder]] = deque(maxlen=1000)
        #: GPUs on which an MPS server has failed since their last trial.
        self.lost_servers: set[str] = set()

    def features(self, uuid: str) -> MpsFeatures:
        """Until one GPU has shown them, each is probed under its own lock, so that none waits for another."""
        if self._features is None:
            self._features = probe_mps(self._run_dir / f"probe{uuid[4:10]}", uuid)
            log.info("this driver offers %s", self._features)
        return self._features

    def _backend(self, job: LedgerEntry) -> Backend | None:
        """None also for a later release's layout, whose MPS processes are left as they are."""
        if job.layout in (Layout.OWN_DAEMON, Layout.GPU_DAEMON):
            return self._v2
        return self._v3 if job.layout in v3.LAYOUTS else None

    def ensure(self, job: LedgerEntry, started: bool) -> None:
        if not started and job.layout not in list(Layout):
            raise FractionError(f"only a later release can set up its MPS layout, {job.layout.value}")
        for process in self._needed.pop(job.id, ()):
            if not process.alive():
                log.warning("job %d: its MPS process %d has ended; starting another", job.id, process.pid)
                # Several jobs can share one process, whose end is one restart.
                self.restarts += process not in self._lost
                self._lost.add(process)
        self._lost &= {process for needed in list(self._needed.values()) for process in needed}
        backend = self._backend(job)
        self._needed[job.id] = backend.ensure(job, started) if backend else []

    def in_need_of_repair(self, jobs: Collection[LedgerEntry]) -> list[LedgerEntry]:
        """The jobs whose MPS processes have ended, or that this agent has not yet set up."""
        needed = dict(self._needed)
        dead = {process for process in set().union(*needed.values()) if not process.alive()}
        return [job for job in jobs if job.id not in needed or dead.intersection(needed[job.id])]

    def environment(self, job: LedgerEntry) -> dict[str, str]:
        backend = self._backend(job)
        return backend.environment(job) if backend else {}

    def remove(self, job: LedgerEntry) -> None:
        self._needed.pop(job.id, None)
        if backend := self._backend(job):
            last = not self._ledger.running_on(job.uuids[0])
            ends_daemon = job.layout is Layout.OWN_DAEMON or (job.layout is Layout.GPU_DAEMON and last)
            if ends_daemon and backend.daemon(job).lost_a_server():
                self._note_lost_server(job, backend)
            backend.remove(job)

    def _note_lost_server(self, job: LedgerEntry, backend: Backend) -> None:
        """The daemon's log is about to be deleted, or lies where nobody looks."""
        log.error("job %d: an MPS server failed. The log ends: %s", job.id, backend.daemon(job).log_tail())
        self.lost_servers.update(job.uuids)

    def end_clients(self, job: LedgerEntry, pids: Collection[int]) -> None:
        try:
            if backend := self._backend(job):
                backend.end_clients(job, pids)
        except FractionError as error:
            log.warning("job %d: cannot end its MPS clients safely: %s", job.id, describe(error))

    def serves_only(self, job: LedgerEntry, process: Process) -> bool:
        backend = self._backend(job)
        return bool(backend and backend.serves_only(job, process))

    def client_log(self, job: LedgerEntry) -> Path | None:
        """Where the job's MPS clients are logged. None if no server stands between it and its GPUs."""
        backend = self._backend(job)
        return backend.daemon(job).output if backend and job.layout is not Layout.PLAIN else None

    def is_trial_client(self, pid: int) -> bool:
        trial_client = dict(self.trial_clients).get(pid)
        return bool(trial_client and time.time() < trial_client.until)

    def evicted_by_driver(self, pid: int) -> bool:
        return self._v3.evicted(pid)

    def restart_if_unhealthy(self, job: LedgerEntry, try_client: bool) -> str | None:
        """Restart the server of an `sm` job's GPU if it is unhealthy, and say how it was."""
        backend = self._backend(job)
        pipe_dir = backend.shared_pipe_dir(job) if backend else None
        if not backend or not pipe_dir:
            return None
        uuid = job.uuids[0]
        try:
            health_error = "faulted" if backend.faulted(job) else None
        except commands.CommandTimeout:
            health_error = "wedged"
        if try_client and not health_error:
            health_error = self._health_error(pipe_dir, uuid)
        if not health_error:
            return None
        if backend.daemon(job).lost_a_server():
            self._note_lost_server(job, backend)
        log.warning("%s: its MPS server is %s; restarting it", uuid, health_error)
        neighbours = self._ledger.running_on(uuid)
        for neighbour in neighbours:
            self._needed.pop(neighbour.id, None)
        backend.tear_down_server(job)
        self.restarts += 1
        for neighbour in neighbours:
            self.ensure(neighbour, started=True)
        return health_error

    def maintain(self) -> None:
        for job in self._ledger.running():
            if self._backend(job) is self._v2:
                self._v2.daemon(job).trim_logs()
        self._v3.maintain()

    def _health_error(self, pipe_dir: Path, uuid: str) -> str | None:
        """A wedged server still lists as ready and logs nothing. Only a new client shows it, by hanging."""
        began = time.time()
        try:
            with contextlib.closing(trial.client_of(pipe_dir, uuid)) as client:
                self.trial_clients.append((client.pid, Holder(None, None, began, began + trial.TIMEOUT)))
                client.info()
        except ClientHangs:
            return "wedged"
        except ClientError as error:
            # A restart ends the GPU work of every job on the server, and does not cure a full GPU.
            if error.code in SERVER_FAILURES:
                return "refusing clients"
        return None
