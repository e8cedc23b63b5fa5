"""Asking the running Slurm that a slurm.conf describes."""

from __future__ import annotations

import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from slurm_fraction.core import commands, hostlist
from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.errors import FractionError
from slurm_fraction.slurm.accounting import split_rows, unguessable_delimiter
from slurm_fraction.slurm.client import SlurmClient

Version = tuple[int, int, int]

#: In this order, because a slurmctld that hears from a slurmd with the old files drains its node.
RESTART = "stop slurmctld, restart every slurmd, and start slurmctld"


def parse_version(text: str) -> Version:
    """Read `24.11.5` or `slurm-wlm 24.11.5`. A release alone, such as `24.11`, stands for its last update."""
    match = re.search(r"\b(\d\d)\.(\d\d?)(?:\.(\d+))?\b", text)
    if not match:
        raise FractionError(f"{text.strip()!r} is not a Slurm version such as 24.11.5")
    return int(match[1]), int(match[2]), int(match[3] or 99)


@dataclass(frozen=True)
class Cluster(SlurmClient):
    """Slurm's commands, bound to one slurm.conf whatever `SLURM_CONF` says."""

    slurm_conf: Path | None = None

    def environment(self) -> dict[str, str]:
        env = super().environment()
        return {**env, "SLURM_CONF": str(self.slurm_conf)} if self.slurm_conf else env

    def version(self) -> Version:
        """The installed Slurm's version. No daemon is asked."""
        for name in ("slurmctld", "slurmd", "sinfo"):
            try:
                return parse_version(
                    commands.run([self.program(name), "-V"], timeout=20, env=self.environment()).stdout
                )
            except FractionError:
                continue
        raise FractionError("cannot find Slurm's commands; set paths.slurm_bin, or give --slurm-version")

    def fractional_jobs(self) -> list[str]:
        """The pending and running jobs that ask for or hold shards."""
        fields = (
            "JobArrayID",
            "tres-per-node",
            "tres-per-job",
            "tres-per-task",
            "tres-per-socket",
            "tres-alloc",
        )
        output = self.run("squeue", "--all", "--noheader", "--Format", ",".join(f"{f}:|" for f in fields))
        wanted = re.compile(r"[|,](gres[:/])?shard\b")
        return [line.partition("|")[0].strip() for line in output.splitlines() if wanted.search(line)]

    def whole_gpu_jobs(self, nodes: Collection[str], types: Collection[str]) -> list[str]:
        """The jobs that hold whole GPUs on these nodes, or that wait for GPUs of these types."""
        fields = ("JobArrayID", "NodeList", *(f"tres-per-{per}" for per in ("node", "job", "task", "socket")))
        fields += ("tres-alloc",)
        delimiter = unguessable_delimiter()
        output = self.run("squeue", "--all", "--noheader", "-O", ",".join(f"{f}:{delimiter}" for f in fields))
        jobs = []
        for job, node_list, *lists in split_rows(output, delimiter, len(fields)):
            asked = re.findall(r"(?:^|,)(?:gres[:/])?gpu\b(?::([^:,=]+))?", ",".join(lists).lower())
            held = hostlist.expand(node_list)
            if asked and (not set(held).isdisjoint(nodes) if held else not set(asked).isdisjoint(types)):
                jobs.append(job.strip())
        return jobs

    def settings(self) -> dict[str, str]:
        """What the controller runs with, by key in lower case. Repeated keys are joined by commas."""
        found: dict[str, str] = {}
        for key, value in re.findall(
            r"(?m)^(\w+)(?:\[\d+\])? *= (.*)$", self.run("scontrol", "show", "config")
        ):
            found[key.lower()] = f"{found[key.lower()]},{value}" if key.lower() in found else value
        return found

    def plugins(self, plugin_dir: str | None) -> set[str] | None:
        """The names of Slurm's plugins on this host, given any `PluginDir`. None if they cannot be found."""
        directories = [Path(name) for name in (plugin_dir or "").split(":") if name]
        if not directories and (program := shutil.which(self.program("scontrol"))):
            prefix = Path(program).resolve().parent.parent
            directories = [*prefix.glob("lib*/slurm*"), *prefix.glob("lib/*/slurm*")]
        names = {path.stem for directory in directories for path in directory.glob("*.so")}
        return names if "select_cons_tres" in names else None

    def may_run_hooks_in(self, directory: Path) -> bool:
        """Whether the controller still has a hook in this directory, or cannot say."""
        try:
            return f"{directory}/" in self.settings().get("taskprolog", "")
        except CommandError:
            return True
