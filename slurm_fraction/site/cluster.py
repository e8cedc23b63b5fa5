"""What `configure` and `check` need to know of the Slurm that is installed and running."""

from __future__ import annotations

import shutil
from collections.abc import Collection
from pathlib import Path

from slurm_fraction.core import hostlist
from slurm_fraction.core.commands import CommandError
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.conf.files import SlurmConf
from slurm_fraction.slurm.jobs import queue

#: In this order, because a slurmctld that hears from a slurmd with the old files drains its node.
RESTART = "stop slurmctld, restart every slurmd, and start slurmctld"


def fractional_jobs(slurm: SlurmClient, on: Collection[str] | None = None) -> list[str]:
    """The pending and running jobs that ask for or hold shards, or only those that hold them `on` nodes."""
    jobs = (job for job in queue.jobs(slurm, ended=False) if job.shard_types)
    return [j.address for j in jobs if on is None or not set(hostlist.expand(j.node_list)).isdisjoint(on)]


def whole_gpu_jobs(slurm: SlurmClient, nodes: Collection[str], types: Collection[str]) -> list[str]:
    """The jobs that hold whole GPUs on these nodes, or that wait for GPUs of these types."""
    found = []
    for job in queue.jobs(slurm, ended=False):
        asked, held = {(name or "").lower() for name in job.types_of("gpu")}, hostlist.expand(job.node_list)
        if asked and (not set(held).isdisjoint(nodes) if held else not asked.isdisjoint(types)):
            found.append(job.address)
    return found


def plugins(slurm: SlurmClient, plugin_dir: str | None) -> set[str] | None:
    """The names of Slurm's plugins on this host, given any `PluginDir`. None if they cannot be found."""
    directories = [Path(name) for name in (plugin_dir or "").split(":") if name]
    if not directories and (program := shutil.which(slurm.program("scontrol"))):
        prefix = Path(program).resolve().parent.parent
        directories = [*prefix.glob("lib*/slurm*"), *prefix.glob("lib/*/slurm*")]
    names = {path.stem for directory in directories for path in directory.glob("*.so")}
    return names if "select_cons_tres" in names else None


def may_run_hooks_in(slurm: SlurmClient, directory: Path) -> bool:
    """Whether the controller still has a hook in this directory, or cannot say."""
    try:
        return f"{directory}/" in slurm.settings().get("taskprolog", "")
    except CommandError:
        return True


def restart_order(conf: SlurmConf) -> str:
    """A configless slurmd gets its files from slurmctld, which must therefore come first."""
    if conf.has("SlurmctldParameters", "enable_configless"):
        return "restart slurmctld, then every slurmd"
    return RESTART


def listed(jobs: list[str]) -> str:
    return ", ".join(jobs[:10]) + (f" and {len(jobs) - 10} more" if len(jobs) > 10 else "")
