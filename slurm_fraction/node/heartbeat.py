"""Letting `check` on any host see that this agent runs, and with which settings."""

from __future__ import annotations

import contextlib
import threading
import time

from slurm_fraction import __version__
from slurm_fraction.core.errors import FractionError
from slurm_fraction.node import reload
from slurm_fraction.node.context import Node
from slurm_fraction.slurm import beats

_RETRY_PAUSE = 5.0


class Heartbeat(threading.Thread):
    def __init__(self, node: Node) -> None:
        super().__init__(name="heartbeat", daemon=True)
        self._node, self._ending = node, False
        #: Set to have the next beat at once.
        self.due = threading.Event()

    def run(self) -> None:
        while self._node.config.node_heartbeat:
            self.due.clear()
            ending, pause = self._ending, _RETRY_PAUSE
            beat = beats.Beat(__version__, reload.digest(self._node.config), int(time.time()))
            with contextlib.suppress(FractionError):
                beats.publish(self._node.client, self._node.name, None if ending else beat)
                pause = beats.INTERVAL
            if ending:
                return
            self.due.wait(pause)

    def end(self) -> None:
        """Take the beat out of Slurm, unless slurmctld is slow to answer."""
        self._ending = True
        self.due.set()
        self.join(2)
