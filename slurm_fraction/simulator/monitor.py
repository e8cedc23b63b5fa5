"""The simulator's one lock, and the processes that call on it or wait for it."""

from __future__ import annotations

import select
import socket
import struct
import threading
from collections.abc import Callable
from os import geteuid


class Peer:
    """The process at the other end of one line."""

    def __init__(self, line: socket.socket) -> None:
        self.line = line
        credentials = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.pid, self.uid, _ = (int(number) for number in struct.unpack("iII", credentials))
        self.env: dict[str, str] = {}

    @property
    def privileged(self) -> bool:
        """Whoever runs the simulator is root on its nodes."""
        return self.uid in (0, geteuid())

    @property
    def gone(self) -> bool:
        poll = select.poll()
        poll.register(self.line, select.POLLRDHUP)
        return bool(poll.poll(0))


class Monitor:
    def __init__(self) -> None:
        #: Held by whoever reads or changes any simulated state.
        self.changed = threading.Condition()
        self.waiting: set[Peer] = set()
        self._handlers: dict[int, Callable[[], None]] = {}
        self._lines = select.poll()

    def on_hangup(self, peer: Peer, handler: Callable[[], None]) -> None:
        self._handlers[peer.line.fileno()] = handler
        self._lines.register(peer.line, select.POLLRDHUP)

    def hung_up(self, descriptor: int) -> None:
        handler = self._handlers.pop(descriptor, None)
        if handler:
            self._lines.unregister(descriptor)
            handler()
            self.changed.notify_all()

    def reap(self) -> None:
        """Notice every death now, so that no request meets a dead process's memory."""
        for descriptor, _ in self._lines.poll(0):
            self.hung_up(descriptor)

    def wait(self, peer: Peer, condition: Callable[[], object]) -> None:
        """Keep a caller waiting, for ever if need be, while the others are served."""
        while not condition():
            self.waiting.add(peer)
            self.changed.wait(0.1)
            self.waiting.discard(peer)
            if peer.gone:
                raise ConnectionResetError("the caller hung up")
            self.reap()
