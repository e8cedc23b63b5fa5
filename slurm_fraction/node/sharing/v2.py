"""Layouts on MPS v2: a daemon for each `timeslice` job, or one for each `sm` GPU."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path

from slurm_fraction.core.config import Config
from slurm_fraction.core.processes import Process
from slurm_fraction.node.entry import Layout, LedgerEntry
from slurm_fraction.node.gate import gate
from slurm_fraction.node.jobdir import JobDir
from slurm_fraction.node.ledger import Ledger
from slurm_fraction.node.sharing.backend import TERMINATE_TIMEOUT
from slurm_fraction.nvidia.daemon import Daemon, MpsError
from slurm_fraction.nvidia.mps2 import Mps2
from slurm_fraction.nvidia.mps_features import MpsFeatures


class V2Backend:
    def __init__(
        self, run_dir: Path, config: Config, ledger: Ledger, features: Callable[[str], MpsFeatures]
    ) -> None:
        self._run_dir = run_dir
        self._config = config
        self._ledger = ledger
        self._features = features

    def _mps(self, job: LedgerEntry) -> Mps2:
        if job.layout is Layout.OWN_DAEMON:
            return Mps2(JobDir(self._run_dir, job.id).real_path / "mps")
        return Mps2(self._run_dir / f"gpu{job.shares[0].index}")

    def _users(self, job: LedgerEntry) -> set[int]:
        return {other.uid for other in self._ledger.running_on(job.uuids[0]) if other.layout is job.layout}

    def ensure(self, job: LedgerEntry, started: bool) -> list[Process]:
        mps = self._mps(job)
        if job.layout is Layout.GPU_DAEMON:
            gate(mps.daemon.directory, self._users(job))
            # The log tells of every user's clients.
            gate(mps.daemon.log_dir, [])
        if not mps.daemon.process():
            # A multi-user server belongs to root, so the job's owner cannot raise its limits.
            mps.start(job.uuids, multiuser=self._features(job.uuids[0]).multiuser)
        if job.layout is Layout.OWN_DAEMON:
            limits = [share.net_limit_mib for share in job.shares]
            mps.limit_clients(limits)
            if started:
                mps.limit_running_servers(limits)
        daemon = mps.daemon.process()
        if not daemon:
            raise MpsError("the MPS daemon exited")
        mps.daemon.close_pid_file()
        return [daemon]

    def daemon(self, job: LedgerEntry) -> Daemon:
        return self._mps(job).daemon

    def environment(self, job: LedgerEntry) -> dict[str, str]:
        env = {"CUDA_MPS_PIPE_DIRECTORY": str(self._mps(job).daemon.pipe_dir)}
        if job.layout is Layout.GPU_DAEMON:
            # v2 has nothing between the server and the client, so only the client can be told.
            env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] = f"0={job.shares[0].net_limit_mib}M"
            env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(job.sm_ceiling(self._config.max_gpu_sm))
        return env

    def remove(self, job: LedgerEntry) -> None:
        mps = self._mps(job)
        if job.layout is Layout.GPU_DAEMON and (users := self._users(job)):
            gate(mps.daemon.directory, users)
        else:
            mps.stop()

    def end_clients(self, job: LedgerEntry, pids: Collection[int]) -> None:
        mps = self._mps(job)
        for client, server in mps.clients().items():
            if client in pids:
                mps.terminate(server, client, TERMINATE_TIMEOUT)

    def serves_only(self, job: LedgerEntry, process: Process) -> bool:
        return job.layout is Layout.OWN_DAEMON and self._mps(job).daemon.owns(process)

    def shared_pipe_dir(self, job: LedgerEntry) -> Path | None:
        daemon = self._mps(job).daemon
        return daemon.pipe_dir if daemon.process() else None

    def faulted(self, job: LedgerEntry) -> bool:
        return self._mps(job).faulted()

    def tear_down_server(self, job: LedgerEntry) -> None:
        self._mps(job).daemon.kill()
