"""Options and parameter types that several subcommands share."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import click

from slurm_fraction.core.config import CONFIG_VARIABLE, DEFAULT_CONFIG_PATH
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.sizes import parse_mib

config_option = click.option(
    "--config",
    "config_path",
    type=click.Path(dir_okay=False, path_type=Path),
    default=DEFAULT_CONFIG_PATH,
    envvar=CONFIG_VARIABLE,
    show_default=True,
    show_envvar=True,
    help="The site's fraction.yaml.",
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Range(click.FloatRange):
    """A range of numbers that also refuses `nan`, which click's own lets through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return self.fail("not a number", param, ctx) if math.isnan(number) else number


class SizeType(click.ParamType):  # type: ignore[type-arg, unused-ignore]  # Generic only in newer click.
    """A size such as 20G, passed on in MiB. It refuses 0, for which no option has a use."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            mib = value if isinstance(value, int) else parse_mib(value)
        except FractionError as error:
            self.fail(str(error), param, ctx)
        return mib or self.fail(f"{value!r} is no memory at all: give 1M or more", param, ctx)
