"""All that a pass needs to know, read afresh from slurmctld."""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from slurm_fraction.core import hostlist
from slurm_fraction.core.record import submitted_record
from slurm_fraction.core.sizes import parse_mib
from slurm_fraction.planner.model import NO_LIMIT
from slurm_fraction.slurm import queue
from slurm_fraction.slurm.accounting import split_rows, unguessable_delimiter
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.gres_detail import Allocation
from slurm_fraction.slurm.sacct_table import parse_duration, parse_tres

_TIMEOUT = 60
_FIELDS = (
    *("JobID", "JobArrayID", "State", "Reason", "PriorityLong", "UserID", "Account", "QOS", "Partition"),
    *("Reservation", "Feature", "Dependency", "ReqNodes", "ExcNodes", "NodeList", "NumNodes", "NumTasks"),
    *("tres-alloc", "tres-per-node", "tres-per-job", "tres-per-task", "tres-per-socket", "admin_comment"),
    *("SubmitTime", "EligibleTime", "EndTime", "TimeLimit"),
)
_GRES = re.compile(r"(?:^|,)(?:gres[:/])?(gpu|shard)(?::(?!\d+(?:,|$))([^:,=]+))?(?:[:=](\d+))?(?=,|$)")


@dataclass(frozen=True)
class Node:
    name: str
    gpus: tuple[queue.NodeGpu, ...]
    open: bool = True
    partitions: frozenset[str] = frozenset()
    features: frozenset[str] = frozenset()
    cpus: int = 0
    free_cpus: int = 0
    threads: int = 1
    ram_mib: int = 0
    free_ram_mib: int = 0


@dataclass(frozen=True)
class Gres:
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
    #: Without the site factor. 0 is a hold.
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
    #: For each node.
    cpus: int = 0
    ram_mib: int = 0
    gres: tuple[Gres, ...] = ()
    submitted_record: str = ""
    submit: int = 0
    begin: int = 0
    end: int = 0
    limit: int = NO_LIMIT

    @property
    def takes_node_list(self) -> bool:
        """scontrol refuses `ReqNodeList` for a heterogeneous job, so there every other node is excluded."""
        return "+" not in self.address


@dataclass(frozen=True)
class Window:
    """A reservation of whole nodes, or of some of their cores."""

    name: str
    start: float
    end: float
    nodes: frozenset[str]
    partial: bool = False
    #: Whether it has GPUs without all their nodes' cores. Slurm would still put shards on those.
    some_gpus: bool = False


@dataclass(frozen=True)
class Snapshot:
    now: float
    nodes: tuple[Node, ...]
    jobs: tuple[QueueEntry, ...]
    allocations: Mapping[int, Allocation] = field(default_factory=dict)
    reservations: tuple[Window, ...] = ()
    closed_partitions: frozenset[str] = frozenset()


def settings(slurm: SlurmClient) -> dict[str, str]:
    """slurmctld's configuration, with values in lower case."""
    text = slurm.run("scontrol", "show", "config", timeout=_TIMEOUT)
    return {key: value.strip().lower() for key, value in re.findall(r"(?m)^(\w+) +=(.*)", text)}


def read(slurm: SlurmClient, *, counts_ram: bool, site_factors: bool) -> Snapshot:
    """The queue is read before the nodes, so a job that starts meanwhile is counted twice, never missed."""
    delimiter = unguessable_delimiter()
    text = slurm.run(
        *("squeue", "--local", "--all", "--noheader", "--states=all"),
        "--Format=" + ",".join(f"{name}:{delimiter}" for name in _FIELDS),
        timeout=_TIMEOUT,
    )
    rows = [
        {name: "" if value in ("(null)", "N/A") else value for name, value in zip(_FIELDS, row)}
        for row in split_rows(text, delimiter, len(_FIELDS))
    ]
    active = [row for row in rows if row["State"] in ("PENDING", "RUNNING", "CONFIGURING", "SUSPENDED")]
    factors = _site_factors(slurm) if site_factors else {}
    jobs = tuple(_entry(row, factors, counts_ram) for row in active)
    if not any(job.pending and job.gres for job in jobs):
        return Snapshot(time.time(), (), jobs)
    running = {job.id for job in jobs if job.gres and not job.pending}
    allocations = queue.allocations(slurm, running)
    blocks = re.split(
        r"(?m)^(?=NodeName=)", slurm.run("scontrol", "-a", "-d", "show", "node", timeout=_TIMEOUT)
    )
    nodes = tuple(node for block in blocks if "shard:" in block and (node := _node(block)).gpus)
    closed = frozenset(name for name, state in (queue.partitions(slurm) or {}).items() if not state.up)
    return Snapshot(time.time(), nodes, jobs, allocations, reservations(slurm), closed)


def _site_factors(slurm: SlurmClient) -> dict[int, tuple[int, int]]:
    """The priority and the site factor of each job that is eligible to start."""
    found = {}
    for line in slurm.run(
        "sprio", "--local", "--noheader", "--format=%i %Y %S", timeout=_TIMEOUT
    ).splitlines():
        with contextlib.suppress(ValueError):
            job, priority, factor = map(int, line.split())
            found[job] = (priority, factor)
    return found


def _number(text: str) -> int:
    """The number that the text starts with, as in a range of nodes. 0 for words such as `Unknown`."""
    match = re.match(r"[0-9]+", text)
    return int(match[0]) if match else 0


def _limit(text: str) -> int:
    try:
        return min(NO_LIMIT, parse_duration(text)) or NO_LIMIT
    except ValueError:
        return NO_LIMIT


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split(",")) - {"", "(null)"}


def _values(text: str) -> dict[str, str]:
    # Reversed, so that the first of each key counts: free text comes last.
    return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", text)))


def _entry(row: dict[str, str], factors: dict[int, tuple[int, int]], counts_ram: bool) -> QueueEntry:
    nodes, tres = max(1, _number(row["NumNodes"])), parse_tres(row["tres-alloc"])
    tasks = max(1, _number(row["NumTasks"]))
    gres: tuple[Gres, ...] = ()
    scales = {"node": nodes, "job": 1, "task": tasks, "socket": nodes}
    for per, scale in scales.items():
        items = _GRES.findall(row[f"tres-per-{per}"])
        gres = gres or tuple(
            Gres(n, kind or None, -(-int(count or 1) * scale // nodes)) for n, kind, count in items
        )
    priority, factor = factors.get(int(row["JobID"]), (_number(row["PriorityLong"]), 0))
    memory = tres.get("mem", "0") if counts_ram else "0"
    return QueueEntry(
        id=int(row["JobID"]),
        address=row["JobArrayID"],
        pending=row["State"] == "PENDING",
        reason=row["Reason"],
        priority=max(1, priority - factor) if priority else 0,
        site_factor=factor,
        owner=(row["UserID"], row["Account"], row["QOS"]),
        partitions=_names(row["Partition"]),
        reservation=row["Reservation"],
        features=row["Feature"],
        dependency=row["Dependency"],
        required_nodes=row["ReqNodes"],
        excluded_nodes=row["ExcNodes"],
        node_list=row["NodeList"],
        nodes=nodes,
        cpus=-(-_number(tres.get("cpu", "")) // nodes),
        ram_mib=(parse_mib(memory) if memory[-1] in "KMGT" else _number(memory)) // nodes,
        gres=tuple(item for item in gres if item.count),
        submitted_record=submitted_record(row["tres-per-socket"], row["admin_comment"]),
        submit=_number(row["SubmitTime"]),
        begin=_number(row["EligibleTime"]),
        end=_number(row["EndTime"]),
        limit=_limit(row["TimeLimit"]),
    )


def _node(block: str) -> Node:
    # Who may use a reserved node is worked out job by job, from the reservation itself.
    state = queue.parse_node(re.sub(r"\+(RESERVED|MAINT\w*)", "", block))
    values = _values(block)
    cpus = _number(values.get("CPUEfctv") or values["CPUTot"])
    ram = _number(values["RealMemory"]) - _number(values.get("MemSpecLimit", ""))
    return Node(
        state.name,
        state.gpus,
        open=state.closed is None,
        partitions=frozenset(state.partitions),
        features=_names(values.get("AvailableFeatures", "")),
        cpus=cpus,
        free_cpus=cpus - _number(values["CPUAlloc"]),
        threads=max(1, _number(values.get("ThreadsPerCore", ""))),
        ram_mib=ram,
        free_ram_mib=ram - _number(values["AllocMem"]),
    )


def reservations(slurm: SlurmClient) -> tuple[Window, ...]:
    windows = []
    for line in slurm.run("scontrol", "--oneliner", "show", "reservation", timeout=_TIMEOUT).splitlines():
        values = _values(line)
        if "ReservationName" in values:
            nodes = frozenset(hostlist.expand(values.get("Nodes", "").replace("(null)", "")))
            start, end = _number(values["StartTime"]), _number(values["EndTime"]) or math.inf
            partial = "CoreIDs" in values
            some_gpus = partial and "gres/gpu" in values.get("TRES", "")
            windows.append(Window(values["ReservationName"], start, end, nodes, partial, some_gpus))
    return tuple(windows)
