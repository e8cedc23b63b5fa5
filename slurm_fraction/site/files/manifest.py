"""What the last `configure --apply` installed."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from slurm_fraction.core import hostlist, text_file
from slurm_fraction.core.errors import FractionError
from slurm_fraction.site.inventory.cluster_gpus import Inventory

NAME = "manifest.json"
_FORMAT = 1
_MOST_MIB = 8


@dataclass(frozen=True)
class Manifest:
    shard_mib: int
    #: For each shared node, the type, shards and mode of its GPUs. A queued fraction relies on these.
    layout: Mapping[str, str]
    #: The installed files, relative to `fraction/`.
    files: tuple[str, ...]

    @classmethod
    def of(cls, shard_mib: int, inventory: Inventory, files: Iterable[str]) -> Manifest:
        layout = {
            node.name: " ".join(
                f"{gpu.gres_type or 'gpu'}:{gpu.shards}:{gpu.mode.value if gpu.mode else 'any'}"
                for gpu in node.gpus
            )
            for node in inventory.nodes
            if any(gpu.shards for gpu in node.gpus)
        }
        return cls(shard_mib, layout, tuple(sorted(files)))

    def text(self) -> str:
        groups: dict[str, list[str]] = {}
        for node, gpus in self.layout.items():
            groups.setdefault(gpus, []).append(node)
        layout = {hostlist.fold(nodes): gpus for gpus, nodes in groups.items()}
        data = {"version": _FORMAT, "shard_mib": self.shard_mib, "layout": layout, "files": self.files}
        return json.dumps(data, indent=2) + "\n"

    @classmethod
    def read(cls, install: Path) -> Manifest | None:
        """Read the manifest in this directory. Returns None if there is none."""
        path = install / NAME
        if not path.exists():
            return None
        try:
            data = json.loads(text_file.read_bytes(path, _MOST_MIB))
            if data["version"] != _FORMAT:
                raise FractionError(f"{path} was written by a newer slurm-fraction; use that release")
            layout = {node: gpus for names, gpus in data["layout"].items() for node in hostlist.expand(names)}
            # `configure` deletes these files, so none may lie outside the directory.
            files = tuple(name for name in data["files"] if not name.startswith("/") and ".." not in name)
            return cls(int(data["shard_mib"]), layout, files)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise FractionError(
                f"{path} is damaged; wait until no fraction is queued, then delete it"
            ) from None
