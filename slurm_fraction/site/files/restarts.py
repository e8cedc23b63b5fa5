"""The restarts of Slurm's daemons that `configure` has asked for, so that `check` can see if one is due."""

from __future__ import annotations

import contextlib
import json

from slurm_fraction.core import text_file
from slurm_fraction.core.errors import FractionError
from slurm_fraction.site.files.changes import BACKUP_DIR
from slurm_fraction.slurm.conf.files import SlurmConf

#: In this order, because a slurmctld that hears from a slurmd with the old files drains its node.
RESTART = "stop slurmctld, restart every slurmd, and start slurmctld"


def restart_order(conf: SlurmConf) -> str:
    """A configless slurmd gets its files from slurmctld, which must therefore come first."""
    if conf.has("SlurmctldParameters", "enable_configless"):
        return "restart slurmctld, then every slurmd"
    return RESTART


RESTARTS_FILE = "restarts.json"


def restarts(conf: SlurmConf) -> dict[str, int]:
    """By node, when `configure` last asked for a restart of its slurmd. slurmctld's is under ""."""
    with contextlib.suppress(FractionError, ValueError, TypeError, AttributeError):
        asked = json.loads(text_file.read_bytes(conf.directory / BACKUP_DIR / RESTARTS_FILE, 8))
        return {node: int(when) for node, when in asked.items()}
    return {}
