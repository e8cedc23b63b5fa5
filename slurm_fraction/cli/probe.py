from __future__ import annotations

import json
import os
from dataclasses import asdict

import click

from slurm_fraction.cli._options import Size, json_option
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.nvidia.cuda import OUT_OF_MEMORY, CudaError, DeviceInfo
from slurm_fraction.usage import probe

_EXIT_OUT_OF_MEMORY = 3


def _ordinal(ctx: click.Context, param: click.Parameter, value: str) -> int | None:
    if value != "all" and not value.isdecimal():
        raise click.BadParameter(f"{value!r} is neither a device's number nor 'all'")
    return None if value == "all" else int(value)


@click.group("probe")
def command() -> None:
    """A tiny CUDA client, to try a job's limits from inside.

    \b
    Examples:
      srun --gres=gpu_mem:20G slurm-fraction probe info
      srun --gres=gpu_mem:20G slurm-fraction probe hold 7G
    """


@command.command()
@click.argument("size", type=Size())
@click.option(
    "--seconds", type=click.FloatRange(min=0), default=1, show_default=True, help="How long to hold."
)
@click.option("--busy", is_flag=True, help="Keep a kernel running meanwhile.")
@click.option(
    "--device", default="0", show_default=True, metavar="N|all", callback=_ordinal, help="Which GPU."
)
@json_option
def hold(size: int, seconds: float, busy: bool, device: int | None, as_json: bool) -> None:
    """Hold SIZE of GPU memory, beside what the CUDA context takes.

    Prints one line as soon as it holds. Exits 3 when the memory is refused, and 1 on any other CUDA error,
    such as an eviction while it holds.

    \b
    Examples:
      slurm-fraction probe hold 7G
      slurm-fraction probe hold 30G --seconds 60 --busy --device all
    """
    if not size:
        raise click.BadParameter("there is nothing to hold: give 1M or more", param_hint="SIZE")

    def announce(devices: list[DeviceInfo]) -> None:
        if as_json:
            click.echo(
                json.dumps({"pid": os.getpid(), "held_mib": size, "devices": [asdict(d) for d in devices]})
            )
        else:
            click.echo(
                f"holding {format_mib(size)} on {', '.join(d.uuid for d in devices)} (pid {os.getpid()})"
            )

    try:
        probe.hold(size, ordinal=device, seconds=seconds, busy=busy, on_hold=announce)
    except CudaError as error:
        if error.code != OUT_OF_MEMORY:
            raise
        click.echo(f"slurm-fraction: out of memory: cannot hold {format_mib(size)}: {error}", err=True)
        raise SystemExit(_EXIT_OUT_OF_MEMORY) from None


@command.command()
@click.option("--json", is_flag=True, expose_value=False, help="Print JSON, as it does anyway.")
def info() -> None:
    """Print, as JSON, each GPU as this process sees it.

    A hard cap shows in total_mib. An MPS limit shows only in free_mib, and an SM ceiling in sm_count.

    \b
    Example:
      slurm-fraction probe info
    """
    click.echo(json.dumps({"devices": [asdict(device) for device in probe.devices()]}))
