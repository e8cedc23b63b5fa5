"""What this host's own driver says about its GPUs."""

from __future__ import annotations

import os
import re
import socket
from functools import cached_property

from slurm_fraction.core.config import Model
from slurm_fraction.nvidia import nvml
from slurm_fraction.site.inventory import declared_gpus
from slurm_fraction.slurm.conf.files import SlurmConf


def this_node(conf: SlurmConf) -> str | None:
    """This host's name in slurm.conf, if it is a node and only one."""
    if os.environ.get("SLURMD_NODENAME") in conf.nodes:
        return os.environ["SLURMD_NODENAME"]
    host = socket.gethostname()
    names = {host, host.partition(".")[0]}
    found: list[str] = []
    for record in dict.fromkeys(conf.nodes.values()):
        nodes = record.statement.names("NodeName")
        hosts = record.statement.names("NodeHostname") or nodes
        found += (node for node, name in zip(nodes, hosts) if name in names)
    return found[0] if len(found) == 1 else None


class LocalGpus:
    """This host's GPUs. The driver is not loaded until a method needs it."""

    def __init__(self) -> None:
        self.driver = nvml.Driver()

    @cached_property
    def _found(self) -> list[nvml.Device]:
        return self.driver.devices()

    def matching(self, device: declared_gpus.DeclaredGpu) -> list[nvml.Device]:
        """The real GPU for a declared one. Without a device file, every GPU that AutoDetect would accept."""
        if device.file:
            minor = re.search(r"\d+$", device.file)
            return [gpu for gpu in self._found if minor and gpu.minor == int(minor[0])]
        wanted = (device.type or "").lower()
        return [gpu for gpu in self._found if wanted in gpu.name.lower().replace(" ", "_")]

    def model(self, device: declared_gpus.DeclaredGpu) -> Model | None:
        """The size of the smallest real GPU that matches, or None if the driver shows none."""
        try:
            gpu = min(self.matching(device), key=lambda gpu: gpu.total_mib, default=None)
        except nvml.NvmlError:
            return None
        if gpu is None:
            return None
        model = Model(gpu.total_mib)
        if model.usable_mib > gpu.usable_mib:
            return Model(gpu.total_mib, gpu.total_mib - gpu.usable_mib)
        return model
