"""Putting together every change that `configure` makes to a site's files."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError
from slurm_fraction.site.billing import billing_weights
from slurm_fraction.site.billing.kinds import GpuKinds
from slurm_fraction.site.files import edits, manifest
from slurm_fraction.site.files.changes import Change, conf_changes
from slurm_fraction.site.files.edits import planned_conf
from slurm_fraction.site.files.locations import CONFIG_NAME, install_dir
from slurm_fraction.site.files.manifest import Manifest
from slurm_fraction.site.generate import gres_lines, hazards, our_files, spreading
from slurm_fraction.site.generate.installed_config import config_text
from slurm_fraction.site.hooks import lua_hooks, lua_settings, shell_hooks
from slurm_fraction.site.inventory import gres_names
from slurm_fraction.site.inventory.cluster_gpus import Inventory, Release
from slurm_fraction.site.inventory.shared_gpus import Measure
from slurm_fraction.site.inventory.slurm_settings import has_cons_tres
from slurm_fraction.site.inventory.survey import survey
from slurm_fraction.site.other_tools import jobstats, private_dirs, pyxis
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.conf.files import SlurmConf


@dataclass
class Installation:
    #: The changes in the order of writing, in which a file comes after the files that it names.
    changes: list[Change]
    #: The settings as they will be installed.
    config: Config
    manifest: Manifest
    #: What the admin should know about the changes.
    notes: list[str]


def installation(
    config_path: Path,
    config: Config,
    conf: SlurmConf,
    release: Release,
    measure: Measure,
    *,
    has_jobstats: bool = False,
) -> Installation:
    """Work out every change for a site. `conf` is its configuration without our earlier changes."""
    install = install_dir(conf)
    _refuse_unfit(conf, release)
    had_jobstats = jobstats.was_found(install / CONFIG_NAME)
    beside_jobstats = jobstats.must_move_records(config_path, config, has_jobstats, had_jobstats)
    if beside_jobstats:
        config = replace(config, record_field="SystemComment")
    if hidden := private_dirs.hidden_run_dir(conf, config):
        raise FractionError(f"{config_path}: {hidden}; {private_dirs.RUN_DIR_REMEDY}")
    if unknown := pyxis.unknown_place(conf, config):
        raise FractionError(f"{unknown}; {pyxis.UNKNOWN_PLACE_REMEDY}")
    found = survey(config, conf, release, measure)
    inventory, shared_gpus = found.inventory, found.shared_gpus
    if hidden := private_dirs.hidden_shm(conf, config, shared_gpus):
        raise FractionError(f"{conf.path}: {hidden}; {private_dirs.SHM_REMEDY}")
    lua_settings.check_profiles(config, inventory)
    if spreading.is_over_gpus(config, release):
        inventory = replace(inventory, backfill_minutes=spreading.backfill_minutes(conf))

    editor = edits.Editor(conf)
    editor.extend("GresTypes", gres_names.required_types(config))
    _edit_selection(editor, conf, config, inventory)
    notes = gres_lines.edit(editor, conf, config, shared_gpus)
    notes += billing_weights.edit(editor, conf, config, GpuKinds(conf, planned_conf(conf, editor.texts())))
    notes += hazards.edit(editor, conf, shared_gpus, release)
    if beside_jobstats and not had_jobstats:
        notes.append("Jobstats keeps AdminComment, so sacct shows the usage records in SystemComment.")
    notes += found.notes()
    notes += spreading.edit(editor, conf, config, shared_gpus, release)
    scripts = {**shell_hooks.edit(editor, conf, install, release), **our_files.scripts(config, conf)}
    lua_files = our_files.lua_files(config, inventory)
    entry_files, lua_changes = lua_hooks.edit(editor, conf, lua_files, notes)
    files = {
        CONFIG_NAME: config_text(config_path, found.measured, beside_jobstats),
        **our_files.node_files(config, conf, shared_gpus),
        **lua_files,
        **entry_files,
    }

    earlier = Manifest.read(install)
    present = earlier.files if earlier else ()
    # A chain script that is no longer needed stays, because slurmd runs it until it is restarted.
    chains = [name for name in present if name.startswith("chain/")]
    new = Manifest.of(config.shard_mib, inventory, {*files, *scripts, *chains})
    changes = [Change.to(install / name, text, 0o644) for name, text in files.items()]
    changes += (Change.to(install / name, text, 0o755) for name, text in scripts.items())
    changes += lua_changes
    changes += map(_unless_only_moved, conf_changes(conf, editor.texts()))
    changes += (Change.to(install / name, None, 0o644) for name in present if name not in new.files)
    changes.append(Change.to(install / manifest.NAME, new.text(), 0o644))
    return Installation(changes, config, new, notes)


def _edit_selection(editor: edits.Editor, conf: SlurmConf, config: Config, inventory: Inventory) -> None:
    flags = []
    if inventory.multiple_sharing:
        flags.append("MULTIPLE_SHARING_GRES_PJ")
    if spreading.is_over_gpus(config, inventory.slurm_release):
        flags.append(spreading.LEAST_LOADED_GPU)
    if flags and not conf.get("SelectTypeParameters"):
        # Slurm's default applies only while the setting is absent, so we must spell it out.
        flags.insert(0, "CR_Core_Memory")
    editor.extend("SelectTypeParameters", flags)


def _refuse_unfit(conf: SlurmConf, release: Release) -> None:
    """Refuse a Slurm that cannot schedule shards, and files that we cannot safely change."""
    if release < releases.SHARDS:
        raise FractionError("shards need Slurm 22.05 or later")
    if not has_cons_tres(conf, release):
        raise FractionError(
            f"{conf.where('SelectType')}: shards need SelectType=select/cons_tres; switch to it first, at a "
            "time when no job runs"
        )
    for statement in (statement for file in conf.files.values() for statement in file.statements[-1:]):
        if statement.include and not statement.text[-1].isspace():
            raise statement.fault("Slurm misreads an Include on a line that has no end; add a line end")
    # Slurm reads the value of Prolog as a glob pattern, and has no way to quote these characters.
    if odd := re.search(r'[\0-\x1f"\\*?\[\],]', str(conf.directory)):
        raise FractionError(f"slurm.conf cannot name scripts under {conf.directory}, which holds {odd[0]!r}")


def _lines_by_key(text: str) -> list[list[str]]:
    """A file's lines, sorted so that two files compare equal if they mean the same to Slurm.

    Lines with different keys may change places, unless an Include lies between them.
    """
    parts = re.split(r"(?im)^([ \t]*include\b.*)", text)
    return [
        sorted(part.split("\n"), key=lambda line: line.partition("=")[0].strip().lower()) for part in parts
    ]


def _unless_only_moved(change: Change) -> Change:
    """Drop a change that would only move our settings below lines that the admin has added since."""
    is_moved = change.old and change.new and _lines_by_key(change.old) == _lines_by_key(change.new)
    return replace(change, new=change.old) if is_moved and change.path.name != "gres.conf" else change
