"""The one setting of slurmdbd's database that our writes make dangerous."""

from __future__ import annotations

import os

from slurm_fraction.core import commands
from slurm_fraction.core.errors import FractionError
from slurm_fraction.slurm.conf.files import SlurmConf

SNAPSHOT_ISOLATION = "innodb_snapshot_isolation"

_OPTIONS = {"storagehost": "--host", "storageport": "--port", "storageuser": "--user"}


def has_snapshot_isolation(conf: SlurmConf) -> bool | None:
    """Ask the database, connecting as slurmdbd does.

    None if this host cannot: it lacks slurmdbd.conf, the right to read it, MariaDB's client or an answer.
    """
    try:
        # Not through `conf`, whose files are copied to other hosts. This one holds a password.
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
