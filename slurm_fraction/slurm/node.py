"""What slurmd knows of the node that it runs on."""

from __future__ import annotations

import contextlib
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from slurm_fraction import commands
from slurm_fraction.errors import FractionError
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.hostlist import expand

#: Where slurmd keeps the files that it fetched, in configless mode.
_FETCHED_CONF = Path("/run/slurm/conf/slurm.conf")

_DEVICE = re.compile(r"Gres Name=(gpu|shard) Type=\S+ Count=(\d+) .*?File=(\S+)")


@dataclass(frozen=True)
class GpuFile:
    """A GPU as Slurm has it: a device file, or several for a MIG instance."""

    path: str
    shards: int

    @property
    def minor(self) -> int | None:
        match = re.fullmatch(r"[^,]*/nvidia(\d+)", self.path)
        return int(match[1]) if match else None


def parse_gpu_files(log: str) -> list[GpuFile]:
    """Read the output of `slurmd -G`. The position in the result is the GPU's index in Slurm."""
    gpus: list[str] = []
    shards: dict[str, int] = {}
    for name, count, files in _DEVICE.findall(log):
        paths = expand(files)
        if name == "shard":
            shards.update(dict.fromkeys(paths, int(count) // len(paths)))
        else:
            gpus += [files] if int(count) == 1 else paths
    return [GpuFile(path, shards.get(path, 0)) for path in gpus]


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


def gpu_files(client: SlurmClient, node: str) -> list[GpuFile]:
    """Ask slurmd, since with AutoDetect only it knows the order of the GPUs."""
    argv = [client.program("slurmd"), "-G", "-N", node]
    if "SLURM_CONF" not in os.environ and _FETCHED_CONF.exists():
        argv += ["-f", str(_FETCHED_CONF)]
    done = commands.run(argv, timeout=60, env=client.environment())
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
    return bool(re.search(r"(?mi)^ConstrainDeviceMemory\s*=\s*yes", client.run("scontrol", "show", "config")))
