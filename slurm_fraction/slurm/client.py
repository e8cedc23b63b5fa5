"""Running Slurm's own commands."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from slurm_fraction.core import commands
from slurm_fraction.core.errors import FractionError

# Variables such as SQUEUE_FORMAT, SACCT_FORMAT and SLURM_TIME_FORMAT change what the commands print.
_FORMAT_PREFIXES = ("SLURM_", "SQUEUE_", "SACCT_", "SINFO_", "SCONTROL_", "SCANCEL_", "SACCTMGR_")
_CONNECTION_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")


Version = tuple[int, int, int]


def parse_version(text: str) -> Version:
    """Read `24.11.5` or `slurm-wlm 24.11.5`. A release alone, such as `24.11`, stands for its last update."""
    match = re.search(r"\b(\d\d)\.(\d\d?)(?:\.(\d+))?\b", text)
    if not match:
        raise FractionError(f"{text.strip()!r} is not a Slurm version such as 24.11.5")
    return int(match[1]), int(match[2]), int(match[3] or 99)


@dataclass(frozen=True)
class SlurmClient:
    """Runs Slurm's commands, from `bin_dir` if that is set and otherwise from `PATH`."""

    bin_dir: Path | None = None
    #: The slurm.conf of the cluster to ask. It overrides `SLURM_CONF`.
    slurm_conf: Path | None = None
    launcher: tuple[str, ...] = ()

    def under(self, launcher: Iterable[str]) -> SlurmClient:
        """A client that puts these words before each command, such as those that change the user."""
        return replace(self, launcher=tuple(launcher))

    def program(self, name: str) -> str:
        if self.bin_dir:
            for directory in (self.bin_dir, self.bin_dir.parent / "sbin"):
                if (directory / name).exists():
                    return str(directory / name)
        return name

    def environment(self) -> dict[str, str]:
        """The caller's environment, changed so that Slurm prints its default formats and Unix times."""
        env = {
            k: v
            for k, v in os.environ.items()
            if k in _CONNECTION_VARIABLES or not k.startswith(_FORMAT_PREFIXES)
        }
        env.setdefault("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
        if self.slurm_conf:
            env["SLURM_CONF"] = str(self.slurm_conf)
        return {**env, "SLURM_TIME_FORMAT": "%s"}

    def run(
        self, name: str, *args: str, timeout: float = 20, mark: str = "", exact: bool = False, stdin: str = ""
    ) -> str:
        """Return the command's output, or raise `CommandError`.

        Every time in the output starts with `mark`. With `exact`, bytes that are not UTF-8 are kept in a form
        that can be passed back to Slurm unchanged.
        """
        env = {**self.environment(), "SLURM_TIME_FORMAT": f"{mark}%s"}
        argv = [*self.launcher, self.program(name), *args]
        if exact:
            return commands.run(argv, timeout=timeout, env=env, stdin=stdin, decode=os.fsdecode).stdout
        return commands.run(argv, timeout=timeout, env=env, stdin=stdin).stdout

    def run_unless_private(self, name: str, *args: str) -> str | None:
        """Run a command that lists much. Returns None if `PrivateData` hides the list from the caller."""
        try:
            return self.run(name, *args, timeout=60)
        except commands.CommandError as error:
            if "permission denied" in error.output.lower():
                return None
            raise

    def version(self) -> Version:
        """The installed Slurm's version. No daemon is asked."""
        for name in ("slurmctld", "slurmd", "sinfo"):
            with contextlib.suppress(FractionError):
                return parse_version(self.run(name, "-V"))
        raise FractionError("cannot find Slurm's commands; set paths.slurm_bin, or give --slurm-version")

    def settings(self) -> dict[str, str]:
        """The settings that slurmctld runs with, by key in lower case.

        The values of a repeated key are joined by commas.
        """
        found: dict[str, str] = {}
        text = self.run("scontrol", "show", "config")
        for key, value in re.findall(r"(?m)^(\w+)(?:\[\d+\])? *= (.*)$", text):
            found[key.lower()] = f"{found[key.lower()]},{value}" if key.lower() in found else value
        return found


def pairs(text: str) -> dict[str, str]:
    """Read scontrol's `Key=value` words. The first of each key counts, since free text comes last."""
    return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", text)))


def field(key: str, description: str) -> str:
    """Read a field that has a line of its own in `scontrol show node`. Its value may span lines."""
    rest = description.partition(f"\n   {key}=")[2]
    return re.split(r"\n   [A-Z]\w+=", rest, maxsplit=1)[0].rstrip("\n")
