"""Layouts on MPS v3: one daemon for the node, with a server for each `sm` GPU or weighted job."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path

from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.config import Config
from slurm_fraction.core.processes import Process
from slurm_fraction.core.request import Level
from slurm_fraction.node.entry import Layout, LedgerEntry
from slurm_fraction.node.gate import gate
from slurm_fraction.node.jobdir import JobDir
from slurm_fraction.node.ledger import Ledger
from slurm_fraction.node.sharing.backend import TERMINATE_TIMEOUT
from slurm_fraction.nvidia.daemon import Daemon, MpsError
from slurm_fraction.nvidia.mps3 import Mps3
from slurm_fraction.nvidia.mps_features import MpsFeatures

LAYOUTS = (Layout.PLAIN, Layout.OWN_SERVER, Layout.GPU_SERVER)

#: With no server the daemon holds nothing on any GPU. It stays a moment, for the next short job.
_LINGER = 10.0


class V3Backend:
    def __init__(
        self, run_dir: Path, config: Config, ledger: Ledger, features: Callable[[str], MpsFeatures]
    ) -> None:
        self._run_dir = run_dir
        self._mps = Mps3(run_dir / "mps3")
        self._config = config
        self._ledger = ledger
        self._features = features
        #: Every GPU's jobs take this, so a program runs under it only to start or to stop the daemon.
        self._daemon_lock = threading.Lock()
        self._configured: Process | None = None
        self._server_processes: dict[str, Process] = {}
        self._needed_at = time.monotonic()

    def _namespace(self, job: LedgerEntry) -> str:
        """Other users can see this name, so it is that of the job's directory and not the job's id."""
        return f"j{JobDir(self._run_dir, job.id).real_path.name}"

    def _server(self, job: LedgerEntry) -> str:
        return self._namespace(job) if job.layout is Layout.OWN_SERVER else f"g{job.shares[0].index}"

    def _jobs(self) -> list[LedgerEntry]:
        return [job for job in self._ledger.running() if job.layout in LAYOUTS]

    def _on_server_of(self, job: LedgerEntry) -> list[LedgerEntry]:
        server = self._server(job)
        return [
            other for other in self._jobs() if other.layout is job.layout and self._server(other) == server
        ]

    def _ensure_daemon(self, job: LedgerEntry) -> Process:
        settings = self._config.mps
        with self._daemon_lock:
            self._needed_at = time.monotonic()
            gate(self._mps.daemon.directory, [other.uid for other in self._jobs()])
            # The logs tell of every user's clients.
            gate(self._mps.daemon.log_dir, [])
            if not (daemon := self._mps.daemon.process()):
                self._mps.start(settings.force_polling)
                if not (daemon := self._mps.daemon.process()):
                    raise MpsError("the MPS daemon exited")
            if daemon != self._configured:
                self._configure(self._features(job.uuids[0]))
                self._configured = daemon
            self._mps.daemon.close_pid_file()
            return daemon

    def _configure(self, features: MpsFeatures) -> None:
        settings = self._config.mps
        if settings.force_polling:
            self._mps.confirm_polling()
        length: str = settings.timeslice
        if length == "default" and features.weights and self._config.max_gpu_weight > 1:
            # A weight can only shorten a slice, and MPS refuses one that comes out too short.
            length = "medium"
        if length != "default" and self._mps.timeslice() != length:
            self._mps.set_timeslice(length)

    def _ensure_server(self, job: LedgerEntry) -> Process:
        server, settings = self._server(job), self._config.mps
        shared = job.layout is Layout.GPU_SERVER
        if self._mps.server_status(server) is None:
            self._mps.create_server(server, job.uuids, shared and settings.locality_domains)
        if shared:
            for partition in settings.sm_partitions:
                self._mps.ensure_partition(server, job.uuids[0], partition)
        else:
            weight = min(job.request.weight or 1, self._config.max_gpu_weight)
            self._mps.weigh_server(server, 100 * weight // self._config.max_gpu_weight)
        # The server's own socket and its default namespace have no ceiling, so no job may reach them.
        directory = self._mps.daemon.pipe_dir / server
        gate(directory, [other.uid for other in self._on_server_of(job)])
        gate(directory / "default", [])
        if (socket := directory / "control").is_socket() and not socket.is_symlink():
            socket.chmod(0o600)
        process = Process.find(self._mps.server_pid(server))
        if not process:
            raise MpsError(f"MPS server {server} exited")
        self._server_processes[server] = process
        return process

    def _choose_partition(self, job: LedgerEntry) -> str:
        """The least crowded one, and of those the nearest to the job's share of the GPU."""
        partitions = self._config.mps.sm_partitions
        crowd = Counter(other.sm_partition for other in self._on_server_of(job))
        wanted = sum(p.chunks for p in partitions) * job.sm_ceiling(self._config.max_gpu_sm) / 100
        return min(partitions, key=lambda p: (crowd[p.name], abs(p.chunks - wanted))).name

    def _ensure_namespace(self, job: LedgerEntry) -> None:
        server, namespace = self._server(job), self._namespace(job)
        ceiling = None
        if job.layout is Layout.GPU_SERVER:
            if self._config.mps.sm_partitions and not job.sm_partition:
                job.sm_partition = self._choose_partition(job)
                self._ledger.save(job)
            if job.request.sm_max_pct or not job.sm_partition:
                ceiling = job.sm_ceiling(self._config.max_gpu_sm)
        limit = max(share.net_limit_mib for share in job.shares)
        self._mps.ensure_namespace(server, namespace, ceiling, limit if job.level is Level.WATCHED else None)
        if job.sm_partition:
            self._mps.bind_partition(server, namespace, job.uuids[0], job.sm_partition)
        gate(self._mps.namespace_dir(server, namespace), [job.uid])

    def ensure(self, job: LedgerEntry, started: bool) -> list[Process]:
        needed = [self._ensure_daemon(job)]
        if job.layout is not Layout.PLAIN:
            needed.append(self._ensure_server(job))
            self._ensure_namespace(job)
        return needed

    def daemon(self, job: LedgerEntry) -> Daemon:
        return self._mps.daemon

    def environment(self, job: LedgerEntry) -> dict[str, str]:
        pipes = self._mps.daemon.pipe_dir
        if job.layout is not Layout.PLAIN:
            pipes = self._mps.namespace_dir(self._server(job), self._namespace(job))
        return {"CUDA_MPS_PIPE_DIRECTORY": str(pipes)}

    def remove(self, job: LedgerEntry) -> None:
        with self._daemon_lock:
            self._needed_at = time.monotonic()
            if not self._mps.daemon.directory.exists():
                return
            gate(self._mps.daemon.directory, [other.uid for other in self._jobs()])
            running = self._mps.daemon.process()
            if not running or all(
                other.admitted_at > self._mps.daemon.started_at() for other in self._jobs()
            ):
                # No job is left that a server of an earlier, crashed daemon could be serving.
                self._mps.daemon.kill(spare_running=True)
        if not running or job.layout is Layout.PLAIN:
            return
        server = self._server(job)
        neighbours = self._on_server_of(job)
        if not neighbours:
            self.tear_down_server(job)
        elif self._mps.server_status(server) is not None:
            self._mps.delete_namespace(server, self._namespace(job))
            gate(self._mps.daemon.pipe_dir / server, [other.uid for other in neighbours])

    def end_clients(self, job: LedgerEntry, pids: Collection[int]) -> None:
        if job.layout is not Layout.PLAIN:
            for client in set(self._mps.clients(self._server(job), self._namespace(job))).intersection(pids):
                self._mps.terminate(client, TERMINATE_TIMEOUT)

    def serves_only(self, job: LedgerEntry, process: Process) -> bool:
        return job.layout is Layout.OWN_SERVER and self._server_processes.get(self._server(job)) == process

    def shared_pipe_dir(self, job: LedgerEntry) -> Path | None:
        exists = self._mps.daemon.process() and self._mps.server_status(self._server(job)) is not None
        return self._mps.namespace_dir(self._server(job), "default") if exists else None

    def faulted(self, job: LedgerEntry) -> bool:
        return self._mps.server_status(self._server(job)) != "Ready"

    def tear_down_server(self, job: LedgerEntry) -> None:
        process = self._server_processes.pop(self._server(job), None)
        try:
            self._mps.delete_server(self._server(job))
        except CommandError:
            # A wedged server may not answer the daemon either.
            if not process:
                raise
            process.kill()
            self._mps.delete_server(self._server(job))

    def evicted(self, pid: int) -> bool:
        return self._mps.daemon.logged_eviction(pid)

    def maintain(self) -> None:
        """Stop the daemon once it has been idle for a while. Replace one that no longer answers."""
        with self._daemon_lock:
            if not self._mps.daemon.directory.exists():
                return
            if not any(job.layout in LAYOUTS for job in self._ledger.jobs()):
                if time.monotonic() - self._needed_at > _LINGER:
                    self._mps.stop()
                return
        self._mps.daemon.trim_logs()
        self._mps.daemon.kill_if_silent(self._mps.servers)
