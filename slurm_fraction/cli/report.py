"""`slurm-fraction report`."""

from __future__ import annotations

import re
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, get_args

import click

from slurm_fraction.cli._options import Range, SizeType, config_option, json_option
from slurm_fraction.cli._users import echo_lines, site_config, stdout, terminal_width
from slurm_fraction.core.config import Config
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.usage.report import inputs
from slurm_fraction.usage.report.figures.prices import Prices
from slurm_fraction.usage.report.figures.totals import NEEDED_COLUMNS, By, Summary
from slurm_fraction.usage.report.invoices.hardware import SiteHardware
from slurm_fraction.usage.report.output import export, text
from slurm_fraction.usage.report.sacct.saved import opened
from slurm_fraction.usage.report.sacct.selection import DEFAULT_START, Selection
from slurm_fraction.usage.report.source import Assumptions, Source

_JOB_IDS = re.compile(r"\d+([_+]\d+)?(,\d+([_+]\d+)?)*")


class _Price(Range):
    """`PRICE` or `MODEL=PRICE`, passed on as the model, which may be empty, and the price."""

    name = "price"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        model, has_model, price = value.rpartition("=")
        if "=" in model or "," in value or (has_model and not model.strip()):
            self.fail(
                f"{value!r} is not like 2.50 or h100=2.50; give --price once for each model", param, ctx
            )
        return model.strip(), super().convert(price, param, ctx)


@click.command("report")
@click.argument("saved", metavar="[FILE]", required=False, type=click.Path(allow_dash=True, path_type=Path))
@click.option("-j", "--jobs", metavar="IDS", help="These jobs. One job is shown in full.")
@click.option("-u", "--user", metavar="NAMES", help="These users' jobs.  [default: yours; root sees all]")
@click.option("-a", "--allusers", is_flag=True, help="Everyone's jobs. Implied by --by, except job and name.")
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
    type=click.Choice(get_args(By)),
    default="job",
    show_default=True,
    help="A row for each. A name's row has one size for all its user's jobs of that name.",
)
@click.option("--whole-gpus", is_flag=True, help="Also list and sum the whole-GPU jobs that have no record.")
@click.option(
    "--price",
    type=_Price(0, 1e9),
    multiple=True,
    metavar="[MODEL=]PRICE",
    help="What a GPU-hour costs. Repeat it for each model; a bare price serves the others.",
)
@click.option("--currency", default="", metavar="TEXT", help="Shown with a cost, such as $ or EUR.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write one self-contained page with charts.",
)
@click.option("--title", metavar="TEXT", help="The page's heading.  [default: the cluster's name]")
@click.option(
    "--capacity",
    type=click.IntRange(1, 10**7),
    metavar="GPUS",
    help="The GPUs that the page compares use with.  [default for sacct: those in sinfo]",
)
@click.option("--gpu-memory", type=SizeType(), help="What a GPU offers, where nothing else says.")
@click.option(
    "--shards-per-gpu",
    type=click.IntRange(1, 10**7),
    metavar="NUMBER",
    help="How many shards made a GPU, for jobs from before slurm-fraction.",
)
@click.option("--trust-comment", is_flag=True, help="Believe records in Comment, which users can write.")
@config_option
def command(
    saved: Path | None,
    by: By,
    whole_gpus: bool,
    price: tuple[tuple[str, float], ...],
    currency: str,
    as_csv: bool,
    as_json: bool,
    html: Path | None,
    title: str | None,
    capacity: int | None,
    gpu_memory: int | None,
    shards_per_gpu: int | None,
    trust_comment: bool,
    config_path: Path,
    **filters: Any,
) -> None:
    """Show what fractions asked for and used, and what to ask for next time.

    It asks sacct, or reads FILE, the saved output of `sacct -P` (- for standard input).
    The filters are sacct's own, and lists are separated by commas. For whole-GPU jobs it says what
    fractions would have freed, even where nothing else of slurm-fraction is installed.

    With --price it exits 1 if a job could not be billed, and refuses a file in which a job's name or
    comment could imitate a row.

    \b
    Examples:
      slurm-fraction report -j 1234
      slurm-fraction report -u alice -S 2026-01-01 --csv
      slurm-fraction report --by name
      slurm-fraction report --by account -S 2026-05-01 -E 2026-06-01 --price 2.50 --html may.html
      slurm-fraction report --by account -S 2026-05-01 --price h100=2.50 --price t4=0.40 --whole-gpus --csv
      columns=JobID,User,Account,NodeList,State,Submit,Start,End,ElapsedRaw,Suspended,AllocTRES
      sacct -aXDP -S 2026-01-01 -o $columns,AdminComment,SystemComment >jobs.txt
      slurm-fraction report jobs.txt -S 2026-01-01 --by user
    """
    if as_csv + as_json + bool(html) > 1:
        raise click.UsageError("choose one of --csv, --json and --html")
    if html and saved and html.exists() and saved.exists() and html.samefile(saved):
        raise click.UsageError(f"--html would overwrite {saved}, which is the input")
    if saved and _JOB_IDS.fullmatch(str(saved)) and not saved.exists():
        raise click.UsageError(
            f"there is no file {saved}. For that job, use: slurm-fraction report -j {saved}"
        )
    config = site_config(config_path)[0] or Config()
    slurm = SlurmClient(config.paths.slurm_bin_dir)
    if html and not (saved or filters["jobs"] or filters["starttime"]):
        filters["starttime"] = DEFAULT_START  # Clipped, so that no hour is also in the period before.
    selection = Selection(**{**filters, "allusers": filters["allusers"] or by not in ("job", "name")})
    prices = Prices(price) if price else None
    if prices and trust_comment:
        click.echo(
            "--trust-comment has no effect with --price, since users could set their own bills.", err=True
        )
    assume = Assumptions(
        config.min_size_mib,
        SiteHardware(config),
        gpu_mib=gpu_memory,
        old_shards=shards_per_gpu,
        trust_comment=trust_comment and not prices,
        list_whole_gpus=whole_gpus,
        count_running=bool(selection.starttime or selection.endtime or prices or by == "month"),
        prices=prices,
    )
    summary = Summary(by, prices, currency, config.min_size_mib)
    needed = NEEDED_COLUMNS.get(by, [])
    if prices and by in ("user", "account"):
        needed = ["User UID" if by == "user" else "Account"]
    file = click.get_current_context().with_resource(opened(saved)) if saved else None

    def read(wanted: Selection) -> AbstractContextManager[Source]:
        if file:
            return nullcontext(inputs.from_file(file, wanted, assume, needed))
        return inputs.from_sacct(slurm, wanted, assume)

    with read(selection) as jobs:
        jobs.on_unlisted = summary.add_unlisted
        if html:
            from slurm_fraction.usage.report import context
            from slurm_fraction.usage.report.output import page

            before = context.period_before(selection, read)
            gpus = capacity or (None if saved else context.capacity(slurm, selection))
            html.write_text(
                page.render(jobs, summary, selection, context.PageContext(title, gpus, before)),
                encoding="utf-8",
            )
            click.echo(f"Wrote {html}.", err=True)
        elif as_csv:
            export.write_csv(jobs, summary, stdout())
        elif as_json:
            export.write_json(jobs, summary, stdout(), with_series=bool(selection.jobs))
        else:
            echo_lines(text.lines(jobs, summary, in_full=bool(selection.jobs), width=terminal_width()))
    sys.stdout.flush()
    left_out = text.left_out(jobs) if as_csv or as_json or html else ()
    for line in (*left_out, *text.omissions(jobs)):
        click.echo(line, err=True)
    if prices and not jobs.is_complete:
        sys.exit(1)
    if not jobs.jobs and (selection.jobs or (jobs.first_problem and not jobs.whole.measured_jobs)):
        sys.exit(1)
