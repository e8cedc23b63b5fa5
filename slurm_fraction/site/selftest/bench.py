"""What one check works with. Whatever it makes through its `Bench` is undone when the check ends."""

from __future__ import annotations

import contextlib
import itertools
import os
import pwd
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from slurm_fraction.core.errors import FractionError
from slurm_fraction.nvidia.cgroups import CgroupError, Hierarchy
from slurm_fraction.nvidia.client import Client
from slurm_fraction.nvidia.daemon import COMMAND_TIMEOUT, CONTROL
from slurm_fraction.nvidia.mps2 import Mps2
from slurm_fraction.nvidia.mps3 import Mps3
from slurm_fraction.nvidia.mps_features import MpsFeatures
from slurm_fraction.nvidia.nvml import Device, Limit

#: The limit that the checks set.
LIMIT_MIB = 3072
#: The lower limit that the checks set for a step.
STEP_LIMIT_MIB = 2048
#: No limit counts managed memory, so the checks take only this much of it. They set a limit of the same size,
#: of which the CUDA context has already taken a part.
MANAGED_MIB = 1024
#: One process can hold this under the limit, and two cannot.
OVER_HALF_MIB = 1792


class Unavailable(Exception):
    """This node lacks what a check needs, which is no failure."""


class Failed(FractionError):
    """A claim does not hold."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


@dataclass(frozen=True)
class BenchSetup:
    driver: str
    device: Device
    #: What MPS offers, or a sentence that says why it cannot be checked.
    features: MpsFeatures | str
    cgroups: Hierarchy
    #: The ordinary user to try things as. None unless we are root.
    user: pwd.struct_passwd | None


class Bench(contextlib.ExitStack):
    def __init__(self, setup: BenchSetup, directory: Path) -> None:
        super().__init__()
        self.device, self.driver, self.cgroups = setup.device, setup.driver, setup.cgroups
        self._features = setup.features
        self._user, self._directory = setup.user, directory
        self._numbers = itertools.count()

    @property
    def features(self) -> MpsFeatures:
        if isinstance(self._features, str):
            raise Unavailable(self._features)
        return self._features

    @property
    def user(self) -> pwd.struct_passwd:
        if self._user is None:
            raise Unavailable("needs root, to act as a second user")
        return self._user

    def _environment(self, pipes: Path | None) -> dict[str, str]:
        """A client's variables. Without `pipes`, they keep it away from any MPS daemon that the node has."""
        env = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
        env["CUDA_VISIBLE_DEVICES"] = self.device.uuid
        env["CUDA_MPS_PIPE_DIRECTORY"] = str(pipes or self._directory / "none")
        return env

    def client(
        self,
        pipes: Path | None = None,
        *,
        cgroup: Path | None = None,
        user: pwd.struct_passwd | None = None,
        env: Mapping[str, str] | None = None,
        launcher: Sequence[str] = (),
    ) -> Client:
        client = Client({**self._environment(pipes), **(env or {})}, user, launcher=launcher)
        self.callback(client.close)
        if cgroup:
            (cgroup / "cgroup.procs").write_text(str(client.pid))
        return client

    def command_as_user(self, pipes: Path, *args: str, stdin: str = "") -> None:
        """Send one of our own daemons a command as the ordinary user. The caller checks only its effect."""
        subprocess.run(
            [CONTROL, *args],
            input=stdin.encode(),
            env=self._environment(pipes),
            user=self.user.pw_uid,
            group=self.user.pw_gid,
            extra_groups=[],
            capture_output=True,
            timeout=COMMAND_TIMEOUT,
        )

    def new_path(self) -> Path:
        return self._directory / str(next(self._numbers))

    def mps2(self, limit_mib: int | None = LIMIT_MIB, *, multiuser: bool = False) -> Mps2:
        features = self.features  # This raises `Unavailable` where MPS cannot be tried at all.
        if multiuser and not features.multiuser:
            raise Unavailable("needs root and driver 555")
        mps = Mps2(self.new_path())
        self.callback(mps.stop)
        mps.start([self.device.uuid], multiuser)
        mps.limit_clients([limit_mib] if limit_mib else [])
        return mps

    def require_v3(self, *, weights: bool = False) -> None:
        if not (self.features.weights if weights else self.features.v3):
            raise Unavailable(f"needs root and driver {620 if weights else 615}")

    def mps3(self, *, weights: bool = False) -> Mps3:
        self.require_v3(weights=weights)
        mps = Mps3(self.new_path())
        self.callback(mps.stop)
        mps.start(uuids=[self.device.uuid])
        return mps

    def parent_cgroup(self) -> Path:
        """Make a cgroup below the root, which stands for the scope that Slurm puts its jobs in."""
        if not self.device.offers_limits():
            raise Unavailable("needs driver 615, and nvidia-ml-py 13.615")
        root = self.cgroups.root
        try:
            controller = self.cgroups.controller()
            if controller not in (root / "cgroup.subtree_control").read_text().split():
                self.callback(self._withdraw, controller)
            return self.cgroup(root, f"slurm-fraction-selftest-{os.getpid()}-{next(self._numbers)}")
        except CgroupError as error:
            raise Unavailable(str(error)) from None
        except PermissionError:
            raise Unavailable("needs root, to make cgroups") from None

    def _withdraw(self, controller: str) -> None:
        # The kernel refuses this if anyone has begun to use the controller meanwhile.
        with contextlib.suppress(OSError):
            (self.cgroups.root / "cgroup.subtree_control").write_text(f"-{controller}")

    def cgroup(self, parent: Path, name: str) -> Path:
        (parent / name).mkdir()
        self.callback(self.cgroups.clear, parent / name, [])
        return parent / name

    def job(self, parent: Path, limit: Limit) -> Path:
        """A cgroup that is limited as the agent limits a job's. Processes go into cgroups below it."""
        job = self.cgroup(parent, f"job_{next(self._numbers)}")
        self.callback(self.cgroups.clear, job, [self.device])
        self.cgroups.limit(job, self.device, limit)
        return job

    def task(self, job: Path, pipes: Path | None = None, env: Mapping[str, str] | None = None) -> Client:
        """A process in a new step of the job."""
        return self.client(pipes, cgroup=self.cgroup(job, f"step_{next(self._numbers)}"), env=env)
