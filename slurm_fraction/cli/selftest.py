from __future__ import annotations

import collections
import json
from dataclasses import asdict
from pathlib import Path

import click

from slurm_fraction.cli._options import json_option
from slurm_fraction.core.config import Paths
from slurm_fraction.site.selftest import runner
from slurm_fraction.text import terminal

_COLOURS = {"pass": "green", "fail": "red", "note": "cyan"}
_CLAIM_WIDTH = max(len(claim) for _, claim, _ in runner.CHECKS)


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
    Each result is printed as it comes, with --json to standard error.

    \b
    Examples:
      sudo slurm-fraction selftest
      sudo slurm-fraction selftest --gpu 3 --json > selftest.json
    """

    def show(result: runner.Result) -> None:
        status = click.style(result.status, fg=_COLOURS.get(result.status))
        line = f"{status}  {result.claim:{_CLAIM_WIDTH}}  {terminal.printable(result.detail)}"
        click.echo(line.rstrip(), err=as_json)

    report = runner.run(gpu, user, cgroup_root, show)
    if as_json:
        click.echo(json.dumps(asdict(report), indent=2))
    else:
        counts = collections.Counter(result.status for result in report.checks)
        click.echo(f"\n{report.gpu['uuid']}: {report.gpu['name']}, driver {report.driver}")
        click.echo(f"{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped.")
    raise SystemExit(0 if report.passed else 1)
