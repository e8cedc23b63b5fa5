"""Questions about slurm.conf that several parts of `configure` and `check` ask."""

from __future__ import annotations

from pathlib import Path

from slurm_fraction.site.inventory.cluster_gpus import Release
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.conf.files import ConfEntry, SlurmConf


def has_database(conf: SlurmConf) -> bool:
    """Whether Slurm stores its accounting in slurmdbd."""
    return (conf.get("AccountingStorageType") or "").lower().endswith("slurmdbd")


def is_configless(conf: SlurmConf) -> bool:
    return conf.has("SlurmctldParameters", "enable_configless")


def tracks_by_cgroup(conf: SlurmConf) -> bool:
    return (conf.get("ProctrackType") or "cgroup").lower().endswith("cgroup")


def has_cons_tres(conf: SlurmConf, release: Release) -> bool:
    default = "cons_tres" if release >= releases.CONS_TRES_BY_DEFAULT else "linear"
    return (conf.get("SelectType") or default).lower().endswith("cons_tres")


def shared_nodes(conf: SlurmConf) -> dict[str, ConfEntry]:
    """The nodes that have shards, each with its line of slurm.conf."""
    return {name: record for name, record in conf.nodes.items() if record.count("shard")}


def plugstack_path(conf: SlurmConf) -> Path:
    """The file that lists the site's SPANK plugins."""
    return conf.directory / (conf.get("PlugStackConfig") or "plugstack.conf")
