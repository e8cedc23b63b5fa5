"""The jobs that this node has admitted, in memory and in SQLite.

A job is written before anything is set up for it and dropped after everything is taken down, so a
restarted agent can always finish what an earlier one began.
"""

from __future__ import annotations

import contextlib
import json
import logging
import sqlite3
import threading
from collections.abc import Sequence
from pathlib import Path

from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.stored import flatten
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.runtime.disk import Disk, DiskStalled
from slurm_fraction.node.state.entry import LedgerEntry, Server, unallocated_mib

log = logging.getLogger(__name__)

_VERSION = 1
_NAME = "ledger.sqlite"


class LedgerError(FractionError):
    """The ledger cannot be read or written."""


def peek(state_dir: Path) -> list[LedgerEntry]:
    """Return the running jobs as an agent that is down has left them, or none if they cannot be read."""
    try:
        with contextlib.closing(sqlite3.connect(f"{(state_dir / _NAME).as_uri()}?mode=ro", uri=True)) as db:
            jobs = [
                LedgerEntry.from_stored(json.loads(text)) for (text,) in db.execute("SELECT job FROM jobs")
            ]
    except (sqlite3.Error, ValueError, KeyError, TypeError):
        return []
    return [job for job in jobs if job.active]


class Ledger:
    def __init__(self, state_dir: Path, background: Background) -> None:
        self._path = state_dir / _NAME
        #: Only its thread touches the database, so a stalled disk holds up no thread for good.
        self._disk = Disk(self._path, background)
        self._lock = threading.Lock()
        self._unsaved: set[LedgerEntry] = set()
        self._last_failure: str | None = None
        self._jobs: dict[int, LedgerEntry] = {}
        try:
            self._open()
        except sqlite3.OperationalError as error:
            raise LedgerError(f"cannot open {self._path}") from error
        except sqlite3.DatabaseError as error:
            aside = self._path.with_name(f"ledger.damaged-{int(background.clock.now())}")
            log.error("%s is damaged (%s); moving it to %s and rebuilding it", self._path, error, aside.name)
            self._db.close()
            for suffix in ("-wal", "-shm", ""):
                if (file := Path(f"{self._path}{suffix}")).exists():
                    file.replace(f"{aside}{suffix}")
            self._open()

    def _open(self) -> None:
        self._db = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > _VERSION:
            raise LedgerError(f"{self._path} was written by a later release; install that release again")
        # This survives any crash of the agent without waiting for the disk. A power cut ends the jobs too.
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = NORMAL")
        self._db.execute("CREATE TABLE IF NOT EXISTS jobs (id INTEGER PRIMARY KEY, job TEXT NOT NULL)")
        self._db.execute(f"PRAGMA user_version = {_VERSION}")
        for job_id, text in self._db.execute("SELECT id, job FROM jobs").fetchall():
            try:
                self._jobs[job_id] = LedgerEntry.from_stored(json.loads(text))
            except (ValueError, KeyError, TypeError) as error:
                log.error("job %d: its ledger entry is damaged (%r); asking Slurm again", job_id, error)
                self._delete(job_id)

    def _write(self, statement: str, values: Sequence[object]) -> None:
        try:
            self._db.execute(statement, values)
        except sqlite3.Error as error:
            self._last_failure = f"cannot write {self._path}: {error}"
            raise LedgerError(f"cannot write {self._path}") from error
        self._last_failure = None

    def fault(self) -> str | None:
        """Why no fraction can be admitted now. A write that has failed is tried again for the next call."""
        failure = self._last_failure
        if failure and not self._disk.stall():
            self._disk.start(lambda: self._write(f"PRAGMA user_version = {_VERSION}", []))
        return self._disk.stall() or failure

    def _store(self, job: LedgerEntry) -> None:
        self._write("INSERT OR REPLACE INTO jobs VALUES (?, ?)", [job.id, json.dumps(flatten(job))])

    def _delete(self, job_id: int) -> None:
        self._write("DELETE FROM jobs WHERE id = ?", [job_id])

    def add(self, job: LedgerEntry) -> None:
        try:
            self._disk.finish(lambda: self._store(job))
        except DiskStalled:
            # The job is refused, so its row must not outlast the stall.
            self._disk.start(lambda: self._delete(job.id))
            raise
        with self._lock:
            self._jobs = {**self._jobs, job.id: job}

    def save(self, job: LedgerEntry) -> None:
        """Store a job's changes. A running job must not suffer for a faulty disk, so this only logs."""
        self.save_soon(job)
        try:
            self.flush()
        except DiskStalled as error:
            log.error("job %d: %s", job.id, error)

    def save_soon(self, job: LedgerEntry) -> None:
        """Store a job's changes without waiting. The watchdog must never wait for the disk."""
        with self._lock:
            if job not in self._unsaved:
                self._unsaved.add(job)
                self._disk.start(lambda: self._save(job))

    def save_all_soon(self) -> None:
        for job in self.running():
            self.save_soon(job)

    def _save(self, job: LedgerEntry) -> None:
        with self._lock:
            self._unsaved.discard(job)
        try:
            if self._jobs.get(job.id) is job:
                self._store(job)
        except Exception as error:
            log.error("job %d: %s", job.id, describe(error))

    def flush(self) -> None:
        """Wait for all that is to be saved. Raises `DiskStalled`."""
        self._disk.finish(lambda: None)

    def drop(self, job: LedgerEntry) -> None:
        def delete() -> None:
            # In one step, or a save that is queued behind the deletion would bring the row back.
            self._delete(job.id)
            with self._lock:
                self._jobs = {job_id: other for job_id, other in self._jobs.items() if job_id != job.id}

        self._disk.finish(delete)

    # Writers replace the dictionary instead of changing it, so readers need no lock.

    def get(self, job_id: int) -> LedgerEntry | None:
        return self._jobs.get(job_id)

    def jobs(self) -> list[LedgerEntry]:
        """Return every job, also those that are being cleaned up."""
        return list(self._jobs.values())

    def running(self) -> list[LedgerEntry]:
        return [job for job in self._jobs.values() if job.active]

    def running_on(self, uuid: str) -> list[LedgerEntry]:
        return [job for job in self._jobs.values() for s in job.shares if s.uuid == uuid and job.active]

    def unallocated_mib(self, uuid: str) -> int:
        return unallocated_mib(self.running_on(uuid), uuid)

    def running_with(self, server: Server) -> list[LedgerEntry]:
        return [job for job in self._jobs.values() if server in job.servers and job.active]

    def servers_on(self, uuid: str) -> set[Server]:
        """The shared servers that have this GPU, whether or not a job of theirs does."""
        return {server for job in self.running() for server in job.servers if uuid in server.uuids}
