"""Finding the processes of one sandbox, and ending those alone.

A process belongs to a sandbox if it has that sandbox's preloaded library mapped, or descends from one
that has. Unlike a pid file, that proof cannot go stale, and it needs no live supervisor.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection
from pathlib import Path

from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.proc_files import read_proc
from slurm_fraction.core.processes import Process
from slurm_fraction.core.waiting import wait_until

_KILL_SECONDS = 60


def own_lineage() -> list[Process]:
    """This process, then its ancestors."""
    process = Process.find(os.getpid())
    return list(process.lineage()) if process else []


def members(preload: Path) -> set[Process]:
    """Return the sandbox's processes, less the caller and its ancestors."""
    everyone = list(Process.all())
    caller, *ancestors = own_lineage()
    mapped = f"/{preload.name}"
    found = set()
    for process in set(everyone) - set(ancestors):
        if mapped in read_proc(process.pid, "maps"):
            found.add(process)
    pids = {process.pid for process in found}
    while children := {process for process in everyone if process.parent in pids} - found:
        found |= children
        pids = {process.pid for process in children}
    return found - {caller}


def kill_members(preload: Path, but: Collection[int] = ()) -> None:
    """Kill the sandbox's processes, and whatever they fork meanwhile, and wait until they are gone."""
    deadline = time.monotonic() + _KILL_SECONDS
    while found := [process for process in members(preload) if process.pid not in but]:
        for process in found:
            with contextlib.suppress(PermissionError):
                process.kill()
        # A dying process loses its mappings first, so the next search would miss it.
        wait_until(lambda: not any(map(Process.alive, found)), deadline - time.monotonic())
        if time.monotonic() > deadline:
            names = ", ".join(f"{process.name} ({process.pid})" for process in found if process.alive())
            raise FractionError(f"cannot end these processes of the sandbox: {names}")
