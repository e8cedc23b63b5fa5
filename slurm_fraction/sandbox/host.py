"""The host's programs that a sandbox is made of."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
from pathlib import Path

from slurm_fraction.core.errors import FractionError
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.client import SlurmClient, Version

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

#: Each program, and the Debian or Ubuntu package that has it.
_PACKAGES = {
    "mariadb-install-db": "mariadb-server",
    "mariadbd": "mariadb-server",
    "munged": "munge",
    "scontrol": "slurm-client",
    "sinfo": "slurm-client",
    "slurmctld": "slurmctld",
    "slurmd": "slurmd",
    "slurmdbd": "slurmdbd",
}


def _which(name: str) -> str | None:
    # An ordinary user's PATH lacks the daemons' directories.
    return shutil.which(name, path=f"{os.environ.get('PATH', '')}:{SYSTEM_PATH}:/usr/libexec")


def program(name: str) -> str:
    return os.path.abspath(found) if (found := _which(name)) else name


def require_programs() -> None:
    missing = [name for name in _PACKAGES if not _which(name)]
    if missing:
        packages = " ".join(dict.fromkeys(_PACKAGES[name] for name in missing))
        raise FractionError(
            f"a sandbox needs {', '.join(missing)}; on Debian or Ubuntu run `make setup` in a checkout, "
            f"or install the packages {packages}"
        )
    if slurm_release() < releases.SHARDS:
        raise FractionError(
            "Slurm {}.{:02} has no shards; a sandbox needs 22.05 or later, ".format(*slurm_release())
            + "as in Debian 12 and Ubuntu 24.04"
        )


@functools.cache
def can_unshare_mounts() -> bool:
    """That takes root, and a container may deny it even to root."""
    argv = [program("unshare"), "--mount", "--propagation=slave", "true"]
    return bool(_which("unshare")) and subprocess.run(argv, capture_output=True, check=False).returncode == 0


def slurm_release() -> tuple[int, int]:
    """Such as (24, 11)."""
    return slurm_version()[:2]


@functools.cache
def slurm_version() -> Version:
    return SlurmClient(Path(program("slurmd")).parent).version()
