"""Layouts on MPS v3: the node's daemon, with a server for each `timeslice` job and shared ones for `sm`."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path

from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.config import Config, SmPartition
from slurm_fraction.core.processes import Process
from slurm_fraction.core.request import Level
from slurm_fraction.node.mps.backend import TERMINATE_TIMEOUT
from slurm_fraction.node.state.entry import Layout, LedgerEntry, Server, Share
from slurm_fraction.node.state.gate import gate
from slurm_fraction.node.state.jobdir import JobDir
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.nvidia.daemon import Daemon, MpsError
from slurm_fraction.nvidia.mps3 import Mps3
from slurm_fraction.nvidia.mps_features import MpsFeatures

LAYOUTS = (Layout.OWN_SERVER, Layout.GPU_SERVER)

#: Seconds for which an idle daemon waits for the next job. Without a server it holds nothing on any GPU.
_LINGER = 10.0


def _name(server: Server) -> str:
    return f"g{server.name}"


def turn_pct(share: Share, weight: int, max_weight: int) -> int:
    """The job's time slice, in percent of what a whole GPU at the highest weight would get.

    MPS takes whole percentages. The size is rounded first, so that a weight counts exactly.
    """
    by_size = max(1, round(100 * share.mib / share.gpu_mib / max_weight))
    return min(100, by_size * min(weight, max_weight))


class V3Backend:
    def __init__(
        self, run_dir: Path, config: Config, ledger: Ledger, features: Callable[[str], MpsFeatures]
    ) -> None:
        self._run_dir = run_dir
        self._mps = Mps3(run_dir / "mps3")
        self._config = config
        self._ledger = ledger
        self._features = features
        #: The jobs of all GPUs take this lock, so only the daemon's start and stop run a program under it.
        self._daemon_lock = threading.Lock()
        self._configured: Process | None = None
        self._server_processes: dict[str, Process] = {}
        self._needed_at = time.monotonic()

    def _namespace(self, job: LedgerEntry) -> str:
        """Other users can see this name, so it is that of the job's directory and not the job's id."""
        return f"j{JobDir(self._run_dir, job.id).real_path.name}"

    def _servers(self, job: LedgerEntry) -> list[str]:
        return [self._namespace(job)] if job.layout is Layout.OWN_SERVER else list(map(_name, job.servers))

    def _server(self, job: LedgerEntry) -> str:
        return self._servers(job)[-1]

    def _jobs(self) -> list[LedgerEntry]:
        return [job for job in self._ledger.running() if job.layout in LAYOUTS]

    def _users(self, job: LedgerEntry, server: str) -> list[int]:
        """The owners of the running jobs on one of this job's servers."""
        if job.layout is Layout.OWN_SERVER:
            return [job.uid] if job.active else []
        return [other.uid for other in self._jobs() if server in map(_name, other.servers)]

    def _ensure_daemon(self, job: LedgerEntry) -> Process:
        settings = self._config.mps
        with self._daemon_lock:
            self._needed_at = time.monotonic()
            gate(self._mps.daemon.directory, [other.uid for other in self._jobs()])
            # The logs name every user's clients.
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
        if length == "default" and features.weights:
            # Sizes and weights only shorten this slice, and a small job's must still be worth a switch.
            length = "long" if self._config.max_gpu_weight > 1 else "medium"
        # The length cannot change under a server, so a new setting waits for the daemon's next start.
        if length != "default" and self._mps.timeslice() != length and not self._mps.servers():
            self._mps.set_timeslice(length)

    def _ensure_server(self, job: LedgerEntry) -> Process:
        server, shared = self._server(job), job.layout is Layout.GPU_SERVER
        state = self._mps.find_server(server)
        is_new = state is None
        if not state:
            uuids = job.server.uuids if shared else job.uuids
            state = self._mps.create_server(server, uuids, shared and self._config.mps.locality_domains)
        if not shared and self._features(job.uuids[0]).weights:
            wanted = turn_pct(job.shares[0], job.request.weight or 1, self._config.max_gpu_weight)
            job.turn_pct = self._mps.ensure_turn(server, wanted, is_new=is_new)
        # The server's own socket and its default namespace have no ceiling, so no job may reach them.
        directory = self._mps.daemon.pipe_dir / server
        gate(directory, self._users(job, server))
        gate(directory / "default", [])
        if (socket := directory / "control").is_socket() and not socket.is_symlink():
            socket.chmod(0o600)
        process = Process.find(state.pid)
        if not process:
            raise MpsError(f"MPS server {server} exited")
        self._server_processes[server] = process
        if not shared and job.server_pid != process.pid:
            job.server_pid = process.pid
            # The next agent would find the pid again, so the job need not wait for the disk.
            self._ledger.save_soon(job)
        return process

    def _choose_partition(self, job: LedgerEntry, partitions: list[SmPartition]) -> str:
        """Choose the partition with the fewest jobs, and among those the nearest in size to the job."""
        crowd = Counter(other.sm_partition for uuid in job.uuids for other in self._ledger.running_on(uuid))
        wanted = sum(p.chunks for p in partitions) * job.sm_ceiling(self._config.max_gpu_sm) / 100
        return min(partitions, key=lambda p: (crowd[p.name], abs(p.chunks - wanted))).name

    def _ensure_partitions(self, job: LedgerEntry) -> None:
        for uuid in job.uuids:
            partitions = self._mps.ensure_partitions(self._server(job), uuid, self._config.mps.sm_partitions)
            if partitions and not job.sm_partition:
                job.sm_partition = self._choose_partition(job, partitions)
                self._ledger.save(job)

    def _ensure_namespace(self, job: LedgerEntry) -> None:
        server, namespace = self._server(job), self._namespace(job)
        ceiling = None
        if job.layout is Layout.GPU_SERVER:
            self._ensure_partitions(job)
            if job.request.sm_max_pct or not job.sm_partition:
                ceiling = job.sm_ceiling(self._config.max_gpu_sm)
        limit = max(share.net_limit_mib for share in job.shares)
        self._mps.ensure_namespace(server, namespace, ceiling, limit if job.level is Level.WATCHED else None)
        if job.sm_partition:
            for uuid in job.uuids:
                self._mps.bind_partition(server, namespace, uuid, job.sm_partition)
        gate(self.pipe_dir(job), [job.uid])

    def ensure(self, job: LedgerEntry, started: bool) -> list[Process]:
        needed = [self._ensure_daemon(job), self._ensure_server(job)]
        self._ensure_namespace(job)
        return needed

    def daemon(self, job: LedgerEntry) -> Daemon:
        return self._mps.daemon

    def pipe_dir(self, job: LedgerEntry) -> Path:
        return self._mps.namespace_dir(self._server(job), self._namespace(job))

    def remove(self, job: LedgerEntry) -> None:
        with self._daemon_lock:
            self._needed_at = time.monotonic()
            if not self._mps.daemon.directory.exists():
                return
            gate(self._mps.daemon.directory, [other.uid for other in self._jobs()])
            running = self._mps.daemon.process()
            started_at = self._mps.daemon.started_at() if running else math.inf
            if all(other.admitted_at > started_at for other in self._jobs()):
                # No job is left that a server of an earlier, crashed daemon could be serving.
                self._mps.daemon.kill(spare_running=True)
        for server in self._servers(job):
            users = self._users(job, server)
            if not running:
                if not users and (process := self._server_processes.pop(server, None)):
                    process.kill()
            elif not users:
                self._delete(server)
            else:
                self._mps.delete_namespace(server, self._namespace(job))
                if (directory := self._mps.daemon.pipe_dir / server).exists():
                    gate(directory, users)

    def end_clients(self, job: LedgerEntry, pids: Collection[int]) -> None:
        for server in set(self._servers(job)).intersection(self._mps.servers()):
            for client in set(self._mps.clients(server, self._namespace(job))).intersection(pids):
                self._mps.terminate(client, TERMINATE_TIMEOUT)

    def serves_only(self, job: LedgerEntry, process: Process) -> bool:
        return process.pid == job.server_pid and self._mps.daemon.owns(process)

    def shared_pipe_dir(self, server: Server) -> Path | None:
        exists = self._mps.daemon.process() and _name(server) in self._mps.servers()
        return self._mps.namespace_dir(_name(server), "default") if exists else None

    def server_names(self) -> list[str]:
        return [path.name.removeprefix("g") for path in self._mps.daemon.pipe_dir.glob("g*")]

    def is_running(self, server: Server) -> bool:
        return self.shared_pipe_dir(server) is not None

    def faulted(self, server: Server) -> bool:
        state = self._mps.servers().get(_name(server))
        return not state or state.status != "Ready"

    def has_clients(self, server: Server) -> bool:
        return self._mps.has_clients(_name(server))

    def tear_down(self, server: Server) -> None:
        if self._mps.daemon.process():
            self._delete(_name(server))

    def _delete(self, server: str) -> None:
        process = self._server_processes.pop(server, None)
        try:
            self._mps.delete_server(server)
        except CommandError:
            # A wedged server may not answer the daemon either.
            if not process:
                raise
            process.kill()
            self._mps.delete_server(server)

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
