"""Options that `configure` and `check` share."""

from __future__ import annotations

from pathlib import Path

import click

from slurm_fraction.core.errors import FractionError
from slurm_fraction.slurm.client import Version, parse_version

FILE = click.Path(dir_okay=False, path_type=Path)


def _version(ctx: click.Context, param: click.Parameter, value: str | None) -> Version | None:
    try:
        return None if value is None else parse_version(value)
    except FractionError as error:
        raise click.BadParameter(str(error)) from None


slurm_version_option = click.option(
    "--slurm-version",
    metavar="VERSION",
    callback=_version,
    help="The cluster's Slurm, such as 24.11.5, if it is not the one installed here.",
)
