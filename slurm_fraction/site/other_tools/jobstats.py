"""Finding out whether a site runs Jobstats, which needs `AdminComment` to itself.

Jobstats replaces the whole field as a job ends. Later it finds the jobs that it missed by their empty field.
"""

from __future__ import annotations

import re
from pathlib import Path

from slurm_fraction.core import config_file
from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError
from slurm_fraction.site.inventory import slurm_settings
from slurm_fraction.site.other_tools import script_text
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.conf.files import SlurmConf, read_text
from slurm_fraction.slurm.db import job_listing
from slurm_fraction.slurm.db.gpu_use import JOBSTATS_PREFIX

#: This line stands in the installed fraction.yaml if `configure` has chosen `record_field`.
MARK = "# `slurm-fraction configure` found Jobstats, and added record_field to leave AdminComment to it.\n"

_KEY = "EpilogSlurmctld"
_SIGNS = re.compile(r"(?i)jobstats|JS1:|AdminComment *=")


def epilog(conf: SlurmConf) -> Path | None:
    """The script of `EpilogSlurmctld` that looks like Jobstats' own, if any.

    The script may exist only on the controller, so its name counts as a sign too.
    """
    named = [conf.directory / (line.get(_KEY) or "") for line in conf.setting(_KEY)]
    scripts = script_text.with_callees([*named, *script_text.site_scripts(conf, _KEY)])
    for script in scripts:
        if _SIGNS.search(f"{script.parent.name}/{script.name} {script_text.code(script)}"):
            return script
    return None


def is_in_recent_jobs(cluster: SlurmClient) -> bool:
    """Whether a recent job holds Jobstats' data. Raises `CommandError` if slurmdbd does not answer."""
    return any(
        text.upper().startswith(JOBSTATS_PREFIX) for text in job_listing.recent_admin_comments(cluster)
    )


def is_found(conf: SlurmConf, cluster: SlurmClient) -> bool:
    try:
        return slurm_settings.has_database(conf) and (bool(epilog(conf)) or is_in_recent_jobs(cluster))
    except CommandError:
        return False  # `check` asks again, and it is one of the steps after every change.


def was_found(installed: Path) -> bool:
    """Whether an earlier run found Jobstats. That stands, since a quiet hour shows no job with its data."""
    return installed.exists() and MARK in read_text(installed)


def must_move_records(config_path: Path, config: Config, found_now: bool, found_earlier: bool) -> bool:
    """Whether `configure` is to choose SystemComment, which it does unless the site has chosen a field."""
    if not (found_now or found_earlier):
        return False
    site_chose = config_file.states(config_path, "record_field")
    if site_chose and found_now and config.record_field == "AdminComment":
        raise FractionError(
            f"{config_path}: record_field is AdminComment, which Jobstats needs to itself; take that line out"
        )
    return not site_chose
