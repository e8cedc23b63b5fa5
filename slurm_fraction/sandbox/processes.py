"""Finding the processes of one sandbox, and ending those alone.

A process belongs to a sandbox if it has that sandbox's preloaded library mapped, or descends from one
that has. Unlike a pid file, that proof cannot go stale, and it needs no live supervisor.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from slurm_fraction.errors import FractionError


@dataclass(frozen=True)
class Process:
    pid: int
    #: In clock ticks since boot. It tells a process from a later one with the same pid.
    started: int
    parent: int = field(compare=False)
    name: str = field(compare=False)

    @classmethod
    def find(cls, pid: int) -> Process | None:
        """Return the live process with this pid. A zombie is not one, unless its threads run on."""
        try:
            head, _, tail = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")
        except OSError:
            return None
        fields = tail.split()
        if not fields or (fields[0] in "ZX" and int(fields[17]) <= 1):
            return None
        return cls(pid, int(fields[19]), int(fields[1]), head.partition("(")[2])

    @property
    def alive(self) -> bool:
        return Process.find(self.pid) == self

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self.alive:
                os.kill(self.pid, number)

    def has_mapped(self, library: Path) -> bool:
        try:
            maps = Path(f"/proc/{self.pid}/maps").read_bytes()
        except OSError:
            return False
        name = b" " + os.fsencode(library)
        return name + b"\n" in maps or name + b" (deleted)\n" in maps


def _lineage(pid: int, table: dict[int, Process]) -> Iterator[int]:
    # The bound ends a loop, which a pid reused during the scan could make.
    for _ in table:
        if pid not in table:
            return
        yield pid
        pid = table[pid].parent


def members(preload: Path) -> list[Process]:
    """Return the sandbox's processes, less the caller and its ancestors."""
    found = (Process.find(int(name)) for name in os.listdir("/proc") if name.isdigit())
    table = {process.pid: process for process in found if process}
    spared = set(_lineage(os.getpid(), table))
    marked = {pid for pid, process in table.items() if process.has_mapped(preload)}
    marked -= spared - {os.getpid()}
    return [table[pid] for pid in table.keys() - spared if marked.intersection(_lineage(pid, table))]


def kill_members(preload: Path, but: Collection[int] = (), timeout: float = 60) -> None:
    """Kill the sandbox's processes, and whatever they fork meanwhile, and wait until they are gone."""
    deadline = time.monotonic() + timeout
    left: set[Process] = set()
    while True:
        # A dying process loses its mappings first, so one that was seen once stays on the list.
        left = {process for process in left if process.alive}
        left.update(process for process in members(preload) if process.pid not in but)
        if not left:
            return
        if time.monotonic() > deadline:
            names = ", ".join(f"{process.name} ({process.pid})" for process in left)
            raise FractionError(f"cannot end these processes of the sandbox: {names}")
        for process in left:
            process.send(signal.SIGKILL)
        time.sleep(0.02)
