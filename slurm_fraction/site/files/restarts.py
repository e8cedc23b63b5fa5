"""The restarts of Slurm's daemons that `configure` has asked for, so that `check` can see if one is due."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Collection

from slurm_fraction.core import text_file
from slurm_fraction.core.errors import FractionError
from slurm_fraction.site.files.changes import BACKUP_DIR, Change
from slurm_fraction.site.inventory.slurm_settings import is_configless
from slurm_fraction.slurm.conf.files import SlurmConf

_FILE = "restarts.json"
#: In the file, this key stands for slurmctld. Every other key is a node's name, and stands for its slurmd.
SLURMCTLD = ""


def restart_order(conf: SlurmConf) -> str:
    """Say in which order the admin must restart Slurm's daemons."""
    if is_configless(conf):
        # A configless slurmd gets its files from slurmctld, which must therefore come first.
        return "restart slurmctld, then every slurmd"
    # A slurmctld that hears from a slurmd with the old files drains its node.
    return "stop slurmctld, restart every slurmd, and start slurmctld"


def asked_at(conf: SlurmConf) -> dict[str, int]:
    """For each daemon, the time at which `configure` last asked for its restart."""
    with contextlib.suppress(FractionError, ValueError, TypeError, AttributeError):
        asked = json.loads(text_file.read_bytes(conf.directory / BACKUP_DIR / _FILE, 8))
        return {daemon: int(when) for daemon, when in asked.items()}
    return {}


def remember(conf: SlurmConf, daemons: Collection[str]) -> list[Change]:
    """The change, if any, that notes that these daemons are due for a restart from now on."""
    if not daemons:
        return []
    text = json.dumps({**asked_at(conf), **dict.fromkeys(daemons, int(time.time()))})
    return [Change.to(conf.directory / BACKUP_DIR / _FILE, text + "\n", 0o644)]
