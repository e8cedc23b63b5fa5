"""Taking up changed settings on SIGHUP."""

from __future__ import annotations

import contextlib
import logging
import signal
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from slurm_fraction.core import config_file
from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.node.context import Node

log = logging.getLogger(__name__)

#: Only submission, the planner and `configure` read these.
_NOT_OURS = {"default_unit", "models", "nodes", "driver", "profiles", "mix_whole_gpus"}
_NOT_OURS |= {"planner", "auto_mib", "auto_pct", "spread", "fraction_partitions"}
#: These are read from `Node.config` at each use. Any other may have been built into something.
_LIVE = {"min_size_mib", "enforcement", "nvml_accounting", "metrics_labels", "observe_whole_gpus", "idle"}
_LIVE |= {"sample_interval", "node_heartbeat", "lend_idle_memory", "several_gpus", "placement"}
#: How long a fresh start waits for a moment at which no prolog or epilog is being answered.
_QUIET_TIMEOUT = 20.0


def _ours(config: Config) -> dict[str, object]:
    return {key: value for key, value in vars(config).items() if key not in _NOT_OURS}


def digest(config: Config) -> str:
    """Differs between two sets of settings if an agent would act differently under them."""
    return f"{zlib.crc32(repr(_ours(config)).encode()):08x}"


def needs_restart(old: Config, new: Config) -> bool:
    """The agent would lose sight of its jobs, so an admin must choose the moment."""
    return (old.paths.run_dir, old.paths.state_dir) != (new.paths.run_dir, new.paths.state_dir)


class Reloads:
    """Takes up one reload at a time. A SIGHUP that comes during one, or before `follow`, is not lost."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._asked = threading.Event()
        self._requests: set[object] = set()
        # A handler may interrupt code that holds the event's lock, so it leaves the event to a thread.
        signal.signal(signal.SIGHUP, lambda *_: threading.Thread(target=self._asked.set).start())
        self.first = config_file.load(path)

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        """A hook asks again if a fresh start cuts its request off, but it does not try for ever."""
        self._requests.add(request := object())
        try:
            yield
        finally:
            self._requests.remove(request)

    def follow(self, node: Node, on_reload: Callable[[], None]) -> None:
        """Return once the agent should start afresh. Faulty settings change nothing."""
        while self._asked.wait():
            self._asked.clear()
            try:
                if not self._take_up(node):
                    # The next agent would hang on a stalled disk, and no watchdog would run.
                    node.ledger.flush()
                    wait_until(lambda: not self._requests, _QUIET_TIMEOUT)
                    # The file may have changed again meanwhile.
                    if not self._take_up(node):
                        log.info("starting afresh for the new settings")
                        return
            except FractionError as error:
                log.error("keeping the old settings: %s", describe(error))
            on_reload()

    def _take_up(self, node: Node) -> bool:
        """Return False if the new settings need a fresh start."""
        new = config_file.load(self._path)
        if needs_restart(node.config, new):
            raise FractionError("new paths need a restart, at a time when this node has no fraction")
        if any(value != getattr(node.config, key) for key, value in _ours(new).items() if key not in _LIVE):
            return False
        node.config = new
        log.info("reloaded the settings")
        return True
