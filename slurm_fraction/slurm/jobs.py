"""Asking slurmctld about one job, and acting on it."""

from __future__ import annotations

import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from slurm_fraction.commands import CommandError
from slurm_fraction.errors import FractionError
from slurm_fraction.record import submitted_record
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.hostlist import expand

_HOLDING_STATES = ("RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "RESIZING", "SIGNALING")

_HEADING = re.compile(
    r"JobId=(?P<id>\d+) "
    r"(?:ArrayJobId=(?P<array>\d+) ArrayTaskId=(?P<task>\S+) (?:ArrayTaskThrottle=\d+ )?"
    r"|HetJobId=(?P<het>\d+) HetJobOffset=(?P<offset>\d+) )?JobName="
)
_GRES_ITEM = re.compile(r"(?:^|,)(?:gres[:/])?(gpu|shard)(?::[^:,()]+)??(?::(\d+))?\(([^)]*)\)")


class UnreadableJob(FractionError):
    """A job has shards, but there is no telling which. It must not run."""

    def __init__(self, message: str, address: str) -> None:
        super().__init__(message)
        self.address = address


class AmbiguousJob(UnreadableJob):
    """A job's own text, such as its name, imitates the lines that describe its allocation."""


@dataclass(frozen=True)
class Job:
    #: The raw id, which differs for each array task and heterogeneous component.
    id: int
    #: `N`, `N_task` or `N+offset`. A bare array or heterogeneous id would mean all of its parts.
    address: str
    uid: int
    state: str
    submit_time: int
    start_time: int
    restart_count: int
    #: The request, as a record without usage. Empty if the job has none.
    submitted_record: str
    #: Node name to GPU index to shards.
    shards: Mapping[str, Mapping[int, int]]
    #: Node name to the indices of whole GPUs.
    whole_gpus: Mapping[str, tuple[int, ...]]
    #: The files of a batch job's standard output and error. Its owner can make them anything.
    output: tuple[str, ...] = ()
    gid: int = 0

    @property
    def holds_resources(self) -> bool:
        return self.state in _HOLDING_STATES


class Controller(Protocol):
    """slurmctld. Every call has a time limit, and raises `FractionError` on failure."""

    def job(self, job_id: int) -> Job | None:
        """Look a job up by its raw id. None if slurmctld does not know it."""

    def requeue(self, address: str) -> None:
        """Refused for a job that is not a batch job or has `--no-requeue`. One that has ended is left."""

    def cancel(self, address: str) -> None: ...

    def notify(self, job_id: int, message: str, timeout: float = 20) -> None:
        """Put a line on the job's standard error."""


def _indices(ranges: str) -> list[int]:
    spans = [[int(end) for end in span.split("-")] for span in ranges.split(",") if span]
    return [index for span in spans for index in range(span[0], span[-1] + 1)]


def parse_gres_detail(detail: str) -> tuple[dict[int, int], tuple[int, ...]]:
    """Read one node's allocation as shards by GPU index, and the indices of whole GPUs.

    Slurm writes `shard:h100:20(IDX:0)` up to 23.02, and `shard:h100:20(20/80,0/80)` later.
    """
    shards: dict[int, int] = {}
    whole: list[int] = []
    for name, count, where in _GRES_ITEM.findall(detail):
        indices = _indices(where[4:]) if where.startswith("IDX:") else []
        if name == "gpu":
            whole += indices
            continue
        if count == "0":
            continue
        placed = {}
        if indices and count:
            # Only a job that has every shard of the node (--exclusive) has several indices here.
            placed = {index: int(count) // len(indices) for index in indices}
        elif re.fullmatch(r"\d+/\d+(,\d+/\d+)*", where):
            placed = {index: int(pair.partition("/")[0]) for index, pair in enumerate(where.split(","))}
        if not any(placed.values()):
            # As a restarted slurmctld can allocate them before the node has registered.
            raise FractionError(f"Slurm does not say which GPU the shards in {detail!r} are on")
        for index, held in placed.items():
            if held:
                shards[index] = shards.get(index, 0) + held
    return shards, tuple(whole)


def _address(heading: re.Match[str]) -> str:
    if heading["array"] and heading["task"].isdigit():
        return f"{heading['array']}_{heading['task']}"
    return f"{heading['het']}+{heading['offset']}" if heading["het"] else heading["id"]


def _output_files(text: str, heading: re.Match[str]) -> tuple[str, ...]:
    """scontrol fills in only some of sbatch's filename patterns. The rest are as on the batch host."""
    numbers = {
        "j": heading["id"],
        "J": heading["id"],
        "A": heading["array"] or heading["id"],
        "n": "0",
        "t": "0",
    }
    numbers["a"] = heading["task"] or "4294967294"
    words = {"%": "%", "s": "batch", "N": socket.gethostname().partition(".")[0]}

    def fill(pattern: re.Match[str]) -> str:
        width, key = pattern.groups()
        return numbers[key].zfill(min(int(width or 0), 10)) if key in numbers else words.get(key, pattern[0])

    paths = re.findall(r"(?m)^   Std(?:Out|Err)=(/.*)", text)[-2:]
    return tuple(dict.fromkeys(re.sub(r"%(\d{0,2})(.)", fill, path) for path in paths))


def parse_job(text: str) -> Job:
    """Read one job as `scontrol -d show job` prints it, with times in Unix seconds.

    Slurm prints a job's name, comment and paths as they are, line breaks included. Such text can add
    lines but cannot remove any, so a line that we rely on is genuine only if it is the only one of its
    kind. Imitations matter only in a job with shards: any other job gets the first of each line.
    """
    heading = _HEADING.match(text)
    if not heading:
        raise FractionError(f"cannot read this description of a job: {text[:80]!r}")
    has_shards = re.search(r"(?m)^ +Nodes=.* GRES=.*\bshard[:(]", text) is not None

    def only(pattern: str, default: str | None = None) -> str:
        found: list[str] = re.findall(rf"(?m)^   {pattern}", text)
        if has_shards and len(found) > 1:
            raise AmbiguousJob(
                "a line break in the job's name, comment or a path makes its allocation ambiguous; remove it",
                _address(heading),
            )
        if not found and default is None:
            raise FractionError(f"the description of job {heading['id']} has no line like {pattern!r}")
        return found[0] if found else default or ""

    shards, whole_gpus = {}, {}
    for nodes, detail in re.findall(
        r"Nodes=(\S+) .* GRES=(.*)", only(r"JOB_GRES=.*((?:\n     Nodes=.*)*)", "")
    ):
        try:
            on_shards, on_whole = parse_gres_detail(detail)
        except FractionError as error:
            raise UnreadableJob(str(error), _address(heading)) from None
        for node in expand(nodes):
            if on_shards:
                shards[node] = on_shards
            if on_whole:
                whole_gpus[node] = on_whole
    tres_per_socket, admin_comment = (
        only(rf"{key}=(.*)", "").strip() for key in ("TresPerSocket", "AdminComment")
    )
    if has_shards and submitted_record(tres_per_socket, "") and submitted_record("", admin_comment):
        raise AmbiguousJob(
            "the job has a request in both TresPerSocket and AdminComment, or a line break in its name, "
            "comment or a path imitates one",
            _address(heading),
        )
    start = only(r"StartTime=(\S+)")
    return Job(
        id=int(heading["id"]),
        address=_address(heading),
        uid=int(only(r"UserId=.*?\((\d+)\) GroupId=")),
        state=only(r"JobState=(\w+)"),
        submit_time=int(only(r"SubmitTime=(\d+)")),
        start_time=int(start) if start.isdigit() else 0,
        restart_count=int(only(r"Requeue=\d+ Restarts=(\d+)")),
        submitted_record=submitted_record(tres_per_socket, admin_comment),
        shards=shards,
        whole_gpus=whole_gpus,
        output=_output_files(text, heading) if shards else (),
        gid=int(only(r"UserId=.*? GroupId=.*?\((\d+)\)")) if shards else 0,
    )


class CommandController:
    """slurmctld through scontrol and scancel."""

    def __init__(self, client: SlurmClient) -> None:
        self._client = client

    def job(self, job_id: int) -> Job | None:
        try:
            text = self._client.run("scontrol", "--local", "-d", "show", "job", str(job_id))
            heading = _HEADING.match(text)
            # The id that an array or a heterogeneous job goes by brings all of its parts, this one first.
            if heading and _address(heading) != heading["id"] and "\nJobId=" in text:
                text = self._client.run("scontrol", "--local", "-d", "show", "job", _address(heading))
        except CommandError as error:
            if "Invalid job id" in error.output or "not found" in error.output:
                return None
            raise
        job = parse_job(text)
        return job if job.id == job_id else None

    def requeue(self, address: str) -> None:
        # Without the word, a job that has ended meanwhile would be run again.
        self._client.run("scontrol", "requeue", "Incomplete", address)

    def cancel(self, address: str) -> None:
        self._client.run("scancel", address)

    def notify(self, job_id: int, message: str, timeout: float = 20) -> None:
        self._client.run("scontrol", "notify", str(job_id), message, timeout=timeout)


def connect(client: SlurmClient) -> Controller:
    """The best way to slurmctld that this machine has."""
    from slurm_fraction.slurm import pyslurm_jobs  # It builds on this module.

    return pyslurm_jobs.connect(client) or CommandController(client)
