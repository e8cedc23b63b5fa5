"""Changes to the types of GPUs. slurmctld kills a job whose GPUs have another type after its restart."""

from __future__ import annotations

import shlex
from collections import Counter

from slurm_fraction.core import hostlist
from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.errors import FractionError
from slurm_fraction.site.configure.queued_jobs import listed, whole_gpu_jobs
from slurm_fraction.site.inventory import declared_gpus
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.conf.files import SlurmConf
from slurm_fraction.slurm.gres import named
from slurm_fraction.slurm.nodes import node_entry

#: The reason that we suggest for the drain. slurmctld's own reason for a node with old files also starts with
#: `gres/shard`, so `check` says when to resume the node.
_DRAIN_REASON = "gres/shard and gres/gpu get new types"
#: sinfo's states of a node on which no job starts.
_CLOSED = ("down", "drain", "drng", "fail", "futr", "inval")


def _gpus(conf: SlurmConf, node: str) -> list[tuple[str | None, str]]:
    """Each GPU's device file and type, in Slurm's order."""
    return [(device.file, (device.type or "").lower()) for device in declared_gpus.devices(conf, node)]


def nodes(before: SlurmConf, after: SlurmConf) -> list[str]:
    """The nodes on which some GPU gets another type."""
    common = (node for node in before.nodes if node in after.nodes)
    return [node for node in common if Counter(_gpus(before, node)) - Counter(_gpus(after, node))]


def notes(before: SlurmConf, after: SlurmConf) -> list[str]:
    retyped = nodes(before, after)
    if not retyped:
        return []
    found = [
        f"The GPUs of {hostlist.fold(retyped)} get new types, so those nodes must be drained from before "
        "--apply until Slurm has restarted."
    ]
    moved = {node: _renumbered(before, after, node) for node in retyped}
    for change in dict.fromkeys(filter(None, moved.values())):
        where = hostlist.fold(node for node in moved if moved[node] == change)
        found.append(
            f"Slurm numbers GPUs type by type, so on {where}, {change}. sm_gpus keeps the old numbers."
        )
    return found


def _renumbered(before: SlurmConf, after: SlurmConf, node: str) -> str:
    numbers = {file: number for number, (file, _) in enumerate(_gpus(after, node)) if file}
    pairs = ((was, numbers.get(file or "", was)) for was, (file, _) in enumerate(_gpus(before, node)))
    return ", ".join(f"GPU {was} becomes GPU {now}" for was, now in pairs if was != now)


def _types(conf: SlurmConf, node: str) -> Counter[str]:
    return Counter(name for _, name in _gpus(conf, node))


def _has_new_types(running: node_entry.NodeEntry, before: SlurmConf, after: SlurmConf) -> bool:
    """Whether Slurm already runs with the new types, as when a tool has since regenerated the files."""
    types = Counter(
        (gres.type or "").lower() for gres in named(running.gres, "gpu") for _ in range(gres.count)
    )
    return types == _types(after, running.name) != _types(before, running.name)


def refuse_harm(cluster: SlurmClient, before: SlurmConf, after: SlurmConf) -> None:
    """Refuse while a job needs the old types, or while a job could still start with them."""
    retyped = nodes(before, after)
    if not retyped:
        return
    what = f"change the GPU types of {hostlist.fold(retyped)}"
    try:
        # The nodes are read before the jobs, so that a job which starts between the two answers is not
        # missed.
        running = {node.name: node for node in node_entry.entries(cluster)}
        retyped = [n for n in retyped if n not in running or not _has_new_types(running[n], before, after)]
        # A job that waits for a type may never start if fewer GPUs of that type remain.
        lost = {name for node in retyped for name in _types(before, node) - _types(after, node) if name}
        jobs = whole_gpu_jobs(cluster, retyped, lost)
    except CommandError as error:
        raise FractionError(
            f"will not {what} without knowing that no job needs them; start slurmctld, or give --force"
        ) from error
    if jobs:
        raise FractionError(
            f"will not {what} under the whole-GPU jobs {listed(jobs)}, which Slurm would kill or never "
            "start; let them finish, or cancel them"
        )
    in_service = [
        node for node in retyped if node in running and not running[node].short_state.startswith(_CLOSED)
    ]
    if names := hostlist.fold(in_service):
        drain = ["scontrol", "update", f"NodeName={names}", "State=DRAIN", f"Reason={_DRAIN_REASON}"]
        raise FractionError(
            f"will not {what} while jobs can start there, since Slurm would kill them at its restart. Drain "
            f"the nodes, run this again, and resume them once Slurm has restarted:\n  {shlex.join(drain)}"
        )
