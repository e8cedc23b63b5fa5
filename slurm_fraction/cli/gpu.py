from __future__ import annotations

from pathlib import Path

import click

from slurm_fraction.cli._options import config_option
from slurm_fraction.core import config_file
from slurm_fraction.site import withdrawal

_index = click.argument("index", type=click.IntRange(0, 1023))
_node = click.option(
    "--node", metavar="NAME", help="Slurm's name for this node, where one host runs several."
)


@click.group("gpu")
def command() -> None:
    """Take one of this node's GPUs out of sharing, or put it back.

    Run it as root on the GPU's node. INDEX is Slurm's number for the GPU, as `status` shows it.

    \b
    Examples:
      slurm-fraction gpu drain 2 --reason "ECC errors"
      slurm-fraction gpu resume 2
    """


@command.command()
@_index
@click.option("--reason", default="", metavar="TEXT", help="Shown to users, by `status` and in refusals.")
@_node
@config_option
def drain(index: int, reason: str, node: str | None, config_path: Path) -> None:
    """Let no new fraction start on a GPU. Running ones go on.

    It lasts through reboots, until `gpu resume`.

    \b
    Examples:
      slurm-fraction gpu drain 2 --reason "ECC errors"
    """
    click.echo("\n".join(withdrawal.change(config_file.load(config_path), node, index, reason)))


@command.command()
@_index
@_node
@config_option
def resume(index: int, node: str | None, config_path: Path) -> None:
    """Share a drained GPU again.

    \b
    Examples:
      slurm-fraction gpu resume 2
    """
    click.echo("\n".join(withdrawal.change(config_file.load(config_path), node, index, None)))
