"""What one run's `CUDA_LOG_FILE` has shown of refused GPU memory. Neither MPS nor a cap counts refusals.

The job's owner can write anything to the file, but cannot replace it, since root owns its directory.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from slurm_fraction.core.proc_files import read_proc
from slurm_fraction.nvidia import error_log

#: A longer log is emptied. Of what has come since the last look, only the last `_MOST_READ` bytes are read.
MOST_BYTES = 1 << 20
_MOST_READ = 2 * MOST_BYTES
#: A log that does not start with this has been emptied by its job.
_HEADER = b"slurm-fraction: the CUDA driver logs this run's failed calls here\n"
#: What etc/task_prolog writes into the log for a task that names a file of its own.
_OWN_LOG = b"has its own CUDA_LOG_FILE"

_reading = threading.Lock()


def create_log(path: Path) -> None:
    """Only the job's owner can enter the directory, so nobody else can write to it."""
    if not path.exists():
        path.write_bytes(_HEADER)
    path.chmod(0o666)


def _is_too_long(log: os.stat_result) -> bool:
    return max(log.st_size, log.st_blocks * 512) > MOST_BYTES


@dataclass
class Refusals:
    has_log: bool = False
    #: Whether the trial client's refusal showed in its log. None if jobs have kept the trial off the GPU.
    are_logged: bool | None = None
    #: Some process wrote to another log or to none, or a part of the log was lost unread.
    incomplete: bool = False
    seen: int = 0
    #: When the last was seen, in Unix time.
    last_at: float = 0
    read_bytes: int = 0

    @property
    def count(self) -> int | None:
        """None if there may have been refusals, and none was seen."""
        return self.seen if self.seen or (self.are_logged and not self.incomplete) else None

    def read(self, path: Path, now: float) -> None:
        """Count what is new in the log, and empty it if it is long."""
        try:
            with _reading, open(os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as file:
                self._read(file.fileno(), now)
        except OSError:
            self.incomplete = True

    def _read(self, file: int, now: float) -> None:
        is_too_long, is_locked = _is_too_long(os.fstat(file)), False
        if is_too_long:
            # libcuda takes this lock for each line, so none is lost between our read and our truncation.
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_locked = True
        found = os.fstat(file)
        start = max(self.read_bytes if self.read_bytes <= found.st_size else 0, found.st_size - _MOST_READ)
        text = os.pread(file, found.st_size - start, start)
        text = text[: text.rfind(b"\n") + 1]
        self.incomplete |= start != self.read_bytes or _OWN_LOG in text
        self.incomplete |= os.pread(file, len(_HEADER), 0) != _HEADER
        self.read_bytes = start + len(text)
        if refusals := error_log.count_refusals(text):
            self.seen, self.last_at = self.seen + refusals, min(now, found.st_mtime)
        if is_too_long:
            os.ftruncate(file, len(_HEADER))
            self.incomplete |= not is_locked
            self.read_bytes = len(_HEADER)

    def check_process(self, pid: int, log: Path, names: Collection[Path]) -> None:
        """Note whether a process on the GPU writes elsewhere. `names` are the log's, in containers too.

        A file system of the user's can hold this up.
        """
        variables = read_proc(pid, "environ")
        for name in names:
            if f"\0{error_log.VARIABLE}={name}\0" in f"\0{variables}":
                try:
                    if log.samefile(f"/proc/{pid}/root{name}"):
                        return
                except OSError:
                    break
        # A process that has ended meanwhile shows neither its variables nor its files.
        if os.path.exists(f"/proc/{pid}/exe"):
            self.incomplete = True
