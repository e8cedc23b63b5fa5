"""What every check is given: a site's files, its settings and a way to ask its Slurm."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from slurm_fraction.core.config import Config
from slurm_fraction.site.billing.kinds import GpuKinds
from slurm_fraction.site.inventory import declared_gpus, slurm_settings
from slurm_fraction.slurm.client import SlurmClient, Version
from slurm_fraction.slurm.conf.files import ConfEntry, SlurmConf


@dataclass(frozen=True)
class CheckedSite:
    conf: SlurmConf
    config: Config
    config_path: Path
    cluster: SlurmClient
    #: Slurm's version, or None if Slurm is not installed on this host.
    version: Version | None
    #: The `fraction/` directory that slurm.conf names, or None if it names none.
    named_install: Path | None
    #: Where our files are read from. This differs from `named_install` when a copy is checked.
    install: Path

    @cached_property
    def shared_nodes(self) -> dict[str, ConfEntry]:
        return slurm_settings.shared_nodes(self.conf)

    @cached_property
    def kinds(self) -> GpuKinds:
        return GpuKinds(self.conf, self.conf)

    def shards(self, node: str) -> list[tuple[declared_gpus.DeclaredGpu, int]]:
        """Each of a node's GPUs with the number of shards that Slurm gives it."""
        return declared_gpus.declared_shards(self.conf, node)
