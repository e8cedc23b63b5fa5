"""Taking up changed settings on SIGHUP."""

from __future__ import annotations

import logging
import signal
import threading
from pathlib import Path

from slurm_fraction.core import config_file
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.node.hooks.requests import Requests
from slurm_fraction.node.publish.presence import Presence
from slurm_fraction.node.runtime.settings import Settings, needs_restart
from slurm_fraction.node.state.ledger import Ledger

log = logging.getLogger(__name__)

#: How long a fresh start waits for a moment at which no prolog or epilog is being answered. A hook whose
#: request is cut off asks again, but it does not try for ever.
_QUIET_TIMEOUT = 20.0


class Reloads:
    """Takes up one reload at a time. A SIGHUP that comes during one, or before `follow`, is not lost."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._asked = threading.Event()
        # A handler may interrupt code that holds the event's lock, so it leaves the event to a thread.
        signal.signal(signal.SIGHUP, lambda *_: threading.Thread(target=self._asked.set).start())
        self.first = config_file.load(path)

    def follow(self, settings: Settings, ledger: Ledger, requests: Requests, presence: Presence) -> None:
        """Return once the agent should start afresh. Faulty settings change nothing."""
        while self._asked.wait():
            self._asked.clear()
            try:
                if not self._take_up(settings):
                    # The next agent would hang on a stalled disk, and no watchdog would run.
                    ledger.flush()
                    wait_until(requests.is_quiet, _QUIET_TIMEOUT)
                    # The file may have changed again meanwhile.
                    if not self._take_up(settings):
                        log.info("starting afresh for the new settings")
                        return
            except FractionError as error:
                log.error("keeping the old settings: %s", describe(error))
            presence.renew()

    def _take_up(self, settings: Settings) -> bool:
        """Return False if the new settings need a fresh start."""
        new = config_file.load(self._path)
        if needs_restart(settings.config, new):
            raise FractionError("new paths need a restart, at a time when this node has no fraction")
        if not settings.take_up(new):
            return False
        log.info("reloaded the settings")
        return True
