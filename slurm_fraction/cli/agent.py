from __future__ import annotations

from pathlib import Path

import click

from slurm_fraction.cli._options import config_option
from slurm_fraction.core import config_file
from slurm_fraction.core.logs import log_to_stderr
from slurm_fraction.node.service import serve


@click.command("agent")
@config_option
@click.option("--node", metavar="NAME", help="Slurm's name for this node, where one host runs several.")
def command(config_path: Path, node: str | None) -> None:
    """Limit and account for the fractions on this GPU node.

    It runs as root, normally from the unit that `configure` writes. Jobs keep running through a restart.

    \b
    Examples:
      systemctl enable --now slurm-fraction-agent
      slurm-fraction agent --config /etc/slurm/fraction/fraction.yaml
    """
    log_to_stderr()
    serve(config_file.load(config_path), node)
