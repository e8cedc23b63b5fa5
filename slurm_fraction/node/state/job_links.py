"""Letting a task find its own job in `run_dir`, while no other user can tell that the job exists.

Anyone who can enter a directory can try names in it, and read the access list of what they find. So a name
with a job's id stands only where other users cannot enter:

    jobs/JOB            for root, a link to the job's directory
    whole/JOB           for root, a whole-GPU job's claim
    users/UID/JOB       for the job's owner, the same link
    users/UID/JOB.runN  for the job's owner, a link to the claim of a requeued job's run N
    hidden/ALIAS        the job's directory. Its name is random, since /proc/net/unix shows sockets' paths
    private             the prolog's sign that the installed TaskProlog looks in `users`

A job's variables lead through `users`. That way is the same on each node, since MPI's launchers copy it.
"""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path

from slurm_fraction.node.state.gate import gate

#: The mode of a directory in which a user can reach a name that they know, and list nothing.
UNLISTED = 0o711
_CLOSED = 0o700

#: Where a container gets the agent's directory. With --writable, Apptainer cannot create a mount point,
#: and no image has one for us. Every container has the kernel's /sys, and no job needs the crash logs here.
_MOUNT_POINT = Path("/sys/fs/pstore")

#: A user's directory must not be removed for being empty just as it gets a link.
_lock = threading.Lock()


def prepare(run_dir: Path) -> None:
    """Make the directories, and close those with job ids as soon as no task needs to enter them."""
    for name in ("jobs", "whole", "users", "hidden"):
        (run_dir / name).mkdir(mode=UNLISTED, parents=True, exist_ok=True)
    # Version 0.1.0 kept the directories themselves in `jobs`, and its TaskProlog looks only there.
    with _lock, os.scandir(run_dir / "jobs") as entries:
        is_private = (run_dir / "private").exists() and all(entry.is_symlink() for entry in entries)
        for name in ("jobs", "whole"):
            (run_dir / name).chmod(_CLOSED if is_private else UNLISTED)


def link_of(run_dir: Path, uid: int, name: str) -> Path:
    return run_dir / "users" / str(uid) / name


def in_container(path: Path, run_dir: Path) -> Path:
    """Return a path as Apptainer's containers see it."""
    is_moved = _MOUNT_POINT.is_dir() and path.is_relative_to(run_dir)
    return _MOUNT_POINT / path.relative_to(run_dir) if is_moved else path


def add(run_dir: Path, uid: int, name: str, target: Path) -> None:
    """Give the user a link. It is relative, so that it also works in a container."""
    link = link_of(run_dir, uid, name)
    relative = os.path.relpath(target, link.parent)
    with _lock:
        gate(link.parent, [uid])
        if link.is_symlink() and os.readlink(link) != relative:
            link.unlink()
        with contextlib.suppress(FileExistsError):
            link.symlink_to(relative)


def tidy(run_dir: Path) -> None:
    """Remove the users' links to jobs that have left, and the directories of users without a job."""
    with _lock:
        for directory in (run_dir / "users").glob("*"):
            # This fails for a directory that is still in use.
            with contextlib.suppress(OSError):
                for link in directory.iterdir():
                    job, is_claim, _ = link.name.partition(".")
                    if not os.path.lexists(run_dir / ("whole" if is_claim else "jobs") / job):
                        link.unlink()
                directory.rmdir()
