"""`gpu drain` and `gpu resume`: taking one of this node's GPUs out of sharing, and putting it back."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass

from slurm_fraction.core import agent_client, text_file
from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.local.slurmd import local_node_name
from slurm_fraction.slurm.nodes import node_entry, unfit_gpus
from slurm_fraction.slurm.nodes.node_gpus import parse_node_gpus

#: For how many seconds to wait for Slurm to show the change. An agent that misses our call still looks at its
#: GPUs every 10 s.
_PATIENCE = 20.0


@dataclass(frozen=True)
class _NodeGpu:
    slurm: SlurmClient
    node: str
    index: int

    def cause(self) -> str:
        """Why Slurm shows the GPU as unfit, or '' if it does not. Raises if the node does not share it."""
        entry = node_entry.read(self.slurm, self.node)
        indices = [gpu.index for gpu in parse_node_gpus(entry.gres)]
        if entry.has_shards and not indices:
            raise FractionError(
                f"slurmctld has not heard from {self.node} since it started; try again shortly"
            )
        if self.index in indices:
            return unfit_gpus.published_in(entry.comment).get(self.index, "")
        shared = ", ".join(map(str, indices)) or "none"
        raise FractionError(f"{self.node} does not share a GPU {self.index}; it shares {shared}")


def change(config: Config, node: str | None, index: int, reason: str | None) -> list[str]:
    """Take a GPU out of sharing, or put it back if `reason` is None. Returns what the admin should know."""
    slurm = SlurmClient(config.paths.slurm_bin_dir)
    gpu = _NodeGpu(slurm, node or local_node_name(slurm), index)
    paths, place = config.paths.on_node(gpu.node), f"GPU {index} of {gpu.node}"
    if not paths.state_dir.is_dir():
        raise FractionError("no agent has run on this host; run this on the GPU's node")
    if node and "%n" not in config.paths.state_dir and node != local_node_name(slurm):
        raise FractionError(f"this host is not {node}; run this there")
    if not os.access(paths.state_dir, os.W_OK):
        raise FractionError(f"only root may change {paths.state_dir}")
    gpu.cause()
    if reason is None:
        paths.withdrawal(index).unlink(missing_ok=True)
    else:
        text_file.replace(paths.withdrawal(index), " ".join(reason.split())[:120] or "no reason given")
    try:
        if not agent_client.ask(paths.socket, "survey", 5)["ok"]:
            return [f"The agent is of another version. It will act on {place} once you restart it."]
    except OSError:
        return [f"The agent does not answer. It will act on {place} once it runs."]
    shown = wait_until(
        lambda: gpu.cause().startswith(unfit_gpus.WITHDRAWN) == (reason is not None), _PATIENCE
    )
    late = [] if shown else ["Slurm does not show that yet; see the agent's log."]
    if reason is None:
        fault = shown and gpu.cause()
        return [f"{place} is back, but unfit: {fault}." if fault else f"{place} is shared again.", *late]
    lines = [f"{place} takes no new fractions.", *late]
    with contextlib.suppress(OSError):
        view = agent_client.ask(paths.socket, "view", 5)["view"]
        uuids = [each["uuid"] for each in view["gpus"] if each["index"] == index]
        if jobs := [str(f["job_id"]) for f in view["fractions"] if f["gpu_uuid"] in uuids]:
            lines.append(f"These jobs run on until they end: {', '.join(jobs)}.")
    if slurm.version() < releases.GPU_DRAIN:
        lines.append(
            f"This Slurm cannot drain one GPU. It now picks {gpu.node} last, a fraction that it still puts "
            "on this GPU is refused, and whole-GPU jobs can get it."
        )
    return lines
