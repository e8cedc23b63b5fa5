"""`configure` and `configure --apply`: showing the changes to a site, and making them if that is safe."""

from __future__ import annotations

import contextlib
from fractions import Fraction
from functools import partial
from pathlib import Path

from slurm_fraction.core import config_file
from slurm_fraction.core.config import Config, Model
from slurm_fraction.core.errors import FractionError
from slurm_fraction.site.billing import billing_weights
from slurm_fraction.site.billing.limit_changes import LimitChanges, with_billing_limits
from slurm_fraction.site.check.checked_site import CheckedSite
from slurm_fraction.site.configure import admin_steps, obstacles, queued_jobs, retyping
from slurm_fraction.site.configure.configure_result import ConfigureResult, ShowCommand
from slurm_fraction.site.files import changes, edits, locations, restarts
from slurm_fraction.site.files.changes import locked
from slurm_fraction.site.files.locations import CONFIG_NAME
from slurm_fraction.site.files.manifest import Manifest
from slurm_fraction.site.generate import planning
from slurm_fraction.site.hooks import history_directory, shell_hooks
from slurm_fraction.site.inventory.declared_gpus import UNTYPED, devices, model_name, node_settings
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
    set_limits: ShowCommand | None = None,
) -> ConfigureResult:
    """Work out the changes, and with `apply` make them.

    If `set_limits` is given, the limits in slurmdbd are changed too, and it is called with each sacctmgr
    command before that runs.
    """
    config = config_file.load(config_path)
    with locked(slurm_conf) if apply else contextlib.nullcontext():
        conf = edits.stock_conf(slurm_conf)
        directory = locations.install_dir(conf)
        cluster = SlurmClient(config.paths.slurm_bin_dir, conf.path)
        version = version or cluster.version()
        has_jobstats = config.record_field == "AdminComment" and jobstats.is_found(conf, cluster)
        measure = partial(_measure, config, conf)
        try:
            plan = planning.installation(
                config_path, config, conf, version[:2], measure, has_jobstats=has_jobstats
            )
        except billing_weights.CoarseWeights as error:
            raise with_billing_limits(error, cluster, conf) from None
        config = plan.config
        result = ConfigureResult([change for change in plan.changes if change.needed], apply, plan.notes)
        texts = {change.path.resolve(): change.new or "" for change in plan.changes if not change.is_ours}
        live, planned = SlurmConf(conf.path), edits.planned_conf(conf, texts)

        found = obstacles.find(
            CheckedSite(planned, config, config_path, cluster, version, directory, directory)
        )
        if found and apply:
            raise FractionError("\n".join(found))
        result.notes += (f"--apply will refuse. {obstacle}." for obstacle in found)
        if output:
            changes.write_copies(plan.changes, conf.directory, output)

        # After the first --remove the manifest is still there, but our shards and hooks are gone.
        earlier = Manifest.read(directory) if shell_hooks.named_install(live) else None
        old_config = config_file.load_or_default(directory / CONFIG_NAME)
        shard_ratio = Fraction(earlier.shard_mib, plan.manifest.shard_mib) if earlier else None
        limits = LimitChanges.find(cluster, live, planned, shard_ratio)
        result.limits = limits.commands
        result.notes += retyping.notes(live, planned)
        result.notes += limits.notes()
        result.notes += regenerated.notes(result.changes, planned)
        had_shards = earlier.layout if earlier else {}
        result.steps = admin_steps.needed(result.changes, live, planned, old_config, config, had_shards)
        if not apply:
            return result

        if not force:
            if result.changes:
                planner = old_config.placement == "planner"
                queued_jobs.refuse_disruption(cluster, live, earlier, plan.manifest, planner=planner)
            retyping.refuse_harm(cluster, live, planned)
            if shard_ratio and shard_ratio != 1:
                billing_weights.refuse_stale_weights(live, planned, shard_ratio)
        limits.require(set_limits=bool(set_limits), force=force)
        with limits.applied(set_limits or print):
            reminder = restarts.remember(conf, admin_steps.restarted_daemons(result.steps))
            result.backup = changes.apply([*plan.changes, *reminder], conf.directory)
        result.notes += history_directory.prepare(conf)
    return result


def _measure(config: Config, conf: SlurmConf, name: str) -> Model | None:
    """A model's size as this host's driver reports it, or else as an earlier run measured it."""
    sizes = []
    if node := this_node(conf):
        group, gpus = node_settings(config, conf)[node], LocalGpus()
        for device in devices(conf, node):
            if device.shareable and (model_name(device, group) or UNTYPED) == name:
                sizes.append(gpus.model(device))
    smallest = min(filter(None, sizes), key=lambda model: model.usable_mib, default=None)
    return smallest or config_file.load_or_default(locations.install_dir(conf) / CONFIG_NAME).models.get(name)
