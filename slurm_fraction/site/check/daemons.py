"""Faults that only the running slurmctld, slurmdbd and planner show."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from slurm_fraction.core import hostlist
from slurm_fraction.core.commands import CommandError
from slurm_fraction.planner import heartbeat
from slurm_fraction.site.billing import quotas
from slurm_fraction.site.check.checked_site import CheckedSite
from slurm_fraction.site.check.findings import CONFIGURE, JOBSTATS_REMEDY, Finding, Severity
from slurm_fraction.site.files import restarts
from slurm_fraction.site.files.restarts import restart_order
from slurm_fraction.site.inventory import slurm_settings
from slurm_fraction.site.other_tools import jobstats, mariadb
from slurm_fraction.slurm.conf.files import DYNAMIC_NODES
from slurm_fraction.slurm.db import limits
from slurm_fraction.slurm.gres import named
from slurm_fraction.slurm.nodes import node_entry, partitions

_MOST_LISTED = 10


def controller(site: CheckedSite) -> Iterator[Finding]:
    try:
        settings = site.cluster.settings()
        listing = node_entry.entries(site.cluster)
    except CommandError as error:
        yield Finding("slurmctld-down", "slurmctld", str(error), "start it, or check files with --slurm-conf")
        return
    stale, invalid, drained = {}, {}, {}
    yield from _dynamic_nodes(site, listing)
    for entry in listing:
        node = entry.name
        if node in site.shared_nodes:
            shards = sum(item.count for item in named(entry.gres, "shard"))
            # This is tested first, because Slurm lists a rejected node with the count that the node reported.
            if entry.short_state.startswith("inval"):
                invalid[node] = True
            elif shards != site.conf.nodes[node].count("shard") and not site.conf.is_dynamic(node):
                stale[node] = True
            elif entry.reason.startswith("gres/shard "):
                drained[node] = True
    if stale or (site.named_install and str(site.named_install) not in settings.get("taskprolog", "")):
        problem = "it runs with other shards or hooks than slurm.conf has"
        yield Finding("restart-needed", "slurmctld", problem, restart_order(site.conf))
    elif _started_before_change(site, settings):
        problem = "it has not been restarted since `configure` changed slurm.conf"
        yield Finding("restart-needed", "slurmctld", problem, "systemctl restart slurmctld")
    if invalid:
        problem = "slurmctld rejects what these nodes report; `sinfo -R` says why"
        remedy = "give them the controller's slurm.conf and gres.conf, and restart their slurmd"
        yield Finding("node-invalid", hostlist.fold(invalid), problem, remedy)
    if drained:
        problem = (
            "these nodes were drained while their slurmd had the old files, and Slurm will not undo that"
        )
        remedy = shlex.join(["scontrol", "update", f"NodeName={hostlist.fold(drained)}", "State=RESUME"])
        yield Finding("node-drained", hostlist.fold(drained), problem, remedy)


def _dynamic_nodes(site: CheckedSite, listing: list[node_entry.NodeEntry]) -> Iterator[Finding]:
    unlisted: dict[str, None] = {}
    wrong: dict[str, dict[str, None]] = {}
    for entry in listing:
        node = entry.name
        record, shards = site.conf.nodes.get(node), sum(item.count for item in named(entry.gres, "shard"))
        if not record and named(entry.gres, "gpu"):
            unlisted[node] = None
        elif record and site.conf.is_dynamic(node) and shards != record.count("shard"):
            wrong.setdefault(record.get("Gres") or "", {})[node] = None
    if unlisted:
        problem = "these GPU nodes are not in Slurm's files, so submission does not know their GPUs"
        remedy = f"list them in {site.conf.directory / DYNAMIC_NODES}, and {CONFIGURE}"
        yield Finding("dynamic-node", hostlist.fold(unlisted), problem, remedy, "warning")
    for gres, names in wrong.items():
        remedy = f"`scontrol delete` them, and start their slurmd -Z with Gres={gres} in its --conf"
        yield Finding("dynamic-node", hostlist.fold(names), "they registered with other shards", remedy)


def _started_before_change(site: CheckedSite, settings: dict[str, str]) -> bool:
    started = settings.get("boot_time", "")
    return started.isdecimal() and int(started) < restarts.asked_at(site.conf).get(restarts.SLURMCTLD, 0)


def reservations(site: CheckedSite) -> Iterator[Finding]:
    """Find reservations of single GPUs. Slurm keeps whole-GPU jobs off those, but not fractions."""
    try:
        windows = partitions.reservations(site.cluster)
    except CommandError:
        return  # `controller` reports that.
    for window in windows:
        if window.some_gpus and (nodes := [node for node in site.shared_nodes if node in window.nodes]):
            problem = f"it sets GPUs of {hostlist.fold(nodes)} aside, but anyone's fractions still take them"
            remedy = "reserve those nodes whole, or reserve GPUs on nodes with `share: false`"
            yield Finding("gpu-reservation", f"reservation {window.name}", problem, remedy)


def database(site: CheckedSite) -> Iterator[Finding]:
    if not slurm_settings.has_database(site.conf) or not site.shared_nodes:
        return
    try:
        escaped = list(_gpu_limits(site))
        meets_jobstats = site.config.record_field == "AdminComment" and jobstats.is_in_recent_jobs(
            site.cluster
        )
    except CommandError as error:
        yield Finding(
            "slurmdbd-down", "slurmdbd", str(error), "start it; records wait on the nodes meanwhile"
        )
        return
    yield from escaped[:_MOST_LISTED]
    if len(escaped) > _MOST_LISTED:
        problem = f"{len(escaped) - _MOST_LISTED} more limits on gres/gpu have no equivalent in gres/shard"
        yield Finding("gpu-limit", "slurmdbd", problem, "`slurm-fraction configure` lists them all")
    if meets_jobstats:
        problem = "recent jobs hold the data of Jobstats, which needs AdminComment to itself"
        yield Finding("jobstats", "slurmdbd", problem, JOBSTATS_REMEDY)


def snapshot_isolation(site: CheckedSite) -> Iterator[Finding]:
    if slurm_settings.has_database(site.conf) and mariadb.has_snapshot_isolation(site.conf):
        name = mariadb.SNAPSHOT_ISOLATION
        problem = f"{name} is on, so slurmdbd dies when a record and slurmctld's write to the same job meet"
        remedy = (
            f"put {name}=OFF under [mariadbd] in MariaDB's settings, run `SET GLOBAL {name}=OFF`, "
            "and restart slurmdbd"
        )
        yield Finding("snapshot-isolation", "MariaDB", problem, remedy)


def fraction_partitions(site: CheckedSite) -> Iterator[Finding]:
    """Find the associations that name a partition, but not the copy that takes its fractions.

    Those users' fractions would be refused, or would escape their limits in the original partition.
    """
    if not site.config.fraction_partitions or not slurm_settings.has_database(site.conf):
        return
    cluster = site.conf.get("ClusterName") or ""
    try:
        known = limits.partition_associations(site.cluster, cluster)
    except CommandError:
        return  # `database` reports that.
    for source, target in site.config.fraction_partitions.items():
        lacking = [
            (user, account)
            for user, account, partition in sorted(known)
            if partition == source.lower() and (user, account, target.lower()) not in known
        ]
        if lacking:
            user, account = lacking[0]
            problem = (
                f"the partition {target} lacks {len(lacking)} of the associations that name {source}, "
                "so those users' fractions would be refused or escape their limits"
            )
            words = ["add", "user", user, f"account={account}", f"cluster={cluster}", f"partition={target}"]
            remedy = f"add each with the same limits and QOS, as with `sacctmgr {shlex.join(words)}`"
            yield Finding("fraction-partition", "slurmdbd", problem, remedy)


def _gpu_minimums(site: CheckedSite, found: list[limits.TresLimit]) -> Iterator[Finding]:
    """Find each QOS that demands a minimum of gres/gpu, which a fraction never has."""
    for limit in (limit for limit in found if limit.field == "MinTRESPerJob"):
        gpus = [
            tres for tres, count in limit.counts.items() if count and tres.partition(":")[0] == "gres/gpu"
        ]
        own = [p for p in site.conf.partitions.values() if (p.get("QOS") or "").lower() == limit.qos]
        shared = any(not site.conf.members(p).isdisjoint(site.shared_nodes) for p in own)
        if gpus and (shared or not own):
            problem = f"MinTRESPerJob demands {gpus[0]}, so no fraction can ever start under this QOS"
            command = limits.Setting(limit, dict.fromkeys(gpus, -1)).command
            remedy = f"{command}  # and have job_submit.lua demand a GPU; it sees a fraction as one"
            # Any other QOS may well be meant for whole GPUs only.
            severity: Severity = "error" if shared or limit.qos == "normal" else "warning"
            yield Finding("gpu-minimum", f"qos {limit.qos}", problem, remedy, severity)


def _gpu_limits(site: CheckedSite) -> Iterator[Finding]:
    found = limits.read(site.cluster, site.conf.get("ClusterName") or "")
    yield from _gpu_minimums(site, found)
    needs = quotas.needs(found, site.conf, site.kinds)
    for setting in needs.settings:
        problem = f"{setting.limit.field} does not limit {', '.join(setting.counts)}, so jobs escape it"
        yield Finding("gpu-limit", " ".join(setting.limit.owner), problem, setting.command)
    for limit, problem, remedy in needs.obstacles:
        yield Finding("gpu-limit", " ".join(limit.owner), problem, remedy)


def planner(site: CheckedSite) -> Iterator[Finding]:
    health = heartbeat.health(site.config)
    if health and health.state != "up":
        problem, _, remedy = health.message.partition(". ")
        severity: Severity = "error" if health.state == "down" else "warning"
        remedy = remedy or "see the planner's log"
        yield Finding("planner-down", "planner", problem, remedy, severity)


CHECKS = (controller, reservations, database, snapshot_isolation, fraction_partitions, planner)
