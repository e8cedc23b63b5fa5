from __future__ import annotations

import json
from functools import partial
from pathlib import Path

import click

from slurm_fraction.cli._options import json_option
from slurm_fraction.cli._site import FILE, slurm_version_option
from slurm_fraction.core import text_file
from slurm_fraction.site.configure import installing, removing
from slurm_fraction.site.files import locations
from slurm_fraction.slurm.client import Version
from slurm_fraction.slurm.conf.files import USUAL_PATH


@click.command()
@click.option(
    "--config",
    "config_path",
    type=FILE,
    help="The site's settings. By default fraction.yaml beside slurm.conf, else the installed copy.",
)
@click.option(
    "--slurm-conf",
    type=FILE,
    default=USUAL_PATH,
    envvar="SLURM_CONF",
    show_default=True,
    show_envvar=True,
    help="The site's slurm.conf. gres.conf lies beside it.",
)
@click.option(
    "--output",
    "-o",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write the new files and the diffs into this directory.",
)
@click.option("--apply", is_flag=True, help="Change the live files, after a backup.")
@click.option("--remove", is_flag=True, help="Undo our changes to the live files, and keep all others.")
@click.option("--set-limits", is_flag=True, help="Also change the limits in slurmdbd that need it, as shown.")
@click.option(
    "--force",
    is_flag=True,
    help="Do not ask whether jobs would suffer, nor insist on slurmdbd's answer.",
)
@slurm_version_option
@json_option
def command(
    config_path: Path | None,
    slurm_conf: Path,
    output: Path | None,
    apply: bool,
    remove: bool,
    set_limits: bool,
    force: bool,
    slurm_version: Version | None,
    as_json: bool,
) -> None:
    """Generate a site's files from its slurm.conf, gres.conf and fraction.yaml.

    No live file changes without --apply or --remove, and no limit without --set-limits.

    \b
    Examples:
      slurm-fraction configure                  # show what would change
      slurm-fraction configure --output review  # write it all into review/
      slurm-fraction configure --apply
      slurm-fraction configure --remove
    """
    if apply and remove:
        raise click.UsageError("give --apply or --remove, not both")
    if set_limits and not (apply or remove):
        raise click.UsageError("--set-limits needs --apply or --remove")
    show = partial(click.echo, err=True) if set_limits else None
    config_path = config_path or locations.default_config(slurm_conf)
    if remove:
        result = removing.remove(config_path, slurm_conf, output=output, force=force, set_limits=show)
    else:
        result = installing.install(
            config_path,
            slurm_conf,
            output=output,
            apply=apply,
            force=force,
            version=slurm_version,
            set_limits=show,
        )
    if as_json:
        click.echo(json.dumps(result.as_json(), indent=2))
    else:
        click.echo(text_file.encode(result.as_text(output)), nl=False)
