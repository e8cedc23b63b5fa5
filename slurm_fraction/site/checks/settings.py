"""Faults that slurm.conf and the files beside it show."""

from __future__ import annotations

import re
from collections.abc import Iterator

from slurm_fraction.core import hostlist
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.site import (
    billing,
    generate,
    hazards,
    jobstats,
    lua_hooks,
    private_dirs,
    regenerated,
    script_text,
    shard_faults,
    shell_hooks,
    survey,
    weights,
)
from slurm_fraction.site.checks.subject import Finding, Subject
from slurm_fraction.site.lua_settings import gres_names
from slurm_fraction.slurm.conf.files import Record, read_text
from slurm_fraction.slurm.conf.syntax import is_yes
from slurm_fraction.slurm.gpu_models import site_type
from slurm_fraction.slurm.gres import parse_count

CONFIGURE = "run `slurm-fraction configure --apply`, and take the steps that it names"
JOBSTATS_REMEDY = f"{CONFIGURE}; it sets `record_field: SystemComment`"
#: In an epilog, the admin's word that it ends only its own job's processes.
_SPARES_OTHERS = "# slurm-fraction: spares other jobs"
_USERS_PROCESSES = "all of the user's processes"


def scheduling(site: Subject) -> Iterator[Finding]:
    conf = site.conf
    for path, file in conf.files.items():
        if file.has_bom:
            yield Finding(
                "byte-order-mark",
                f"{path}:1",
                "the file starts with a byte order mark, which Slurm cannot read",
                "save it as UTF-8 without one",
            )
    if not generate.has_cons_tres(conf, site.version[:2] if site.version else (23, 11)):
        yield Finding(
            "select-type",
            conf.where("SelectType"),
            "only select/cons_tres can place shards on a GPU",
            "set SelectType=select/cons_tres at a time when no job runs",
        )
    missing = [name for name in ("gpu", "shard", *gres_names(site.config)) if not conf.has("GresTypes", name)]
    if missing and site.named_install:
        problem = f"GresTypes lacks {', '.join(missing)}, so sbatch refuses jobs that ask for them"
        yield Finding("gres-types", conf.where("GresTypes"), problem, CONFIGURE)
    if hidden := private_dirs.hidden_run_dir(conf, site.config):
        yield Finding("private-tmp", str(site.config_path), hidden, private_dirs.RUN_DIR_REMEDY)
    if hidden := private_dirs.hidden_shm(conf, site.config, site.shared_nodes):
        yield Finding("private-shm", conf.where("JobContainerType"), hidden, private_dirs.SHM_REMEDY)


def release(site: Subject) -> Iterator[Finding]:
    if missing := lua_hooks.missing_plugins(site.conf, site.cluster):
        yield Finding("lua-missing", "Slurm", missing, lua_hooks.MISSING_REMEDY)
    if site.version is None:
        problem = "Slurm's commands are not here, so its version was not checked"
        yield Finding("slurm-version", "Slurm", problem, "give --slurm-version", "warning")
        return
    name = "Slurm {}.{:02}".format(*site.version)
    if site.version < (22, 5, 0):
        yield Finding("slurm-version", name, "this release has no shards", "upgrade to 25.05 or later")
    for fault in shard_faults.find(site.version, site.conf, site.config):
        remedy = "upgrade to {}.{:02}.{} or later".format(*fault.mended)
        if fault.applies is shard_faults.mixes_kinds:
            remedy += ", or take mix_whole_gpus out of fraction.yaml"
        yield Finding("slurm-shard-bug", name, f"this version {fault.harm}", remedy, "warning")


def harmful(site: Subject) -> Iterator[Finding]:
    """The settings of the site's own that `configure` changes, because they would harm jobs or records."""
    for fix in hazards.find(site.conf, site.shared_nodes, site.version and site.version[:2]):
        yield Finding(
            "harmful-setting", fix.line.where if fix.line else str(site.conf.path), fix.problem, CONFIGURE
        )


def nodes(site: Subject) -> Iterator[Finding]:
    """Nodes with the same fault share one finding."""
    groups = survey.node_settings(site.config, site.conf)
    found: dict[tuple[str, str, str], list[str]] = {}
    for node in site.shared_nodes:
        for fault in dict.fromkeys(_node_faults(site, node, groups[node].model)):
            found.setdefault(fault, []).append(node)
    for (code, problem, remedy), names in found.items():
        where = site.conf.nodes[names[0]].statement.where
        yield Finding(code, where, f"on {hostlist.fold(names)}, {problem}", remedy)


def _node_faults(site: Subject, node: str, stated_model: str | None) -> Iterator[tuple[str, str, str]]:
    record, config = site.conf.nodes[node], site.config
    if record.count("mps"):
        problem = "gres/mps stands beside shards, so Slurm may give one GPU to two kinds of job at once"
        yield "mps-beside-shard", problem, "remove mps from Gres= and from gres.conf"
    if not record.count("gpu"):
        yield "shard-count", "there are shards but no GPU", "declare the GPUs in Gres=, or remove the shards"
        return
    gpu_types, shard_types = (
        {(gres.type or "").lower() for gres in record.gres if gres.name == name} for name in ("gpu", "shard")
    )
    if not shard_types <= gpu_types:
        problem = "Gres= does not give the shards their GPUs' types, so steps of a typed fraction fail"
        yield "untyped-shards", problem, CONFIGURE
    lines = site.conf.gres_lines(node, "shard")
    listed = sum(parse_count(line.get("Count") or "") or len(line.names("File")) or 1 for line in lines)
    if lines and listed != record.count("shard"):
        problem = f"slurm.conf declares {record.count('shard')} shards and gres.conf {listed}"
        yield "shard-count", problem, CONFIGURE
    for device, shards in site.shards(node):
        name = stated_model or (device.type or (device.line and device.line.get("Type")) or "").lower()
        only = next(iter(config.models.values())) if len(config.models) == 1 and not name else None
        model = config.models.get(name) or config.models.get(site_type(name)) or only
        if not device.shareable:
            yield "shards-on-mig", "shards stand beside a MIG device or another vendor's GPU", CONFIGURE
        elif shards and model and shards != model.usable_mib // config.shard_mib:
            problem = (
                f"a GPU has {shards} shards, but its {format_mib(model.memory_mib)} make "
                f"{model.usable_mib // config.shard_mib} of {format_mib(config.shard_mib)}"
            )
            yield "shard-count", problem, CONFIGURE


def devices(site: Subject) -> Iterator[Finding]:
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


def partitions(site: Subject) -> Iterator[Finding]:
    conf = site.conf
    counts_memory = "memory" in (conf.get("SelectTypeParameters") or "memory").lower()
    for name, partition in conf.partitions.items():
        statement = partition.statement
        if conf.members(partition).isdisjoint(site.shared_nodes):
            continue
        if _has_free_shards(site, partition):
            problem = f"partition {name} bills gres/gpu but not gres/shard, so fractions are free"
            yield Finding("gpu-billing", statement.where, problem, CONFIGURE)
        elif value := partition.get(billing.KEY):
            factor, is_free = billing.coarseness(
                conf, site.config, partition, value, site.kinds.in_partitions(name)
            )
            if is_free:
                problem = (
                    f"Slurm drops the decimals of a job's bill, so fractions are free in partition {name}"
                )
                remedy = f"multiply every weight by {factor}; `slurm-fraction configure` gives the lines"
                yield Finding("gpu-billing", statement.where, problem, remedy)
        if exclusive := _whole_nodes(partition):
            problem = f"partition {name} gives each job whole nodes, so its fractions share nothing"
            remedy = f"offer fractions in a partition without {exclusive}"
            yield Finding("exclusive-partition", statement.where, problem, remedy, "warning")
        elif counts_memory and not _has_default_memory(site, partition):
            problem = f"in partition {name}, a fraction that names no --mem takes all of its node's RAM"
            remedy = "set DefMemPerCPU; DefMemPerGPU does not apply to shards"
            yield Finding("default-memory", statement.where, problem, remedy, "warning")


def _whole_nodes(partition: Record) -> str | None:
    """The setting by which a partition gives out whole nodes. Slurm 26.05 renamed it."""
    settings = (f"{key}={(partition.get(key) or '').upper()}" for key in ("OverSubscribe", "Exclusive"))
    return next((s for s in settings if s.endswith(("=EXCLUSIVE", "=NODE", "=TOPO"))), None)


def _has_default_memory(site: Subject, partition: Record) -> bool:
    """To Slurm, 0 and UNLIMITED are no default."""
    values = (where.get(k) for where in (partition, site.conf) for k in ("DefMemPerCPU", "DefMemPerNode"))
    return any(re.match("0*[1-9]", value or "") for value in values)


def _has_free_shards(site: Subject, partition: Record) -> bool:
    """Whether some type of shared GPU has a price in this partition while its shards have none."""
    value = partition.get("TRESBillingWeights")
    gpu, shard = (weights.of(value, partition.statement, name) for name in ("gres/gpu", "gres/shard"))
    records = (site.shared_nodes[node] for node in site.conf.members(partition) & site.shared_nodes.keys())
    types = {(gres.type or "").lower() for record in records for gres in record.gres if gres.name == "shard"}
    return any((gpu.get("") or gpu.get(name)) and shard.keys().isdisjoint(("", name)) for name in types)


def accounting(site: Subject) -> Iterator[Finding]:
    conf, field = site.conf, site.config.record_field
    if not billing.has_database(conf):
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


def neighbours(site: Subject) -> Iterator[Finding]:
    """The site's own tools that assume one job on a GPU."""
    plugstack = site.conf.directory / (site.conf.get("PlugStackConfig") or "plugstack.conf")
    if "gpu_cmode" in script_text.code(plugstack):
        problem = "the gpu_cmode plugin leaves GPUs in exclusive compute mode, which shuts fractions out"
        yield Finding(
            "compute-mode-plugin", str(plugstack), problem, "turn it off on shared nodes", "warning"
        )
    for script in script_text.with_callees(shell_hooks.site_scripts(site.conf, "Epilog"), site.install):
        victims = _victims(script_text.code(script))
        if victims and _SPARES_OTHERS not in read_text(script):
            problem = f"this epilog seems to end {victims}, which would end other jobs' fractions"
            remedy = (
                "have it spare the processes of other jobs and the MPS daemons, and then add the line "
                f"`{_SPARES_OTHERS}` to it"
            )
            # That kind already ends a user's other jobs on a shared node, so the site has allowed for it.
            is_known = victims == _USERS_PROCESSES
            yield Finding("epilog-kills", str(script), problem, remedy, "warning" if is_known else "error")
    for path, tool in regenerated.edited(site.conf):
        problem = "this file looks generated, so our changes to it would be lost"
        yield Finding(
            "generated-file", str(path), problem, regenerated.remedy(path, site.conf, tool), "warning"
        )


def _victims(code: str) -> str | None:
    kills = re.search(r"\b(p?kill|killall)\b|\bfuser\b.* -\w*k", code)
    if "nvidia-cuda-mps" in code and (kills or re.search(r"\bquit\b", code)):
        return "MPS"
    if kills and re.search(r"nvidia-smi|/dev/nvidia", code):
        return "processes on GPUs"
    by_user = re.search(
        r"\b(pkill|killall|pgrep|ps)\b.* (-[uU]|--user|--e?uid)|loginctl +(kill|terminate)-user", code
    )
    # Slurm's own example first makes sure that the user has no other job on the node.
    if by_user and (kills or "loginctl" in code) and not re.search(r"squeue|listpids|/job_", code):
        return _USERS_PROCESSES
    return None


def preemption(site: Subject) -> Iterator[Finding]:
    conf, version = site.conf, site.version
    if (conf.get("PreemptType") or "none").lower().endswith("none") or not (version and site.shared_nodes):
        return
    if version < shard_faults.MIXES_SAFELY and not shard_faults.keeps_apart(site.config, version[:2]):
        problem = "for a whole-GPU job, this Slurm preempts a GPU's fractions one by one, which takes minutes"
        remedy = (
            "take mix_whole_gpus out of fraction.yaml, and have such jobs ask for a large fraction instead"
        )
        yield Finding("slow-preemption", conf.where("PreemptType"), problem, remedy, "warning")


def planner(site: Subject) -> Iterator[Finding]:
    conf, config = site.conf, site.config
    if config.placement == "planner" and site.version and site.version < (24, 11, 0):
        problem = "placement: planner needs Slurm 24.11 or later"
        yield Finding("planner-setup", str(site.config_path), problem, "use placement: pools")
    if not config.planner.order:
        return
    default = "multifactor" if not site.version or site.version >= (23, 11, 0) else "basic"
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


CHECKS = (
    scheduling,
    release,
    harmful,
    nodes,
    devices,
    partitions,
    accounting,
    neighbours,
    preemption,
    planner,
)
