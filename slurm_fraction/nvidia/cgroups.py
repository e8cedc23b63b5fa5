"""The driver's memory limits on cgroup v2 directories (driver r615 on)."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
from collections.abc import Iterable
from pathlib import Path

from slurm_fraction.core.errors import FractionError
from slurm_fraction.nvidia.nvml import NO_LIMIT, Device, Limit

#: An empty child that keeps a cgroup from being removed while it has a limit. The driver is not told of a
#: removal: under dmem the ancestors would keep the reservation, and under misc the limit would pass to
#: the next cgroup at the same kernel address.
_PIN = "slurm-fraction"

_TRIAL_LIMIT = Limit(0, 256)
_MOST_CGROUPS = 10_000


class CgroupError(FractionError):
    """A cgroup limit cannot be had."""


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except FileNotFoundError:
        return []


def _switch(cgroup: Path, change: str) -> None:
    try:
        (cgroup / "cgroup.subtree_control").write_text(change)
    except OSError as error:
        raise CgroupError(f"cannot write {change} to {cgroup}/cgroup.subtree_control") from error


class Hierarchy:
    """The cgroup v2 tree mounted at `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def controller(self) -> str:
        """The controller that the driver chose when it loaded."""
        offered = _words(self.root / "cgroup.controllers")
        if not offered:
            raise CgroupError(f"{self.root} is not a cgroup v2 mount")
        if "dmem" in offered and any(w.startswith("nvidia/") for w in _words(self.root / "dmem.capacity")):
            return "dmem"
        if "misc" in offered:
            return "misc"
        raise CgroupError("the kernel has neither the misc cgroup controller nor a GPU under dmem")

    def enable_down_to(self, cgroup: Path) -> None:
        """Give `cgroup` the controller, and take it from its descendants.

        The driver charges a process to the nearest cgroup that has the controller. Were that below the
        job, its processes would see the whole GPU (dmem) or could meet a stale limit there (misc).
        """
        controller = self.controller()
        if controller not in _words(cgroup / "cgroup.controllers"):
            for ancestor in reversed(cgroup.relative_to(self.root).parents):
                if controller not in _words(self.root / ancestor / "cgroup.subtree_control"):
                    _switch(self.root / ancestor, f"+{controller}")
        self._disable_below(cgroup, controller)

    def _disable_below(self, cgroup: Path, controller: str) -> None:
        """Where a site delegates cgroups to jobs, the tree is as deep and as wide as its owner likes."""
        enabling, found = [], [cgroup]
        for directory in found:
            if controller in _words(directory / "cgroup.subtree_control"):
                enabling.append(directory)
                with os.scandir(directory) as entries:
                    children = (directory / entry.name for entry in entries if entry.is_dir())
                    found += itertools.islice(children, _MOST_CGROUPS)
            if len(found) > _MOST_CGROUPS:
                raise CgroupError(f"more than {_MOST_CGROUPS} cgroups below {cgroup} have {controller}")
        # The kernel refuses a parent whose child still passes the controller on.
        for directory in reversed(enabling):
            _switch(directory, f"-{controller}")

    def limit(self, cgroup: Path, device: Device, limit: Limit) -> Limit:
        """Put a limit in force until `clear`. Return the one that was in force before."""
        pin = cgroup / _PIN
        try:
            pin.mkdir(exist_ok=True)
        except OSError as error:
            raise CgroupError(f"cannot create {pin}") from error
        self.enable_down_to(cgroup)
        # The pin lies below the cgroup as tasks do, so it shows what a task would get. Under dmem the kernel
        # does that walk, and NVML may answer only for a cgroup that has the controller.
        viewpoint = pin if self.controller() == "misc" else cgroup
        before = device.limit(viewpoint)
        if before != limit:
            device.set_limit(cgroup, limit)
            if (found := device.limit(viewpoint)) != limit:
                raise CgroupError(
                    f"{device.uuid} accepted {limit} for {cgroup}, but applies {found} below it"
                )
        return before

    def move(self, pid: int, cgroup: Path) -> None:
        (cgroup / "cgroup.procs").write_text(str(pid))

    def expose_borrowers(self, cgroup: Path) -> None:
        """Under dmem, zero the reservation of the topmost ancestor, as NVIDIA advises after each limit.

        Otherwise MPS may not notice a borrower while that ancestor is within the sum of its descendants'
        reservations, which includes any that were never cleared.
        """
        reservations = self.root / cgroup.relative_to(self.root).parts[0] / "dmem.min"
        words = _words(reservations)
        for region, reserved in zip(words[::2], words[1::2]):
            if region.startswith("nvidia/") and reserved != "0":
                reservations.write_text(f"{region} 0")

    def clear(self, cgroup: Path, devices: Iterable[Device]) -> None:
        """Lift the limits, and remove the cgroup unless its owner is still using it."""
        if not cgroup.exists():
            return
        for device in devices:
            if device.limit(cgroup) != NO_LIMIT:
                device.set_limit(cgroup, NO_LIMIT)
        for directory in (cgroup / _PIN, cgroup):
            try:
                directory.rmdir()
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.EBUSY, errno.ENOTEMPTY):
                    raise CgroupError(f"cannot remove {directory}") from error

    def try_limit(self, parent: Path, device: Device) -> None:
        """Prove on a scratch cgroup that a child of `parent` can be limited. A version number cannot."""
        scratch = parent / f"slurm-fraction-probe-{device.minor}"
        try:
            scratch.mkdir(exist_ok=True)
        except OSError as error:
            raise CgroupError(f"cannot create a cgroup in {parent}") from error
        try:
            self.limit(scratch, device, _TRIAL_LIMIT)
        finally:
            with contextlib.suppress(FractionError):
                self.clear(scratch, [device])
