"""Keeping a refused batch job away from this node for as long as the fault may last."""

from __future__ import annotations

import contextlib
import functools
import logging
from pathlib import Path

from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.runtime.disk import Disk, DiskStalled
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.jobs import other_nodes, requeued
from slurm_fraction.slurm.jobs.lookup import SlurmJob
from slurm_fraction.slurm.nodes import node_entry

log = logging.getLogger(__name__)

#: Slurm holds a requeued job for two minutes, unless its begin time is still ahead when its epilog has ended.
_START_AGAIN = "StartTime=now+10"


class Exclusions:
    """`state_dir/exclusions` names the jobs that exclude this node because of us. No user can add to it."""

    def __init__(self, slurm: SlurmClient, state_dir: Path, node: str, background: Background) -> None:
        self._clock = background.clock
        self._slurm = slurm
        self._directory = state_dir / "exclusions"
        self._node = node
        self._background = background

    @functools.cached_property
    def _disk(self) -> Disk:
        """A prolog must pass even where no thread can be started, so this one waits for its first use."""
        return Disk(self._directory, self._background)

    def divert(self, refused: SlurmJob, reason: str) -> None:
        """Tell a requeued job's owner why, and send the job elsewhere if it can run there."""
        try:
            job = requeued.find(self._slurm, refused.id)
            if job and job.restart_count > refused.restart_count:
                self._exclude_this_node(job, refused)
                requeued.leave_note(self._slurm, job, f"not started on {self._node}: {reason[:300]}")
        except FractionError as error:
            log.error("job %d: cannot send it elsewhere: %s", refused.id, describe(error))

    def _exclude_this_node(self, job: requeued.Requeued, refused: SlurmJob) -> None:
        here = node_entry.read(self._slurm, self._node)
        others = other_nodes.candidates(self._slurm, here, job, len(refused.shards))
        if other_nodes.can_do_without(here, job, refused, others):
            # A full or stalled disk, or a lack of threads, may be the very fault.
            with contextlib.suppress(OSError, RuntimeError, DiskStalled):
                self._disk.finish(lambda: self._remember(refused.id))
            soon = [_START_AGAIN] if self._slurm.version() >= releases.QUICK_RESTART_KEEPS_PROLOG else []
            requeued.exclude(self._slurm, job, [*job.excluded_nodes, self._node], *soon)
            log.info("job %d: it waits for another node", refused.id)

    def _remember(self, job_id: int) -> None:
        self._directory.mkdir(mode=0o700, exist_ok=True)
        (self._directory / str(job_id)).touch()

    def older_than(self, seconds: float) -> list[int]:
        files = (file for file in self._directory.glob("*") if file.name.isdecimal())
        return [int(file.name) for file in files if self._clock.now() - file.stat().st_mtime >= seconds]

    def lift(self, job_id: int) -> None:
        """Let a job that still waits use this node again. The other nodes may have gone meanwhile."""
        job = requeued.find(self._slurm, job_id)
        if job and self._node in job.excluded_nodes:
            requeued.exclude(self._slurm, job, (node for node in job.excluded_nodes if node != self._node))
        (self._directory / str(job_id)).unlink(missing_ok=True)
