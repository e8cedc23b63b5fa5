"""What the checks look at, and what they report."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from slurm_fraction.core.config import Config
from slurm_fraction.site.billing.kinds import Kinds
from slurm_fraction.site.inventory import declared_gpus, slurm_settings
from slurm_fraction.slurm.client import SlurmClient, Version
from slurm_fraction.slurm.conf.files import Record, SlurmConf


@dataclass(frozen=True)
class Subject:
    conf: SlurmConf
    config: Config
    config_path: Path
    cluster: SlurmClient
    #: None if no Slurm is installed here.
    version: Version | None
    #: The directory of our files that slurm.conf names. None if it names none.
    named_install: Path | None
    #: Where those files are here, which differs for a copy of the configuration.
    install: Path

    @cached_property
    def shared_nodes(self) -> dict[str, Record]:
        return slurm_settings.shared_nodes(self.conf)

    @cached_property
    def kinds(self) -> Kinds:
        return Kinds(self.conf, self.conf)

    def shards(self, node: str) -> list[tuple[declared_gpus.Device, int]]:
        return declared_gpus.declared_shards(self.conf, node)
