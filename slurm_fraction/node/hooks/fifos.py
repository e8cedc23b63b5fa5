"""The hooks' quick way to the agent, which a shell can take without starting Python. See etc/ask_agent.

A hook makes a FIFO whose name is its request, in a directory that only root can enter, and opens it.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.node.runtime import inotify

log = logging.getLogger(__name__)


class FifoServer:
    def __init__(self, directory: Path, handlers: Mapping[str, Callable[[dict[str, Any]], object]]) -> None:
        self._directory, self._handlers = directory, handlers

    def start(self) -> None:
        self._directory.mkdir(mode=0o700, exist_ok=True)
        try:
            events = inotify.Inotify()
            events.watch(self._directory, inotify.OPEN)
        except OSError as error:
            log.warning("the hooks must start Python, since inotify fails: %s", error.strerror)
        else:
            threading.Thread(target=self._accept, args=(events,), name="fifos", daemon=True).start()

    def _accept(self, events: inotify.Inotify) -> None:
        while True:
            for _, name in events.read():
                # This fails if the hook has given up on us, or if we have the request already.
                with contextlib.suppress(OSError, RuntimeError):
                    reply = os.open(self._directory / name, os.O_WRONLY | os.O_NONBLOCK)
                    (self._directory / name).unlink(missing_ok=True)
                    threading.Thread(
                        target=self._serve, args=(name, reply), name="request", daemon=True
                    ).start()

    def _serve(self, name: str, reply: int) -> None:
        try:
            os.write(reply, b"working\n")
            _, operation, job, uid, gpus, node = name.split(":", 5)
            self._handlers[operation]({"job": int(job), "uid": int(uid), "gpus": gpus, "node": node})
            os.write(reply, b"done\n")
        except Exception as error:
            is_bug = not isinstance(error, (FractionError, OSError))
            log.error("cannot answer %r: %s", name, describe(error), exc_info=is_bug)
        finally:
            os.close(reply)
