"""Asking slurmdbd's MariaDB for a setting under which our writes of records can crash slurmdbd."""

from __future__ import annotations

import os

from slurm_fraction.core import commands
from slurm_fraction.core.errors import FractionError
from slurm_fraction.slurm.conf.files import SlurmConf

SNAPSHOT_ISOLATION = "innodb_snapshot_isolation"

_OPTIONS = {"storagehost": "--host", "storageport": "--port", "storageuser": "--user"}


def has_snapshot_isolation(conf: SlurmConf) -> bool | None:
    """Ask the database whether the setting is on, connecting as slurmdbd does.

    Returns None if this host cannot ask, because it lacks slurmdbd.conf, the right to read that file or
    MariaDB's client, or if the database does not answer.
    """
    try:
        # slurmdbd.conf holds a password, so it must not enter `conf.files`, which are copied to other hosts.
        lines = SlurmConf(conf.directory / "slurmdbd.conf").statements
        settings = {pair.key.lower(): pair.value for line in lines for pair in line.pairs}
        argv = ["mariadb", "--no-defaults", "--batch", "--skip-column-names"]
        argv += (f"{flag}={settings[key]}" for key, flag in _OPTIONS.items() if key in settings)
        # Like slurmdbd, take the socket for localhost even where a port is given.
        if settings.get("storagehost", "localhost") == "localhost":
            argv.append("--protocol=socket")
        argv.append(f"--execute=SHOW GLOBAL VARIABLES LIKE '{SNAPSHOT_ISOLATION}'")
        # Unlike an argument, a variable is hidden from other users.
        environment = {**os.environ, "MYSQL_PWD": settings.get("storagepass", "")}
        return commands.run(argv, timeout=10, env=environment).stdout.split()[-1:] == ["ON"]
    except FractionError:
        return None
