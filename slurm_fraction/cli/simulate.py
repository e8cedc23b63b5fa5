"""`slurm-fraction simulate`"""

from __future__ import annotations

import json
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from slurm_fraction.cli._options import Range, SizeType, json_option
from slurm_fraction.planner import policies
from slurm_fraction.planner.simulator import views
from slurm_fraction.planner.simulator.study import Setup, Study, study_packing, study_replay
from slurm_fraction.planner.simulator.trace import MOST_GPUS, MOST_GPUS_PER_NODE
from slurm_fraction.planner.simulator.workload import HOUR
from slurm_fraction.text import terminal

_FILE = click.Path(dir_okay=False, path_type=Path)
_STEPS = 1000
_POSITIVE = Range(0.001, 1_000_000)


def _cluster(ctx: click.Context, param: click.Parameter, value: str | None) -> tuple[int, int] | None:
    if value is None:
        return None
    match = re.fullmatch(r"([1-9][0-9]{0,4})[xX]([1-9][0-9]{0,2})", value)
    if not match or int(match[2]) > MOST_GPUS_PER_NODE:
        raise click.BadParameter("give the nodes and the GPUs on each, such as 4x8")
    if int(match[1]) * int(match[2]) > MOST_GPUS:
        raise click.BadParameter(f"that is more than the limit of {MOST_GPUS:,} GPUs")
    return int(match[1]), int(match[2])


def _shared_options(*default_policies: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    options = [
        click.option("--jobs", type=_FILE, help="A job list in CSV, or saved `sacct -P` output."),
        click.option("--nodes", type=_FILE, help="A node list in CSV."),
        click.option(
            "--cluster",
            metavar="NxG",
            callback=_cluster,
            help="Instead of --nodes: N nodes of G GPUs, ignoring CPUs, RAM and GPU models.",
        ),
        click.option(
            "--policy",
            "policies",
            type=click.Choice(policies.NAMES),
            multiple=True,
            default=default_policies,
            show_default=True,
            help="Repeat it to compare several.",
        ),
        click.option(
            "--mixing/--no-mixing",
            default=None,
            help="Whether the two modes may share a GPU.  [default: only if the jobs state no modes]",
        ),
        click.option("--sm-gpus", type=click.IntRange(0), help="Try pools with this many GPUs for mode:sm."),
        click.option("--shards-per-gpu", type=click.IntRange(1), help="For sacct output with fractions."),
        click.option(
            "--gpu-memory", type=SizeType(), help="A GPU's size, for sacct output with gres/gpumem."
        ),
        click.option("--seed", type=int, default=42, show_default=True, help="For whatever is random."),
        click.option("--chart", type=_FILE, metavar="FILE.svg", help="Also draw a chart, in SVG."),
        json_option,
    ]

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def _setup(options: dict[str, Any], chart: Path | None) -> Setup:
    if options["nodes"] and options["cluster"]:
        raise click.UsageError("give --nodes or --cluster, not both")
    if chart and (chart.suffix.lower() != ".svg" or not chart.parent.is_dir()):
        raise click.UsageError("--chart needs a name that ends in .svg, in a directory that exists")
    return Setup(**options)


def _show(study: Study, chart: Path | None, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(views.as_json(study)))
    else:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
        click.echo("\n".join(views.as_text(study, width)))
    if chart:
        chart.write_text(views.as_svg(study))


@click.group()
def command() -> None:
    """Compare scheduling policies on a workload, without Slurm.

    \b
    Examples:
      slurm-fraction simulate replay
      slurm-fraction simulate pack --nodes nodes.csv --jobs jobs.csv
    """


@command.command()
@_shared_options("first-fit", "best-fit", "fgd", "planner")
@click.option("--runs", type=click.IntRange(1), default=10, show_default=True, help="Shuffles to average.")
def pack(runs: int, chart: Path | None, as_json: bool, **options: Any) -> None:
    """How full each policy gets the GPUs, when jobs keep coming and none ends.

    \b
    Examples:
      slurm-fraction simulate pack
      slurm-fraction simulate pack --nodes nodes.csv --jobs jobs.csv --policy planner --no-mixing --json
    """
    setup = _setup(options, chart)
    with terminal.progress("Packing", _STEPS) as advance:
        study = study_packing(setup, runs, lambda done: advance(round(done * _STEPS)))
    _show(study, chart, as_json)


@command.command()
@_shared_options("fifo", "backfill", "spread-in-node", "spread", "planner")
@click.option(
    "--load",
    "loads",
    type=_POSITIVE,
    multiple=True,
    help="Scale arrivals to offer this multiple of the GPUs' time. Repeat it to average.",
)
@click.option("--since", type=int, default=0, metavar="SECONDS", help="Leave out jobs submitted before this.")
@click.option("--max-hours", type=_POSITIVE, help="Cut longer run times to this.")
@click.option(
    "--sm-pct",
    type=Range(0, 100),
    help="Take every job to keep its GPUs this busy when alone. 0 leaves slowdown out.",
)
@click.option(
    "--spread/--no-spread",
    default=None,
    help="Whether the planner and the pools spread fractions.  [default: unless no job has any SM use]",
)
def replay(
    loads: tuple[float, ...],
    since: int,
    max_hours: float | None,
    chart: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """How long jobs wait and run under each policy, and how much work gets done.

    Slurm does `spread-in-node` by default, `spread` in a partition for fractions, and `backfill` with
    `spread: false`.

    \b
    Examples:
      slurm-fraction simulate replay --chart replay.svg
      columns=JobID,State,Submit,Start,End,Suspended,Timelimit,Priority,AllocTRES,AdminComment
      sacct -aXP -S now-30days -o $columns,SystemComment >jobs.txt
      slurm-fraction simulate replay --jobs jobs.txt --cluster 4x8 --shards-per-gpu 310
    """
    setup = _setup(options, chart)
    longest = None if max_hours is None else max_hours * HOUR
    with terminal.progress("Replaying", _STEPS) as advance:
        study = study_replay(setup, loads, since, longest, lambda done: advance(round(done * _STEPS)))
    _show(study, chart, as_json)
