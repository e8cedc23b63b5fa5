"""The `slurm-fraction` command. Each public module here defines the subcommand of its name as `command`."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any

import click

from slurm_fraction import __version__
from slurm_fraction.core.errors import FractionError, describe


class _Subcommands(click.Group):
    """Imports a subcommand only when it is used, so that `probe` does not pay for `report`."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_")

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (FractionError, OSError) as error:
            click.echo(f"slurm-fraction: {describe(error)}", err=True)
            ctx.exit(1)
        except MemoryError as error:
            error.__traceback__ = None  # Its frames hold the memory that printing needs.
            click.echo("slurm-fraction: out of memory; give it less input, or raise `ulimit -v`", err=True)
            ctx.exit(1)


@click.group(cls=_Subcommands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="slurm-fraction")
def main() -> None:
    """Fractional GPUs for Slurm.

    \b
    Ask for one with:
      sbatch --gres=gpu_mem:20G,mode:timeslice job.sh
    """
