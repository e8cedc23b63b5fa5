"""Whether slurmctld can keep the histories of `gpu_mem:auto`, and no user can read them."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from slurm_fraction.site.check.checked_site import CheckedSite
from slurm_fraction.site.check.findings import Finding
from slurm_fraction.site.hooks.history_directory import (
    NAME,
    REMEDY,
    has_controller_state,
    public_files,
    slurm_uid,
    state_directory,
)


def _faults(state: Path, uid: int) -> Iterator[str]:
    if public := public_files(state):
        yield f"other users can read {len(public)} histories of sizes, such as {min(public).name}"
    if not (state / NAME).is_dir():
        yield f"{NAME} is missing, so what gpu_mem:auto learns is lost when slurmctld restarts"
        return
    status = (state / NAME).stat()
    if status.st_uid != uid:
        yield f"{NAME} does not belong to SlurmUser; first give it to that user with `chown -R`"
    elif stat.S_IMODE(status.st_mode) & 0o777 != 0o700:
        yield f"{NAME} needs the mode 0700, so that only slurmctld reads and writes the histories of sizes"


def check(site: CheckedSite) -> Iterator[Finding]:
    state = state_directory(site.conf)
    if site.named_install and has_controller_state(state) and os.access(state, os.R_OK):
        try:
            uid = slurm_uid(site.conf)
        except KeyError:
            return
        yield from (Finding("size-history", str(state), fault, REMEDY) for fault in _faults(state, uid))
