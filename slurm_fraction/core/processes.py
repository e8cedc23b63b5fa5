"""Processes as the kernel describes them. A pid can be reused, so a process is a pid and a start time."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import time
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field

from slurm_fraction.core.proc_files import read_proc, real_uid

#: A user can make a chain of processes as long as the kernel has pids.
_MOST_ANCESTORS = 256
#: Python lacks this constant if it was built for an old glibc, as conda's is.
_CLOCK_BOOTTIME = 7


def boot_time() -> float:
    """When the host booted, in Unix time."""
    return time.time() - time.clock_gettime(_CLOCK_BOOTTIME)


@dataclass(frozen=True)
class Process:
    pid: int
    #: Clock ticks after boot.
    started: int
    parent: int = field(compare=False)
    session: int = field(compare=False)
    #: The process chooses its name, so the name alone proves nothing.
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
    def all(cls, wanted: Callable[[int], bool] = lambda pid: True) -> Iterator[Process]:
        """Every process whose pid is `wanted`. That is asked before any file is read that could block."""
        for entry in os.listdir("/proc"):
            if entry.isdigit() and wanted(int(entry)) and (process := cls.find(int(entry))):
                yield process

    @classmethod
    def named(cls, name: str) -> Iterator[Process]:
        return cls.all(lambda pid: read_proc(pid, "comm") == f"{name}\n")

    @classmethod
    def in_sessions(cls, sessions: Container[int]) -> Iterator[Process]:
        def is_member(pid: int) -> bool:
            with contextlib.suppress(OSError):
                return os.getsid(pid) in sessions
            return False

        return cls.all(is_member)

    def alive(self) -> bool:
        return self.find(self.pid) == self

    def start_time(self) -> float:
        """When the process started, in Unix time."""
        return boot_time() + self.started / os.sysconf("SC_CLK_TCK")

    def real_uid(self) -> int | None:
        return real_uid(self.pid)

    def lineage(self) -> Iterator[Process]:
        """This process, its parent, and so on, as far as `_MOST_ANCESTORS`."""
        link = self
        yield link
        for _ in range(_MOST_ANCESTORS):
            parent = self.find(link.parent)
            if not parent or parent.started > link.started:
                return
            link = parent
            yield link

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
