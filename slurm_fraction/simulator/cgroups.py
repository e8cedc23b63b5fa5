"""Cgroup trees: a simulated one per node, or a view of the host's own."""

from __future__ import annotations

import errno
import itertools
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from slurm_fraction.simulator.hardware import Budget, Gpu
from slurm_fraction.simulator.wire import Refusal

HOST_ROOT = Path("/sys/fs/cgroup")
#: Where the processes of a node are that belong to no job.
OUTSIDE = "user.slice"
#: What systemd and Slurm enable by themselves. Neither `misc` nor `dmem` is among them.
USUAL = ("cpuset", "cpu", "memory")

_COMMON_FILES = ("cgroup.procs", "cgroup.controllers", "cgroup.subtree_control", "cgroup.events")
_CONTROLLER_FILES = {"misc": ("misc.current", "misc.max"), "dmem": ("dmem.current", "dmem.min", "dmem.max")}


@dataclass(eq=False)
class Cgroup:
    path: Path
    parent: Cgroup | None
    #: Stands for the kernel address, which the next cgroup gets once this one is gone.
    address: int
    controllers: set[str] = field(default_factory=set)
    subtree_control: set[str] = field(default_factory=set)
    children: dict[str, Cgroup] = field(default_factory=dict)
    dmem: dict[Gpu, Budget] = field(default_factory=dict)
    inode: int = 0
    removed: bool = False

    def upward(self) -> Iterator[Cgroup]:
        """This cgroup and its ancestors, without the root, which nothing can limit."""
        if self.parent is not None:
            yield self
            yield from self.parent.upward()

    def downward(self) -> Iterator[Cgroup]:
        yield self
        for child in list(self.children.values()):
            yield from child.downward()

    @property
    def name(self) -> str:
        """The path as `/proc/PID/cgroup` gives it."""
        return "/" + "/".join(group.path.name for group in reversed(list(self.upward())))


class Tree:
    """A simulated tree. Its directories are real; its files are empty, and `c/cgroupfs.c` serves them."""

    def __init__(self, path: Path, node: str, backend: str) -> None:
        self._addresses = itertools.count(1)
        self._freed: list[int] = []
        self.root = Cgroup(path, None, 0, {*USUAL, "misc", backend})
        self._plant(node)

    def _plant(self, node: str) -> None:
        shutil.rmtree(self.root.path, ignore_errors=True)
        self.root.path.mkdir()
        self.root.subtree_control.update(USUAL)
        self._place_files(self.root)
        self.make(self.root, OUTSIDE)
        self.scope = self.make(self.make(self.root, "system.slice", True), f"{node}_slurmstepd.scope", True)
        self.make(self.scope, "system")

    def find(self, path: str | Path) -> Cgroup | None:
        top, real = f"{self.root.path}/", f"{os.path.realpath(path)}/"
        if not real.startswith(top):
            return None
        group: Cgroup | None = self.root
        for name in real.removeprefix(top).split("/")[:-1]:
            group = group and self._child(group, name)
        return group

    def groups(self) -> list[Cgroup]:
        return list(self.root.downward())

    def _child(self, parent: Cgroup, name: str) -> Cgroup | None:
        return parent.children.get(name)

    def _attach(self, parent: Cgroup, name: str) -> Cgroup:
        address = self._freed.pop() if self._freed else next(self._addresses)
        group = parent.children[name] = Cgroup(
            parent.path / name, parent, address, set(parent.subtree_control)
        )
        return group

    def _forget(self, group: Cgroup) -> None:
        for child in reversed(list(group.children.values())):
            self._forget(child)
        assert group.parent is not None
        del group.parent.children[group.path.name]
        group.removed = True
        self._freed.append(group.address)

    def make(self, parent: Cgroup, name: str, delegate: bool = False) -> Cgroup:
        """Return the child of this name, made if need be. `delegate` enables the usual controllers."""
        if name not in parent.children:
            (parent.path / name).mkdir()
            group = self._attach(parent, name)
            group.subtree_control.update(USUAL if delegate else ())
            self._place_files(group)
        return parent.children[name]

    def remove(self, group: Cgroup) -> None:
        self._forget(group)
        # A kernel removes a cgroup in one step: nobody may see the directory with half of its files.
        doomed = self.root.path.with_name(f".{self.root.path.name}.removed")
        group.path.rename(doomed)
        shutil.rmtree(doomed)

    def control(self, group: Cgroup, text: str, has_processes: bool) -> None:
        """Take a write to `cgroup.subtree_control`, under the kernel's rules."""
        wanted = set(group.subtree_control)
        for word in text.split():
            sign, name = word[0], word[1:]
            if sign not in "+-" or name not in self.root.controllers:
                raise Refusal(errno.EINVAL)
            if sign == "+" and name not in group.controllers:
                raise Refusal(errno.ENOENT)
            if sign == "-" and any(name in child.subtree_control for child in group.children.values()):
                raise Refusal(errno.EBUSY)
            (wanted.add if sign == "+" else wanted.discard)(name)
        if wanted - group.subtree_control and has_processes and group.parent:
            raise Refusal(errno.EBUSY)
        group.subtree_control = wanted
        for child in group.children.values():
            child.controllers = set(wanted)
            if "dmem" not in wanted:
                child.dmem.clear()
            self._place_files(child)

    def files(self, group: Cgroup) -> set[str]:
        special = group.controllers & _CONTROLLER_FILES.keys()
        if group.parent is None:
            return {*_COMMON_FILES, *(f"{name}.capacity" for name in special)}
        return {*_COMMON_FILES, *(file for name in special for file in _CONTROLLER_FILES[name])}

    def _place_files(self, group: Cgroup) -> None:
        wanted, present = self.files(group), set(os.listdir(group.path)) - group.children.keys()
        for name in wanted - present:
            os.mknod(group.path / name, 0o644)
        for name in present - wanted:
            (group.path / name).unlink()


class HostTree(Tree):
    """The host's real tree, which is only read. Addresses are reused here too."""

    def _plant(self, node: str) -> None:
        pass

    def groups(self) -> list[Cgroup]:
        """Only those that the driver has met, and that still exist."""
        return [group for group in super().groups() if self.find(group.path) is group]

    def _child(self, parent: Cgroup, name: str) -> Cgroup | None:
        for child in list(parent.children.values()):
            if _inode(child.path) != child.inode:
                self._forget(child)
        try:
            controllers = (parent.path / name / "cgroup.controllers").read_text().split()
        except OSError:
            return None
        group = parent.children.get(name) or self._attach(parent, name)
        group.inode, group.controllers = _inode(group.path), set(controllers)
        return group

    def of(self, pid: int) -> Cgroup:
        try:
            lines = Path(f"/proc/{pid}/cgroup").read_text().splitlines()
        except OSError:
            return self.root
        name = next((line[3:] for line in lines if line.startswith("0::")), "")
        return self.find(f"{self.root.path}{name}") or self.root


def _inode(path: Path) -> int:
    try:
        return path.stat().st_ino
    except OSError:
        return 0
