"""This node's GPUs: from Slurm's index to the driver's device, and a lock for each."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator

from slurm_fraction.core.config import NodePaths
from slurm_fraction.core.errors import FractionError
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.runtime.liveness import Liveness
from slurm_fraction.nvidia.nvml import Device, Driver
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.local.slurmd import GpuFile, conf_stamp, gpu_files
from slurm_fraction.slurm.nodes.unfit_gpus import WITHDRAWN

_LOCK_TIMEOUT = 60.0
#: Every call under a lock has a time limit, and even a row of them that all run out ends sooner.
_HUNG_AFTER = 600.0


class GpuFiles:
    """The device files of this node's GPUs, as slurmd lists them."""

    def __init__(self, client: SlurmClient, node: str) -> None:
        self._client = client
        self._node = node
        self._files: list[GpuFile] = []
        self._stamp: object = None

    def current(self) -> list[GpuFile]:
        """Return them in Slurm's order. A caller that sees a change in Slurm's files lists them again.

        The others go on with the last list meanwhile, since `slurmd -G` can take a minute.
        """
        if (stamp := conf_stamp()) != self._stamp or not self._files:
            self._stamp = stamp
            try:
                self._files = gpu_files(self._client, self._node)
            except FractionError:
                self._stamp = None
                # slurmd cannot have started with files that it cannot read, so the last answer stands.
                if not self._files:
                    raise
        return self._files


class Gpus:
    def __init__(
        self, files: GpuFiles, driver: Driver, paths: NodePaths, liveness: Liveness, clock: Clock
    ) -> None:
        self._files, self._driver, self._paths = files, driver, paths
        self._liveness, self._clock = liveness, clock
        self._locks: dict[str, threading.RLock] = {}
        #: By UUID, why a GPU's last trial client failed. Only `Trials` changes this and the next.
        self.failed_trials: dict[str, str] = {}
        #: The GPUs that the trial of eviction is filling.
        self.filled_by_trial: set[str] = set()

    def files(self) -> list[GpuFile]:
        return self._files.current()

    def withdrawn(self, index: int) -> str | None:
        """Say why an admin has taken this GPU out of sharing, if one has."""
        with contextlib.suppress(FileNotFoundError):
            return f"{WITHDRAWN}: {self._paths.withdrawal(index).read_text(errors='replace')}"
        return None

    def at(self, index: int) -> tuple[GpuFile, Device]:
        """Find a GPU by Slurm's index. That, NVML's index and the minor number can all differ."""
        files = self.files()
        if index >= len(files):
            raise FractionError(f"Slurm allocated GPU {index}, but `slurmd -G` lists only {len(files)}")
        file = files[index]
        device = self._driver.find(lambda device: device.minor == file.minor)
        if not device:
            raise FractionError(f"the NVIDIA driver has no working GPU at {file.path}")
        return file, device

    def driver_version(self) -> str:
        return self._driver.version()

    def devices(self) -> list[Device]:
        return self._driver.devices()

    def device(self, uuid: str) -> Device:
        device = self._driver.find(lambda device: device.uuid == uuid)
        if not device:
            raise FractionError(f"the NVIDIA driver has no working GPU {uuid}")
        return device

    @contextlib.contextmanager
    def locked(self, uuids: Iterable[str]) -> Iterator[None]:
        """Hold these locks to change what is set up on the GPUs. The watchdog never waits for them."""
        with contextlib.ExitStack() as held:
            for uuid in sorted(uuids):
                lock = self._locks.setdefault(uuid, threading.RLock())
                if not self._clock.acquire(lock, _LOCK_TIMEOUT):
                    raise FractionError(f"earlier work on {uuid} has hung")
                held.callback(lock.release)
                held.enter_context(self._liveness.expecting_within(_HUNG_AFTER, f"work on {uuid}"))
            yield
