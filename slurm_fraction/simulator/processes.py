"""Which node, job, cgroup and GPUs a process belongs to.

A process carries a mark: the soft value of RLIMIT_LOCKS, which Linux ignores and Slurm does not propagate.
Like a cgroup it is inherited, survives `env -i` and double forks, and can be read from outside.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import resource
import subprocess
from dataclasses import dataclass
from pathlib import Path

from slurm_fraction.simulator.cgroups import Cgroup
from slurm_fraction.simulator.hardware import Gpu

_RLIMIT_LOCKS = 10
_MARK = re.compile(rb"Max file locks +(\d+)")


@dataclass(eq=False)
class Membership:
    node: str
    job: int | None
    #: None where the host's real cgroups are in use.
    cgroup: Cgroup | None
    #: What the device cgroup lets it open. None is everything.
    gpus: list[Gpu] | None


def proc_text(pid: int, name: str) -> str:
    """A file of `/proc/PID`, or nothing if the process has gone."""
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes())
    except OSError:
        return ""


def state_and_parent(pid: int) -> tuple[str, int]:
    words = proc_text(pid, "stat").rpartition(") ")[2].split()
    return (words[0], int(words[1])) if words else ("X", 0)


def command_line(pid: int) -> str:
    return proc_text(pid, "cmdline").replace("\0", " ").strip()


class Memberships:
    def __init__(self, seed: int) -> None:
        self._marks = itertools.count((seed % (1 << 30) + 1) << 30)
        self._memberships: dict[int, Membership] = {}
        #: Processes, as (pid, inode), known to be unmarked. Only `mark` can change that.
        self._unmarked: set[tuple[int, int]] = set()
        self._marked: set[int] = set()
        #: The cgroups that any process was ever put in. No other is worth a search through /proc.
        self._entered: set[Cgroup | None] = set()

    def mark(self, pid: int, membership: Membership) -> int:
        """Return the mark that this process is about to take."""
        mark = next(self._marks)
        self._memberships[mark] = membership
        self._marked.add(pid)
        self._entered.add(membership.cgroup)
        return mark

    def move(self, pid: int, membership: Membership) -> None:
        """Mark another process. Raises OSError if it has gone or may not be changed."""
        mark = self.mark(pid, membership)
        try:
            resource.prlimit(pid, _RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))
        except PermissionError:
            if os.geteuid():
                raise
            # Containers often withhold CAP_SYS_RESOURCE from root, but any user may do it for their own.
            owner = os.stat(f"/proc/{pid}")
            argv = ["prlimit", f"--pid={pid}", f"--locks={mark}:"]
            if subprocess.run(argv, user=owner.st_uid, group=owner.st_gid, capture_output=True).returncode:
                raise

    def of(self, pid: int) -> Membership | None:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/limits", "rb", buffering=0) as limits:
            mark = _MARK.search(limits.read(4096))
            return self._memberships.get(int(mark[1])) if mark else None
        return None

    def everyone(self) -> dict[int, Membership]:
        """Every living process that has a membership."""
        with os.scandir("/proc") as entries:
            present = {(int(entry.name), entry.inode()) for entry in entries if entry.name.isdigit()}
        self._marked &= {pid for pid, _ in present}
        self._unmarked &= present
        found = {}
        for key in present:
            pid = key[0]
            if key in self._unmarked and pid not in self._marked:
                continue
            membership = self.of(pid)
            if membership is None:
                self._unmarked.add(key)
            elif state_and_parent(pid)[0] not in "ZX":
                found[pid] = membership
        return found

    def members(self, group: Cgroup, nested: bool = False) -> list[int]:
        groups = set(group.downward()) if nested else {group}
        if self._entered.isdisjoint(groups):
            return []
        return sorted(pid for pid, membership in self.everyone().items() if membership.cgroup in groups)
