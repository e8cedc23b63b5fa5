"""Where `configure` installs our files, and what the installed ones say."""

from __future__ import annotations

from pathlib import Path

from slurm_fraction.core import config_file, resources
from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError
from slurm_fraction.slurm.conf.files import SlurmConf

CONFIG_NAME = "fraction.yaml"


def install_dir(conf: SlurmConf) -> Path:
    return conf.directory / "fraction"


def default_config(slurm_conf: Path) -> Path:
    """The admin's own file beside slurm.conf, else the installed copy, else the shipped defaults."""
    candidates = (slurm_conf.parent / CONFIG_NAME, slurm_conf.parent / "fraction" / CONFIG_NAME)
    return next((path for path in candidates if path.exists()), resources.shipped(f"etc/{CONFIG_NAME}"))


def installed_config(directory: Path) -> Config:
    """The settings in force. A damaged file must not stand in the way of mending or removing it."""
    try:
        return config_file.load(directory / CONFIG_NAME)
    except FractionError:
        return Config()
