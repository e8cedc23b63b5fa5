"""The agent's socket, which is open to every user.

The prolog and the epilog use FIFOs instead, so that no flood of connections can hold them up.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import socket
import struct
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from slurm_fraction.core.errors import FractionError, describe, is_bug

log = logging.getLogger(__name__)

_LONGEST_MESSAGE = 1024
_MESSAGE_TIMEOUT = 2.0
_CONNECTIONS_PER_USER = 4


class Caller(NamedTuple):
    """The process at the other end of a connection, as the kernel reports it."""

    pid: int
    uid: int


Handler = Callable[[dict[str, Any], Caller], dict[str, Any]]


def is_privileged(uid: int) -> bool:
    return uid in (0, os.getuid())


def _read_message(link: socket.socket) -> dict[str, Any]:
    # One deadline for the whole line, or a byte a second would hold the connection for ever.
    deadline = time.monotonic() + _MESSAGE_TIMEOUT
    line = b""
    while b"\n" not in line:
        link.settimeout(max(0.001, deadline - time.monotonic()))
        chunk = link.recv(_LONGEST_MESSAGE + 1)
        if not chunk:
            raise ConnectionResetError
        line += chunk
        if len(line) > _LONGEST_MESSAGE:
            raise FractionError(f"a message is at most {_LONGEST_MESSAGE} bytes")
    link.settimeout(_MESSAGE_TIMEOUT)
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(message := json.loads(line), dict):
            return message
    raise FractionError("a message is one JSON object on one line")


class SocketServer:
    """Answers one JSON line with another. Only root can use the handlers in `for_root`."""

    def __init__(self, path: Path, handlers: Mapping[str, Handler], for_root: Mapping[str, Handler]) -> None:
        self._handlers, self._for_root = handlers, for_root
        self._open: Counter[int] = Counter()
        self._lock = threading.Lock()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        path.unlink(missing_ok=True)
        self._socket.bind(str(path))
        path.chmod(0o666)
        self._socket.listen(1024)

    def start(self) -> None:
        threading.Thread(target=self._accept, name="accept", daemon=True).start()

    def _accept(self) -> None:
        while True:
            try:
                self._dispatch(self._socket.accept()[0])
            except (OSError, RuntimeError) as error:
                log.error("cannot take a connection: %s", error)
                time.sleep(0.1)

    def _dispatch(self, link: socket.socket) -> None:
        pid, uid, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if not is_privileged(uid):
            # This pause leaves the interpreter to the watchdog and the hooks, however fast users connect.
            time.sleep(0.002)
            if self._open[uid] >= _CONNECTIONS_PER_USER:
                link.close()
                return
        with self._lock:
            threading.Thread(
                target=self._serve, args=(link, Caller(pid, uid)), name="request", daemon=True
            ).start()
            self._open[uid] += 1

    def _serve(self, link: socket.socket, caller: Caller) -> None:
        try:
            with link, contextlib.suppress(OSError):
                link.sendall(json.dumps(self._answer(link, caller)).encode() + b"\n")
        finally:
            with self._lock:
                self._open -= Counter([caller.uid])

    def _answer(self, link: socket.socket, caller: Caller) -> dict[str, Any]:
        try:
            message = _read_message(link)
        except FractionError as error:
            return {"ok": False, "error": str(error)}
        handlers = {**self._handlers, **self._for_root} if is_privileged(caller.uid) else self._handlers
        handler = handlers.get(str(message.get("op")))
        if not handler:
            return {"ok": False, "error": f"op must be one of {', '.join(self._handlers)}"}
        try:
            return {"ok": True, **handler(message, caller)}
        except Exception as error:
            # Users could otherwise fill the log, and journald would then drop the lines that matter.
            if is_bug(error) or is_privileged(caller.uid):
                log.error("cannot answer %r: %s", message["op"], describe(error), exc_info=is_bug(error))
            return {"ok": False, "error": describe(error)}
