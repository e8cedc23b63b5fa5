from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterator
from dataclasses import asdict

import click

from slurm_fraction.cli._options import SizeType, json_option
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.nvidia.cuda import OUT_OF_MEMORY, CudaError, DeviceInfo
from slurm_fraction.usage import probe

_EXIT_OUT_OF_MEMORY = 3


def _ordinal(ctx: click.Context, param: click.Parameter, value: str) -> int | None:
    if value != "all" and not value.isdecimal():
        raise click.BadParameter(f"{value!r} is neither a device's number nor 'all'")
    return None if value == "all" else int(value)


def _finite(ctx: click.Context, param: click.Parameter, value: float) -> float:
    if not math.isfinite(value):
        raise click.BadParameter(f"{value} is no number of seconds")
    return value


@contextlib.contextmanager
def _holding(size: int) -> Iterator[None]:
    try:
        yield
    except CudaError as error:
        if error.code != OUT_OF_MEMORY:
            raise
        click.echo(f"slurm-fraction: out of memory: cannot hold {format_mib(size)}: {error}", err=True)
        raise SystemExit(_EXIT_OUT_OF_MEMORY) from None


@click.group("probe")
def command() -> None:
    """A tiny CUDA client, to try a job's limits from inside.

    \b
    Examples:
      srun --gres=gpu_mem:20G slurm-fraction probe info
      srun --gres=gpu_mem:20G slurm-fraction probe hold 7G
      srun --gres=gpu_mem:20G slurm-fraction probe work 7G --seconds 60
    """


@command.command()
@click.argument("size", type=SizeType())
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

    def announce(devices: list[DeviceInfo]) -> None:
        if as_json:
            click.echo(
                json.dumps({"pid": os.getpid(), "held_mib": size, "devices": [asdict(d) for d in devices]})
            )
        else:
            click.echo(
                f"holding {format_mib(size)} on {', '.join(d.uuid for d in devices)} (pid {os.getpid()})"
            )

    with _holding(size):
        probe.hold(size, ordinal=device, seconds=seconds, busy=busy, on_hold=announce)


@command.command()
@click.argument("size", type=SizeType())
@click.option(
    "--seconds",
    type=click.FloatRange(min=0, min_open=True),
    default=10,
    show_default=True,
    callback=_finite,
    help="How long the work takes alone.",
)
@click.option(
    "--sm-pct",
    type=click.IntRange(0, 100),
    default=100,
    show_default=True,
    help="The share of that time in which a kernel runs.",
)
@click.option("--device", type=click.IntRange(min=0), default=0, show_default=True, help="Which GPU.")
@json_option
def work(size: int, seconds: float, sm_pct: int, device: int, as_json: bool) -> None:
    """Hold SIZE of GPU memory, do a fixed amount of work, and print how long that took.

    The work is kernels and pauses in turn. A kernel counts only the time in which it has the GPU, so it takes
    longer beside busy neighbours. It runs one warp, so in mode:sm it hardly meets them. Starting CUDA is not
    timed. The exit status is as for hold.

    \b
    Examples:
      slurm-fraction probe work 7G --seconds 60
      slurm-fraction probe work 2G --seconds 60 --sm-pct 20 --json
    """
    with _holding(size):
        gpu, took = probe.work(size, ordinal=device, seconds=seconds, sm_pct=sm_pct)
    if as_json:
        asked = {"pid": os.getpid(), "held_mib": size, "alone_seconds": seconds, "sm_pct": sm_pct}
        measured = {"seconds": round(took, 3), "slowdown": round(took / seconds, 3)}
        click.echo(json.dumps({**asked, **measured, "devices": [asdict(gpu)]}))
    else:
        click.echo(f"{seconds:g} s of work took {took:.2f} s, {took / seconds:.2f} times as long")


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
