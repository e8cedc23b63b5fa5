from __future__ import annotations

import json
from pathlib import Path

import click

from slurm_fraction.cli._options import json_option
from slurm_fraction.cli._site import FILE, slurm_version_option
from slurm_fraction.core import text_file
from slurm_fraction.site.check import suite
from slurm_fraction.slurm.client import Version


@click.command()
@click.option(
    "--slurm-conf", type=FILE, help="Check this slurm.conf and the files beside it, and ask no daemon."
)
@click.option(
    "--config", "config_path", type=FILE, help="The site's settings. By default the installed copy."
)
@click.option(
    "--node", metavar="NAME", help="This host's name in slurm.conf, if its host name does not tell."
)
@click.option(
    "--drain",
    is_flag=True,
    help="Check only this node. Drain it if it cannot run fractions, and resume it once it can.",
)
@click.option(
    "--ignore", metavar="CODE", multiple=True, help="Leave out one kind of finding. May be repeated."
)
@slurm_version_option
@json_option
def command(
    slurm_conf: Path | None,
    config_path: Path | None,
    node: str | None,
    drain: bool,
    ignore: tuple[str, ...],
    slurm_version: Version | None,
    as_json: bool,
) -> None:
    """Find faults in a site's set-up, each with its remedy.

    Exits 1 if it finds an error. Warnings alone do not fail it.

    \b
    Examples:
      slurm-fraction check                                 # files, the running Slurm and this node
      slurm-fraction check --slurm-conf review/slurm.conf  # files alone
      slurm-fraction check --drain                         # as a HealthCheckProgram
    """
    report = suite.run(
        slurm_conf or suite.live_slurm_conf(),
        files_only=slurm_conf is not None and not drain,
        drain=drain,
        config_path=config_path,
        node_name=node,
        version=slurm_version,
        ignore=ignore,
    )
    click.echo(json.dumps(report.as_json(), indent=2) if as_json else text_file.encode(report.as_text()))
    raise SystemExit(1 if report.errors else 0)
