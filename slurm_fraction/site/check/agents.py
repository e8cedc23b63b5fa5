"""What slurmctld shows of every node with shards: its agent, its GPUs, and when its slurmd started."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Iterator
from dataclasses import replace

from slurm_fraction import __version__
from slurm_fraction.core import hostlist
from slurm_fraction.core.commands import CommandError
from slurm_fraction.node.runtime.settings import digest
from slurm_fraction.site.check.checked_site import CheckedSite
from slurm_fraction.site.check.findings import Finding
from slurm_fraction.site.files import restarts
from slurm_fraction.site.generate.service_units import AGENT
from slurm_fraction.slurm.nodes import agent_note, listing, unfit_gpus
from slurm_fraction.slurm.nodes.listing import NodeState

#: For how many seconds to wait for an agent that has just been started or reloaded to show that in Slurm.
_PATIENCE = 6.0
#: For how many seconds to wait for the nodes to register with a slurmctld that has just started.
_REGISTRATION_PATIENCE = 15.0
#: No agent is expected on a node in one of these states. A cloud node is powered down most of the time.
_OFF = re.compile(r"DOWN|NOT_RESPONDING|POWERING|FUTURE|REBOOT_ISSUED")

DOWN_REMEDY = f"systemctl enable --now {AGENT}; if it fails, journalctl -u {AGENT}"
STALE = "the agent runs with other settings than the installed fraction.yaml has"
STALE_REMEDY = f"give the node the controller's fraction/, and systemctl reload {AGENT}"
_RENEW = f"systemctl reload-or-restart {AGENT}"


def _running(site: CheckedSite) -> dict[str, NodeState]:
    return {
        node.name: node
        for node in listing.all_nodes(site.cluster)
        if node.name in site.shared_nodes and not _OFF.search(node.entry.state)
    }


def _unregistered(site: CheckedSite) -> list[str]:
    """The nodes that slurmctld has not heard from since it started. It may show them without their shards."""
    return [node for node, state in _running(site).items() if not state.slurmd_start_time]


def registration(site: CheckedSite) -> Iterator[Finding]:
    """Wait for the nodes to register. This runs first, since the other checks need what slurmd reports."""
    deadline = time.monotonic() + _REGISTRATION_PATIENCE
    with contextlib.suppress(CommandError):  # `running.controller` reports that.
        while (silent := _unregistered(site)) and time.monotonic() < deadline:
            time.sleep(1)
        if silent:
            problem = (
                "slurmctld has not heard from slurmd since it started, so these nodes are not fully checked"
            )
            remedy = "see whether slurmd runs there, and check again"
            yield Finding("node-unchecked", hostlist.fold(silent), problem, remedy, "warning")


def _agent_fault(site: CheckedSite, state: NodeState) -> Finding | None:
    """What is wrong with one node's agent, if anything. The caller fills in the finding's `where`."""
    extra, booted = state.entry.extra, state.boot_time
    note, no_fractions = agent_note.running_in(extra), "so no fraction can start there"
    if agent_note.says_stopped(extra):
        return Finding("agent-down", "", f"the agent has stopped or crashed, {no_fractions}", DOWN_REMEDY)
    if not extra:
        problem = f"the agent has not started, {no_fractions}, or else the node's Extra has been cleared"
        return Finding("agent-down", "", problem, f"{DOWN_REMEDY}; if it runs already, {_RENEW}")
    if not note:
        problem = "it is unknown whether the agent runs: it has never started, or Extra has been overwritten"
        return Finding(
            "agent-unknown", "", problem, f"run `slurm-fraction check` there, or {_RENEW}", "warning"
        )
    if booted and note.predates(booted):
        problem = f"the agent has not started since the node booted, {no_fractions}"
        return Finding("agent-down", "", problem, DOWN_REMEDY)
    if note.version != __version__:
        problem = f"the agent runs version {note.version}, but {__version__} is installed here"
        remedy = f"install the same there, and systemctl restart {AGENT}"
        return Finding("agent-version", "", problem, remedy, "warning")
    if note.settings != digest(site.config):
        return Finding("agent-stale", "", STALE, STALE_REMEDY)
    return None


def _agents(site: CheckedSite, running: dict[str, NodeState]) -> list[Finding]:
    found: dict[Finding, list[str]] = {}
    for node, state in running.items():
        if fault := _agent_fault(site, state):
            found.setdefault(fault, []).append(node)
    return [replace(fault, where=hostlist.fold(names)) for fault, names in found.items()]


def _unexplained_weights(running: dict[str, NodeState]) -> Iterator[Finding]:
    for node, state in running.items():
        if state.entry.weight in unfit_gpus.RAISED_WEIGHTS and not state.unfit:
            problem = "its Weight is raised for an unfit GPU, but its Comment no longer says which"
            remedy = (
                f"run `slurm-fraction check` on {node}; its agent restores the Weight once all GPUs are fit"
            )
            yield Finding("node-weight", node, problem, remedy, "warning")


def cluster(site: CheckedSite, this_node: str | None) -> Iterator[Finding]:
    """Check the agents, GPUs and slurmd of all shared nodes, as slurmctld shows them.

    The agent and GPUs of `this_node` are left to local_node.py, which asks them directly.
    """
    if not site.named_install:
        return
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            running = _running(site)
        except CommandError:
            return  # `running.controller` reports that.
        others = {node: state for node, state in running.items() if node != this_node}
        faults = _agents(site, others) if site.config.node_heartbeat else []
        if not any(fault.severity == "error" for fault in faults) or time.monotonic() > deadline:
            break
        time.sleep(1.5)
    yield from faults
    yield from _unexplained_weights(running)
    for node, state in running.items():
        for index, cause in state.unfit.items():
            if cause.startswith(unfit_gpus.WITHDRAWN):
                remedy = f"when it is ready, run `slurm-fraction gpu resume {index}` on {node}"
                yield Finding("gpu-drained", f"{node} GPU {index}", cause, remedy, "warning")
            elif node != this_node:
                yield Finding(
                    "gpu-unfit", f"{node} GPU {index}", cause, f"run `slurm-fraction check` on {node}"
                )
    asked = restarts.asked_at(site.conf)
    started = {node: state.slurmd_start_time for node, state in running.items()}
    if late := [node for node, at in started.items() if at and at < asked.get(node, 0)]:
        problem = "slurmd has not been restarted since `configure` changed its files"
        yield Finding("slurmd-stale", hostlist.fold(late), problem, "copy them, and systemctl restart slurmd")
