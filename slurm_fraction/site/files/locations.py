"""Where `configure` installs our files."""

from __future__ import annotations

from pathlib import Path

from slurm_fraction.core import resources
from slurm_fraction.slurm.conf.files import SlurmConf

CONFIG_NAME = "fraction.yaml"


def install_dir(conf: SlurmConf) -> Path:
    return conf.directory / "fraction"


def default_config(slurm_conf: Path) -> Path:
    """The fraction.yaml beside slurm.conf, or else the installed one, or else the shipped one."""
    candidates = (slurm_conf.parent / CONFIG_NAME, slurm_conf.parent / "fraction" / CONFIG_NAME)
    return next((path for path in candidates if path.exists()), resources.shipped(f"etc/{CONFIG_NAME}"))
