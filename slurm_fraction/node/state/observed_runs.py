"""The runs of whole-GPU jobs that are owed a record, in memory and in a file each.

They are kept apart from the ledger, so that no code that sets limits or ends processes can meet one.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import threading
from pathlib import Path

from slurm_fraction.core import text_file
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.request import Level, Request
from slurm_fraction.core.stored import flatten
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.runtime.disk import Disk, DiskStalled
from slurm_fraction.node.state.entry import Layout, LedgerEntry, Share
from slurm_fraction.node.state.part import Run
from slurm_fraction.node.state.phase import Phase
from slurm_fraction.slurm.jobs.lookup import SlurmJob

log = logging.getLogger(__name__)

_SAVE_TIMEOUT = 2.0


def entry_of(found: SlurmJob, node: str, began: float) -> LedgerEntry:
    """The entry's shares have only Slurm's indices, since no job may wait for the driver."""
    nodes = tuple(found.whole_gpus)
    run = Run(found.id, found.address, found.start_time, found.restart_count, nodes, found.submit_time)
    shares = [Share(index, "", "", 0, 0, 0) for index in found.whole_gpus[node]]
    return LedgerEntry(run, found.uid, Request(), Level.NONE, Layout.NONE, shares, "", began, name=found.name)


def _name(run: Run) -> str:
    return f"{run.job_id}-{run.start_time}-{run.restart_count}.json"


class ObservedRuns:
    def __init__(self, state_dir: Path, background: Background) -> None:
        self._clock = background.clock
        self.directory = state_dir / "observed"
        self._disk = Disk(self.directory, background)
        self._lock = threading.Lock()
        self._runs: dict[str, LedgerEntry] = {}
        #: The open claim of each run that has not ended.
        self._claims: dict[LedgerEntry, int] = {}

    def add(self, job: LedgerEntry, claim: int | None) -> bool:
        """Return whether the run is new. `claim` is closed here, and is None if the run has ended unseen."""
        with self._lock:
            is_new = self._runs.setdefault(_name(job.run), job) is job
            if claim is None:
                job.ended_at = job.ended_at or self._clock.now()
            elif is_new:
                self._claims[job] = claim
            else:
                os.close(claim)
        return is_new

    def all(self) -> list[LedgerEntry]:
        """Return the runs. Each has its `ended_at` if its epilog has run."""
        with self._lock:
            for job, claim in list(self._claims.items()):
                # Removing a file sets its time of change, which is right however late we look.
                if not (status := os.fstat(claim)).st_nlink:
                    job.ended_at = job.ended_at or status.st_ctime
                if job.ended_at:
                    os.close(self._claims.pop(job))
            return list(self._runs.values())

    def on(self, uuid: str) -> list[LedgerEntry]:
        """The runs that hold this GPU, or have yet to get their last sample."""
        return [job for job in self.all() if job.phase is Phase.LIMITED and uuid in job.uuids]

    def _store(self, job: LedgerEntry) -> None:
        try:
            text_file.replace(self.directory / _name(job.run), json.dumps(flatten(job)), lambda _: None)
        except OSError as error:
            log.error("job %d: cannot store its figures: %s", job.id, describe(error))

    def save_soon(self, job: LedgerEntry) -> None:
        def save() -> None:
            if _name(job.run) in self._runs:
                self._store(job)

        self._disk.start(save)

    def save_all_soon(self) -> None:
        for job in self.all():
            self.save_soon(job)

    def leave_for_agent(self, job: LedgerEntry) -> None:
        """Store a run for a prolog that has no agent to ask. This waits for the disk, but not for ever."""
        with contextlib.suppress(FractionError):
            self._disk.finish(lambda: self._store(job))

    def wait_for_saves(self) -> None:
        """A slow disk holds up neither a whole-GPU job nor the agent's stop for long."""
        with contextlib.suppress(DiskStalled):
            self._disk.finish(lambda: None, _SAVE_TIMEOUT)

    def left_by_others(self) -> list[LedgerEntry]:
        """What earlier agents and prologs have stored, oldest first."""
        found = []
        for path in self.directory.glob("[0-9]*.json"):
            try:
                if path.name not in self._runs:
                    found.append(LedgerEntry.from_stored(json.loads(path.read_text())))
            except FileNotFoundError:
                pass  # It has just been dropped.
            except (ValueError, KeyError, TypeError) as error:
                log.error("cannot read %s (%r); setting it aside", path, error)
                path.replace(path.with_suffix(".unreadable"))
        return sorted(found, key=lambda job: job.admitted_at)

    def drop(self, job: LedgerEntry) -> None:
        def delete() -> None:
            (self.directory / _name(job.run)).unlink(missing_ok=True)
            with self._lock:
                self._runs.pop(_name(job.run), None)

        self._disk.finish(delete)
