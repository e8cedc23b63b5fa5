"""Telling systemd that the agent is ready, and for as long as that holds, that it does not hang."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
from collections.abc import Iterator

from slurm_fraction.node.runtime.clock import Clock

log = logging.getLogger(__name__)


def tell_systemd(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)


class Liveness:
    """One thread can hang while the others go on, so work that jobs depend on registers here."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._deadlines: dict[object, tuple[float, str]] = {}

    @contextlib.contextmanager
    def expecting_within(self, seconds: float, work: str) -> Iterator[None]:
        key = object()
        self._deadlines[key] = self._clock.monotonic() + seconds, work
        try:
            yield
        finally:
            del self._deadlines[key]

    def confirm(self) -> None:
        """systemd restarts the agent once this has said nothing for the unit's `WatchdogSec`."""
        overdue = [
            work for deadline, work in self._deadlines.copy().values() if self._clock.monotonic() > deadline
        ]
        if overdue:
            log.error("the agent hangs in %s, and needs a restart", overdue[0])
        else:
            tell_systemd("WATCHDOG=1")
