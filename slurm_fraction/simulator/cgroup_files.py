"""What the kernel answers when a simulated cgroup's files are read or written. Codes are errno values."""

from __future__ import annotations

import errno
import os
from pathlib import Path

from slurm_fraction.simulator.cgroups import USUAL, Cgroup
from slurm_fraction.simulator.hardware import Gpu
from slurm_fraction.simulator.monitor import Peer
from slurm_fraction.simulator.processes import Membership
from slurm_fraction.simulator.wire import Refusal
from slurm_fraction.simulator.world import World, operation


def _find(world: World, directory: str | Path) -> tuple[str, Cgroup]:
    for node, tree in world.trees.items():
        if group := tree.find(directory):
            return node, group
    raise Refusal(errno.ENOENT)


def _file(world: World, path: str) -> tuple[str, Cgroup, str]:
    directory, name = os.path.split(path)
    node, group = _find(world, directory)
    if name not in world.trees[node].files(group):
        raise Refusal(errno.ENOENT)
    return node, group, name


def _require_root(peer: Peer) -> None:
    if not peer.privileged:
        raise Refusal(errno.EACCES)


def _key(gpu: Gpu) -> str:
    return f"nvidia/{gpu.bus_id.lower()}/vidmem"


@operation("cgroup.read")
def _read(world: World, peer: Peer, path: str) -> str:
    if path.startswith("/proc/"):
        pid = int(path.split("/")[2])
        return f"0::{world.cgroup_of(pid, world.node_of(peer.pid, peer.env)).name}\n"
    node, group, name = _file(world, path)
    if name == "cgroup.procs":
        return "".join(f"{pid}\n" for pid in world.memberships.members(group))
    if name == "cgroup.events":
        return f"populated {int(bool(world.memberships.members(group, nested=True)))}\nfrozen 0\n"
    if name.startswith("cgroup."):
        names = group.controllers if name == "cgroup.controllers" else group.subtree_control
        return " ".join(name for name in (*USUAL, "misc", "dmem") if name in names) + "\n"
    lines = []
    for gpu in world.gpus[node] if name.startswith("dmem.") and world.settings.has_v3 else ():
        budget = world.backend.own(group, gpu)
        value: object = gpu.total
        if budget:
            hard = "max" if budget.hard is None else budget.hard
            value = {"dmem.current": budget.used, "dmem.min": budget.soft, "dmem.max": hard}[name]
        lines.append(f"{_key(gpu)} {value}\n")
    return "".join(lines)


@operation("cgroup.write")
def _write(world: World, peer: Peer, path: str, text: str) -> str:
    node, group, name = _file(world, path)
    _require_root(peer)
    if name == "cgroup.subtree_control":
        world.trees[node].control(group, text, has_processes=bool(world.memberships.members(group)))
    elif name == "cgroup.procs" and text.strip().isdecimal():
        if group.subtree_control and group.parent:
            raise Refusal(errno.EBUSY)
        pid = int(text) or peer.pid
        former = world.memberships.of(pid)
        try:
            world.memberships.move(
                pid, Membership(node, former.job if former else None, group, former.gpus if former else None)
            )
        except OSError as error:
            raise Refusal(error.errno or errno.EPERM) from None
    elif name in ("dmem.min", "dmem.max"):
        _write_dmem(world, node, group, name, text)
    else:
        raise Refusal(errno.EINVAL)
    return ""


def _write_dmem(world: World, node: str, group: Cgroup, name: str, text: str) -> None:
    """Unlike a limit set through NVML, this leaves the ancestors' reservations as they are."""
    key, _, value = text.strip().partition(" ")
    gpu = next((gpu for gpu in world.gpus[node] if _key(gpu) == key), None)
    budget = world.backend.own(group, gpu) if gpu else None
    if gpu is None or budget is None or not (value.isdecimal() or value == "max"):
        raise Refusal(errno.EINVAL)
    if name == "dmem.min":
        budget.soft = gpu.total if value == "max" else int(value)
    else:
        budget.hard = None if value == "max" else int(value)


@operation("cgroup.mkdir")
def _mkdir(world: World, peer: Peer, path: str) -> str:
    if os.path.lexists(path):
        raise Refusal(errno.EEXIST)
    node, parent = _find(world, Path(path).parent)
    _require_root(peer)
    world.trees[node].make(parent, Path(path).name)
    return ""


@operation("cgroup.rmdir")
def _rmdir(world: World, peer: Peer, path: str) -> str:
    node, group = _find(world, path)
    _require_root(peer)
    if group.parent is None or group.children or world.memberships.members(group):
        raise Refusal(errno.EBUSY)
    world.trees[node].remove(group)
    return ""
