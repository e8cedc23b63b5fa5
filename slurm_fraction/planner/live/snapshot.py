"""All that a pass needs to know, read afresh from slurmctld."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from slurm_fraction.core import hostlist
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.request import SubmittedFraction
from slurm_fraction.core.sizes import parse_mib
from slurm_fraction.planner.model import NO_LIMIT
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.durations import seconds_in
from slurm_fraction.slurm.gres import parse_count, parse_tres
from slurm_fraction.slurm.jobs import queue
from slurm_fraction.slurm.jobs.gres_detail import Allocation
from slurm_fraction.slurm.nodes import listing, partitions
from slurm_fraction.slurm.nodes.node_gpus import NodeGpu


@dataclass(frozen=True)
class NodeSnapshot:
    name: str
    gpus: tuple[NodeGpu, ...]
    open: bool = True
    partitions: frozenset[str] = frozenset()
    features: frozenset[str] = frozenset()
    cpus: int = 0
    free_cpus: int = 0
    threads: int = 1
    ram_mib: int = 0
    free_ram_mib: int = 0


@dataclass(frozen=True)
class GresPerNode:
    """One item of a request, for each node."""

    name: str
    type: str | None
    count: int


@dataclass(frozen=True)
class QueueEntry:
    """A job, or the tasks of an array that Slurm still keeps as one."""

    id: int
    #: `N`, `N_task`, `N+offset` or `N_[tasks%throttle]`.
    address: str
    pending: bool = True
    reason: str = ""
    #: The priority without the site factor. A held job has 0.
    priority: int = 1
    site_factor: int = 0
    #: User, account and QOS: the jobs that share limits.
    owner: tuple[str, ...] = ()
    partitions: frozenset[str] = frozenset()
    reservation: str = ""
    features: str = ""
    dependency: str = ""
    required_nodes: str = ""
    excluded_nodes: str = ""
    node_list: str = ""
    nodes: int = 1
    #: These three are what the job needs on each of its nodes.
    cpus: int = 0
    ram_mib: int = 0
    gres: tuple[GresPerNode, ...] = ()
    submitted: SubmittedFraction | None = None
    submit: int = 0
    begin: int = 0
    end: int = 0
    limit: int = NO_LIMIT
    #: Why its request cannot be read. Such a job is in no partition, so it is planned nowhere.
    unreadable: str = ""

    @property
    def takes_node_list(self) -> bool:
        """False for a heterogeneous job, for which scontrol refuses `ReqNodeList`.

        The planner sends such a job to its nodes by excluding all others.
        """
        return "+" not in self.address


@dataclass(frozen=True)
class Snapshot:
    now: float
    nodes: tuple[NodeSnapshot, ...]
    jobs: tuple[QueueEntry, ...]
    allocations: Mapping[int, Allocation] = field(default_factory=dict)
    reservations: tuple[partitions.Reservation, ...] = ()
    closed_partitions: frozenset[str] = frozenset()


@dataclass
class PassCache:
    """What one pass keeps for the next, since a user could make it costly to work out each time."""

    #: For each node list as its owner wrote it, the list without repeated nodes, and the error if it cannot
    #: be read.
    node_lists: dict[str, tuple[str, str]] = field(default_factory=dict)
    #: The GPUs of each run, by `_run`. They are kept because a job whose name imitates another's id needs a
    #: look-up of its own.
    allocations: dict[object, Allocation] = field(default_factory=dict)

    def node_list(self, text: str) -> str:
        if text not in self.node_lists:
            try:
                self.node_lists[text] = _without_repeats(text), ""
            except FractionError as error:
                self.node_lists[text] = "", str(error)
        plain, fault = self.node_lists[text]
        if fault:
            raise FractionError(fault)
        return plain

    def keep_for(self, jobs: Sequence[queue.QueuedJob]) -> None:
        texts = {text for job in jobs for text in (job.required_nodes, job.excluded_nodes)}
        self.node_lists = {text: self.node_lists[text] for text in texts & self.node_lists.keys()}
        runs = set(map(_run, jobs))
        self.allocations = {run: self.allocations[run] for run in runs & self.allocations.keys()}


def _without_repeats(node_list: str) -> str:
    names = hostlist.expand(node_list)
    distinct = dict.fromkeys(names)
    return node_list if len(distinct) == len(names) else hostlist.fold(distinct)


def _run(job: queue.QueuedJob) -> object:
    """A key that changes whenever the job's GPUs may have changed."""
    return job.id, job.state, job.start_time, job.restarts, job.node_list, job.tres


def _allocations(
    slurm: SlurmClient, jobs: Sequence[queue.QueuedJob], known: PassCache
) -> dict[int, Allocation]:
    runs = {job.id: _run(job) for job in jobs}
    new = {job_id for job_id, run in runs.items() if run not in known.allocations}
    for job_id, found in queue.allocations(slurm, new).items():
        # A job that has ended or been requeued since the queue was read holds nothing.
        if found.shards or found.whole_gpus:
            known.allocations[runs[job_id]] = found
    return {job_id: known.allocations[run] for job_id, run in runs.items() if run in known.allocations}


def read(slurm: SlurmClient, known: PassCache, *, counts_ram: bool, site_factors: bool) -> Snapshot:
    """The queue is read before the nodes, so a job that starts meanwhile is counted twice, never missed."""
    queued = queue.jobs(slurm, exclusions=True)
    active = [job for job in queued if job.state in ("PENDING", "RUNNING", "CONFIGURING", "SUSPENDED")]
    factors = queue.site_factors(slurm) if site_factors else {}
    known.keep_for(active)
    jobs = tuple(entry(job, factors, counts_ram, known) for job in active)
    if not any(job.pending and job.gres for job in jobs):
        return Snapshot(time.time(), (), jobs)
    holders = [job for job, made in zip(active, jobs) if made.gres and not made.pending]
    allocations = _allocations(slurm, holders, known)
    shared = tuple(map(_node, listing.with_shards(slurm, "-a") or ()))
    reservations = partitions.reservations(slurm)
    return Snapshot(time.time(), shared, jobs, allocations, reservations, partitions.closed(slurm))


def entry(
    job: queue.QueuedJob, factors: dict[int, tuple[int, int]], counts_ram: bool, known: PassCache
) -> QueueEntry:
    """Convert a job. One that cannot be read is marked as such, since it must not end the pass for all."""
    try:
        required, excluded = known.node_list(job.required_nodes), known.node_list(job.excluded_nodes)
        return _entry(replace(job, required_nodes=required, excluded_nodes=excluded), factors, counts_ram)
    except FractionError as error:
        nowhere = replace(job, required_nodes="", excluded_nodes="", partitions=())
        return replace(_entry(nowhere, factors, counts_ram=False), unreadable=str(error))


def _entry(job: queue.QueuedJob, factors: dict[int, tuple[int, int]], counts_ram: bool) -> QueueEntry:
    scales, tres = {"node": job.nodes, "job": 1, "task": job.tasks, "socket": job.nodes}, parse_tres(job.tres)
    per = job.gres_per[0][0] if job.gres_per else "node"
    asked = [item for each, item in job.gres_per if each == per]
    priority, factor = factors.get(job.id, (job.priority, 0))
    memory = tres.get("mem", "0") if counts_ram else "0"
    return QueueEntry(
        id=job.id,
        address=job.address,
        pending=job.state == "PENDING",
        reason=job.reason,
        priority=max(1, priority - factor) if priority else 0,
        site_factor=factor,
        owner=(str(job.uid), job.account, job.qos),
        partitions=frozenset(job.partitions),
        reservation=job.reservation,
        features=job.features,
        dependency=job.dependency,
        required_nodes=job.required_nodes,
        excluded_nodes=job.excluded_nodes,
        node_list=job.node_list,
        nodes=job.nodes,
        cpus=-(-(parse_count(tres.get("cpu", "")) or 0) // job.nodes),
        ram_mib=parse_mib(memory if memory[-1] in "KMGT" else f"{memory}M") // job.nodes,
        gres=tuple(
            GresPerNode(i.name, i.type, -(-i.count * scales[per] // job.nodes)) for i in asked if i.count
        ),
        submitted=job.submitted,
        submit=job.submit_time or 0,
        begin=job.eligible_time or 0,
        end=job.end_time or 0,
        limit=min(seconds_in(job.time_limit) or NO_LIMIT, NO_LIMIT),
    )


def _node(state: listing.NodeState) -> NodeSnapshot:
    return NodeSnapshot(
        state.name,
        state.gpus,
        # Who may use a reserved node is worked out job by job, from the reservation itself.
        open=not state.out_of_service,
        partitions=frozenset(state.partitions),
        features=state.available_features,
        cpus=state.cpus,
        free_cpus=state.cpus - state.cpus_taken,
        threads=state.threads,
        ram_mib=state.ram_mib,
        free_ram_mib=state.ram_mib - state.ram_taken_mib,
    )
