"""Taking up changed settings on SIGHUP."""

from __future__ import annotations

import logging
import zlib
from pathlib import Path

from slurm_fraction.core import config_file
from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.node.context import Node

log = logging.getLogger(__name__)

#: Only submission, the planner and `configure` read these.
_NOT_OURS = {"default_unit", "models", "nodes", "driver", "profiles", "several_gpus", "mix_whole_gpus"}
_NOT_OURS |= {"placement", "planner", "auto_mib", "auto_pct"}
#: These are read from `Node.config` at each use. Any other may have been built into something.
_LIVE = {"min_size_mib", "enforcement", "nvml_accounting", "metrics_labels", "observe_whole_gpus", "idle"}


def _ours(config: Config) -> dict[str, object]:
    return {key: value for key, value in vars(config).items() if key not in _NOT_OURS}


def digest(config: Config) -> str:
    """Differs between two sets of settings if an agent would act differently under them."""
    return f"{zlib.crc32(repr(_ours(config)).encode()):08x}"


def needs_restart(old: Config, new: Config) -> bool:
    """The agent would lose sight of its jobs, so an admin must choose the moment."""
    return (old.paths.run_dir, old.paths.state_dir) != (new.paths.run_dir, new.paths.state_dir)


def take_up(path: Path, node: Node) -> bool:
    """Return whether the agent must start afresh for the new settings. Faulty ones change nothing."""
    try:
        new = config_file.load(path)
        if needs_restart(node.config, new):
            raise FractionError("new paths need a restart, at a time when this node has no fraction")
    except FractionError as error:
        log.error("keeping the old settings: %s", describe(error))
        return False
    if any(value != getattr(node.config, key) for key, value in _ours(new).items() if key not in _LIVE):
        log.info("starting afresh for the new settings")
        return True
    node.config = new
    log.info("reloaded the settings")
    return False
