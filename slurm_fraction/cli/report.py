"""`slurm-fraction report`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from slurm_fraction.cli._options import Size, config_option, json_option
from slurm_fraction.cli._users import echo_lines, site_config, stdout, terminal_width
from slurm_fraction.core.config import Config
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.usage.report import export, source, text
from slurm_fraction.usage.report.selection import DEFAULT_START, Selection
from slurm_fraction.usage.report.totals import By, Summary


@click.command("report")
@click.argument("saved", metavar="[FILE]", required=False, type=click.Path(allow_dash=True, path_type=Path))
@click.option("-j", "--jobs", metavar="IDS", help="These jobs. One job is shown in full.")
@click.option("-u", "--user", metavar="NAMES", help="These users' jobs.  [default: yours; root sees all]")
@click.option("-a", "--allusers", is_flag=True, help="Everyone's jobs. Implied by --by user and account.")
@click.option("-A", "--accounts", metavar="NAMES", help="Jobs of these accounts.")
@click.option("-r", "--partition", metavar="NAMES", help="Jobs in these partitions.")
@click.option("-q", "--qos", metavar="NAMES", help="Jobs with these QOS.")
@click.option("-s", "--state", metavar="STATES", help="Jobs that ended like this, such as FAILED,TIMEOUT.")
@click.option("-N", "--nodelist", metavar="NODES", help="Jobs that ran on these nodes.")
@click.option("-M", "--clusters", metavar="NAMES", help="Jobs of these clusters.")
@click.option("--name", metavar="NAMES", help="Jobs with these names.")
@click.option(
    "-S",
    "--starttime",
    metavar="TIME",
    help=f"Count only time since then.  [default for sacct: jobs since {DEFAULT_START}]",
)
@click.option("-E", "--endtime", metavar="TIME", help="Count only time before then.")
@click.option(
    "--by",
    type=click.Choice(["job", "user", "account"]),
    default="job",
    show_default=True,
    help="A row for each.",
)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write one self-contained page with charts.",
)
@click.option("--gpu-memory", type=Size(), help="What a GPU offers, for records that do not say.")
@click.option("--trust-comment", is_flag=True, help="Believe records in Comment, which users can write.")
@config_option
def command(
    saved: Path | None,
    by: By,
    as_csv: bool,
    as_json: bool,
    html: Path | None,
    gpu_memory: int | None,
    trust_comment: bool,
    config_path: Path,
    **filters: Any,
) -> None:
    """Show what fractions asked for and used, and what to ask for next time.

    It asks sacct, or reads FILE, the saved output of `sacct -P` (- for standard input).
    The filters are sacct's own, and lists are separated by commas.

    \b
    Examples:
      slurm-fraction report -j 1234
      slurm-fraction report -u alice -S 2026-01-01 --csv
      slurm-fraction report --by account -S now-30days --html usage.html
      sacct -aXDP -S 2026-01-01 -o JobID,User,State,Start,End,AllocTRES,AdminComment,SystemComment >jobs.txt
      slurm-fraction report jobs.txt --by user
    """
    if as_csv + as_json + bool(html) > 1:
        raise click.UsageError("choose one of --csv, --json and --html")
    if html and saved and html.exists() and saved.exists() and html.samefile(saved):
        raise click.UsageError(f"--html would overwrite {saved}, which is the input")
    config = site_config(config_path)[0] or Config()
    selection = Selection(**{**filters, "allusers": filters["allusers"] or by != "job"})
    assume = source.Assumptions(config.min_size_mib, config.shard_mib, gpu_memory, trust_comment)
    summary = Summary(by)
    with (
        source.from_file(saved, selection, assume)
        if saved
        else source.from_sacct(SlurmClient(config.paths.slurm_bin_dir), selection, assume)
    ) as jobs:
        if html:
            from slurm_fraction.usage.report import page

            html.write_text(page.render(jobs, summary), encoding="utf-8")
            click.echo(f"Wrote {html}.", err=True)
        elif as_csv or as_json:
            (export.write_csv if as_csv else export.write_json)(jobs, summary, stdout())
            sys.stdout.flush()
        else:
            echo_lines(text.lines(jobs, summary, in_full=bool(selection.jobs), width=terminal_width()))
    for line in text.omissions(jobs):
        click.echo(line, err=True)
    if not jobs.jobs and (selection.jobs or jobs.first_problem):
        sys.exit(1)
