"""The private directory in StateSaveLocation that holds each user's history for `gpu_mem:auto`.

job_submit.lua writes the files. `configure` makes the directory, because Lua can neither make one nor set a
mode.
"""

from __future__ import annotations

import contextlib
import os
import pwd
import re
from collections.abc import Iterator
from pathlib import Path

from slurm_fraction.site.inventory.cluster_gpus import Inventory
from slurm_fraction.slurm.conf.files import SlurmConf

NAME = "fraction_sizes.d"
#: Version 0.1.0 wrote these into StateSaveLocation itself, where every user could read them.
_PUBLIC_FILE = re.compile(r"fraction_sizes\.(\d+(?:\.new)?)")
REMEDY = "run `slurm-fraction configure --apply` on the controller, as root"


def state_directory(conf: SlurmConf) -> Path:
    return Path(conf.get("StateSaveLocation") or Inventory.state_save_location)


def has_controller_state(state: Path) -> bool:
    """Whether slurmctld has kept its state there. Other hosts may have an empty directory of that name."""
    return os.path.exists(state / "clustername")


def slurm_uid(conf: SlurmConf) -> int:
    user = conf.get("SlurmUser") or "root"
    return int(user) if user.isdigit() else pwd.getpwnam(user).pw_uid


def public_files(state: Path) -> dict[Path, str]:
    """The histories that version 0.1.0 left readable, each with its name in the private directory."""
    matches = (_PUBLIC_FILE.fullmatch(name) for name in os.listdir(state))
    return {state / match[0]: match[1] for match in matches if match}


@contextlib.contextmanager
def _acting_as(uid: int) -> Iterator[None]:
    """Act as SlurmUser, since root may have no rights on NFS, and must not follow that user's links."""
    before = os.geteuid()
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(before)


def _move_in(state: Path) -> None:
    private = state / NAME
    private.mkdir(0o700, exist_ok=True)
    private.chmod(0o700)
    for path, name in public_files(state).items():
        # If a private file exists, job_submit.lua has already copied the public file's runs into it.
        with contextlib.suppress(FileNotFoundError):
            if name.endswith(".new") or (private / name).exists():
                path.unlink()
            else:
                path.rename(private / name)


def prepare(conf: SlurmConf) -> list[str]:
    """Make the directory, and move public files into it. Returns notes for the admin."""
    state = state_directory(conf)
    if not (conf.get("StateSaveLocation") or has_controller_state(state)):
        return []
    try:
        with _acting_as(slurm_uid(conf)):
            _move_in(state)
    except (OSError, KeyError) as error:
        return [
            f"SlurmUser cannot set up {state / NAME} from this host ({error}), so slurmctld keeps what "
            f"gpu_mem:auto learns in memory. Once slurmctld has started, {REMEDY}."
        ]
    return []
