"""Faults in the cluster-wide settings of slurm.conf and cgroup.conf, and in Slurm's own version."""

from __future__ import annotations

from collections.abc import Iterator

from slurm_fraction.site.check.checked_site import CheckedSite
from slurm_fraction.site.check.findings import CONFIGURE, JOBSTATS_REMEDY, Finding
from slurm_fraction.site.generate import hazards
from slurm_fraction.site.hooks import lua_hooks
from slurm_fraction.site.inventory import shard_bugs, slurm_settings
from slurm_fraction.site.inventory.gres_names import required_types
from slurm_fraction.site.other_tools import jobstats, private_dirs
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.conf.syntax import is_yes


def scheduling(site: CheckedSite) -> Iterator[Finding]:
    conf = site.conf
    for path, file in conf.files.items():
        if file.has_bom:
            yield Finding(
                "byte-order-mark",
                f"{path}:1",
                "the file starts with a byte order mark, which Slurm cannot read",
                "save it as UTF-8 without one",
            )
    if not slurm_settings.has_cons_tres(
        conf, site.version[:2] if site.version else releases.CONS_TRES_BY_DEFAULT
    ):
        yield Finding(
            "select-type",
            conf.where("SelectType"),
            "only select/cons_tres can place shards on a GPU",
            "set SelectType=select/cons_tres at a time when no job runs",
        )
    missing = [name for name in required_types(site.config) if not conf.has("GresTypes", name)]
    if missing and site.named_install:
        problem = f"GresTypes lacks {', '.join(missing)}, so sbatch refuses jobs that ask for them"
        yield Finding("gres-types", conf.where("GresTypes"), problem, CONFIGURE)
    if hidden := private_dirs.hidden_run_dir(conf, site.config):
        yield Finding("private-tmp", str(site.config_path), hidden, private_dirs.RUN_DIR_REMEDY)
    if hidden := private_dirs.hidden_shm(conf, site.config, site.shared_nodes):
        yield Finding("private-shm", conf.where("JobContainerType"), hidden, private_dirs.SHM_REMEDY)


def release(site: CheckedSite) -> Iterator[Finding]:
    if missing := lua_hooks.missing_plugins(site.conf, site.cluster):
        yield Finding("lua-missing", "Slurm", missing, lua_hooks.MISSING_REMEDY)
    if site.version is None:
        problem = "Slurm's commands are not here, so its version was not checked"
        yield Finding("slurm-version", "Slurm", problem, "give --slurm-version", "warning")
        return
    name = "Slurm {}.{:02}".format(*site.version)
    if site.version < releases.SHARDS:
        yield Finding("slurm-version", name, "this release has no shards", "upgrade to 25.05 or later")
    for bug in shard_bugs.find(site.version, site.conf, site.config):
        remedy = "upgrade to {}.{:02}.{} or later".format(*bug.mended)
        if bug.applies is shard_bugs.mixes_kinds:
            remedy += ", or take mix_whole_gpus out of fraction.yaml"
        yield Finding("slurm-shard-bug", name, f"this version {bug.harm}", remedy, "warning")


def harmful(site: CheckedSite) -> Iterator[Finding]:
    """Find the settings that `configure` would change because they harm jobs or records."""
    for fix in hazards.find(site.conf, site.shared_nodes, site.version and site.version[:2]):
        yield Finding(
            "harmful-setting", fix.line.where if fix.line else str(site.conf.path), fix.problem, CONFIGURE
        )


def devices(site: CheckedSite) -> Iterator[Finding]:
    conf = site.conf
    lines = [line for line in conf.beside("cgroup.conf") if line.pair("ConstrainDevices")]
    is_on = bool(lines) and is_yes(lines[-1].get("ConstrainDevices"))
    has_plugin = "cgroup" in (conf.get("TaskPlugin") or "").lower()
    risk = "any job can open any GPU and take memory that fractions were promised"
    if not is_on and (lines or has_plugin):
        where = lines[-1].where if lines else str(conf.directory / "cgroup.conf")
        remedy = "set ConstrainDevices=yes in cgroup.conf and restart slurmd"
        yield Finding("constrain-devices", where, f"ConstrainDevices is off, so {risk}", remedy)
    elif not has_plugin:
        yield Finding(
            "constrain-devices",
            conf.where("TaskPlugin"),
            f"without task/cgroup there is no ConstrainDevices, so {risk}",
            "add task/cgroup to TaskPlugin, and set ConstrainDevices=yes in cgroup.conf",
            "error" if is_on else "warning",
        )


def accounting(site: CheckedSite) -> Iterator[Finding]:
    conf, field = site.conf, site.config.record_field
    if not slurm_settings.has_database(conf):
        problem = "without slurmdbd, fractions get no usage records, quotas or billing"
        remedy = "set AccountingStorageType=accounting_storage/slurmdbd"
        yield Finding("no-accounting", conf.where("AccountingStorageType"), problem, remedy, "warning")
        return
    if site.shared_nodes and not conf.has("AccountingStorageTRES", "gres/shard"):
        problem = "gres/shard is not tracked, so no limit or report counts fractions"
        yield Finding("shard-tracking", conf.where("AccountingStorageTRES"), problem, CONFIGURE)
    if field == "Comment" and not conf.has("AccountingStoreFlags", "job_comment"):
        problem = "records go to Comment, which is stored only with AccountingStoreFlags=job_comment"
        yield Finding("comment-not-stored", conf.where("AccountingStoreFlags"), problem, CONFIGURE)
    if field == "AdminComment" and (script := jobstats.epilog(conf)):
        problem = f"{script} looks like Jobstats, which needs AdminComment to itself"
        yield Finding("jobstats", conf.where("EpilogSlurmctld"), problem, JOBSTATS_REMEDY)


def preemption(site: CheckedSite) -> Iterator[Finding]:
    conf, version = site.conf, site.version
    if (conf.get("PreemptType") or "none").lower().endswith("none") or not (version and site.shared_nodes):
        return
    if version < releases.MIXES_WHOLE_GPUS_SAFELY and not shard_bugs.needs_separate_nodes(
        site.config, version[:2]
    ):
        problem = "for a whole-GPU job, this Slurm preempts a GPU's fractions one by one, which takes minutes"
        remedy = (
            "take mix_whole_gpus out of fraction.yaml, and have such jobs ask for a large fraction instead"
        )
        yield Finding("slow-preemption", conf.where("PreemptType"), problem, remedy, "warning")


def planner(site: CheckedSite) -> Iterator[Finding]:
    conf, config = site.conf, site.config
    if config.placement == "planner" and site.version and site.version < releases.PLANNER_PLACEMENT:
        problem = "placement: planner needs Slurm 24.11 or later"
        yield Finding("planner-setup", str(site.config_path), problem, "use placement: pools")
    if not config.planner.order:
        return
    default = (
        "multifactor" if not site.version or site.version >= releases.MULTIFACTOR_BY_DEFAULT else "basic"
    )
    if not (conf.get("PriorityType") or default).lower().endswith("multifactor"):
        problem = "planner.order works through SiteFactor, which only priority/multifactor heeds"
        yield Finding(
            "planner-setup", conf.where("PriorityType"), problem, "set PriorityType=priority/multifactor"
        )
    if not (conf.get("PrioritySiteFactorPlugin") or "none").lower().endswith("none"):
        problem = "this plugin and planner.order overwrite each other's SiteFactor"
        yield Finding(
            "planner-setup", conf.where("PrioritySiteFactorPlugin"), problem, "turn one of them off"
        )
