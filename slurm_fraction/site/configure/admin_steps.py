"""The steps that an admin must take after `configure` has changed the files, such as restarts."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from slurm_fraction.core import hostlist
from slurm_fraction.core.config import Config
from slurm_fraction.node.runtime.settings import digest, needs_restart
from slurm_fraction.site.files import locations, restarts
from slurm_fraction.site.files.changes import Change
from slurm_fraction.site.generate.service_units import AGENT, PLANNER, runs_planner
from slurm_fraction.site.inventory import slurm_settings
from slurm_fraction.site.other_tools import pyxis
from slurm_fraction.slurm.conf.files import SlurmConf
from slurm_fraction.slurm.conf.syntax import Statement

#: Only slurmctld reads these settings, so a change to one needs no restart of slurmd.
_CONTROLLERS_KEYS = {
    "priorityweighttres",
    "accountingstoragetres",
    "jobsubmitplugins",
    "selecttypeparameters",
}
_CONTROLLER = "each controller"


@dataclass(frozen=True)
class AdminStep:
    #: A stable name for scripts to go by, such as `reload-agent`.
    action: str
    #: A host list, or words for hosts that slurm.conf does not list.
    hosts: str
    command: str


def _pairs(statements: Sequence[Statement], ignored: Collection[str] = ()) -> list[tuple[str, str]]:
    """These lines' keys and values, for comparing. Only lines with the same first key keep their order."""
    ordered = sorted(statements, key=lambda statement: statement.kind)
    return [(p.key.lower(), p.value) for s in ordered for p in s.pairs if p.key.lower() not in ignored]


def _slurmd_settings(conf: SlurmConf) -> list[tuple[str, str]]:
    settings = [s for s in conf.statements if s.kind not in ("nodename", "partitionname")]
    return _pairs([*settings, *conf.beside("cgroup.conf")], _CONTROLLERS_KEYS)


def _gres_settings(conf: SlurmConf, node: str) -> object:
    lines = [*conf.gres_lines(node, "gpu"), *conf.gres_lines(node, "shard")]
    return conf.nodes[node].get("Gres"), _pairs(lines, ["nodename"])


def _slurmds_to_restart(live: SlurmConf, planned: SlurmConf) -> list[str]:
    """The nodes whose GRES change, and the shared nodes if a setting that slurmd reads changes.

    A node without shards has no use for our hooks, so its slurmd need not restart for them.
    """
    hooked = (
        set(slurm_settings.shared_nodes(planned))
        if _slurmd_settings(live) != _slurmd_settings(planned)
        else set()
    )
    return [
        node
        for node in planned.nodes
        if node in hooked or _gres_settings(live, node) != _gres_settings(planned, node)
    ]


def needed(
    changes: Sequence[Change],
    live: SlurmConf,
    planned: SlurmConf,
    old: Config,
    new: Config,
    had_shards: Collection[str],
) -> list[AdminStep]:
    """The steps that these changes need, in order. `had_shards` are the nodes that had our shards before."""
    if not changes:
        return []
    install = locations.install_dir(planned)
    hosts = hostlist.fold(slurm_settings.shared_nodes(planned))
    steps = [
        AdminStep(
            "copy",
            f"{hosts}, the login nodes and any backup controller",
            f"copy {install} and the changed files, unless the host shares {planned.directory}",
        )
    ]
    if slurm_settings.is_configless(planned):
        steps = [AdminStep("copy", "every host", f"copy {install}, which configless mode does not send")]
    linker = install / pyxis.LINKER
    if pyxis.is_used(planned) and any(c.path == linker and c.action == "create" for c in changes):
        # Our prolog does this too, but too late for the next steps of the jobs that already run.
        steps.append(AdminStep("link-enroot", "each node with pyxis", shlex.quote(str(linker))))
    steps += _agent_steps(changes, install, slurm_settings.shared_nodes(planned), had_shards, old, new)
    steps += _slurm_steps(live, planned)
    if retired := [
        node for node in had_shards if node in planned.nodes and not planned.nodes[node].count("shard")
    ]:
        steps.append(AdminStep("disable-agent", hostlist.fold(retired), f"systemctl disable --now {AGENT}"))
    steps += _planner_steps(changes, install, old, new)
    return [*steps, AdminStep("check", "this host", "slurm-fraction check")]


def _agent_steps(
    changes: Sequence[Change],
    install: Path,
    shared: Collection[str],
    had_shards: Collection[str],
    old: Config,
    new: Config,
) -> Iterator[AdminStep]:
    unit = install / f"{AGENT}.service"
    if fresh := [node for node in shared if node not in had_shards]:
        yield AdminStep("enable-agent", hostlist.fold(fresh), f"systemctl enable --now {unit}")
    if running := hostlist.fold(node for node in shared if node in had_shards):
        if any(change.path == unit for change in changes) or needs_restart(old, new):
            yield AdminStep("restart-agent", running, f"systemctl daemon-reload && systemctl restart {AGENT}")
        elif digest(old) != digest(new):
            yield AdminStep("reload-agent", running, f"systemctl reload {AGENT}")


def _slurm_steps(live: SlurmConf, planned: SlurmConf) -> list[AdminStep]:
    restart = AdminStep("restart-slurmctld", _CONTROLLER, "systemctl restart slurmctld")
    nodes = _slurmds_to_restart(live, planned)
    if not nodes:
        return [restart] if _pairs(live.statements) != _pairs(planned.statements) else []
    groups: dict[str, list[str]] = {}
    for node in nodes:
        command = "systemctl restart slurmd"
        if planned.is_dynamic(node):
            command = f"put Gres={planned.nodes[node].get('Gres')} in the --conf of slurmd -Z, and {command}"
        groups.setdefault(command, []).append(node)
    slurmds = [
        AdminStep("restart-slurmd", hostlist.fold(names), command) for command, names in groups.items()
    ]
    if slurm_settings.is_configless(planned):
        # slurmd gets its files from slurmctld, so that must restart first. It then drains the nodes that
        # still have the old files, and `check` says how to resume them.
        return [restart, *slurmds]
    return [
        AdminStep("stop-slurmctld", _CONTROLLER, "systemctl stop slurmctld"),
        *slurmds,
        AdminStep("start-slurmctld", _CONTROLLER, "systemctl start slurmctld"),
    ]


def _planner_steps(changes: Sequence[Change], install: Path, old: Config, new: Config) -> Iterator[AdminStep]:
    def settings(config: Config) -> object:
        return config.planner, config.placement, config.spread, config.shard_mib, config.paths

    unit = install / f"{PLANNER}.service"
    action = next((change.action for change in changes if change.path == unit), None)
    if action == "create":
        yield AdminStep("enable-planner", "the controller", f"systemctl enable --now {unit}")
    elif action == "delete":
        yield AdminStep("disable-planner", "the controller", f"systemctl disable --now {PLANNER}")
    elif action or (runs_planner(new) and settings(old) != settings(new)):
        yield AdminStep(
            "restart-planner",
            "the controller",
            f"systemctl daemon-reload && systemctl restart {PLANNER}",
        )


def restarted_daemons(steps: Sequence[AdminStep]) -> list[str]:
    """The Slurm daemons that these steps restart, as `restarts.remember` takes them."""
    daemons = []
    for step in steps:
        if step.action in ("restart-slurmctld", "start-slurmctld"):
            daemons.append(restarts.SLURMCTLD)
        elif step.action == "restart-slurmd":
            daemons += hostlist.expand(step.hosts)
    return daemons
