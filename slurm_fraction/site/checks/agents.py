"""What slurmctld shows of every node with shards: its agent, its GPUs, and when its slurmd started."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator

from slurm_fraction import __version__
from slurm_fraction.core import hostlist
from slurm_fraction.core.commands import CommandError
from slurm_fraction.node import reload
from slurm_fraction.site import steps
from slurm_fraction.site.checks.subject import Finding, Subject
from slurm_fraction.slurm import beats, nodes, unfit_gpus
from slurm_fraction.slurm.client import pairs

#: Two beats may be missed, and clocks may differ.
SILENCE = 2.5 * beats.INTERVAL
#: An agent that has just been started or reloaded needs a moment to say so.
_PATIENCE = 6.0
#: No agent is expected on such a node. A cloud node is mostly powered down.
_OFF = re.compile(r"DOWN|NOT_RESPONDING|POWERING|FUTURE|UNKNOWN|REBOOT_ISSUED")

DOWN_REMEDY = f"systemctl enable --now {steps.AGENT}; if it fails, journalctl -u {steps.AGENT}"
STALE = "the agent runs with other settings than the installed fraction.yaml has"
STALE_REMEDY = f"give the node the controller's fraction/, and systemctl reload {steps.AGENT}"


def _running(site: Subject) -> dict[str, str]:
    return {
        node: text
        for node, text in nodes.descriptions(site.cluster).items()
        if node in site.shared_nodes and not _OFF.search(pairs(text).get("State", ""))
    }


def _agents(site: Subject, running: dict[str, str]) -> list[Finding]:
    found: dict[tuple[str, str, str], list[str]] = {}
    settings = reload.digest(site.config)
    for node, text in running.items():
        beat = beats.beat_in(text)
        if not beat or time.time() - beat.time > SILENCE:
            state = f"has been silent for over {SILENCE / 60:g} minutes" if beat else "is not running"
            fault = "agent-down", f"the agent {state}, so no fraction can start there", DOWN_REMEDY
        elif beat.version != __version__:
            problem = f"the agent runs version {beat.version}, but {__version__} is installed here"
            fault = "agent-version", problem, f"install the same there, and systemctl restart {steps.AGENT}"
        elif beat.settings != settings:
            fault = "agent-stale", STALE, STALE_REMEDY
        else:
            continue
        found.setdefault(fault, []).append(node)
    return [
        Finding(
            code, hostlist.fold(names), problem, remedy, "warning" if code == "agent-version" else "error"
        )
        for (code, problem, remedy), names in found.items()
    ]


def cluster(site: Subject, this_node: str | None) -> Iterator[Finding]:
    """`this_node`'s agent and GPUs are asked directly, by the node's own checks."""
    if not site.named_install:
        return
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            running = _running(site)
        except CommandError:
            return  # `running.controller` reports that.
        others = {node: text for node, text in running.items() if node != this_node}
        faults = _agents(site, others) if site.config.node_heartbeat else []
        if not any(fault.severity == "error" for fault in faults) or time.monotonic() > deadline:
            break
        time.sleep(1.5)
    yield from faults
    for node, text in running.items():
        for index, cause in unfit_gpus.causes_in(text).items():
            if cause.startswith(unfit_gpus.WITHDRAWN):
                remedy = f"when it is ready, run `slurm-fraction gpu resume {index}` on {node}"
                yield Finding("gpu-drained", f"{node} GPU {index}", cause, remedy, "warning")
            elif node != this_node:
                yield Finding(
                    "gpu-unfit", f"{node} GPU {index}", cause, f"run `slurm-fraction check` on {node}"
                )
    asked = steps.restarts(site.conf)
    started = {node: pairs(text).get("SlurmdStartTime", "") for node, text in running.items()}
    if late := [node for node, at in started.items() if at.isdecimal() and int(at) < asked.get(node, 0)]:
        problem = "slurmd has not been restarted since `configure` changed its files"
        yield Finding("slurmd-stale", hostlist.fold(late), problem, "copy them, and systemctl restart slurmd")
