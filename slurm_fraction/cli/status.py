"""`slurm-fraction status`."""

from __future__ import annotations

import json
import os
from dataclasses import asdict
from pathlib import Path

import click

from slurm_fraction.cli._options import config_option, json_option
from slurm_fraction.cli._users import echo_lines, site_config, terminal_width
from slurm_fraction.usage.status import cluster, inside, text


@click.command("status")
@click.option("-j", "--job", metavar="ID", help="Where this job runs, or why it waits.")
@click.option("-u", "--user", metavar="USERS", help="Only the jobs of these users, and their GPUs.")
@click.option("-p", "--partition", metavar="NAMES", help="Only these partitions.")
@click.option("-w", "--nodelist", metavar="NODES", help="Only these nodes, such as n[1-4].")
@click.option("-a", "--all", "everything", is_flag=True, help="Inside a job: show the cluster instead.")
@json_option
@config_option
def command(
    job: str | None,
    user: str | None,
    partition: str | None,
    nodelist: str | None,
    everything: bool,
    as_json: bool,
    config_path: Path,
) -> None:
    """Show which GPU has room, and why your fractions wait.

    Inside a fractional job, show that job's limit and live use.

    \b
    Examples:
      slurm-fraction status
      slurm-fraction status -j 1234
      slurm-fraction status -u alice
      slurm-fraction status -p gpu --json
      srun --overlap --jobid 1234 slurm-fraction status
    """
    status: cluster.Status | inside.OwnJob
    if os.environ.get(inside.SOCKET_VARIABLE) and not (job or user or partition or nodelist or everything):
        status = inside.look(os.environ)
        lines = text.job_lines(status)
    else:
        config, install = site_config(config_path)
        status = cluster.look(config, install, cluster.Focus(job, partition, nodelist, user))
        lines = text.cluster_lines(status, terminal_width(), one_job=bool(job))
    echo_lines([json.dumps({"version": 1, **asdict(status)}, indent=2)] if as_json else lines)
