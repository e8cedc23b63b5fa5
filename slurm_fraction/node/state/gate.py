"""Directories that root owns and only named users can enter.

Giving a directory to its user would let them swap what is in it under root's hands. An access list
lets them in and lets them change nothing.
"""

from __future__ import annotations

import errno
import os
import struct
from collections.abc import Iterable
from pathlib import Path

from slurm_fraction.core.errors import FractionError

# The kernel's format for system.posix_acl_access: a version, then tag, permissions and id for each entry.
_OWNER, _USER, _GROUP, _MASK, _OTHER = 0x01, 0x02, 0x04, 0x10, 0x20
_NO_ID = 0xFFFFFFFF
_ENTER = 0o5


def _access_list(uids: list[int]) -> bytes:
    entries = [
        (_OWNER, 0o7, _NO_ID),
        *((_USER, _ENTER, uid) for uid in uids),
        (_GROUP, 0, _NO_ID),
        (_MASK, _ENTER, _NO_ID),
        (_OTHER, 0, _NO_ID),
    ]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)


def gate(directory: Path, uids: Iterable[int]) -> None:
    """Create the directory if need be, and let exactly these users in."""
    guests = sorted(set(uids) - {os.getuid()})
    directory.mkdir(mode=0o700, exist_ok=True)
    handle = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.fstat(handle).st_uid != os.getuid():
            raise FractionError(f"{directory} belongs to another user; remove it")
        os.setxattr(handle, "system.posix_acl_access", _access_list(guests))
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        if guests:
            raise FractionError(f"{directory} has no POSIX ACLs; put paths.run_dir on a tmpfs") from None
        os.fchmod(handle, 0o700)
    finally:
        os.close(handle)
