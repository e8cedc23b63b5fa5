"""The settings that the agent runs with, and which changes to them it can take up while it runs."""

from __future__ import annotations

import zlib

from slurm_fraction.core.config import Config

#: Only submission, the planner and `configure` read these keys.
_NOT_OURS = {"default_unit", "models", "nodes", "driver", "profiles", "mix_whole_gpus"}
_NOT_OURS |= {"planner", "auto_mib", "auto_pct", "spread", "fraction_partitions"}
#: These keys are read from `Settings.config` at each use. Any other may have been built into a part.
_LIVE = {"min_size_mib", "enforcement", "nvml_accounting", "metrics_labels", "observe_whole_gpus", "idle"}
_LIVE |= {"sample_interval", "node_heartbeat", "lend_idle_memory", "several_gpus", "placement"}


def _ours(config: Config) -> dict[str, object]:
    return {key: value for key, value in vars(config).items() if key not in _NOT_OURS}


def digest(config: Config) -> str:
    """Return a checksum that differs between two sets of settings if an agent would act differently."""
    return f"{zlib.crc32(repr(_ours(config)).encode()):08x}"


def needs_restart(old: Config, new: Config) -> bool:
    """With new paths the agent would lose sight of its jobs, so an admin must choose the moment."""
    return (old.paths.run_dir, old.paths.state_dir) != (new.paths.run_dir, new.paths.state_dir)


class Settings:
    def __init__(self, config: Config, node: str) -> None:
        self.config = config
        #: The node's name in Slurm.
        self.node = node
        self.paths = config.paths.on_node(node)

    def take_up(self, new: Config) -> bool:
        """Change to the new settings, or return False if only a fresh start of the agent can."""
        if any(value != getattr(self.config, key) for key, value in _ours(new).items() if key not in _LIVE):
            return False
        self.config = new
        return True
