"""The directory in StateSaveLocation that keeps each user's history of sizes from all other users.

job_submit.lua writes the files, but Lua can neither make a directory nor set a mode.
"""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from slurm_fraction.site.checks.subject import Finding, Subject
from slurm_fraction.site.inventory import Inventory
from slurm_fraction.slurm.conf.files import SlurmConf

NAME = "fraction_sizes.d"
#: Version 0.1.0 wrote these into StateSaveLocation itself, where every user could read them.
_PUBLIC_FILE = re.compile(r"fraction_sizes\.(\d+(?:\.new)?)")
_REMEDY = "run `slurm-fraction configure --apply` on the controller, as root"


def _state_directory(conf: SlurmConf) -> Path:
    return Path(conf.get("StateSaveLocation") or Inventory.state_save_location)


def _has_served(state: Path) -> bool:
    """Whether slurmctld has kept its state there. Other hosts may have an empty directory of that name."""
    return os.path.exists(state / "clustername")


def _slurm_uid(conf: SlurmConf) -> int:
    user = conf.get("SlurmUser") or "root"
    return int(user) if user.isdigit() else pwd.getpwnam(user).pw_uid


def _public_files(state: Path) -> dict[Path, str]:
    """Each with its name in the private directory."""
    matches = (_PUBLIC_FILE.fullmatch(name) for name in os.listdir(state))
    return {state / match[0]: match[1] for match in matches if match}


@contextlib.contextmanager
def _acting_as(uid: int) -> Iterator[None]:
    """On NFS root may have no rights, and elsewhere it must not follow a link of SlurmUser's."""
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
    for path, name in _public_files(state).items():
        # job_submit.lua takes over the runs of a public file before it writes the private one.
        with contextlib.suppress(FileNotFoundError):
            if name.endswith(".new") or (private / name).exists():
                path.unlink()
            else:
                path.rename(private / name)


def prepare(conf: SlurmConf) -> list[str]:
    """Make the directory, and move public files into it. Returns notes for the admin."""
    state = _state_directory(conf)
    if not (conf.get("StateSaveLocation") or _has_served(state)):
        return []
    try:
        with _acting_as(_slurm_uid(conf)):
            _move_in(state)
    except (OSError, KeyError) as error:
        return [
            f"SlurmUser cannot set up {state / NAME} from this host ({error}), so slurmctld keeps what "
            f"gpu_mem:auto learns in memory. Once slurmctld has started, {_REMEDY}."
        ]
    return []


def _faults(state: Path, uid: int) -> Iterator[str]:
    if public := _public_files(state):
        yield f"other users can read {len(public)} histories of sizes, such as {min(public).name}"
    if not (state / NAME).is_dir():
        yield f"{NAME} is missing, so what gpu_mem:auto learns is lost when slurmctld restarts"
        return
    status = (state / NAME).stat()
    if status.st_uid != uid:
        yield f"{NAME} does not belong to SlurmUser; first give it to that user with `chown -R`"
    elif stat.S_IMODE(status.st_mode) & 0o777 != 0o700:
        yield f"{NAME} needs the mode 0700, so that only slurmctld reads and writes the histories of sizes"


def check(site: Subject) -> Iterator[Finding]:
    state = _state_directory(site.conf)
    if site.named_install and _has_served(state) and os.access(state, os.R_OK):
        try:
            uid = _slurm_uid(site.conf)
        except KeyError:
            return
        yield from (Finding("size-history", str(state), fault, _REMEDY) for fault in _faults(state, uid))
