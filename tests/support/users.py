"""Two ordinary users for tests that run as root, without a change to the host."""

from __future__ import annotations

import atexit
import ctypes
import functools
import grp
import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path

_CLONE_NEWNS = 0x20000
_NAMES = ("sf_alice", "sf_bob")


@functools.cache
def ordinary_users() -> tuple[str, ...]:
    """Return two users when run as root, and otherwise only the caller.

    The two exist in a mount namespace of this process alone, so call this before starting a sandbox.
    Where the kernel refuses one, two of the host's system accounts stand in. They have no login shell.
    """
    if os.geteuid():
        return (pwd.getpwuid(os.geteuid()).pw_name,)
    known = {user.pw_name for user in pwd.getpwall()}
    if known.issuperset(_NAMES) or _add_privately():
        return _NAMES
    return tuple(name for name in ("nobody", "daemon", "bin") if name in known)[:2]


def _add_privately() -> bool:
    if ctypes.CDLL(None).unshare(_CLONE_NEWNS) or not _mount("--make-rslave", "/"):
        return False
    top = Path(tempfile.mkdtemp(prefix="sf-users-", dir="/tmp"))
    atexit.register(shutil.rmtree, top, ignore_errors=True)
    top.chmod(0o755)
    taken = {user.pw_uid for user in pwd.getpwall()} | {group.gr_gid for group in grp.getgrall()}
    tables = {name: Path("/etc", name).read_text().splitlines() for name in ("group", "passwd")}
    for name, uid in zip(_NAMES, (uid for uid in range(4101, 60000) if uid not in taken)):
        (top / name).mkdir()
        os.chown(top / name, uid, uid)
        # With `*` for a password, PAM looks for no entry in /etc/shadow.
        tables["passwd"].append(f"{name}:*:{uid}:{uid}::{top / name}:/bin/bash")
        tables["group"].append(f"{name}:*:{uid}:")
    for name, lines in tables.items():
        (top / name).write_text("\n".join([*lines, ""]))
        (top / name).chmod(0o644)
    return all(_mount("--bind", str(top / name), f"/etc/{name}") for name in tables)


def _mount(*args: str) -> bool:
    return subprocess.run(["mount", "--no-mtab", *args], capture_output=True, check=False).returncode == 0
