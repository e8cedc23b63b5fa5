"""`configure`: showing, applying and removing a site's set-up, and refusing what would harm its jobs."""

from __future__ import annotations

import contextlib
from fractions import Fraction
from pathlib import Path

from slurm_fraction.core import config_file
from slurm_fraction.core.config import Config, Model
from slurm_fraction.core.errors import FractionError
from slurm_fraction.site.billing import billing_weights
from slurm_fraction.site.billing.limit_changes import LimitChanges, with_billing_limits
from slurm_fraction.site.check.subject import Subject
from slurm_fraction.site.configure import obstacles, retyping, steps
from slurm_fraction.site.configure.outcome import Outcome, Show
from slurm_fraction.site.configure.queued_jobs import (
    disruptive_change,
    only_resized_nodes,
    refuse_under_jobs,
)
from slurm_fraction.site.files import changes, edits, locations
from slurm_fraction.site.files.changes import locked
from slurm_fraction.site.files.locations import installed_config
from slurm_fraction.site.files.manifest import Manifest
from slurm_fraction.site.generate import planning
from slurm_fraction.site.hooks import history_directory, shell_hooks
from slurm_fraction.site.inventory import declared_gpus, survey
from slurm_fraction.site.inventory.local_gpus import LocalGpus, this_node
from slurm_fraction.site.other_tools import jobstats, regenerated
from slurm_fraction.slurm.client import SlurmClient, Version
from slurm_fraction.slurm.conf.files import SlurmConf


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
    with locked(slurm_conf) if apply else contextlib.nullcontext():
        conf = edits.stock_conf(slurm_conf)
        directory = locations.install_dir(conf)
        cluster = SlurmClient(config.paths.slurm_bin_dir, conf.path)
        version = version or cluster.version()
        has_jobstats = config.record_field == "AdminComment" and jobstats.is_found(conf, cluster)
        try:
            plan, record = planning.installation(
                config_path, conf, version[:2], _measurer(config, conf), has_jobstats=has_jobstats
            )
        except billing_weights.CoarseWeights as error:
            raise with_billing_limits(error, cluster, conf) from None
        outcome = Outcome([change for change in plan.changes if change.needed], apply, plan.notes)
        config = plan.config
        planned = edits.planned_conf(conf, {c.path.resolve(): c.new or "" for c in plan.changes})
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
        outcome.steps = steps.needed(
            outcome.changes, live, planned, installed_config(directory), config, served
        )
        outcome.notes += regenerated.notes(outcome.changes, planned)
        if not apply:
            return outcome
        upheaval = disruptive_change(conf, earlier if ours else None, record) if outcome.changes else None
        if upheaval and not force:
            planner = installed_config(directory).placement == "planner"
            only = only_resized_nodes(conf, earlier, record) if earlier and ours and not planner else None
            refuse_under_jobs(cluster, upheaval, planner=planner, only=only)
        if not force:
            retyping.refuse_harm(cluster, live, planned)
        if ratio and ratio != 1 and not force:
            billing_weights.refuse_stale_weights(live, planned, ratio)
        limits.require(set_limits=bool(set_limits), force=force)
        with limits.applied(set_limits or print):
            outcome.backup = changes.apply(
                [*plan.changes, *steps.remembered(outcome.steps, conf)], conf.directory
            )
        outcome.notes += history_directory.prepare(conf)
    return outcome


def _measurer(config: Config, conf: SlurmConf) -> survey.Measure:
    """Sizes from this host's GPUs if it is a node, else as an earlier run found them."""

    def measure(name: str) -> Model | None:
        node = this_node(conf)
        found = []
        if node:
            group, gpus = declared_gpus.node_settings(config, conf)[node], LocalGpus()
            for device in declared_gpus.devices(conf, node):
                if (
                    device.shareable
                    and (declared_gpus.model_name(device, group) or declared_gpus.UNTYPED) == name
                ):
                    found.append(gpus.model(device))
        smallest = min(filter(None, found), key=lambda model: model.usable_mib, default=None)
        return smallest or installed_config(locations.install_dir(conf)).models.get(name)

    return measure
