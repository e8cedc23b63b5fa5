from __future__ import annotations

import collections
import json
from dataclasses import asdict
from pathlib import Path

import click
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from slurm_fraction.cli._options import json_option
from slurm_fraction.config import Paths
from slurm_fraction.selftest import runner

_STYLES = {"pass": "green", "fail": "bold red", "skip": "dim", "note": "cyan"}


@click.command("selftest")
@click.option(
    "--gpu", metavar="N|UUID", help="The GPU, as nvidia-smi names it.  [default: the first idle one]"
)
@click.option(
    "--user", default="nobody", show_default=True, help="The ordinary user that root tries things as."
)
@click.option(
    "--cgroup-root",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=Paths.cgroup_root,
    envvar="SLURM_FRACTION_CGROUP_ROOT",
    show_default=True,
    show_envvar=True,
    help="Where cgroup v2 is mounted.",
)
@json_option
def command(gpu: str | None, user: str, cgroup_root: Path, as_json: bool) -> None:
    """Prove on an idle GPU what this node's driver enforces.

    Needs no Slurm and changes no GPU setting. It fills the GPU for a moment, so drain the node first.
    Run it as root: other users get only some of the checks. Exits 1 if a check fails.

    \b
    Examples:
      sudo slurm-fraction selftest
      sudo slurm-fraction selftest --gpu 3 --json > selftest.json
    """
    with Console(stderr=True).status("Starting") as progress:
        report = runner.run(gpu, user, cgroup_root, on_start=progress.update)
    if as_json:
        click.echo(json.dumps(asdict(report), indent=2))
    else:
        _print(report)
    raise SystemExit(0 if report.passed else 1)


def _print(report: runner.Report) -> None:
    table = Table(
        Column("Result", no_wrap=True), "Claim", Column("Detail", overflow="fold"), box=None, pad_edge=False
    )
    for result in report.checks:
        table.add_row(Text(result.status, _STYLES[result.status]), result.claim, Text(result.detail))
    counts = collections.Counter(result.status for result in report.checks)
    click.echo(f"GPU {report.gpu['index']}: {report.gpu['name']}, driver {report.driver}\n")
    console = Console()
    (console if console.is_terminal else Console(width=160)).print(table)
    click.echo(f"\n{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped.")
