"""Looking one job up at slurmctld, so that no text of the job's owner can pass for one of Slurm's fields."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from slurm_fraction.core.commands import CommandError, CommandTimeout
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.hostlist import expand
from slurm_fraction.core.request import Request, read_submitted
from slurm_fraction.slurm import gres
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.jobs import gres_detail
from slurm_fraction.slurm.rows import ignoring_unknown_job, squeue

#: The states in which a job holds its GPUs.
HOLDING_STATES = ("RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "RESIZING", "SIGNALING")
#: If a job's state has one of these flags, squeue shows the flag in place of the state.
_OVERRIDING_FLAGS = ("COMPLETING", "CONFIGURING")
_NO_JSON = re.compile(r"(?i)unrecognized option|invalid option|plugin|serializer|data_parser")

#: Longer JSON is not parsed, since Python runs no other thread meanwhile. The id of an array can give that
#: much, because it brings all of the array's tasks.
_LONGEST_JSON = 4 << 20
#: The fields that we need, each as its key in Slurm's JSON and its name in squeue.
_FIELDS = {
    "job_id": "JobID",
    "array_job_id": "ArrayJobID",
    "array_task_id": "ArrayTaskID",
    "het_job_id": "HetJobID",
    "het_job_offset": "HetJobOffset",
    "user_id": "UserID",
    "job_state": "State",
    "submit_time": "SubmitTime",
    "start_time": "StartTime",
    "restart_cnt": "RestartCnt",
    "nodes": "NodeList",
    "tres_alloc_str": "tres-alloc",
    "tres_per_node": "tres-per-node",
    "tres_per_socket": "tres-per-socket",
    "admin_comment": "admin_comment",
    "partition": "Partition",
    "qos": "QOS",
    "name": "Name",
}


class UnreadableJob(FractionError):
    """A job has shards, but its GPUs or its request cannot be read. It must not run."""

    def __init__(self, message: str, address: str) -> None:
        super().__init__(message)
        self.address = address


class OnNode(NamedTuple):
    """What slurmd told a job's prolog."""

    node: str
    #: SLURM_JOB_GPUS, which has the indices of the job's GPUs on this node. If the job has GPUs of several
    #: types, it may list only one type's.
    gpus: str


@dataclass(frozen=True)
class SlurmJob:
    #: The raw id, which differs for each array task and heterogeneous component.
    id: int
    #: `N`, `N_task` or `N+offset`. A bare array or heterogeneous id would mean all of its parts.
    address: str
    uid: int
    state: str
    submit_time: int
    start_time: int
    restart_count: int
    #: The options of a fraction. A job that has no request, or holds no shards, has the defaults.
    request: Request = field(default_factory=Request)
    #: The job's shards by node name and GPU index. After a look-up with `OnNode`, only that node is sure to
    #: have its indices.
    shards: Mapping[str, Mapping[int, int]] = field(default_factory=dict)
    #: The indices of the job's whole GPUs, by node name.
    whole_gpus: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    name: str = ""
    partition: str = ""
    qos: str = ""

    @property
    def holds_resources(self) -> bool:
        return self.state in HOLDING_STATES


def _text(value: Any) -> str:
    """Turn a value of any release's JSON into the text that squeue would print."""
    if isinstance(value, dict):
        value = value.get("number") if value.get("set") else None
    if isinstance(value, list):
        value = next((flag for flag in value if flag in _OVERRIDING_FLAGS), value[0] if value else None)
    return "" if value is None else str(int(value) if isinstance(value, bool) else value)


def _job(row: Mapping[str, str]) -> SlurmJob:
    address = row["job_id"]
    if row["array_task_id"].isdigit():
        address = f"{row['array_job_id']}_{row['array_task_id']}"
    elif row["het_job_id"] not in ("", "0"):
        address = f"{row['het_job_id']}+{row['het_job_offset']}"
    return SlurmJob(
        id=int(row["job_id"]),
        address=address,
        uid=int(row["user_id"]),
        state=row["job_state"],
        submit_time=int(row["submit_time"]),
        start_time=int(row["start_time"]) if row["start_time"].isdigit() else 0,
        restart_count=int(row["restart_cnt"]),
        name=row["name"],
        partition=row["partition"],
        qos=row["qos"],
    )


def _placed(job: SlurmJob, row: Mapping[str, str], details: Iterable[tuple[str, str]]) -> SlurmJob:
    """The job with the GPUs in `details`, which has each node's name and its line of GRES."""
    try:
        job = replace(job, **gres_detail.allocation(details)._asdict())
    except FractionError as error:
        raise UnreadableJob(str(error), job.address) from None
    return _with_request(job, row)


def _with_request(job: SlurmJob, row: Mapping[str, str]) -> SlurmJob:
    """Only a fraction's request is read, so that odd text in another job's fields cannot stop that job."""
    if not (job.shards and job.holds_resources):
        return job
    try:
        submitted = read_submitted(row["tres_per_socket"], row["admin_comment"])
    except FractionError as error:
        raise UnreadableJob(str(error), job.address) from None
    return replace(job, request=submitted.request) if submitted else job


def _placed_as_told(job: SlurmJob, row: Mapping[str, str], told: OnNode) -> SlurmJob | None:
    """The job with the GPUs that slurmd told its prolog of.

    Returns None unless the job's counts of GPUs or shards confirm that those are all that it has on the node.
    """
    nodes = list(expand(row["nodes"]))
    held = {i.name: i.count for i in gres.named(row["tres_alloc_str"], "gpu", "shard") if not i.type}
    asked = gres.named(row["tres_per_node"], "gpu", "shard")
    if told.node not in nodes or not re.fullmatch(r"\d+(,\d+)*", told.gpus):
        return None
    indices = tuple(map(int, told.gpus.split(",")))
    if len(nodes) == 1 and list(held) == ["gpu"]:
        [(name, count)] = held.items()
    elif len(asked) == 1 and held == {asked[0].name: asked[0].count * len(nodes)}:
        name, count = asked[0].name, asked[0].count
    else:
        return None
    if name == "gpu":
        whole = {node: indices if node == told.node else () for node in nodes}
        return replace(job, whole_gpus=whole) if count == len(indices) else None
    shards = {node: {indices[0]: count} if node == told.node else {} for node in nodes}
    return replace(job, shards=shards) if len(indices) == 1 else None


class Lookup:
    """Reads a job from `scontrol --json` where Slurm has that, and otherwise from squeue."""

    def __init__(self, client: SlurmClient) -> None:
        self._client = client
        #: scontrol has JSON from 23.02.3 on, if Slurm was built with json-c.
        self._has_json = True

    def job(self, job_id: int, told: OnNode | None = None) -> SlurmJob | None:
        """Look a job up by its raw id. Returns None if slurmctld does not know it."""
        try:
            with ignoring_unknown_job():
                found = self._from_json(job_id) if self._has_json else None
                return found or self._from_squeue(job_id, told)
        except (ValueError, KeyError, TypeError) as error:
            raise FractionError(f"cannot read Slurm's description of job {job_id}") from error
        return None

    def _from_json(self, job_id: int) -> SlurmJob | None:
        """Returns None if the caller should ask squeue instead.

        That is so if Slurm has no JSON, if the answer is huge, or if it lacks the job. scontrol also prints
        an empty list when slurmctld has not answered.
        """
        try:
            text = self._client.run("scontrol", "--local", "--json", "show", "job", str(job_id))
        except CommandError as error:
            if isinstance(error, CommandTimeout) or not _NO_JSON.search(error.output):
                raise
            self._has_json = False
            return None
        if len(text) > _LONGEST_JSON:
            return None
        # The id of an array or a heterogeneous job brings all of its tasks or components.
        for found in json.loads(text, strict=False).get("jobs", ()):
            if found["job_id"] == job_id:
                row = {key: _text(found.get(key)) for key in _FIELDS}
                if not row["array_job_id"].strip("0"):
                    row["array_task_id"] = ""
                return _placed(_job(row), row, zip(expand(row["nodes"]), found.get("gres_detail") or ()))
        return None

    def _from_squeue(self, job_id: int, told: OnNode | None) -> SlurmJob | None:
        if not (row := self._row(job_id)):
            return None
        job = _job(row)
        if not job.holds_resources:
            return job
        if placed := told and _placed_as_told(job, row, told):
            return _with_request(placed, row)
        # Only this call fetches slurmctld's table of nodes, which is large and needs a write lock.
        details = self._details(job)
        # A run that has ended meanwhile has no details, and must not pass for one without GPUs.
        if not (row := self._row(job_id)):
            return None
        later = _job(row)
        if not later.holds_resources:
            return later
        if later.restart_count != job.restart_count:
            return self._from_squeue(job_id, told)
        return _placed(later, row, details)

    def _row(self, job_id: int) -> dict[str, str] | None:
        options = ("--states=all", "--sort=i", f"--jobs={job_id}")
        for found in squeue(self._client, list(_FIELDS.values()), *options):
            if found["JobID"] == str(job_id):
                return {key: found[name] for key, name in _FIELDS.items()}
        return None

    def _details(self, job: SlurmJob) -> list[tuple[str, str]]:
        found = [details for _, details in gres_detail.listed(self._client, job.address)]
        if len(found) != 1:
            raise FractionError(f"scontrol shows {len(found)} jobs for {job.address}")
        return found[0]
