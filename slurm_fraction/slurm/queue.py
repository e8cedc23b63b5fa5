"""The cluster's nodes and queue, as far as slurmctld shows them to the caller."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from slurm_fraction.core import hostlist
from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.record import submitted_record
from slurm_fraction.slurm import gres_detail, unfit_gpus
from slurm_fraction.slurm.accounting import split_rows, unguessable_delimiter
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.gres_detail import Allocation
from slurm_fraction.slurm.lookup import Lookup
from slurm_fraction.slurm.sacct_table import parse_tres

_TIMEOUT = 60
_GRES = re.compile(
    r"(?:^|,)(?:gres[:/])?(gpu|shard)(?::(\(null\)|[^:,()=]+))?[:=](\d+)([KM]?)(?:\(([^)]*)\))?"
)
_CLOSED = re.compile(
    r"DOWN(?<!POWERED_DOWN)|DRAIN|FAIL|MAINT|RESERVED|NOT_RESPONDING|REBOOT|INVAL|UNKNOWN|FUTURE"
)
_QUEUE_FIELDS = (
    *("JobID", "JobArrayID", "State", "Reason", "UserID", "UserName", "Name", "Partition", "QOS"),
    *("ReqNodes", "Dependency", "tres-per-node", "tres-per-task", "tres-alloc", "admin_comment"),
    *("tres-per-socket", "StartTime", "EligibleTime", "Comment"),
)


@dataclass(frozen=True)
class NodeGpu:
    index: int
    gres_type: str | None
    shards: int
    #: None where Slurm does not count them for each GPU, as up to 23.02.
    shards_taken: int | None
    whole: bool
    #: Why it takes no fractions, or None.
    unfit: str | None = None


@dataclass(frozen=True)
class NodeState:
    name: str
    #: Why the node takes no job, such as `drain`. None if it does.
    closed: str | None
    partitions: tuple[str, ...]
    has_spare_cpu_and_memory: bool
    #: Over all its GPUs. None unless the site tracks `gres/shard`.
    shards_taken: int | None
    #: Only those with shards.
    gpus: tuple[NodeGpu, ...]
    gres_names: frozenset[str]
    features: frozenset[str] = frozenset()
    #: What jobs can have in all.
    cpus: int = 0
    ram_mib: int = 0


@dataclass(frozen=True)
class Partition:
    default: bool
    up: bool


@dataclass(frozen=True)
class QueuedJob:
    id: int
    address: str
    state: str
    reason: str
    uid: int
    user: str
    name: str
    partitions: tuple[str, ...]
    qos: str
    required_nodes: str
    dependency: str
    #: The types of the shards that it asks for, with None for any. Empty if it wants no shard.
    shard_types: frozenset[str | None]
    #: Whether it holds, or asks for, GPUs or shards.
    uses_gpus: bool
    submitted_record: str
    #: For a waiting job, Slurm's estimate.
    start_time: int | None
    eligible_time: int | None
    comment: str = ""


def _gres(text: str, name: str) -> list[tuple[str | None, int, str]]:
    """The type, count and bracketed detail of each item of that name."""
    return [
        (None if kind in ("", "(null)") else kind, int(count) << {"": 0, "K": 10, "M": 20}[unit], detail)
        for item, kind, count, unit, detail in _GRES.findall(text)
        if item == name
    ]


def _indices(detail: str) -> set[int]:
    ranges = detail.removeprefix("IDX:")
    return {int(index) for index in hostlist.expand(f"[{ranges}]")} if ranges[:1].isdigit() else set()


def parse_node_gpus(gres: str, used: str) -> tuple[NodeGpu, ...]:
    """Read a node's `Gres=` and `GresUsed=`.

    Shards in use are `shard:h100:60(20/80,40/80)`, with `-/80` in 26.05 for a GPU that a job has whole. Up to
    23.02 they are `shard:h100:2(IDX:0-1)`, which tells nothing: a GPU leaves that list when any one of its
    jobs ends.
    """
    types = [kind for kind, count, _ in _gres(gres, "gpu") for _ in range(count)]
    whole = {index for _, _, detail in _gres(used, "gpu") for index in _indices(detail)}

    def of_type(kind: str | None) -> list[int]:
        return [i for i, own in enumerate(types) if own == kind] or list(range(len(types)))

    offered: dict[int, int] = {}
    for kind, count, _ in _gres(gres, "shard"):
        offered.update({index: count // len(of_type(kind)) for index in of_type(kind)})
    taken: dict[int, int | None] = {}
    unfit: dict[int, str] = {}
    for kind, count, detail in _gres(used, "shard"):
        if "/" in detail and not detail.startswith("IDX:"):
            for index, pair in zip(of_type(kind), detail.split(",")):
                held, _, shards = pair.partition("/")
                # From 26.11, a drained GPU is `d3/80`, or `d/80` once its jobs have ended.
                if held.startswith("d"):
                    held, unfit[index] = held[1:], "it is drained"
                taken[index], offered[index] = int(held) if held.isdigit() else 0, int(shards)
        elif count or detail:
            taken.update(dict.fromkeys(of_type(kind)))
    return tuple(
        NodeGpu(index, types[index], shards, taken.get(index, 0), index in whole, unfit.get(index))
        for index, shards in sorted(offered.items())
        if shards
    )


def parse_node(text: str) -> NodeState:
    """Read one node as `scontrol -d show node` prints it."""
    # Reversed, so that the first of each key counts: free text such as the reason comes last.
    values = dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", text)))

    def number(*keys: str) -> int:
        return next((int(values[key]) for key in keys if values.get(key, "").isdigit()), 0)

    closed = _CLOSED.search(values.get("State", ""))
    tracked = "gres/shard" in values.get("CfgTRES", "")
    taken = parse_tres(values.get("AllocTRES", "")).get("gres/shard", "0")
    gpus = parse_node_gpus(values.get("Gres", ""), values.get("GresUsed", ""))
    unfit = unfit_gpus.causes_in(text)
    return NodeState(
        values["NodeName"],
        closed[0].lower().replace("_", " ") if closed else None,
        tuple(filter(None, values.get("Partitions", "").split(","))),
        number("CPUAlloc") < number("CPUEfctv", "CPUTot")
        and number("AllocMem") < max(number("RealMemory") - number("MemSpecLimit"), 1),
        int(taken) if tracked and taken.isdigit() else None,
        tuple(replace(gpu, unfit=unfit[gpu.index]) if gpu.index in unfit else gpu for gpu in gpus),
        frozenset(re.findall(r"(?:^|,)(\w+):", values.get("Gres", ""))),
        frozenset(values.get("ActiveFeatures", "").split(",")),
        number("CPUEfctv", "CPUTot"),
        number("RealMemory") - number("MemSpecLimit"),
    )


def nodes(slurm: SlurmClient) -> list[NodeState] | None:
    """The nodes that have shards. None if `PrivateData` hides nodes from the caller."""
    text = _unless_private(slurm, "scontrol", "-d", "show", "node")
    if text is None:
        return None
    found = (parse_node(block) for block in re.split(r"(?m)^(?=NodeName=)", text) if "shard:" in block)
    return [node for node in found if node.gpus]


def partitions(slurm: SlurmClient) -> Mapping[str, Partition] | None:
    """The partitions that the caller may use. None if `PrivateData` hides them."""
    text = _unless_private(slurm, "sinfo", "--local", "--noheader", "--summarize", "--format=%P %a")
    if text is None:
        return None
    rows = (line.split() for line in text.splitlines())
    return {name.rstrip("*"): Partition(name.endswith("*"), state == "up") for name, state in rows}


def hides_jobs(slurm: SlurmClient) -> bool:
    """Whether `PrivateData` keeps ordinary users from seeing each other's jobs."""
    settings = slurm.run("scontrol", "show", "config", timeout=_TIMEOUT)
    return re.search(r"(?m)^PrivateData\s*=.*\bjobs\b", settings) is not None


def _unless_private(slurm: SlurmClient, *argv: str) -> str | None:
    try:
        return slurm.run(*argv, timeout=_TIMEOUT)
    except CommandError as error:
        if "permission denied" in error.output.lower():
            return None
        raise


def jobs(slurm: SlurmClient) -> list[QueuedJob]:
    """Every job that slurmctld remembers and shows to the caller."""
    delimiter = unguessable_delimiter()
    text = slurm.run(
        *("squeue", "--local", "--all", "--noheader", "--states=all", "--sort=-p,i"),
        "--Format=" + ",".join(f"{field}:{delimiter}" for field in _QUEUE_FIELDS),
        timeout=_TIMEOUT,
    )
    return [_queued(row) for row in split_rows(text, delimiter, len(_QUEUE_FIELDS))]


def _queued(row: list[str]) -> QueuedJob:
    job = {field: "" if value in ("(null)", "N/A") else value for field, value in zip(_QUEUE_FIELDS, row)}
    asked = _gres(f"{job['tres-per-node']},{job['tres-per-task']}", "shard") or _gres(
        job["tres-alloc"], "shard"
    )
    start, eligible = (int(job[key]) if job[key].isdigit() else None for key in ("StartTime", "EligibleTime"))
    return QueuedJob(
        int(job["JobID"]),
        job["JobArrayID"],
        job["State"],
        job["Reason"],
        int(job["UserID"]),
        job["UserName"],
        job["Name"],
        tuple(job["Partition"].split(",")),
        job["QOS"],
        job["ReqNodes"],
        job["Dependency"],
        frozenset(kind for kind, _, _ in asked),
        bool(asked) or "gpu" in job["tres-alloc"] + job["tres-per-node"] + job["tres-per-task"],
        submitted_record(job["tres-per-socket"], job["admin_comment"]),
        start,
        eligible,
        job["Comment"],
    )


def allocations(slurm: SlurmClient, wanted: Collection[int]) -> dict[int, Allocation]:
    """Which GPUs the `wanted` jobs hold, by one call. One whose id is in doubt is looked up singly."""
    found: dict[int, Allocation] = {}
    for ids, details in gres_detail.listed(slurm, timeout=_TIMEOUT) if wanted else ():
        if len(ids) == 1 and (job_id := ids.pop()) in wanted:
            with contextlib.suppress(FractionError):
                found[job_id] = gres_detail.allocation(details)
    lookup = Lookup(slurm)
    for job_id in sorted(set(wanted) - set(found)):
        with contextlib.suppress(FractionError):
            if job := lookup.job(job_id):
                found[job_id] = Allocation(job.shards, job.whole_gpus)
    return found
