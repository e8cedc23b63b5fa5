"""Reading the files of `/proc/PID`, on some of which a process can make its reader wait for ever.

`cmdline` and `environ` need the process's memory, and `stat` waits while it is in `exec`. A file system of
the user's own, such as one on FUSE, can hold up either.
"""

from __future__ import annotations

import itertools
import os
import threading

#: The kernel answers these from its own tables.
_NEVER_WAIT = ("status", "comm", "cgroup")
#: A buffer for the most that is read would be cut down after each read, and leave holes in the agent's heap.
_CHUNK_BYTES, _MOST_CHUNKS = 1 << 12, 1 << 8
#: The wait is counted in short turns, so that a time in which our own process was stopped uses up only one.
_TURN, _TURNS = 0.05, 40

#: The reads that have timed out and are still blocked. The key is the pid and the file, and the value is the
#: process's user.
_stuck: dict[tuple[int, str], int] = {}


def _read(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            chunks = iter(lambda: file.read(_CHUNK_BYTES), b"")
            return b"".join(itertools.islice(chunks, _MOST_CHUNKS)).decode(errors="replace")
    except OSError:
        return ""


def real_uid(pid: int) -> int | None:
    uids = _read(pid, "status").partition("\nUid:")[2].split(None, 1)
    return int(uids[0]) if uids else None


def read_proc(pid: int, name: str) -> str:
    """Return the start of a file of `/proc/PID`, or nothing if the process is gone or holds the read up."""
    if name in _NEVER_WAIT:
        return _read(pid, name)
    uid = real_uid(pid)
    if uid == os.getuid():
        return _read(pid, name)
    if uid is None or (pid, name) in _stuck:
        return ""
    return _read_on_a_thread(pid, name, uid)


def _read_on_a_thread(pid: int, name: str, uid: int) -> str:
    texts = []

    def read() -> None:
        texts.append(_read(pid, name))
        _stuck.pop((pid, name), None)

    reader = threading.Thread(target=read, name=f"read /proc/{pid}/{name}", daemon=True)
    reader.start()
    # Once one of a user's processes has blocked a read, the others get a single turn, so the waits cannot add
    # up.
    for _ in range(1 if uid in _stuck.copy().values() else _TURNS):
        reader.join(_TURN)
    if not texts:
        _stuck[pid, name] = uid
    # The read may have ended just before the mark was made.
    if texts:
        _stuck.pop((pid, name), None)
    return "".join(texts)
