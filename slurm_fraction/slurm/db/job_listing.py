"""Asking sacct about many jobs at once."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from typing import BinaryIO

from slurm_fraction.core.commands import CommandError, CommandTimeout
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.rows import unguessable_delimiter

_EXPORT_TIMEOUT = 3600


def export(
    slurm: SlurmClient, columns: Sequence[str], filters: Sequence[str], file: BinaryIO, *, steps: bool = False
) -> None:
    """Have sacct write every run that passes `filters` into `file`, so that none is held in memory."""
    argv = [
        slurm.program("sacct"),
        *(() if steps else ("--allocations",)),
        *("--duplicates", "--parsable2", f"--delimiter={unguessable_delimiter()}"),
        "--noconvert",
        f"--format={','.join(columns)}",
        *filters,
    ]
    shown = ["sacct", *filters]
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.PIPE,
            env=slurm.environment(),
            timeout=_EXPORT_TIMEOUT,
        )
    except OSError as error:
        raise CommandError(shown, f"cannot be started ({error.strerror})") from None
    except subprocess.TimeoutExpired:
        raise CommandTimeout(shown, f"gave no answer in {_EXPORT_TIMEOUT} s") from None
    if done.returncode or not os.fstat(file.fileno()).st_size:
        raise CommandError(shown, "failed", done.stderr.decode(errors="replace"))


def recent_admin_comments(slurm: SlurmClient) -> list[str]:
    return slurm.run("sacct", "-anXP", "--starttime=now-15minutes", "--format=AdminComment").splitlines()
