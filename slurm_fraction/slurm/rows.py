"""Reading the rows of squeue, sinfo and sacct, whatever text users have put into their fields."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence

from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.errors import FractionError
from slurm_fraction.slurm.client import SlurmClient


def unguessable_delimiter() -> str:
    """Slurm prints names and comments raw, so only a delimiter that no user knows keeps rows apart."""
    return f"|{os.urandom(8).hex()}|"


def split_rows(text: str, delimiter: str, width: int) -> Iterator[list[str]]:
    """Split output in which every field, the last too, ends in `delimiter`."""
    values = text.split(delimiter)
    if values.pop().strip() or len(values) % width:
        raise FractionError(f"Slurm printed a row that does not have {width} fields: {text[-200:]!r}")
    for first in range(0, len(values), width):
        yield [values[first].removeprefix("\n"), *values[first + 1 : first + width]]


def squeue(
    slurm: SlurmClient, fields: Sequence[str], *options: str, timeout: float = 20
) -> list[dict[str, str]]:
    """Run squeue, and return each job's `fields` by their names in `--Format`. Unset fields are empty."""
    delimiter = unguessable_delimiter()
    columns = ",".join(f"{name}:{delimiter}" for name in fields)
    text = slurm.run(
        "squeue", "--local", "--all", "--noheader", *options, f"--Format={columns}", timeout=timeout
    )
    return [
        {name: "" if value in ("(null)", "N/A") else value for name, value in zip(fields, values)}
        for values in split_rows(text, delimiter, len(fields))
    ]


@contextlib.contextmanager
def ignoring_unknown_job() -> Iterator[None]:
    """Leave the block without an error if a command fails because slurmctld does not know the job."""
    try:
        yield
    except CommandError as error:
        if "Invalid job id" not in error.output:
            raise
