"""Having Slurm spread fractions over GPUs and nodes, and telling the admin where it still will not."""

from __future__ import annotations

import re
from collections.abc import Iterator

from slurm_fraction.core import hostlist
from slurm_fraction.core.config import Config
from slurm_fraction.site.files.edits import Editor
from slurm_fraction.site.generate import fraction_partitions
from slurm_fraction.site.generate.gres_lines import GpusByNode
from slurm_fraction.site.inventory.cluster_gpus import Release
from slurm_fraction.site.inventory.node_cpus import node_sockets
from slurm_fraction.site.inventory.shared_gpus import SharedGpu
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.conf.files import ConfEntry, SlurmConf
from slurm_fraction.slurm.conf.syntax import is_yes

#: The item of `SelectTypeParameters` that takes shards from a node's least loaded GPU.
LEAST_LOADED_GPU = "LL_SHARED_GRES"


def is_over_gpus(config: Config, release: Release) -> bool:
    """Whether Slurm itself is to spread fractions over a node's GPUs. The planner needs no help with that."""
    return config.spread and config.placement == "pools" and release >= releases.LEAST_LOADED_GPU


def backfill_minutes(conf: SlurmConf) -> int:
    """How far ahead backfill plans. Like Slurm, this takes the default in place of a faulty value."""
    stated = re.search(r"(?i)bf_window=([0-9]{1,5})\b", conf.get("SchedulerParameters") or "")
    return int(stated[1]) if stated and 0 < int(stated[1]) <= 43200 else 1440


def edit(
    editor: Editor, conf: SlurmConf, config: Config, shared_gpus: GpusByNode, release: Release
) -> list[str]:
    """Make the changes to partitions, and return what the admin should know."""
    fraction_partitions.require_copies(conf, config)
    if config.placement == "planner":
        return []
    if not config.spread:
        if conf.has("SelectTypeParameters", LEAST_LOADED_GPU):
            return [f"To pack fractions as `spread: false` asks, take {LEAST_LOADED_GPU} out of slurm.conf."]
        return []
    for name in dict.fromkeys(config.fraction_partitions.values()):
        partition = conf.partitions[name]
        if not _is_least_loaded_first(conf, partition):
            editor.change(partition.statement, "LLN", "YES", partition)
    return [*_left_on_nodes(conf, shared_gpus, release), *_left_in_partitions(conf, config, shared_gpus)]


def _is_least_loaded_first(conf: SlurmConf, partition: ConfEntry) -> bool:
    return conf.has("SelectTypeParameters", "CR_LLN") or is_yes(partition.get("LLN"))


def _left_on_nodes(conf: SlurmConf, shared_gpus: GpusByNode, release: Release) -> Iterator[str]:
    """The notes on nodes whose GPUs Slurm will still not fill evenly."""
    nodes = [node for node, gpus in shared_gpus.items() if len(gpus) > 1]
    if nodes and release < releases.LEAST_LOADED_GPU:
        yield (
            "This Slurm gives a fraction the first GPU with room on its socket, so busy fractions slow each "
            f"other while GPUs of {hostlist.fold(nodes)} stand empty. Only Slurm 23.11 or later can spread "
            "them over a node's GPUs; run configure again after that upgrade. Until then, a job that keeps a "
            "GPU busy should ask for a whole one, or for more than half of one."
        )
    elif bound := [node for node in nodes if _has_gpus_by_socket(conf, node, shared_gpus[node])]:
        yield (
            f"On {hostlist.fold(bound)}, Slurm gives a fraction the socket with the most idle cores and then "
            "that socket's least loaded GPU, so a GPU of a busier socket can stand empty. To spread over all "
            "GPUs, use `placement: planner`, or list each GPU in gres.conf with AutoDetect=off and all of "
            "its node's cores in Cores, which also ends the binding of whole-GPU jobs."
        )


def _has_gpus_by_socket(conf: SlurmConf, node: str, gpus: list[SharedGpu]) -> bool:
    lines = [shared.device.line for shared in gpus]
    cores = {line and (line.get("Cores") or line.get("CPUs")) for line in lines}
    return node_sockets(conf.nodes[node]) > 1 and (len(cores) > 1 or conf.autodetect(node) is not None)


def _left_in_partitions(conf: SlurmConf, config: Config, shared_gpus: GpusByNode) -> Iterator[str]:
    """The note on partitions in which Slurm will still fill one node before the next."""
    mapped = {*config.fraction_partitions, *config.fraction_partitions.values()}
    packing = [
        name
        for name, partition in conf.partitions.items()
        if name not in mapped
        and not _is_least_loaded_first(conf, partition)
        and len(conf.members(partition) & shared_gpus.keys()) > 1
    ]
    if packing:
        name = packing[0]
        copy = fraction_partitions.copy_of(conf.partitions[name], f"{name}-shared")
        yield (
            f"In the partition{'s' if packing[1:] else ''} {', '.join(packing)}, Slurm fills one node with "
            "fractions before it uses the next, so they can slow each other while other nodes stand empty. "
            "LLN=YES on a partition spreads them, and its other jobs too. To spread fractions alone, add "
            f"`{copy}` to slurm.conf, and `fraction_partitions: {{{name}: {name}-shared}}` to fraction.yaml."
        )
