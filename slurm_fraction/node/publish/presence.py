"""Letting `check` on any host see whether this agent runs, and with which version and settings.

The agent reads its node's entry when it starts, reloads or stops, and writes only if the note there is wrong.
The entry is the only way from a node to the controller that needs no port, key or free CPU.
"""

from __future__ import annotations

import logging
import threading
from dataclasses import replace
from pathlib import Path

from slurm_fraction import __version__
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.processes import boot_time
from slurm_fraction.node.runtime.background import retry_pause
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.runtime.settings import Settings, digest
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.nodes import agent_note, node_entry

log = logging.getLogger(__name__)

#: A file in `run_dir` that exists while Slurm may show the agent as running.
_ANNOUNCED = "announced"
#: The next agent waits for this, and meanwhile no watchdog runs.
_STOP_TIMEOUT = 2.0


def announce_stop(slurm: SlurmClient, node: str, run_dir: Path) -> None:
    """systemd runs this after a crash too. An agent that fails at each start costs slurmctld nothing."""
    if not (run_dir / _ANNOUNCED).exists():
        return
    try:
        entry = node_entry.read(slurm, node, _STOP_TIMEOUT)
        if entry.has_shards:
            wanted = replace(entry, extra=agent_note.with_note(entry.extra, agent_note.STOPPED))
        else:
            entry = node_entry.with_whole_weight(slurm, entry)
            wanted = agent_note.as_the_site_set_it(entry)
        node_entry.update(slurm, entry, wanted, _STOP_TIMEOUT)
    except FractionError as error:
        log.warning("cannot tell Slurm that the agent has stopped: %s", describe(error))
    else:
        (run_dir / _ANNOUNCED).unlink(missing_ok=True)


class Presence(threading.Thread):
    def __init__(self, settings: Settings, slurm: SlurmClient, clock: Clock) -> None:
        super().__init__(name="presence", daemon=True)
        self._settings, self._slurm, self._clock = settings, slurm, clock
        self._ending = False
        self._due = threading.Event()

    def run(self) -> None:
        failing_since = None
        while True:
            self._due.clear()
            if self._ending:
                return
            try:
                self._announce()
                failing_since = None
            except (FractionError, OSError) as error:
                if failing_since is None:
                    log.warning("cannot tell Slurm yet that the agent runs: %s", describe(error))
                    failing_since = self._clock.monotonic()
            pause = None if failing_since is None else retry_pause(self._clock.monotonic() - failing_since)
            self._clock.wait(self._due, pause)

    def _announce(self) -> None:
        config, marker = self._settings.config, self._settings.paths.run_dir / _ANNOUNCED
        if not config.node_heartbeat and not marker.exists():
            return
        entry = node_entry.read(self._slurm, self._settings.node)
        if not config.node_heartbeat:
            node_entry.update(self._slurm, entry, replace(entry, extra=agent_note.without_note(entry.extra)))
            marker.unlink()
            return
        marker.touch()
        shown = agent_note.running_in(entry.extra)
        note = agent_note.Running(__version__, digest(config), int(self._clock.now()))
        if not shown or shown._replace(time=note.time) != note or shown.time < boot_time():
            node_entry.update(
                self._slurm, entry, replace(entry, extra=agent_note.with_note(entry.extra, str(note)))
            )

    def renew(self) -> None:
        self._due.set()

    def end(self) -> None:
        """Wait for a write that is under way, which could otherwise land after the note of the stop."""
        self._ending = True
        self._due.set()
        self.join(_STOP_TIMEOUT)
