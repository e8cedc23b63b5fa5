"""Processes as the kernel describes them. A pid can be reused, so a process is a pid and a start time."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

#: Python lacks this constant if it was built for an old glibc, as conda's is.
_CLOCK_BOOTTIME = 7


def boot_time() -> float:
    """In Unix time."""
    return time.time() - time.clock_gettime(_CLOCK_BOOTTIME)


def read_proc(pid: int, name: str) -> str:
    """Return a file of `/proc/PID`, or nothing if the process is gone."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


@dataclass(frozen=True)
class Process:
    pid: int
    #: Clock ticks after boot.
    started: int
    parent: int = field(compare=False)
    session: int = field(compare=False)
    #: Chosen by the process, so no proof of anything by itself.
    name: str = field(compare=False)

    @classmethod
    def from_stat(cls, stat: str) -> Process | None:
        """Read a `/proc/PID/stat` line. None for one that is cut short, and for a process that has ended."""
        head, _, tail = stat.rpartition(") ")
        pid, _, name = head.partition(" (")
        fields = tail.split(" ", 20)
        if len(fields) < 21 or not pid.isdigit():
            return None
        # A process whose first thread has exited shows as a zombie while its other threads run on.
        if fields[0] in "ZX" and fields[17] in ("0", "1"):
            return None
        return cls(int(pid), int(fields[19]), int(fields[1]), int(fields[3]), name)

    @classmethod
    def find(cls, pid: int) -> Process | None:
        return cls.from_stat(read_proc(pid, "stat"))

    @classmethod
    def all(cls) -> Iterator[Process]:
        for entry in os.listdir("/proc"):
            if entry.isdigit() and (process := cls.find(int(entry))):
                yield process

    def alive(self) -> bool:
        return self.find(self.pid) == self

    def start_time(self) -> float:
        """In Unix time."""
        return boot_time() + self.started / os.sysconf("SC_CLK_TCK")

    def real_uid(self) -> int | None:
        uids = read_proc(self.pid, "status").partition("\nUid:")[2].split(None, 1)
        return int(uids[0]) if uids else None

    def lineage(self) -> Iterator[Process]:
        """This process, its parent, and so on."""
        link: Process | None = self
        while link:
            yield link
            parent = self.find(link.parent)
            link = parent if parent and parent.started <= link.started else None

    def kill(self) -> None:
        """Send SIGKILL to this very process, never to a successor with its pid."""
        with contextlib.suppress(ProcessLookupError):
            try:
                handle = os.pidfd_open(self.pid)
            except (AttributeError, OSError) as error:
                if getattr(error, "errno", None) == errno.ESRCH:
                    return
                # Before Linux 5.3 the check and the signal cannot be made one step.
                if self.alive():
                    os.kill(self.pid, signal.SIGKILL)
                return
            try:
                if self.alive():
                    signal.pidfd_send_signal(handle, signal.SIGKILL)
            finally:
                os.close(handle)


class PidCounter(NamedTuple):
    """Where the kernel is in handing out pids, which it does in rising order, round and round."""

    last_pid: int
    forks: int

    @classmethod
    def now(cls) -> PidCounter:
        forks = Path("/proc/stat").read_text().partition("\nprocesses ")[2].split()[0]
        return cls(int(Path("/proc/loadavg").read_text().split()[-1]), int(forks))

    def issued_since(self, pids: Iterable[int]) -> set[int]:
        """Those of `pids` that a new process may have been given since this reading."""
        now, count = self.now(), int(Path("/proc/sys/kernel/pid_max").read_text())
        moved = (now.last_pid - self.last_pid) % count if 0 <= now.forks - self.forks < count // 2 else count
        return {pid for pid in pids if (pid - self.last_pid) % count <= moved}
