"""The cluster as the caller sees it. Only Slurm's commands are asked, so `PrivateData` holds by itself."""

from __future__ import annotations

import os
import pwd
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from slurm_fraction.core import hostlist
from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError, suggest
from slurm_fraction.planner.heartbeat import Health, health
from slurm_fraction.site.files.manifest import Manifest
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.jobs import queue, submit_check
from slurm_fraction.slurm.jobs.queue import QueuedJob
from slurm_fraction.slurm.nodes.listing import NodeState, with_shards
from slurm_fraction.slurm.nodes.partitions import Partition, Reservation, reservations, usable
from slurm_fraction.usage.status import live, reserved
from slurm_fraction.usage.status.gpus import GpuStatus, Site, gpus_of, holders
from slurm_fraction.usage.status.offers import LargestFraction, accepted, rooms
from slurm_fraction.usage.status.quota import Quotas
from slurm_fraction.usage.status.waiting import Wait, explain

#: For an array, `status -j` asks the nodes of at most this many running tasks.
_MOST_ASKED = 4


@dataclass(frozen=True)
class Focus:
    job: str | None = None
    partitions: str | None = None
    nodelist: str | None = None
    users: str | None = None


@dataclass(frozen=True)
class Status:
    gpus: list[GpuStatus]
    largest: list[LargestFraction]
    #: The caller's waiting fractions, or everyone's for root, in order of priority.
    waiting: list[Wait]
    planner: Health | None
    notes: list[str] = field(default_factory=list)
    #: The `--gres` items that each of the site's names for a size stands for.
    profiles: dict[str, str] = field(default_factory=dict)


def look(config: Config | None, install: Path | None, focus: Focus) -> Status:
    """`install` is the directory of the site's fraction.yaml, if this host has one."""
    slurm = SlurmClient(config.paths.slurm_bin_dir if config else None)
    site, notes = _site(config, install)
    uid = os.getuid()
    jobs = queue.jobs(slurm)
    chosen = _named(slurm, jobs, focus.job) if focus.job else []
    if focus.job and not any(job.waits or _has_nodes(job) for job in chosen):
        raise FractionError(
            f"job {focus.job} is not in the queue, or not yours to see; "
            f"if it has ended, try `slurm-fraction why {focus.job}`"
        )
    owners = _uids(focus.users, jobs) if focus.users else None
    site, nodes, gpus = _survey(slurm, site, jobs)
    if nodes is None:
        notes.append("This site hides its nodes from you (PrivateData), and so its GPUs.")
    elif not nodes:
        notes.append("No node has shards, so no GPU can be shared. `slurm-fraction configure` sets them up.")

    if not focus.job:
        chosen = [job for job in jobs if job.shard_types and (owners or uid in (0, job.uid))]
    if owners:
        chosen = [job for job in chosen if job.uid in owners]
    if focus.partitions:
        chosen = [job for job in chosen if set(job.partitions) & set(focus.partitions.split(","))]
    waiting = _waits(slurm, site, chosen, None if nodes is None else gpus)

    partitions = usable(slurm) if gpus else {}
    if partitions is None:
        partitions = {name: Partition(default=False, up=True) for gpu in gpus for name in gpu.partitions}
    if focus.partitions and gpus:
        names = _among(
            focus.partitions.split(","), {name for gpu in gpus for name in gpu.partitions}, "partition"
        )
        partitions = {name: partition for name, partition in partitions.items() if name in names}
        gpus = [gpu for gpu in gpus if names.intersection(gpu.partitions)]
    if focus.nodelist and gpus:
        names = _among(hostlist.expand(focus.nodelist), {gpu.node for gpu in gpus}, "node")
        gpus = [gpu for gpu in gpus if gpu.node in names]
    largest, refusals = _offers(slurm, rooms(gpus, partitions, site), partitions, site)
    largest += reserved.offers(slurm, gpus, partitions, site)
    notes += refusals
    if owners:
        gpus = _held_by(gpus, {job.address for job in jobs if job.uid in owners})
        if not gpus and not waiting:
            notes.append(
                f"No job of {focus.users} that you may see holds or waits for a GPU that can be shared."
            )
    if focus.job and chosen:
        addresses = {job.address for job in chosen}
        gpus = [gpu for gpu in gpus if any(job.job_id in addresses for job in gpu.jobs)]
        if not gpus and not waiting:
            notes.append(
                f"Job {focus.job} is running{'' if nodes is None else ', on no GPU that can be shared'}."
            )
        if config and config.idle and not config.idle.trial:
            notes += _idle_notes(slurm, config, chosen)
    notes += [f"{gpu.place} takes no fractions: {gpu.unfit}." for gpu in gpus if gpu.unfit]
    if not all(gpu.exact for gpu in gpus):
        notes.append("A size with + is a lower bound: this Slurm does not say which GPU holds a hidden job.")
    profiles = dict(config.profiles) if config else {}
    return Status(gpus, largest, waiting, health(config) if config else None, notes, profiles)


def _has_nodes(job: QueuedJob) -> bool:
    return job.holds_resources or job.state == "COMPLETING"


def _named(slurm: SlurmClient, jobs: list[QueuedJob], wanted: str) -> list[QueuedJob]:
    return [queue.as_task(slurm, job, wanted) for job in jobs if is_named(job.address, job.id, wanted)]


def _idle_notes(slurm: SlurmClient, config: Config, jobs: list[QueuedJob]) -> Iterator[str]:
    """Notes on the idle guard's warnings.

    Only a job's node knows of those, so this starts a step in the job.
    """
    for job in [job for job in jobs if job.state == "SUSPENDED" and job.shard_types][:_MOST_ASKED]:
        yield f"Job {job.address}: {live.IDLE_WHILE_SUSPENDED}"
    for job in [job for job in jobs if job.state == "RUNNING" and job.shard_types][:_MOST_ASKED]:
        try:
            uses = live.look(slurm, config.paths, job)
        except FractionError as error:
            yield f"Whether the idle guard has warned job {job.address} is unknown, because {error}."
        else:
            if warning := live.idle_warning(uses[0].idle_s, uses[0].cancel_in_s, time.time()):
                yield f"Job {job.address}: {warning}"


def wait_of(
    slurm: SlurmClient, config: Config | None, install: Path | None, job: QueuedJob
) -> tuple[Wait, Site]:
    """Why one job waits. Unlike `look` it makes no offers, and so uses up no job id."""
    site, _ = _site(config, install)
    site, nodes, gpus = _survey(slurm, site, queue.jobs(slurm)) if job.shard_types else (site, None, [])
    return _waits(slurm, site, [job], None if nodes is None else gpus)[0], site


def _survey(
    slurm: SlurmClient, site: Site, jobs: list[QueuedJob]
) -> tuple[Site, list[NodeState] | None, list[GpuStatus]]:
    uid = os.getuid()
    running = {job.id for job in jobs if _has_nodes(job) and job.uses_gpus}
    held = holders(jobs, queue.allocations(slurm, running), site, uid)
    nodes = _nodes(slurm, uid)
    if any("gpu_mem" in node.gres_names for node in nodes or ()):
        site = replace(site, memory_name="vram")
    return site, nodes, [gpu for node in nodes or () for gpu in gpus_of(node, held, site)]


def _waits(slurm: SlurmClient, site: Site, jobs: list[QueuedJob], gpus: list[GpuStatus] | None) -> list[Wait]:
    def visible_reservations() -> tuple[Reservation, ...]:
        try:
            return reservations(slurm)
        except CommandError:
            return ()

    pending = (job for job in jobs if job.waits)
    quotas = Quotas(slurm, site.shard_mib, site.memory_name)
    return explain(pending, gpus, time.time(), quotas, visible_reservations)


def _uids(users: str, jobs: list[QueuedJob]) -> set[int]:
    """Read a list of user names or uids, as squeue does.

    Names are looked for in the queue first, since a login node need not know every user.
    """
    queued = {job.user: job.uid for job in jobs}

    def uid(name: str) -> int:
        try:
            return queued[name] if name in queued else pwd.getpwnam(name).pw_uid
        except (KeyError, ValueError):
            if re.fullmatch("[0-9]{1,10}", name):
                return int(name)
            raise FractionError(f"there is no user {name[:80]!r}") from None

    return set(map(uid, users.split(",")))


def _held_by(gpus: list[GpuStatus], addresses: set[str]) -> list[GpuStatus]:
    """The GPUs that hold one of these jobs. Their other jobs then show as hidden ones do."""
    narrowed = (replace(gpu, jobs=tuple(job for job in gpu.jobs if job.job_id in addresses)) for gpu in gpus)
    return [gpu for gpu in narrowed if gpu.jobs]


def _nodes(slurm: SlurmClient, uid: int) -> list[NodeState] | None:
    """The nodes with shards.

    If Slurm counts a node's shards neither by GPU nor in all, and hides other users' jobs, all are taken to
    be in use.
    """
    nodes = with_shards(slurm)

    def uncounted(node: NodeState) -> bool:
        return node.shards_taken is None and any(gpu.shards_taken is None for gpu in node.gpus)

    if not (nodes and uid and any(map(uncounted, nodes)) and _hides_jobs(slurm)):
        return nodes
    return [replace(n, shards_taken=sum(g.shards for g in n.gpus)) if uncounted(n) else n for n in nodes]


def _offers(
    slurm: SlurmClient, found: list[LargestFraction], partitions: Mapping[str, Partition], site: Site
) -> tuple[list[LargestFraction], list[str]]:
    accounts = submit_check.other_accounts(slurm, os.getuid()) if found else {}
    barred = [name for name in partitions if name in accounts and not accounts[name]]
    found = [replace(r, account=accounts.get(r.partition)) for r in found if r.partition not in barred]
    if barred and not found:
        return [], [f"None of your accounts may use partition {', '.join(barred)}."]
    try:
        return accepted(found, partitions, site, partial(submit_check.refusal, slurm))
    except CommandError as error:
        return [], [f"No fraction is offered, because {error}."]


def _site(config: Config | None, install: Path | None) -> tuple[Site, list[str]]:
    settings = config or Config()
    try:
        manifest = Manifest.read(install) if install else None
    except OSError:
        manifest = None
    modes = {
        (node, gpu.partition(":")[0]): gpu.rpartition(":")[2]
        for node, layout in (manifest.layout.items() if manifest else ())
        for gpu in layout.split()
    }
    site = Site(manifest.shard_mib if manifest else settings.shard_mib, settings.min_size_mib, modes)
    guess = (
        f"This host has no fraction.yaml (see --config), so sizes assume shards of {site.shard_mib} MiB, "
        "and a GPU whose mode is unknown counts as timeslice."
    )
    return site, [] if config else [guess]


def is_named(address: str, raw_id: int, wanted: str) -> bool:
    """Whether the id `wanted` names this job.

    A bare id means every task or component. A task that still waits is found in its array's range.
    """
    base, _, tasks = address.replace("+", "_").partition("_")
    if wanted in (address, base, str(raw_id)):
        return True
    array, _, task = wanted.partition("_")
    spans = re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", tasks.partition("%")[0]) if "[" in tasks else []
    return (
        array == base
        and task.isdecimal()
        and any(int(task) in range(int(a), int(b or a) + 1, int(step or 1)) for a, b, step in spans)
    )


def _among(names: list[str], known: set[str], kind: str) -> set[str]:
    if not known.intersection(names):
        hint = suggest(names[0], known) if names and len(known) <= 20 else "see `sinfo -o '%P %N %G'`"
        raise FractionError(f"no GPU can be shared in {kind} {hostlist.fold(names)}; {hint}")
    return set(names)


def _hides_jobs(slurm: SlurmClient) -> bool:
    return "jobs" in slurm.settings().get("privatedata", "").split(",")
