from __future__ import annotations

import collections
import json
from dataclasses import asdict
from pathlib import Path

import click

from slurm_fraction import terminal
from slurm_fraction.cli._options import json_option
from slurm_fraction.config import Paths
from slurm_fraction.selftest import runner

_COLUMNS = (
    terminal.Column("RESULT", colours={"pass": "green", "fail": "red", "note": "cyan"}),
    terminal.Column("CLAIM"),
    terminal.Column("DETAIL"),
)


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
    with terminal.progress("Checking", len(runner.CHECKS)) as advance:
        report = runner.run(gpu, user, cgroup_root, advance)
    if as_json:
        click.echo(json.dumps(asdict(report), indent=2))
    else:
        _print(report)
    raise SystemExit(0 if report.passed else 1)


def _print(report: runner.Report) -> None:
    counts = collections.Counter(result.status for result in report.checks)
    rows = [(each.status, each.claim, terminal.printable(each.detail)) for each in report.checks]
    click.echo(f"GPU {report.gpu['index']}: {report.gpu['name']}, driver {report.driver}\n")
    click.echo("\n".join(terminal.table(_COLUMNS, rows)))
    click.echo(f"\n{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped.")
