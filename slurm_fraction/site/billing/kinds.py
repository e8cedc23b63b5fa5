"""Counting a site's GPUs by their type and shards, for the arithmetic of weights and limits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from slurm_fraction.site.inventory import declared_gpus
from slurm_fraction.slurm.conf.files import SlurmConf
from slurm_fraction.slurm.gpu_models import site_type


class GpuKind(NamedTuple):
    """A GPU's type and shards before and after a change. Types are in lower case, and '' means untyped."""

    old_type: str
    old_shards: int
    type: str
    shards: int

    @property
    def model(self) -> str:
        """The type that the site gave the GPU, without any suffix of ours."""
        return site_type(self.type)


class GpuKinds:
    """How many GPUs of each kind the nodes have, when `before` becomes `after`."""

    def __init__(self, before: SlurmConf, after: SlurmConf) -> None:
        self._conf = after
        self._on_node = {}
        for node in (node for node, record in after.nodes.items() if record.count("gpu")):
            new = declared_gpus.declared_shards(after, node)
            old = declared_gpus.declared_shards(before, node) if node in before.nodes else []
            # New types can change the order of GPUs, so they are matched by device file. A GPU without a file
            # never gets a new type, and is matched by position.
            by_file = {device.file: (device, shards) for device, shards in old if device.file}
            pairs = [
                by_file.get(d.file or "") or (old[i] if i < len(old) else (d, 0))
                for i, (d, _) in enumerate(new)
            ]
            self._on_node[node] = [
                GpuKind((was.type or "").lower(), had, (device.type or "").lower(), shards)
                for (was, had), (device, shards) in zip(pairs, new)
            ]

    def everywhere(self) -> Counter[GpuKind]:
        return self._count(self._on_node)

    def in_partitions(self, *names: str) -> Counter[GpuKind]:
        members = {node for name in names for node in self._conf.members(self._conf.partitions[name])}
        return self._count(node for node in self._on_node if node in members)

    def _count(self, nodes: Iterable[str]) -> Counter[GpuKind]:
        return Counter(kind for node in nodes for kind in self._on_node[node])
