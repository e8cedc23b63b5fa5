"""`configure --remove`: giving a site its own files back, and then deleting ours."""

from __future__ import annotations

import contextlib
from pathlib import Path

from slurm_fraction.core import config_file
from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.errors import FractionError
from slurm_fraction.site.billing.limit_changes import LimitChanges
from slurm_fraction.site.configure import node_marks, retyping
from slurm_fraction.site.configure.configure_result import ConfigureResult, ShowCommand
from slurm_fraction.site.configure.queued_jobs import refuse_under_jobs
from slurm_fraction.site.files import changes, edits, locations, manifest
from slurm_fraction.site.files.changes import Change, conf_changes, locked
from slurm_fraction.site.files.locations import CONFIG_NAME
from slurm_fraction.site.files.manifest import Manifest
from slurm_fraction.site.files.restarts import restart_order
from slurm_fraction.site.hooks.lua_hooks import PLUGINS
from slurm_fraction.site.inventory import slurm_settings
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.conf.files import SlurmConf


def remove(
    config_path: Path,
    slurm_conf: Path,
    *,
    output: Path | None = None,
    force: bool = False,
    set_limits: ShowCommand | None = None,
) -> ConfigureResult:
    """Restore the site's files. Our own files are deleted only by a later run, once Slurm has restarted."""
    with locked(slurm_conf):
        conf = edits.stock_conf(slurm_conf)
        directory = locations.install_dir(conf)
        # Damaged settings must not stand in the way of their own removal.
        config = config_file.load_or_default(directory / CONFIG_NAME)
        installed = Manifest.read(directory)
        cluster = SlurmClient(config.paths.slurm_bin_dir, conf.path)
        live, restored = SlurmConf(conf.path), _restored_files(conf)
        if output:
            changes.write_copies(restored, conf.directory, output)
        result = ConfigureResult([change for change in restored if change.needed], applied=True)
        if result.changes and not force:
            _refuse_to_drop_rules(conf, live)
            refuse_under_jobs(cluster, "remove slurm-fraction", planner=config.placement == "planner")
            retyping.refuse_harm(cluster, live, conf)
        limits = LimitChanges(cluster)
        if result.changes and slurm_settings.shared_nodes(conf):
            # The site's own shards come back, and are larger than ours.
            limits = LimitChanges.find(cluster, live, conf, None, add=False)
            limits.require(set_limits=bool(set_limits), force=force)
            result.limits = limits.commands
            result.notes += limits.notes()
        result.notes += (
            f"{plugin.script(conf)} holds rules of yours. To keep them in force, add lua to {plugin.key}."
            for plugin in PLUGINS
            if plugin.has_later_rules(conf)
        )
        # Our files must stay until slurmd has restarted. It runs our prolog until then, and a missing prolog
        # drains the node.
        if result.changes or (installed and not force and _may_run_hooks_in(cluster, directory)):
            result.notes.append(
                f"Copy the restored files to every host that does not share {conf.directory}. Then "
                f"{restart_order(conf)}. Stop our services. Slurm needs {directory} until then; "
                "afterwards, while slurmctld is up, run this again to delete it."
            )
        elif installed:
            _refuse_while_named(conf, directory)
            result.changes = _deletions(directory, installed, keep=config_path.absolute())
        with limits.applied(set_limits or print):
            result.backup = changes.apply(result.changes, conf.directory)
        if force or not _restore_nodes(cluster):
            result.notes.append(
                "Nodes may still have our notes in their Comment and Extra, and a raised Weight. Run this "
                "again without --force while slurmctld is up."
            )
        for parent in sorted({directory, *directory.glob("**/")}, reverse=True):
            with contextlib.suppress(OSError):
                parent.rmdir()
    return result


def _deletions(directory: Path, installed: Manifest, keep: Path) -> list[Change]:
    """Delete our files. `keep` is the fraction.yaml in use, since the installed one may be the only copy."""
    paths = [directory / name for name in (*installed.files, manifest.NAME)]
    return [Change.to(path, None, 0o644) for path in paths if path != keep and path.exists()]


def _restore_nodes(cluster: SlurmClient) -> bool:
    try:
        node_marks.restore(cluster)
    except CommandError:
        return False
    return True


def _refuse_to_drop_rules(conf: SlurmConf, live: SlurmConf) -> None:
    """Refuse if the admin wrote Lua rules after we turned Lua on, since turning it off would stop them."""
    for plugin in PLUGINS:
        if plugin.has_later_rules(conf) and plugin.is_on(live):
            raise FractionError(
                f"{plugin.script(conf)} holds rules of yours, which would stop when {plugin.key} loses lua. "
                f"To keep them, delete our comment at {live.where(plugin.key)}, and see that the script "
                "defines every function that Slurm calls. Otherwise delete the rules"
            )


def _refuse_while_named(conf: SlurmConf, directory: Path) -> None:
    """Refuse while slurm.conf names a file of ours, on the admin's own line or one that lost our comment."""
    for statement in conf.statements:
        for pair in statement.pairs:
            if Path(pair.value).is_relative_to(directory):
                raise statement.fault(
                    f"{pair.key} still names a file in {directory}; take it out or restore the site's own "
                    "value, restart Slurm, and run this again"
                )


def _may_run_hooks_in(slurm: SlurmClient, directory: Path) -> bool:
    """Whether slurmctld still names a hook in this directory. True if it does not answer."""
    try:
        return f"{directory}/" in slurm.settings().get("taskprolog", "")
    except CommandError:
        return True


def _restored_files(conf: SlurmConf) -> list[Change]:
    """The changes that take all our edits out of the site's own files."""
    # Reading a file enters it in `conf.files`, and only those files are restored.
    conf.beside("gres.conf")
    conf.beside("cgroup.conf")
    restored = conf_changes(conf, edits.Editor(conf).texts())[::-1]
    return restored + [Change.to(plugin.script(conf), plugin.stock_text(conf)) for plugin in PLUGINS]
