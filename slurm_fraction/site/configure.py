"""`configure`: showing, applying and removing a site's set-up, and refusing what would harm its jobs."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

from slurm_fraction.core import config_file, hostlist, resources
from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.config import Config, Model
from slurm_fraction.core.errors import FractionError
from slurm_fraction.site import (
    billing,
    changes,
    generate,
    history_directory,
    jobstats,
    manifest,
    node_marks,
    obstacles,
    regenerated,
    retyping,
    shell_hooks,
    steps,
    survey,
)
from slurm_fraction.site.changes import Change
from slurm_fraction.site.checks.subject import Subject
from slurm_fraction.site.cluster import fractional_jobs, listed, may_run_hooks_in, restart_order
from slurm_fraction.site.generate import CONFIG_NAME
from slurm_fraction.site.limit_changes import LimitChanges, with_billing_limits
from slurm_fraction.site.local_gpus import LocalGpus, this_node
from slurm_fraction.site.lua_hooks import PLUGINS
from slurm_fraction.site.manifest import Manifest
from slurm_fraction.site.steps import Step
from slurm_fraction.slurm.client import SlurmClient, Version
from slurm_fraction.slurm.conf.files import SlurmConf

Show = Callable[[str], None]


@dataclass
class Outcome:
    changes: list[Change]
    applied: bool
    notes: list[str] = field(default_factory=list)
    backup: Path | None = None
    #: The sacctmgr commands that were run, or that must be.
    limits: list[str] = field(default_factory=list)
    #: What the admin must do after these changes, in order.
    steps: list[Step] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        return {
            "applied": self.applied,
            "changes": [{"path": str(c.path), "action": c.action, "diff": c.diff()} for c in self.changes],
            "limits": self.limits,
            "backup": self.backup and str(self.backup),
            "notes": self.notes,
            "steps": list(map(asdict, self.steps)),
        }

    def as_text(self, output: Path | None) -> str:
        if not self.changes:
            lines = ["No file needs a change.\n" if self.limits else "Nothing to change.\n"]
        elif self.applied:
            lines = [f"{change.action}d {change.path}\n" for change in self.changes]
        else:
            lines = [change.diff() for change in self.changes if change.mode is None]
            lines += (f"would {c.action} {c.path}\n" for c in self.changes if c.mode is not None)
            lines.append("No live file was changed. To change them, add --apply.\n")
        if self.limits and not self.applied:
            lines.append(
                "These keep the worth of the site's limits. To run them, add --apply --set-limits.\n"
            )
            lines += (f"  {command}\n" for command in self.limits)
        lines += [f"The new files and the diffs are in {output}.\n"] if output else []
        lines += [f"The files as they were are in {self.backup}.\n"] if self.backup else []
        lines += (f"Note: {note}\n" for note in self.notes)
        if self.steps:
            lines.append("Now, in this order:\n" if self.applied else "After --apply, in this order:\n")
            lines += (f"  {n}. On {step.hosts}: {step.command}\n" for n, step in enumerate(self.steps, 1))
        return "".join(lines)


def default_config(slurm_conf: Path) -> Path:
    """The admin's own file beside slurm.conf, else the installed copy, else the shipped defaults."""
    candidates = (slurm_conf.parent / CONFIG_NAME, slurm_conf.parent / "fraction" / CONFIG_NAME)
    return next((path for path in candidates if path.exists()), resources.shipped(f"etc/{CONFIG_NAME}"))


def install(
    config_path: Path,
    slurm_conf: Path,
    *,
    output: Path | None = None,
    apply: bool = False,
    force: bool = False,
    version: Version | None = None,
    set_limits: Show | None = None,
) -> Outcome:
    """With `set_limits`, limits are changed too, and it is told each command before that runs."""
    config = config_file.load(config_path)
    with _locked(slurm_conf) if apply else contextlib.nullcontext():
        conf = generate.stock_conf(slurm_conf)
        directory = generate.install_dir(conf)
        cluster = SlurmClient(config.paths.slurm_bin_dir, conf.path)
        version = version or cluster.version()
        has_jobstats = config.record_field == "AdminComment" and jobstats.is_found(conf, cluster)
        try:
            plan, record = generate.installation(
                config_path, conf, version[:2], _measurer(config, conf), has_jobstats=has_jobstats
            )
        except billing.CoarseWeights as error:
            raise with_billing_limits(error, cluster, conf) from None
        outcome = Outcome([change for change in plan.changes if change.needed], apply, plan.notes)
        config = plan.config
        planned = generate.planned_conf(conf, {c.path.resolve(): c.new or "" for c in plan.changes})
        found = obstacles.find(Subject(planned, config, config_path, cluster, version, directory, directory))
        if found and apply:
            raise FractionError("\n".join(found))
        outcome.notes += (f"--apply will refuse. {obstacle}." for obstacle in found)
        if output:
            changes.write_copies(plan.changes, conf.directory, output)
        earlier, live = Manifest.read(directory), SlurmConf(conf.path)
        outcome.notes += retyping.notes(live, planned)
        # After --remove, the manifest outlives our shards until the second run.
        ours = earlier and shell_hooks.named_install(live)
        ratio = Fraction(earlier.shard_mib, record.shard_mib) if earlier and ours else None
        limits = LimitChanges.find(cluster, live, planned, ratio)
        outcome.limits = limits.commands
        outcome.notes += limits.notes()
        served = earlier.layout if earlier and ours else {}
        outcome.steps = steps.needed(outcome.changes, live, planned, _installed(directory), config, served)
        outcome.notes += regenerated.notes(outcome.changes, planned)
        if not apply:
            return outcome
        upheaval = _upheaval(conf, earlier if ours else None, record) if outcome.changes else None
        if upheaval and not force:
            planner = _installed(directory).placement == "planner"
            only = _shrunk(conf, earlier, record) if earlier and ours and not planner else None
            _refuse_under_jobs(cluster, upheaval, planner=planner, only=only)
        if not force:
            retyping.refuse_harm(cluster, live, planned)
        if ratio and ratio != 1 and not force:
            billing.refuse_stale_weights(live, planned, ratio)
        limits.require(set_limits=bool(set_limits), force=force)
        with limits.applied(set_limits or print):
            outcome.backup = changes.apply(
                [*plan.changes, *steps.remembered(outcome.steps, conf)], conf.directory
            )
        outcome.notes += history_directory.prepare(conf)
    return outcome


def remove(
    config_path: Path,
    slurm_conf: Path,
    *,
    output: Path | None = None,
    force: bool = False,
    set_limits: Show | None = None,
) -> Outcome:
    with _locked(slurm_conf):
        conf = generate.stock_conf(slurm_conf)
        directory = generate.install_dir(conf)
        config, record = _installed(directory), Manifest.read(directory)
        cluster = SlurmClient(config.paths.slurm_bin_dir, conf.path)
        restored = generate.removal(conf)
        if output:
            changes.write_copies(restored, conf.directory, output)
        outcome = Outcome([change for change in restored if change.needed], applied=True)
        if outcome.changes and not force:
            _refuse_to_drop_rules(conf)
            _refuse_under_jobs(cluster, "remove slurm-fraction", planner=config.placement == "planner")
            retyping.refuse_harm(cluster, SlurmConf(conf.path), conf)
        limits = LimitChanges(cluster)
        if outcome.changes and any(node.count("shard") for node in conf.nodes.values()):
            # The site's own shards come back, and are larger than ours.
            limits = LimitChanges.find(cluster, SlurmConf(conf.path), conf, None, add=False)
            limits.require(set_limits=bool(set_limits), force=force)
            outcome.limits = limits.commands
            outcome.notes += limits.notes()
        outcome.notes += (
            f"{plugin.script(conf)} holds rules of yours. To keep them in force, add lua to {plugin.key}."
            for plugin in PLUGINS
            if plugin.has_later_rules(conf)
        )
        # A missing prolog drains the node, and slurmd runs ours until its restart.
        if outcome.changes or (record and not force and may_run_hooks_in(cluster, directory)):
            outcome.notes.append(
                f"Copy the restored files to every host that does not share {conf.directory}. Then "
                f"{restart_order(conf)}. Stop our services. Slurm needs {directory} until then; "
                "afterwards, while slurmctld is up, run this again to delete it."
            )
        elif record:
            _refuse_while_named(conf, directory)
            # The installed settings may be the admin's only copy.
            names = [n for n in (*record.files, manifest.NAME) if directory / n != config_path.absolute()]
            outcome.changes = [c for c in (Change.to(directory / n, None, 0o644) for n in names) if c.needed]
        with limits.applied(set_limits or print):
            outcome.backup = changes.apply(outcome.changes, conf.directory)
        if force or not _restore_nodes(cluster):
            outcome.notes.append(
                "Nodes may still have our notes in their Comment and Extra, and a raised Weight. Run this "
                "again without --force while slurmctld is up."
            )
        for parent in sorted({directory, *directory.glob("**/")}, reverse=True):
            with contextlib.suppress(OSError):
                parent.rmdir()
    return outcome


def _restore_nodes(cluster: SlurmClient) -> bool:
    try:
        node_marks.restore(cluster)
    except CommandError:
        return False
    return True


def _refuse_to_drop_rules(conf: SlurmConf) -> None:
    """Rules that the admin wrote after we turned Lua on would stop with it."""
    live = SlurmConf(conf.path)
    for plugin in PLUGINS:
        if plugin.has_later_rules(conf) and plugin.is_on(live):
            raise FractionError(
                f"{plugin.script(conf)} holds rules of yours, which would stop when {plugin.key} loses lua. "
                f"To keep them, delete our comment at {live.where(plugin.key)}, and see that the script "
                "defines every function that Slurm calls. Otherwise delete the rules"
            )


def _refuse_while_named(conf: SlurmConf, directory: Path) -> None:
    """The admin's own line, or one that lost our comment, may still run a file of ours."""
    for statement in conf.statements:
        for pair in statement.pairs:
            if Path(pair.value).is_relative_to(directory):
                raise statement.fault(
                    f"{pair.key} still names a file in {directory}; take it out or restore the site's own "
                    "value, restart Slurm, and run this again"
                )


@contextlib.contextmanager
def _locked(slurm_conf: Path) -> Iterator[None]:
    descriptor = os.open(slurm_conf.absolute().parent, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FractionError(f"another configure is changing {slurm_conf}; wait for it") from None
        except OSError:
            pass  # NFS cannot lock a directory. A file that changes meanwhile is still noticed.
        yield
    finally:
        os.close(descriptor)


def _installed(directory: Path) -> Config:
    """The settings in force. A damaged file must not stand in the way of mending or removing it."""
    try:
        return config_file.load(directory / CONFIG_NAME)
    except FractionError:
        return Config()


def _measurer(config: Config, conf: SlurmConf) -> survey.Measure:
    """Sizes from this host's GPUs if it is a node, else as an earlier run found them."""

    def measure(name: str) -> Model | None:
        node = this_node(conf)
        found = []
        if node:
            group, gpus = survey.node_settings(config, conf)[node], LocalGpus()
            for device in survey.devices(conf, node):
                if device.shareable and (survey.model_name(device, group) or survey.UNTYPED) == name:
                    found.append(gpus.model(device))
        smallest = min(filter(None, found), key=lambda model: model.usable_mib, default=None)
        return smallest or _installed(generate.install_dir(conf)).models.get(name)

    return measure


def _upheaval(conf: SlurmConf, earlier: Manifest | None, new: Manifest) -> str | None:
    """Name a change that would alter what queued jobs were given."""
    if earlier is None:
        # The live files, since the shards may be ours from a run whose manifest is gone.
        nodes = [node for node, record in SlurmConf(conf.path).nodes.items() if record.count("shard")]
        return f"replace the shards on {hostlist.fold(nodes)}" if nodes else None
    if earlier.shard_mib != new.shard_mib:
        return f"change the shard size from {earlier.shard_mib} to {new.shard_mib} MiB"
    nodes = [
        node for node, gpus in earlier.layout.items() if node in conf.nodes and new.layout.get(node) != gpus
    ]
    return f"change the GPU types, shards or modes of {hostlist.fold(nodes)}" if nodes else None


def _shrunk(conf: SlurmConf, earlier: Manifest, new: Manifest) -> list[str] | None:
    """The changed nodes, if they only lose or regain GPUs of a kind that they have before and after.

    A waiting fraction's types, shards and excluded nodes then mean what they did.
    """
    nodes = [n for n, gpus in earlier.layout.items() if n in conf.nodes and new.layout.get(n) != gpus]
    alike = all(set(earlier.layout[n].split()) == set(new.layout.get(n, "").split()) for n in nodes)
    return nodes if alike and earlier.shard_mib == new.shard_mib else None


def _refuse_under_jobs(
    cluster: SlurmClient, what: str, *, planner: bool, only: list[str] | None = None
) -> None:
    """With `only`, just the fractions that hold those nodes stand in the way."""
    try:
        jobs = fractional_jobs(cluster, only)
    except CommandError as error:
        raise FractionError(
            f"will not {what} without knowing that no fraction is queued; start slurmctld, or give --force"
        ) from error
    if jobs:
        release = "stop the planner, run `slurm-fraction planner release`, and " if planner else ""
        raise FractionError(
            f"will not {what} under the fractional jobs {listed(jobs)}; {release}let them finish"
        )
