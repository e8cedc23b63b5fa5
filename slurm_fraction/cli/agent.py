from __future__ import annotations

import os
import signal
import sys
from pathlib import Path

import click

from slurm_fraction.cli._options import config_option


@click.command("agent")
@config_option
@click.option("--node", metavar="NAME", help="Slurm's name for this node, where one host runs several.")
def command(config_path: Path, node: str | None) -> None:
    """Limit and account for the fractions on this GPU node.

    It runs as root, normally from the unit that `configure` writes. Jobs keep running through a restart.
    SIGHUP, or `systemctl reload`, has it read its settings again.

    \b
    Examples:
      systemctl enable --now slurm-fraction-agent
      slurm-fraction agent --config /etc/slurm/fraction/fraction.yaml
    """
    # A reload sends SIGHUP, which would end the agent before it has installed its handler.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # The agent gets a new interpreter, so that root does not keep the command line's libraries loaded.
    argv = [sys.executable, "-I", "-m", "slurm_fraction.node", f"--config={config_path}"]
    os.execv(sys.executable, [*argv, f"--node={node}"] if node else argv)
