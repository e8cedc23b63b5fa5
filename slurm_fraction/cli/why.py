"""`slurm-fraction why`."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path

import click

from slurm_fraction.cli._options import config_option, json_option
from slurm_fraction.cli._users import echo_lines, site_config, terminal_width
from slurm_fraction.usage.why import find, text


@click.command("why")
@click.argument("job")
@json_option
@config_option
def command(job: str, as_json: bool, config_path: Path) -> None:
    """Say why a job waits, is slow or has ended, and what to do.

    To measure a running fraction, it starts a short step in that job, which only the owner and root may do.

    \b
    Examples:
      slurm-fraction why 1234
      slurm-fraction why 1234_7 --json
    """
    config, install = site_config(config_path)
    answer = find.answer(job, config, install)
    if as_json:
        echo_lines([json.dumps({"version": 1, **asdict(answer)}, indent=2)])
    else:
        echo_lines(text.lines(answer, terminal_width()))
