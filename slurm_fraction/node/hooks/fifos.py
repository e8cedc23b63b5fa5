"""The way from the prolog and the epilog to the agent. A shell can take it without starting Python.

A hook makes a FIFO in a directory that only root can enter, so no user can hold it up, and opens it for
reading. The FIFO's name is the request: `UNIQUE:admit|release:JOB:UID:GPUS:NODE`. The agent removes the name
and writes `working` at once, and `done` if it succeeds. The clients are etc/ask_agent and node/hook.py.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from slurm_fraction.core.errors import describe, is_bug
from slurm_fraction.node.runtime import inotify

log = logging.getLogger(__name__)

#: Without inotify. It is well below the half second for which etc/ask_agent waits.
_POLL_INTERVAL = 0.05


class HookRequest(NamedTuple):
    job_id: int
    uid: int
    #: The hook's SLURM_JOB_GPUS and SLURMD_NODENAME.
    gpus: str
    node: str


class FifoServer:
    def __init__(self, directory: Path, handlers: Mapping[str, Callable[[HookRequest], object]]) -> None:
        self._directory, self._handlers = directory, handlers

    def start(self) -> None:
        self._directory.mkdir(mode=0o700, exist_ok=True)
        threading.Thread(target=self._accept, name="fifos", daemon=True).start()

    def _names(self) -> Iterator[str]:
        """Yield the name of each FIFO that a hook may be waiting on, perhaps more than once."""
        try:
            events = inotify.Inotify()
            events.watch(self._directory, inotify.OPEN)
            # These hooks asked while the agent was starting.
            yield from self._listed()
            while True:
                # An event without a name is of the directory itself.
                yield from (name for _, name in events.read() if name)
        except OSError as error:
            log.warning("polling for the hooks' requests, since inotify fails: %s", error.strerror)
        while True:
            yield from self._listed()
            time.sleep(_POLL_INTERVAL)

    def _listed(self) -> list[str]:
        with contextlib.suppress(OSError):
            return os.listdir(self._directory)
        return []

    def _accept(self) -> None:
        for name in self._names():
            try:
                reply = os.open(self._directory / name, os.O_WRONLY | os.O_NONBLOCK)
            except OSError as error:
                # With these errors the hook is not waiting, or its request has been taken already.
                if error.errno not in (errno.ENOENT, errno.ENXIO):
                    log.error("cannot take the request %r: %s", name, error)
                continue
            try:
                (self._directory / name).unlink(missing_ok=True)
                threading.Thread(target=self._serve, args=(name, reply), name="request", daemon=True).start()
            except (OSError, RuntimeError) as error:
                log.error("cannot take the request %r: %s", name, error)
                os.close(reply)

    def _serve(self, name: str, reply: int) -> None:
        try:
            # This fails if the hook has given up meanwhile, and its request is then dropped.
            os.write(reply, b"working\n")
            _, operation, job, uid, gpus, node = name.split(":", 5)
            self._handlers[operation](HookRequest(int(job), int(uid), gpus, node))
            os.write(reply, b"done\n")
        except Exception as error:
            log.error("cannot answer %r: %s", name, describe(error), exc_info=is_bug(error))
        finally:
            os.close(reply)
