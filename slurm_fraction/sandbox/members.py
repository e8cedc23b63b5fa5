"""Finding the processes of one sandbox, and ending those alone.

A process belongs to a sandbox if it has that sandbox's preloaded library mapped, or descends from one
that has. Unlike a pid file, that proof cannot go stale, and it needs no live supervisor.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.processes import Process, read_proc
from slurm_fraction.core.waiting import wait_until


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
    seen: set[Process] = set()

    def all_gone() -> bool:
        # A dying process loses its mappings first, so one that was seen once stays on the list.
        seen.update(process for process in members(preload) if process.pid not in but)
        left = [process for process in seen if process.alive()]
        for process in left:
            with contextlib.suppress(PermissionError):
                process.kill()
        return not left

    if not wait_until(all_gone, 60):
        names = ", ".join(f"{process.name} ({process.pid})" for process in seen if process.alive())
        raise FractionError(f"cannot end these processes of the sandbox: {names}")
