"""Reading the running jobs' `CUDA_LOG_FILE`s, and keeping them short."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable
from pathlib import Path

from slurm_fraction.node import environment
from slurm_fraction.node.context import Node
from slurm_fraction.node.entry import LedgerEntry, Phase

#: A log that had to be emptied is looked at this often, until it has stayed short for the second time span.
_FLOOD_INTERVAL, _FLOOD_OVER_AFTER = 0.01, 2.0


class CudaLogs:
    def __init__(self, node: Node) -> None:
        self._node = node

    def _path(self, job: LedgerEntry) -> Path:
        return self._node.directory(job.id).cuda_log(job.run.restart_count)

    def read(self, job: LedgerEntry) -> bool:
        """Return whether the log was too long."""
        refusals, seen = job.refusals, job.refusals.seen
        was_too_long = refusals.are_logged and refusals.read(self._path(job))
        if was_too_long or refusals.seen != seen:
            self._node.ledger.save_soon(job)
        return was_too_long

    def read_all(self) -> None:
        for job in self._node.ledger.running():
            if job.phase is Phase.LIMITED and self.read(job):
                follow = functools.partial(self._follow_flood, job)
                self._node.background.start(f"job {job.id}: keep its CUDA log short", follow)

    def _follow_flood(self, job: LedgerEntry) -> None:
        emptied_at = time.monotonic()
        while job.active and time.monotonic() - emptied_at < _FLOOD_OVER_AFTER:
            time.sleep(_FLOOD_INTERVAL)
            if self.read(job):
                emptied_at = time.monotonic()

    def check_processes(self, arrived: Iterable[tuple[LedgerEntry, int]]) -> None:
        """A script can set the variable itself or drop it, and a container may lack the file."""
        for job, pid in arrived:
            if job.refusals.count == 0:
                check = functools.partial(self._check_process, job, pid)
                self._node.background.start(f"job {job.id}: find the CUDA log of process {pid}", check)

    def _check_process(self, job: LedgerEntry, pid: int) -> None:
        path = self._path(job)
        names = {path, environment.in_container(path, self._node.paths.run_dir)}
        job.refusals.check_process(pid, path, names)
        if job.refusals.incomplete:
            self._node.ledger.save_soon(job)
