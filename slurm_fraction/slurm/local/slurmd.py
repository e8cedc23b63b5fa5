"""What slurmd knows of the node that it runs on."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from slurm_fraction.core import commands, text_file
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.hostlist import expand
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.client import SlurmClient, parse_version

#: Where slurmd keeps the files that it fetched, in configless mode.
_FETCHED_CONF = Path("/run/slurm/conf/slurm.conf")

_DEVICE = re.compile(r"Gres Name=(gpu|shard) Type=(\S+) Count=(\d+) .{0,200}?File=(\S+)")


@dataclass(frozen=True)
class GpuFile:
    """A GPU as Slurm knows it. `path` is its device file, or a list of several for a MIG instance."""

    path: str
    shards: int
    #: The GRES type of the GPU's shards. In pools, a node's GPUs of one type are all in one mode.
    type: str = ""

    @property
    def minor(self) -> int | None:
        match = re.fullmatch(r"[^,]*/nvidia(\d+)", self.path)
        return int(match[1]) if match else None


def parse_gpu_files(log: str) -> list[GpuFile]:
    """Read the output of `slurmd -G`. The position in the result is the GPU's index in Slurm."""
    gpus: list[str] = []
    shards: dict[str, GpuFile] = {}
    for name, kind, count, files in _DEVICE.findall(log):
        paths = expand(files)
        if name == "shard":
            shards.update({path: GpuFile(path, int(count) // len(paths), kind) for path in paths})
        else:
            gpus += [files] if int(count) == 1 else paths
    return [shards.get(path, GpuFile(path, 0)) for path in gpus]


def conf_stamp() -> list[tuple[str, float]]:
    """A value that changes when slurm.conf, gres.conf or a file beside them does."""
    named = os.environ.get("SLURM_CONF")
    places = [Path(named).parent] if named else [Path("/etc/slurm"), _FETCHED_CONF.parent]
    stamp = []
    for place in places:
        with contextlib.suppress(OSError), os.scandir(place) as entries:
            stamp += [
                (entry.path, entry.stat().st_mtime) for entry in entries if entry.name.endswith(".conf")
            ]
    return sorted(stamp)


def _slurm_conf(client: SlurmClient) -> Path:
    """The slurm.conf that this node's slurmd reads."""
    if named := os.environ.get("SLURM_CONF"):
        return Path(named)
    for place in (_FETCHED_CONF, Path("/etc/slurm/slurm.conf")):
        if place.exists():
            return place
    # Slurm was built with another default path, which slurmctld knows.
    found = client.settings().get("slurm_conf", "")
    if not os.path.exists(found):
        raise FractionError("cannot find this node's slurm.conf; set SLURM_CONF in the agent's unit")
    return Path(found)


def _without_cgroups(client: SlurmClient, conf: Path, scratch: Path) -> Path:
    """Mirror the configuration in `scratch` with links, and give it a cgroup.conf that does nothing.

    Even `slurmd -G` loads the cgroup plugin. The plugin for v2 takes the caller's cgroup for slurmd's own,
    rearranges it, and fails because the agent is in it.
    """
    source = conf.parent.resolve()
    mirror = scratch / source.name
    mirror.mkdir()
    # The parent directory is mirrored too, for `Include ../file`.
    for real, copy, left_out in ((source.parent, scratch, source.name), (source, mirror, "cgroup.conf")):
        for name in set(os.listdir(real)) - {left_out}:
            (copy / name).symlink_to(real / name)
    # Where slurmd needs a plugin it gets that for v1, which touches nothing until it is used.
    version = parse_version(client.run("slurmd", "-V"))
    plugin = "disabled" if version >= releases.CGROUP_PLUGIN_DISABLED else "cgroup/v1"
    (mirror / "cgroup.conf").write_text(f"CgroupPlugin={plugin}\n")
    return mirror / conf.name


def gpu_files(client: SlurmClient, node: str) -> list[GpuFile]:
    """The node's GPUs in Slurm's order. With AutoDetect, only slurmd knows that order."""
    # Without -D, 24.11.0 to 24.11.2 go into the background and print nothing.
    argv = [client.program("slurmd"), "-G", "-D", "-N", node]
    with tempfile.TemporaryDirectory(prefix="slurm-fraction-") as scratch:
        conf = _slurm_conf(client)
        copy = _without_cgroups(client, conf, Path(scratch))
        # Without SLURM_CONFIG_FETCH, auth/slurm would take over the running slurmd's SACK socket.
        env = {**client.environment(), "SLURM_CONF": str(copy), "SLURM_CONFIG_FETCH": "1"}
        try:
            done = commands.run(argv, timeout=60, env=env)
        except commands.CommandTimeout:
            raise
        except commands.CommandError:
            # A typo in slurm.conf does not stop the running slurmd, so it must not stop fractions. Try again
            # with only the lines that decide the node's GPUs.
            reduce = [sys.executable, "-I", "-m", "slurm_fraction.slurm.conf.essentials", str(conf), node]
            essentials = commands.run([*commands.as_nobody(), *reduce], timeout=60).stdout
            text_file.replace(copy, essentials)
            done = commands.run(argv, timeout=60, env=env)
    found = parse_gpu_files(done.stderr + done.stdout)
    if not found:
        raise FractionError(f"`slurmd -G` lists no GPU with a device file on {node}")
    return found


def local_node_name(client: SlurmClient) -> str:
    """The NodeName of this host."""
    host = socket.gethostname().partition(".")[0]
    try:
        names = client.run("scontrol", "show", "aliases", host).split()
    except commands.CommandError:
        names = []
    if len(names) > 1:
        raise FractionError(f"this host runs the nodes {', '.join(names)}; name one with --node")
    return names[0] if names else host


def caps_device_memory(client: SlurmClient) -> bool:
    """Whether Slurm limits GPU memory itself, as it can from 26.11 on."""
    return client.settings().get("constraindevicememory", "").lower() == "yes"
