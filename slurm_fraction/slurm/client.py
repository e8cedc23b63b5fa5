"""Running Slurm's own commands."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from slurm_fraction.core import commands

# Variables such as SQUEUE_FORMAT, SACCT_FORMAT and SLURM_TIME_FORMAT change what the commands print.
_STEERING = ("SLURM_", "SQUEUE_", "SACCT_", "SINFO_", "SCONTROL_", "SCANCEL_", "SACCTMGR_")
_NEEDED = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")


@dataclass(frozen=True)
class SlurmClient:
    """Where Slurm's commands are. Without `bin_dir` they are looked up on `PATH`."""

    bin_dir: Path | None = None

    def program(self, name: str) -> str:
        if self.bin_dir:
            for directory in (self.bin_dir, self.bin_dir.parent / "sbin"):
                if (directory / name).exists():
                    return str(directory / name)
        return name

    def environment(self) -> dict[str, str]:
        """The caller's environment, made to give one output format with times in Unix seconds."""
        env = {k: v for k, v in os.environ.items() if k in _NEEDED or not k.startswith(_STEERING)}
        env.setdefault("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
        return {**env, "SLURM_TIME_FORMAT": "%s"}

    def run(self, name: str, *args: str, timeout: float = 20, mark: str = "") -> str:
        """Return the command's output, or raise `CommandError`. Each time in it starts with `mark`."""
        env = {**self.environment(), "SLURM_TIME_FORMAT": f"{mark}%s"}
        return commands.run([self.program(name), *args], timeout=timeout, env=env).stdout
