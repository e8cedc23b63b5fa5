"""Who holds what on each GPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from slurm_fraction.core.request import Mode
from slurm_fraction.slurm.gpu_models import OUR_SUFFIX
from slurm_fraction.slurm.jobs.gres_detail import Allocation
from slurm_fraction.slurm.jobs.queue import QueuedJob
from slurm_fraction.slurm.nodes.listing import NodeState
from slurm_fraction.slurm.nodes.node_gpus import NodeGpu

#: The mode of a GPU that is in no pool, and takes the mode of its first job.
ANY_MODE = "any"


@dataclass(frozen=True)
class Site:
    shard_mib: int
    min_mib: int
    #: The mode of each pool, or `any`, by node and GPU type. Empty where the site's files cannot be read.
    modes: Mapping[tuple[str, str], str]
    #: What users call GPU memory in `--gres`.
    memory_name: str = "gpu_mem"


@dataclass(frozen=True)
class JobOnGpu:
    job_id: str
    user: str
    name: str
    #: None if the job has the whole GPU.
    mib: int | None
    mode: str | None
    own: bool


@dataclass(frozen=True)
class GpuStatus:
    node: str
    index: int
    type: str | None
    model: str | None
    #: None if the GPU's mode cannot be told.
    mode: str | None
    total_mib: int
    #: The memory that no job holds. Unless `exact` is true, this is a lower bound.
    free_mib: int
    exact: bool
    whole: bool
    #: Why no job can start here whatever is free, or None.
    closed: str | None
    partitions: tuple[str, ...]
    #: The jobs that the caller may see.
    jobs: tuple[JobOnGpu, ...]
    #: Unless `exact`, what hidden jobs hold on this GPU and the node's others together.
    unplaced_mib: int = 0
    #: The fault that keeps fractions off this GPU, or None.
    unfit: str | None = None

    def serves(self, mode: str) -> bool:
        return self.mode in (mode, ANY_MODE) or (self.mode is None and mode == Mode.TIMESLICE.value)

    @property
    def place(self) -> str:
        return f"{self.node} GPU {self.index}"


def holders(
    queue: Iterable[QueuedJob], allocations: Mapping[int, Allocation], site: Site, uid: int
) -> dict[tuple[str, int], list[JobOnGpu]]:
    """The visible jobs on each node and GPU index."""
    found: defaultdict[tuple[str, int], list[JobOnGpu]] = defaultdict(list)
    for job in sorted(queue, key=lambda job: job.id):
        allocation = allocations.get(job.id)
        if allocation is None:
            continue
        who, own = (job.address, job.user, job.name), job.uid == uid
        mode = job.submitted.request.mode.value if job.submitted else None
        for node, shards in allocation.shards.items():
            for index, count in shards.items():
                found[node, index].append(JobOnGpu(*who, count * site.shard_mib, mode, own))
        for node, indices in allocation.whole_gpus.items():
            for index in indices:
                found[node, index].append(JobOnGpu(*who, None, None, own))
    return found


def gpus_of(
    node: NodeState, held: Mapping[tuple[str, int], Sequence[JobOnGpu]], site: Site
) -> list[GpuStatus]:
    jobs = {gpu.index: tuple(held.get((node.name, gpu.index), ())) for gpu in node.gpus}
    seen = {index: sum(job.mib or 0 for job in here) // site.shard_mib for index, here in jobs.items()}
    # Old releases count shards per node only. What the visible jobs do not explain may be on any shared GPU.
    vague = [gpu for gpu in node.gpus if gpu.shards_taken is None and not gpu.whole]
    hidden = max((node.shards_taken or 0) - sum(seen.values()), 0)
    closed = node.closed or (None if node.has_spare_cpu_and_memory else "no spare CPU or memory")
    gpus = []
    for gpu in node.gpus:
        if gpu.whole:
            taken, exact = gpu.shards, True
        elif gpu.shards_taken is not None:
            taken, exact = gpu.shards_taken, True
        else:
            taken, exact = seen[gpu.index] + hidden, not hidden or len(vague) == 1
        gpus.append(
            GpuStatus(
                node.name,
                gpu.index,
                gpu.gres_type,
                gpu.gres_type and OUR_SUFFIX.sub("", gpu.gres_type),
                _mode(node.name, gpu, jobs[gpu.index], site),
                gpu.shards * site.shard_mib,
                max(gpu.shards - taken, 0) * site.shard_mib,
                exact,
                gpu.whole,
                "unfit" if gpu.unfit else closed,
                node.partitions,
                jobs[gpu.index],
                0 if exact else hidden * site.shard_mib,
                gpu.unfit,
            )
        )
    return gpus


def _mode(node: str, gpu: NodeGpu, jobs: Sequence[JobOnGpu], site: Site) -> str | None:
    pool = site.modes.get((node, gpu.gres_type or "gpu"))
    if pool is None and (suffix := OUR_SUFFIX.search(gpu.gres_type or "")):
        pool = Mode.SM.value if suffix[1] == "sm" else ANY_MODE
    if pool and (pool != ANY_MODE or gpu.shards_taken == 0):
        return pool
    return next((job.mode for job in jobs if job.mode), None)
