"""Faults of the node that this runs on: its GPUs, its driver and its agent. Only these can drain it."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from slurm_fraction import __version__
from slurm_fraction.core import agent_client
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.node.runtime.settings import digest
from slurm_fraction.nvidia import daemon, nvml
from slurm_fraction.site.check import agents, installed_hooks
from slurm_fraction.site.check.checked_site import CheckedSite
from slurm_fraction.site.check.findings import CONFIGURE, Finding, Severity
from slurm_fraction.site.generate import service_units
from slurm_fraction.site.inventory import declared_gpus, slurm_settings
from slurm_fraction.site.inventory.local_gpus import LocalGpus
from slurm_fraction.site.other_tools import private_dirs

#: For how many seconds to wait for the agent. systemd restarts a killed one within a second, so a short
#: absence is no reason to drain the node.
_AGENT_PATIENCE = 5.0
_FIRST_HARD_DRIVER = 615


def gpus(site: CheckedSite, node: str) -> Iterator[Finding]:
    local = LocalGpus()
    try:
        version = local.driver.version()
        for device, shards in site.shards(node):
            found = local.matching(device) if shards else None
            if found == []:
                problem = f"the driver has no GPU for {device.file or device.type or 'the declared GPUs'}"
                yield Finding("gpu-missing", node, problem, "see `nvidia-smi`, or correct gres.conf")
            for gpu in found or ():
                for fault in _gpu_faults(site, node, gpu, shards):
                    yield replace(fault, where=_place(site, node, gpu.uuid))
    except nvml.NvmlError as error:
        yield Finding(
            "driver-down", node, str(error), "see whether `nvidia-smi` works; load or mend the driver"
        )
        return
    stated = declared_gpus.node_settings(site.config, site.conf)[node].driver
    branch = int(re.split(r"\D", version)[0] or 0)
    if branch >= _FIRST_HARD_DRIVER and not slurm_settings.tracks_by_cgroup(site.conf):
        problem = "this driver can cap a job's cgroup, but without proctrack/cgroup jobs may have none"
        yield Finding("proctrack", node, problem, "set ProctrackType=proctrack/cgroup", "warning")
    if stated and branch < stated:
        problem = f"fraction.yaml promises driver {stated}, but {version} is loaded"
        yield Finding("driver-version", node, problem, f"upgrade it, or correct `driver` and {CONFIGURE}")
    if hidden := private_dirs.hidden_shm(site.conf, site.config, [node], branch):
        yield Finding("private-shm", node, hidden, private_dirs.SHM_REMEDY)
    path = site.config.paths.mps_bin or site.cluster.environment()["PATH"]
    if missing := [name for name in (daemon.CONTROL, daemon.SERVER) if not shutil.which(name, path=path)]:
        remedy = "install the driver's MPS programs, or name their directory in paths.mps_bin"
        yield Finding("mps-missing", node, f"{' and '.join(missing)} cannot be found", remedy)


def _place(site: CheckedSite, node: str, uuid: str) -> str:
    """Name a GPU by Slurm's index, if the agent can tell it. That index may differ from nvidia-smi's."""
    with contextlib.suppress(OSError, KeyError):
        view = agent_client.ask(site.config.paths.on_node(node).socket, "view", _AGENT_PATIENCE)["view"]
        index = {gpu["uuid"]: gpu["index"] for gpu in view["gpus"]}[uuid]
        return f"{node} GPU {index} ({uuid})"
    return f"{node} {uuid}"


def _gpu_faults(site: CheckedSite, where: str, gpu: nvml.Device, shards: int) -> Iterator[Finding]:
    if obstacle := gpu.obstacle():
        problem, _, remedy = obstacle.partition("; ")
        remedy = remedy or "leave the node out with `share: false` in fraction.yaml"
        # A whole-GPU job may set the compute mode for as long as it runs.
        severity: Severity = "warning" if gpu.processes() else "error"
        yield Finding("gpu-unfit", where, problem, remedy, severity)
    if not gpu.is_persistent():
        problem = (
            "persistence mode is off, so the driver drops its caps if the GPU idles while the agent is down"
        )
        yield Finding("persistence-mode", where, problem, "enable nvidia-persistenced", "warning")
    offered, free = shards * site.config.shard_mib, gpu.usable_mib
    remedy = (
        f"give its model `memory: {gpu.total_mib}M` and a `reserve` of {gpu.total_mib - free}M or more in "
        f"fraction.yaml, and {CONFIGURE}"
    )
    problem = f"its {shards} shards stand for {format_mib(offered)}, but it has {format_mib(free)} to give"
    if offered > free:
        yield Finding("shard-count", where, problem, remedy)
    elif offered + site.config.shard_mib < free * 0.8:
        yield Finding("shard-count", where, problem, remedy, "warning")


def agent(site: CheckedSite, node: str) -> Iterator[Finding]:
    for name, path in installed_hooks.programs(site).items():
        if not path.exists():
            problem = f"the hooks need the {name} at {path}, which this node lacks"
            yield Finding(
                "file-missing", node, problem, "install slurm-fraction at the same path on every node"
            )
    socket = str(site.config.paths.on_node(node).socket)
    reply = _ping(socket)
    if reply is None:
        problem = f"the agent does not answer on {socket}, so no fraction can start here"
        yield Finding("agent-down", node, problem, agents.DOWN_REMEDY)
        return
    for uuid, problem in reply.get("failed_trials", {}).items():
        remedy = f"run `slurm-fraction selftest --gpu {uuid}`; the agent tries again by itself"
        yield Finding("cuda-client", f"{node} {uuid}", problem, remedy)
    if fault := reply.get("disk_fault"):
        remedy = "free or mend the file system of paths.state_dir; the agent tries again by itself"
        yield Finding("state-dir", node, f"{fault}, so no fraction can start here", remedy)
    if reply.get("version") != __version__:
        problem = f"the agent runs version {reply.get('version')}, but {__version__} is installed"
        yield Finding("agent-version", node, problem, f"systemctl restart {service_units.AGENT}", "warning")
    elif reply.get("settings") not in (None, digest(site.config)):
        yield Finding("agent-stale", node, agents.STALE, agents.STALE_REMEDY)


def slurm_path(site: CheckedSite, node: str) -> Iterator[Finding]:
    found = shutil.which("scontrol")
    if (
        found
        and not site.config.paths.slurm_bin
        and not shutil.which("scontrol", path=service_units.SERVICE_PATH)
    ):
        problem = "Slurm's commands are on your PATH, but not on the one that the agent and the hooks get"
        remedy = f"set paths.slurm_bin to {os.path.dirname(found)} in fraction.yaml and {CONFIGURE}"
        yield Finding("slurm-path", node, problem, remedy, "warning")


def _ping(socket: str) -> dict[str, Any] | None:
    deadline = time.monotonic() + _AGENT_PATIENCE
    while True:
        with contextlib.suppress(OSError):
            return agent_client.ask(socket, "ping", 20)
        if time.monotonic() > deadline:
            return None
        time.sleep(0.25)


CHECKS = (gpus, slurm_path, agent)
