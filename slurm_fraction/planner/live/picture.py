"""Slurm's nodes and jobs in the policies' terms."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from slurm_fraction.core import hostlist
from slurm_fraction.core.request import Mode
from slurm_fraction.planner import hold
from slurm_fraction.planner.cluster import Cluster
from slurm_fraction.planner.live.constraints import EligibleNodes
from slurm_fraction.planner.live.setbacks import Setbacks
from slurm_fraction.planner.live.snapshot import QueueEntry, Snapshot
from slurm_fraction.planner.model import NO_LIMIT, WHOLE, Hardware, Placement, PlannedJob, Shape, Slot

_OWN_TYPE = re.compile(r"(.+)_g[0-9]+")
_ARRAY = re.compile(r"([0-9]+)_\[([^%\]]*)(?:%([0-9]+))?\]?")
#: How long use that no known job accounts for is assumed to last.
_UNEXPLAINED_SECONDS = 60

GpuId = tuple[int, int]


@dataclass(frozen=True)
class Pending:
    """A waiting GPU job."""

    entry: QueueEntry
    #: The job's shape without its zones, which `Picture.shape` adds.
    shape: Shape
    #: The positions in the snapshot of the nodes that the job may use.
    eligible: frozenset[int]
    #: Whether the planner chooses its GPUs, and whether it still waits for that.
    steerable: bool
    held: bool
    #: The GPUs that it has been sent to, if it is not held.
    target: Placement | None
    #: The node list that its owner gave, until the planner first replaces it.
    owner_nodes: str

    @property
    def own_begin(self) -> int:
        """The begin time that the job has apart from the planner's hold."""
        return self.entry.begin - hold.HOLD_SECONDS if self.held else self.entry.begin


def tasks(address: str) -> Iterator[str]:
    """The single jobs that an address stands for. Slurm cuts a long list short, and the rest comes later."""
    array = _ARRAY.fullmatch(address)
    if not array:
        yield address
        return
    for span in array[2].split(","):
        if match := re.fullmatch(r"([0-9]+)(?:-([0-9]+)(?::([0-9]+))?)?", span):
            numbers = range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
            yield from (f"{array[1]}_{number}" for number in numbers)


def whole_address(address: str) -> str:
    """The address as scontrol takes it: without the throttle, or the end of a list that was cut short."""
    array = _ARRAY.fullmatch(address)
    if not array:
        return address
    return f"{array[1]}_[{','.join(span for span in array[2].split(',') if '.' not in span)}]"


def throttle(address: str) -> int | None:
    array = _ARRAY.fullmatch(address)
    return int(array[3]) if array and array[3] else None


def _mode(job: QueueEntry) -> Mode:
    return job.submitted.request.mode if job.submitted else Mode.TIMESLICE


class Picture:
    """A snapshot of Slurm as shapes, rooms and placements.

    `steering` says whether the planner chooses fractions' GPUs. Otherwise pools keep the modes apart. A GPU's
    number here is its position among the node's shareable GPUs, and its model is its GRES type.
    """

    def __init__(
        self, snapshot: Snapshot, setbacks: Setbacks, *, steering: bool, shard_mib: int, now: bool = True
    ) -> None:
        self._setbacks = setbacks
        self.snapshot, self._steering, self._shard_mib = snapshot, steering, shard_mib
        self._positions = {node.name: at for at, node in enumerate(snapshot.nodes)}
        self._shards = {gpu.gres_type or "": gpu.shards for node in snapshot.nodes for gpu in node.gpus}
        self._suitable: dict[object, frozenset[str] | None] = {}
        self._threads = min((node.threads for node in snapshot.nodes), default=1)
        self._eligible, self._now = EligibleNodes(snapshot), now
        #: What each running job has on each node, and when its limit ends.
        self.running = [part for job in snapshot.jobs if not job.pending for part in self._parts(job)]
        self.pending = _on_separate_nodes(
            [self._pending(job) for job in snapshot.jobs if job.pending and job.gres]
        )
        #: The mode that each GPU's running fractions, or those sent to it, commit it to.
        self.modes: dict[GpuId, Mode] = {}
        for shape, slot, _ in self.running:
            self.commit(shape.mode, (slot,))
        #: The ids of jobs that point at a GPU of the other mode, as a requeued job may.
        self.misdirected = {
            job.entry.id for job in self.pending if job.target and not self.commit(job.shape.mode, job.target)
        }
        node_sets = list({job.eligible for job in self.pending})
        kinds: dict[tuple[bool, ...], int] = {}
        self._zone = [
            kinds.setdefault(tuple(at in eligible for eligible in node_sets), len(kinds))
            for at in range(len(snapshot.nodes))
        ]
        self._zones = {eligible: frozenset(self._zone[at] for at in eligible) for eligible in node_sets}

    def commit(self, mode: Mode | None, placement: Placement) -> bool:
        """Bind these GPUs to the mode, unless one is bound to the other."""
        gpus = [(node, gpu) for node, indices in placement for gpu in indices]
        if mode is None:
            return True
        if any(self.modes.get(gpu, mode) is not mode for gpu in gpus):
            return False
        self.modes.update(dict.fromkeys(gpus, mode))
        return True

    def shape(self, job: Pending) -> Shape:
        return job.shape._replace(zones=self._zones[job.eligible])

    def hardware(self, bound: Mapping[GpuId, Mode]) -> list[Hardware]:
        """A node's CPUs and RAM are those free now plus those that the running jobs will give back."""
        cpus, ram = [n.free_cpus for n in self.snapshot.nodes], [n.free_ram_mib for n in self.snapshot.nodes]
        for shape, (at, _), _ in self.running:
            cpus[at] += shape.cpu
            ram[at] += shape.ram
        return [
            Hardware(
                cpus[at],
                ram[at],
                tuple(gpu.shards for gpu in node.gpus),
                tuple(gpu.gres_type or "" for gpu in node.gpus),
                tuple(bound.get((at, gpu)) for gpu in range(len(node.gpus))),
                self._zone[at],
            )
            for at, node in enumerate(self.snapshot.nodes)
        ]

    def cluster(self) -> Cluster:
        """The cluster with its running jobs. A GPU that a fraction has been sent to is fixed in that mode."""
        sent = {(n, gpu) for job in self.pending for n, gpus in job.target or () for gpu in gpus}
        cluster = Cluster(self.hardware({gpu: mode for gpu, mode in self.modes.items() if gpu in sent}))
        now = self.snapshot.now
        for shape, slot, end in self.running:
            cluster.start(PlannedJob("", shape, limit=max(0, end - now)), (slot,), now)
        return cluster

    def close_unexplained(self, cluster: Cluster) -> None:
        """Keep jobs off any GPU that Slurm shows fuller than the known jobs make it: its mode is unknown."""
        for at, node in enumerate(self.snapshot.nodes):
            for position, gpu in enumerate(node.gpus):
                free = cluster.rooms[at].free[position]
                taken = gpu.shards if gpu.whole or gpu.unfit else gpu.shards_taken or 0
                if free > 0 and gpu.shards - free < taken:
                    stranger = PlannedJob(
                        "", Shape(1, free), limit=NO_LIMIT if gpu.unfit else _UNEXPLAINED_SECONDS
                    )
                    cluster.start(stranger, (Slot(at, (position,)),), self.snapshot.now)

    def is_unfit(self, placement: Placement) -> bool:
        return any(self.snapshot.nodes[at].gpus[gpu].unfit for at, gpus in placement for gpu in gpus)

    def node_names(self, positions: Iterable[int]) -> list[str]:
        return [self.snapshot.nodes[at].name for at in sorted(positions)]

    def types(self, slot: Slot) -> list[str]:
        return [self.snapshot.nodes[slot.node].gpus[gpu].gres_type or "" for gpu in slot.gpus]

    def _parts(self, job: QueueEntry) -> Iterator[tuple[Shape, Slot, float]]:
        allocation = self.snapshot.allocations.get(job.id)
        mode = _mode(job) if self._steering and job.gres else None
        end = job.end or self.snapshot.now + job.limit
        for name in hostlist.expand(job.node_list):
            at = self._positions.get(name)
            if at is None:
                continue
            position = {gpu.index: place for place, gpu in enumerate(self.snapshot.nodes[at].gpus)}
            whole = allocation.whole_gpus.get(name, ()) if allocation else ()
            shards = allocation.shards.get(name, {}) if allocation and not whole else {}
            gpus = tuple(position[index] for index in shards or whole if index in position)
            size = max(shards.values(), default=WHOLE)
            yield Shape(len(gpus), size, job.cpus, job.ram_mib, mode if size else None), Slot(at, gpus), end

    def _pending(self, job: QueueEntry) -> Pending:
        first, asked = job.gres[0], job.submitted
        steerable = self._steering and first.name == "shard"
        sent = steerable and all(_OWN_TYPE.fullmatch(item.type or "") for item in job.gres)
        held = steerable and hold.is_held(job.begin, self.snapshot.now)
        gpus, size, least = sum(item.count for item in job.gres), WHOLE, 1
        wanted = {item.type for item in job.gres}
        if steerable:
            gpus, size = asked.gpus_per_node if asked else 1, first.count
            least = max(size, -(-asked.limit_mib // self._shard_mib)) if asked else size
            wanted = {asked.model if asked else None}
        elif first.name == "shard":
            gpus = max(len(job.gres), asked.gpus // job.nodes if asked else 1)
            size = least = max(1, sum(item.count for item in job.gres) // gpus)
        cpus = -(-job.cpus // self._threads) * self._threads
        mode = _mode(job) if steerable else None
        shape = Shape(gpus, size, cpus, job.ram_mib, mode, job.nodes, self._types(frozenset(wanted), least))
        owner_nodes = "" if sent and job.takes_node_list else job.required_nodes
        eligible = self._eligible.nodes(job, owner_nodes, now=self._now)
        eligible = self._setbacks.untried(job.address, eligible, self._positions, job.nodes)
        target = self._target(job) if sent and not held else None
        return Pending(job, shape, eligible, steerable, held, target, owner_nodes)

    def _types(self, wanted: frozenset[str | None], shards: int) -> frozenset[str] | None:
        """The GRES types that are large enough and of a wanted type or model. None if all are."""
        if (wanted, shards) not in self._suitable:
            suitable = frozenset(
                kind
                for kind, offered in self._shards.items()
                if offered >= shards and (None in wanted or {kind, _model(kind)} & wanted)
            )
            self._suitable[wanted, shards] = None if len(suitable) == len(self._shards) else suitable
        return self._suitable[wanted, shards]

    def _target(self, job: QueueEntry) -> Placement | None:
        wanted = {item.type for item in job.gres}
        slots = []
        names = set(hostlist.expand(job.required_nodes))
        if not job.takes_node_list:
            names = set(self._positions) - set(hostlist.expand(job.excluded_nodes))
        for name in names:
            if name in self._positions:
                at = self._positions[name]
                gpus = enumerate(self.snapshot.nodes[at].gpus)
                slots.append(Slot(at, tuple(place for place, gpu in gpus if gpu.gres_type in wanted)))
        complete = len(slots) == job.nodes and all(len(slot.gpus) == len(wanted) for slot in slots)
        return tuple(sorted(slots)) if complete else None


def _on_separate_nodes(jobs: list[Pending]) -> list[Pending]:
    """Deal out the nodes among a heterogeneous job's components, which Slurm starts on different nodes."""
    groups: dict[str, list[Pending]] = {}
    for job in jobs:
        if job.steerable and "+" in job.entry.address:
            groups.setdefault(job.entry.address.partition("+")[0], []).append(job)
    dealt: dict[int, set[int]] = {job.entry.id: set() for group in groups.values() for job in group}
    for group in groups.values():
        takers = {node: [j for j in group if node in j.eligible] for job in group for node in job.eligible}
        for node in sorted(takers, key=lambda node: (len(takers[node]), node)):
            neediest = min(
                takers[node],
                key=lambda j: (len(dealt[j.entry.id]) / j.shape.nodes, len(j.eligible), j.entry.id),
            )
            dealt[neediest.entry.id].add(node)
    return [
        replace(job, eligible=frozenset(dealt[job.entry.id])) if job.entry.id in dealt else job
        for job in jobs
    ]


def _model(gres_type: str) -> str:
    match = _OWN_TYPE.fullmatch(gres_type)
    return (match[1] if match else gres_type).lower()
