"""Layouts on MPS v2: a daemon for each `timeslice` job, or one for each server that `sm` jobs share."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path

from slurm_fraction.core.processes import Process
from slurm_fraction.node.mps.backend import TERMINATE_TIMEOUT
from slurm_fraction.node.state.entry import Layout, LedgerEntry, Server
from slurm_fraction.node.state.gate import gate
from slurm_fraction.node.state.jobdir import JobDir
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.nvidia.daemon import Daemon, MpsError
from slurm_fraction.nvidia.mps2 import Mps2
from slurm_fraction.nvidia.mps_features import MpsFeatures


class V2Backend:
    def __init__(self, run_dir: Path, ledger: Ledger, features: Callable[[str], MpsFeatures]) -> None:
        self._run_dir = run_dir
        self._ledger = ledger
        self._features = features

    def _shared(self, server: Server) -> Mps2:
        return Mps2(self._run_dir / f"gpu{server.name}")

    def _all_of(self, job: LedgerEntry) -> list[Mps2]:
        if job.layout is Layout.OWN_DAEMON:
            return [Mps2(JobDir(self._run_dir, job.id).real_path / "mps")]
        return [self._shared(server) for server in job.servers]

    def _mps(self, job: LedgerEntry) -> Mps2:
        return self._all_of(job)[-1]

    def _users(self, server: Server) -> set[int]:
        return {job.uid for job in self._ledger.running_with(server)}

    def ensure(self, job: LedgerEntry, started: bool) -> list[Process]:
        mps, uuids = self._mps(job), job.uuids
        if job.layout is Layout.GPU_DAEMON:
            uuids = list(job.server.uuids)
            gate(mps.daemon.directory, self._users(job.server))
            # The log names every user's clients.
            gate(mps.daemon.log_dir, [])
        if not mps.daemon.process():
            # A multi-user server belongs to root, so the job's owner cannot raise its limits.
            mps.start(uuids, multiuser=self._features(job.uuids[0]).multiuser)
        if job.layout is Layout.OWN_DAEMON:
            limits = [share.net_limit_mib for share in job.shares]
            mps.limit_clients(limits)
            if started:
                mps.limit_running_servers(limits)
        daemon = mps.daemon.process()
        if not daemon:
            raise MpsError("the MPS daemon exited")
        mps.daemon.close_pid_file()
        if job.servers and job.server.spans_gpus:
            # The server starts now. By its first client, another job may have filled one of its GPUs.
            return [daemon, mps.ensure_server()]
        return [daemon]

    def daemon(self, job: LedgerEntry) -> Daemon:
        return self._mps(job).daemon

    def pipe_dir(self, job: LedgerEntry) -> Path:
        return self._mps(job).daemon.pipe_dir

    def remove(self, job: LedgerEntry) -> None:
        if job.layout is Layout.OWN_DAEMON:
            self._mps(job).stop()
        for server in job.servers:
            mps, users = self._shared(server), self._users(server)
            if users:
                gate(mps.daemon.directory, users)
            else:
                mps.stop()

    def end_clients(self, job: LedgerEntry, pids: Collection[int]) -> None:
        for mps in self._all_of(job):
            for client, server in mps.clients().items() if mps.daemon.process() else ():
                if client in pids:
                    mps.terminate(server, client, TERMINATE_TIMEOUT)

    def serves_only(self, job: LedgerEntry, process: Process) -> bool:
        return job.layout is Layout.OWN_DAEMON and self._mps(job).daemon.owns(process)

    def shared_pipe_dir(self, server: Server) -> Path | None:
        daemon = self._shared(server).daemon
        return daemon.pipe_dir if daemon.process() else None

    def server_names(self) -> list[str]:
        return [path.name.removeprefix("gpu") for path in self._run_dir.glob("gpu*") if path.is_dir()]

    def is_running(self, server: Server) -> bool:
        mps = self._shared(server)
        return bool(mps.daemon.process() and mps.servers())

    def faulted(self, server: Server) -> bool:
        return self._shared(server).faulted()

    def has_clients(self, server: Server) -> bool:
        return bool(self._shared(server).clients())

    def tear_down(self, server: Server) -> None:
        mps = self._shared(server)
        # A wedged server would keep its daemon from quitting.
        mps.daemon.kill()
        mps.stop()
