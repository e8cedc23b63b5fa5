"""`slurm-fraction sandbox`."""

from __future__ import annotations

import json
import os
import shlex
import signal
from pathlib import Path

import click
from click.core import ParameterSource

from slurm_fraction.cli._options import SizeType, json_option
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.sandbox import enter
from slurm_fraction.sandbox.layout import Options, Sandbox, closed_to_others

_directory = click.argument("directory", metavar="DIR", type=click.Path(path_type=Path, readable=False))


@click.group("sandbox")
def command() -> None:
    """Run a private, real Slurm, with simulated GPUs or with this host's.

    \b
    Example:
      slurm-fraction sandbox up /tmp/box
      slurm-fraction sandbox exec /tmp/box -- srun --gres=gpu_mem:20G slurm-fraction probe info
      slurm-fraction sandbox down /tmp/box
    """


@command.command()
@_directory
@click.option("--nodes", type=click.IntRange(1, 64), default=2, show_default=True, help="Nodes: n1, n2 ...")
@click.option("--gpus", type=click.IntRange(1, 16), default=2, show_default=True, help="GPUs per node.")
@click.option("--gpu-memory", type=SizeType(), default="80G", show_default=True, help="Memory of each GPU.")
@click.option(
    "--driver",
    type=click.IntRange(535, 620),
    default=615,
    show_default=True,
    help="Driver branch: 580 gives watched limits, 615 hard ones, 620 adds CUDA 13.5's controls.",
)
@click.option(
    "--sm-gpus", type=click.IntRange(0), default=0, show_default=True, help="GPUs per node for mode:sm."
)
@click.option(
    "--placement",
    type=click.Choice(["pools", "planner"]),
    default="pools",
    show_default=True,
    help="What gives a GPU its mode.",
)
@click.option("--bare", is_flag=True, help="Stock Slurm with shards, and no part of slurm-fraction.")
@click.option(
    "--real-gpus", is_flag=True, help="One node with this host's GPUs and driver, and no simulator."
)
@json_option
def up(
    directory: Path,
    nodes: int,
    gpus: int,
    gpu_memory: int,
    driver: int,
    sm_gpus: int,
    placement: str,
    bare: bool,
    real_gpus: bool,
    as_json: bool,
) -> None:
    """Start a sandbox in DIR, which must be new or empty.

    \b
    Examples:
      slurm-fraction sandbox up /tmp/box
      slurm-fraction sandbox up /tmp/big --nodes 4 --gpus 8 --sm-gpus 2 --driver 620
      sudo slurm-fraction sandbox up /tmp/real --real-gpus
    """
    from slurm_fraction.sandbox import lifecycle  # Here, so that `exec` does not pay for it.
    from slurm_fraction.sandbox.real_gpus import RealGpus

    options = Options(nodes, gpus, gpu_memory, driver, sm_gpus, placement, "bare" if bare else "fraction")
    if real_gpus:
        for name in ("nodes", "gpus", "gpu_memory", "driver"):
            if click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT:
                raise click.UsageError(
                    f"--real-gpus takes no --{name.replace('_', '-')}: the host decides it"
                )
        options = RealGpus().options(options)
    if sm_gpus > options.gpus:
        raise click.UsageError(f"--sm-gpus {sm_gpus} is more than the {options.gpus} GPUs of a node")
    if bare and (sm_gpus or placement != "pools"):
        raise click.UsageError("--bare has no modes, so it takes neither --sm-gpus nor --placement")
    if not 2 << 10 <= gpu_memory <= 1 << 20:
        raise click.UsageError(f"--gpu-memory {format_mib(gpu_memory)} is not between 2G and 1024G")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    sandbox = lifecycle.up(directory, options)
    if os.geteuid() == 0 and (closed := closed_to_others(sandbox.slurm_conf)):
        click.echo(f"slurm-fraction: other users cannot enter {closed}, so --user will not work", err=True)
    if as_json:
        facts = {"dir": sandbox.root, "slurm_conf": sandbox.slurm_conf, "nodes": options.node_names}
        click.echo(json.dumps(facts, default=str))
        return
    quoted, gres = shlex.quote(str(directory)), "shard:1" if bare else "gpu_frac:50"
    click.echo(
        f"Slurm is up. Nodes: {options.nodes}. {'Real' if real_gpus else 'Simulated'} GPUs on each: "
        f"{options.gpus} x {format_mib(options.gpu_memory_mib)}, driver {options.driver}.\n"
        f"  try:  slurm-fraction sandbox exec {quoted} -- srun --gres={gres} slurm-fraction probe info\n"
        f"  stop: slurm-fraction sandbox down {quoted}"
    )


@command.command("exec")
@_directory
@click.option("--user", metavar="NAME", help="Run as this user of the host. Needs root.")
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True)
def exec_(directory: Path, user: str | None, argv: tuple[str, ...]) -> None:
    """Run a command in the sandbox, and pass on its exit status.

    \b
    Examples:
      slurm-fraction sandbox exec /tmp/box -- sbatch --gres=gpu_mem:20G job.sh
      slurm-fraction sandbox exec /tmp/box --user alice -- bash
    """
    enter.execute(Sandbox.open(directory), argv, user)


@command.command()
@_directory
def down(directory: Path) -> None:
    """End the sandbox's daemons, jobs and commands. DIR stays, with the logs.

    \b
    Example:
      slurm-fraction sandbox down /tmp/box && rm -r /tmp/box
    """
    from slurm_fraction.sandbox import lifecycle

    lifecycle.down(Sandbox.open(directory))
