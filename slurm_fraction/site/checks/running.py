"""Faults that only the running slurmctld, slurmdbd and planner show."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from slurm_fraction.core import hostlist
from slurm_fraction.core.commands import CommandError
from slurm_fraction.planner import heartbeat
from slurm_fraction.site import billing, quotas
from slurm_fraction.site.checks.settings import JOBSTATS_REMEDY
from slurm_fraction.site.checks.subject import Finding, Subject
from slurm_fraction.site.cluster import RESTART
from slurm_fraction.slurm import history, limits, partitions, sinfo
from slurm_fraction.slurm.gres import named

_MOST_LISTED = 10


def controller(site: Subject) -> Iterator[Finding]:
    try:
        settings = site.cluster.settings()
        listing = sinfo.summaries(site.cluster)
    except CommandError as error:
        yield Finding("slurmctld-down", "slurmctld", str(error), "start it, or check files with --slurm-conf")
        return
    stale, invalid, drained = {}, {}, {}
    for node, state, gres, reason in listing:
        if node in site.shared_nodes:
            shards = sum(item.count for item in named(gres, "shard"))
            # First, because a rejected node is listed with the count that it reported.
            if state.startswith("inval"):
                invalid[node] = True
            elif shards != site.conf.nodes[node].count("shard"):
                stale[node] = True
            elif reason.startswith("gres/shard "):
                drained[node] = True
    if stale or (site.named_install and str(site.named_install) not in settings.get("taskprolog", "")):
        problem = "it runs with other shards or hooks than slurm.conf has"
        yield Finding("restart-needed", "slurmctld", problem, RESTART)
    if invalid:
        problem = "slurmctld rejects what these nodes report; `sinfo -R` says why"
        remedy = "give them the controller's slurm.conf and gres.conf, and restart their slurmd"
        yield Finding("node-invalid", hostlist.fold(invalid), problem, remedy)
    if drained:
        problem = "slurmctld drained these nodes while their slurmd had the old files, and will not undo that"
        remedy = shlex.join(["scontrol", "update", f"NodeName={hostlist.fold(drained)}", "State=RESUME"])
        yield Finding("node-drained", hostlist.fold(drained), problem, remedy)


def reservations(site: Subject) -> Iterator[Finding]:
    """Slurm sets reserved GPUs aside from whole-GPU jobs only."""
    try:
        windows = partitions.reservations(site.cluster)
    except CommandError:
        return  # `controller` reports that.
    for window in windows:
        if window.some_gpus and (nodes := [node for node in site.shared_nodes if node in window.nodes]):
            problem = f"it sets GPUs of {hostlist.fold(nodes)} aside, but anyone's fractions still take them"
            remedy = "reserve those nodes whole, or reserve GPUs on nodes with `share: false`"
            yield Finding("gpu-reservation", f"reservation {window.name}", problem, remedy)


def database(site: Subject) -> Iterator[Finding]:
    if not billing.has_database(site.conf) or not site.shared_nodes:
        return
    try:
        escaped = list(_gpu_limits(site))
        in_admin_comment = site.config.record_field == "AdminComment"
        comments = history.recent_admin_comments(site.cluster) if in_admin_comment else []
    except CommandError as error:
        yield Finding(
            "slurmdbd-down", "slurmdbd", str(error), "start it; records wait on the nodes meanwhile"
        )
        return
    yield from escaped[:_MOST_LISTED]
    if len(escaped) > _MOST_LISTED:
        problem = f"{len(escaped) - _MOST_LISTED} more limits on gres/gpu have no equivalent in gres/shard"
        yield Finding("gpu-limit", "slurmdbd", problem, "`slurm-fraction configure` lists them all")
    if any(comment.upper().startswith("JS1:") for comment in comments):
        problem = "recent jobs hold the data of Jobstats, which needs AdminComment to itself"
        yield Finding("jobstats", "slurmdbd", problem, JOBSTATS_REMEDY)


def _gpu_limits(site: Subject) -> Iterator[Finding]:
    needs = quotas.needs(limits.read(site.cluster, site.conf.get("ClusterName") or ""), site.conf, site.kinds)
    for setting in needs.settings:
        problem = f"{setting.limit.field} does not limit {', '.join(setting.counts)}, so jobs escape it"
        yield Finding("gpu-limit", " ".join(setting.limit.owner), problem, setting.command)
    for limit, problem, remedy in needs.obstacles:
        yield Finding("gpu-limit", " ".join(limit.owner), problem, remedy)


def planner(site: Subject) -> Iterator[Finding]:
    health = heartbeat.health(site.config)
    if health and health.state != "up":
        problem, _, remedy = health.message.partition(". ")
        severity = "error" if health.state == "down" else "warning"
        remedy = remedy or "see the planner's log"
        yield Finding("planner-down", "planner", problem, remedy, severity)  # type: ignore[arg-type]


CHECKS = (controller, reservations, database, planner)
