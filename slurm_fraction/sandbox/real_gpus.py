"""This host's own GPUs and driver, in the simulator's place."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

from slurm_fraction.core.errors import FractionError
from slurm_fraction.nvidia.daemon import CONTROL
from slurm_fraction.nvidia.nvml import Driver, NvmlError
from slurm_fraction.sandbox.layout import Options


class RealGpus:
    def __init__(self, device_dir: str = Options.device_dir) -> None:
        self._device_dir, driver = device_dir, Driver()
        try:
            self._version, self.devices = (
                driver.version(),
                sorted(driver.devices(), key=lambda gpu: gpu.minor),
            )
        except NvmlError as error:
            raise FractionError("--real-gpus needs an NVIDIA driver that works; try `nvidia-smi`") from error
        if not self.devices:
            raise FractionError("--real-gpus needs a GPU, and NVML shows none that answers")
        if missing := [str(file) for file in self.device_files() if not file.exists()]:
            raise FractionError(f"Slurm needs the device file {missing[0]}, which this host lacks")

    def options(self, wanted: Options) -> Options:
        """One node with every GPU, each taken to be like the smallest."""
        smallest = min(self.devices, key=lambda device: device.total_mib)
        model = re.search(r"\w*\d\w*", smallest.name.lower(), re.ASCII)
        return replace(
            wanted,
            real_gpus=True,
            nodes=1,
            gpus=len(self.devices),
            device_dir=self._device_dir,
            gpu_memory_mib=smallest.total_mib,
            model=model[0] if model else "nvidia",
            driver=int(self._version.partition(".")[0]),
        )

    def device_files(self) -> list[Path]:
        return [Path(self._device_dir, f"nvidia{device.minor}") for device in self.devices]


def environment() -> dict[str, str]:
    """What lets daemons and jobs find the driver's programs and libraries where the caller finds them."""
    control = shutil.which(CONTROL)
    found = {"PATH": control and os.path.dirname(control), "LD_LIBRARY_PATH": os.getenv("LD_LIBRARY_PATH")}
    return {name: value for name, value in found.items() if value}
