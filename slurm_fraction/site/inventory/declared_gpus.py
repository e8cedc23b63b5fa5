"""A node's GPUs as slurm.conf, gres.conf and fraction.yaml declare them."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from slurm_fraction.core import hostlist
from slurm_fraction.core.config import Config, NodeGroup
from slurm_fraction.slurm.conf.files import SlurmConf
from slurm_fraction.slurm.conf.syntax import Statement
from slurm_fraction.slurm.gres import parse_count

#: How a MIG device shows in a GRES type or in a device file's name.
_MIG = re.compile(r"\d+g\.\d+gb|nvidia-cap|nvidia-mig", re.IGNORECASE)
#: The name of the model that GPUs get if no file gives them a type.
UNTYPED = "gpu"


@dataclass(frozen=True)
class DeclaredGpu:
    """A GPU as the site declared it."""

    type: str | None
    #: The device file, or None if AutoDetect finds the GPU.
    file: str | None
    #: The line of gres.conf that lists the GPU, if one does.
    line: Statement | None

    @property
    def named_type(self) -> str | None:
        """Its type in the node's `Gres=`, or else the Type that only gres.conf gives it."""
        return self.type or (self.line.get("Type") if self.line else None)

    @property
    def shareable(self) -> bool:
        """Whether it can have shards, which neither a MIG device nor another vendor's GPU can."""
        get = self.line.get if self.line else lambda key: None
        flags = (get("Flags") or "").lower()
        foreign = re.search("amd_|intel_", flags) and "nvidia" not in flags
        names = f"{self.type} {get('Type')} {self.file}"
        return not (foreign or get("MultipleFiles") or "/dev/dri/" in names or _MIG.search(names))


def devices(conf: SlurmConf, node: str) -> list[DeclaredGpu]:
    """A node's GPUs in Slurm's order: by the types in its `Gres=`, then as gres.conf lists them."""
    listed = [
        DeclaredGpu(line.get("Type"), file, line)
        for line in conf.gres_lines(node, "gpu")
        for file in line.names("File") or [line.get("MultipleFiles") or ""]
        if file
    ]
    found: list[DeclaredGpu] = []
    record = conf.nodes[node]
    if record.count("gpu") > 1024:
        raise record.statement.fault(f"{node} has more GPUs than the 1024 that Slurm allows")
    for gres in (gres for gres in record.gres if gres.name == "gpu"):
        matching = [d for d in listed if not gres.type or (d.type or "").lower() == gres.type.lower()]
        taken = matching[: gres.count]
        listed = [device for device in listed if device not in taken]
        found += (replace(device, type=gres.type) for device in taken)
        found += [DeclaredGpu(gres.type, None, None)] * (gres.count - len(taken))
    return found


def declared_shards(conf: SlurmConf, node: str) -> list[tuple[DeclaredGpu, int]]:
    """Each of a node's GPUs with the shards that Slurm gives it."""
    found = devices(conf, node)
    by_file = {}
    for line in conf.gres_lines(node, "shard"):
        files = line.names("File")
        for file in files:
            by_file[file] = (parse_count(line.get("Count") or "") or len(files)) // len(files)
    if not by_file:
        total = conf.nodes[node].count("shard")
        return [(device, total // len(found)) for device in found]
    return [(device, by_file.get(device.file or "", 0)) for device in found]


def node_settings(config: Config, conf: SlurmConf) -> dict[str, NodeGroup]:
    """For each node, its entries under `nodes` in fraction.yaml, merged. The last to give a key counts."""
    settings = {name: NodeGroup(name, driver=config.driver) for name in conf.nodes}
    for group in config.nodes:
        for name in settings.keys() & hostlist.expand(group.names):
            known = settings[name]
            settings[name] = NodeGroup(
                name,
                group.model or known.model,
                group.driver or known.driver,
                known.sm_gpus if group.sm_gpus is None else group.sm_gpus,
                known.share if group.share is None else group.share,
            )
    return settings


def model_name(device: DeclaredGpu, group: NodeGroup) -> str | None:
    """The key under `models` in fraction.yaml that holds this GPU's size, or None if nothing names one."""
    return group.model or (device.named_type or "").lower() or None
