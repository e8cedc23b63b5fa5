"""This node's GPUs: from Slurm's index to the driver's device, and a lock for each."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator

from slurm_fraction.core.errors import FractionError
from slurm_fraction.node.runtime.liveness import Liveness
from slurm_fraction.nvidia.nvml import Device, Driver
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.local.slurmd import GpuFile, conf_stamp, gpu_files

_LOCK_TIMEOUT = 60.0
#: Every call under a lock has a time limit, and even a row of them that all run out ends sooner.
_HUNG_AFTER = 600.0


class Gpus:
    def __init__(self, client: SlurmClient, node: str, liveness: Liveness) -> None:
        self._liveness = liveness
        self._client = client
        self._node = node
        self._driver = Driver()
        self._files: list[GpuFile] = []
        self._stamp: object = None
        self._locks: dict[str, threading.RLock] = {}

    def files(self) -> list[GpuFile]:
        """In Slurm's order. The caller that sees a change in Slurm's configuration reads them again.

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

    def at(self, index: int) -> tuple[GpuFile, Device]:
        """Slurm's index, NVML's index and the device's minor number can all differ."""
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
        """Held while what is set up on these GPUs changes. Sampling and the watchdog never wait for it."""
        with contextlib.ExitStack() as held:
            for uuid in sorted(uuids):
                lock = self._locks.setdefault(uuid, threading.RLock())
                if not lock.acquire(timeout=_LOCK_TIMEOUT):
                    raise FractionError(f"earlier work on {uuid} has hung")
                held.callback(lock.release)
                held.enter_context(self._liveness.expecting_within(_HUNG_AFTER, f"work on {uuid}"))
            yield
