"""Questions about slurm.conf that several parts of `configure` and `check` ask."""

from __future__ import annotations

from slurm_fraction.site.inventory.cluster_gpus import Release
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.conf.files import SlurmConf


def has_database(conf: SlurmConf) -> bool:
    return (conf.get("AccountingStorageType") or "").lower().endswith("slurmdbd")


def is_configless(conf: SlurmConf) -> bool:
    return conf.has("SlurmctldParameters", "enable_configless")


def tracks_by_cgroup(conf: SlurmConf) -> bool:
    return (conf.get("ProctrackType") or "cgroup").lower().endswith("cgroup")


def has_cons_tres(conf: SlurmConf, release: Release) -> bool:
    default = "cons_tres" if release >= releases.CONS_TRES_BY_DEFAULT else "linear"
    return (conf.get("SelectType") or default).lower().endswith("cons_tres")
