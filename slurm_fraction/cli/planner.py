"""`slurm-fraction planner`"""

from __future__ import annotations

import json
import signal
import threading
from pathlib import Path

import click
from click.core import ParameterSource

from slurm_fraction.cli._options import config_option, json_option
from slurm_fraction.core import config_file
from slurm_fraction.core.logs import log_to_stderr
from slurm_fraction.planner.live.decision import Decision
from slurm_fraction.planner.live.service import Planner
from slurm_fraction.text import terminal

_dry_run_option = click.option(
    "--dry-run", is_flag=True, help="Print what would be done, and change nothing."
)


def _show(decisions: list[Decision], as_json: bool, if_none: str) -> None:
    if as_json:
        click.echo(json.dumps({"version": 1, "decisions": [decision.as_json() for decision in decisions]}))
    else:
        click.echo("\n".join(terminal.printable(str(decision)) for decision in decisions) or if_none)


@click.group(invoke_without_command=True)
@config_option
@click.option("--order/--no-order", default=None, help="Adjust priorities.  [default: planner.order]")
@click.option("--place/--no-place", default=None, help="Choose fractions' GPUs.  [default: placement]")
@_dry_run_option
@json_option
@click.pass_context
def command(
    ctx: click.Context,
    config_path: Path,
    order: bool | None,
    place: bool | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Choose the order and the GPUs of waiting jobs. Runs beside slurmctld, as SlurmUser.

    \b
    Examples:
      slurm-fraction planner --dry-run --order    explain what one pass would do
      slurm-fraction planner                      run the service
      slurm-fraction planner release              return the held jobs to plain Slurm
    """
    if ctx.invoked_subcommand:
        if any(ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE for name in ctx.params):
            raise click.UsageError(f"give the options after `{ctx.invoked_subcommand}`")
        return
    if as_json and not dry_run:
        raise click.UsageError("--json needs --dry-run")
    planner = Planner(config_file.load(config_path), order, place)
    if dry_run:
        _show(planner.preview(), as_json, "No GPU job is waiting.")
        return
    log_to_stderr()
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    planner.serve(stop)


@command.command()
@config_option
@_dry_run_option
@json_option
def release(config_path: Path, dry_run: bool, as_json: bool) -> None:
    """Return the held fractions to plain Slurm, each queued for GPUs of its own mode.

    Stop the planner first. Priorities become Slurm's own again. Exits 1 if a job stays held.

    \b
    Examples:
      slurm-fraction planner release --dry-run
      slurm-fraction planner release
    """
    decisions = Planner(config_file.load(config_path)).release(dry_run=dry_run)
    _show(decisions, as_json, "No job is held for the planner.")
    if any(decision.action == "hold" for decision in decisions):
        raise SystemExit(1)
