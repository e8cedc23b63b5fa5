"""What a fractional job asked for, and the reader of the form in which job_submit.lua stores that."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum

from slurm_fraction.core.errors import FractionError

#: job_submit.lua adds the request to the job's TresPerSocket as a last entry, with the count 0.
_IN_TRES_PER_SOCKET = re.compile(r"(?:^|,)sf1/(mode/\w+;gpus/\d+;req_mib/\d+;limit_mib/\d+(?:;[^\s,]*)?):0$")
#: Earlier versions put it into AdminComment, where a job that was submitted before an upgrade still has it.
_IN_ADMIN_COMMENT = re.compile(r"(?<!\S)sf1:(\S*)")
_NUMBER = re.compile(r"[0-9]{1,18}")


class Mode(str, Enum):
    """How a fraction shares its GPU's compute."""

    TIMESLICE = "timeslice"
    SM = "sm"


class Level(str, Enum):
    """How a fraction's memory limit is enforced."""

    HARD = "hard"
    WATCHED = "watched"
    #: A whole-GPU job, which is only observed.
    NONE = "none"


@dataclass(frozen=True)
class Request:
    """The options of a fraction. Its size is not among them: that comes from the allocated shards."""

    mode: Mode = Mode.TIMESLICE
    burst_mib: int | None = None
    sm_max_pct: int | None = None
    weight: int | None = None
    #: The hours for which the job may leave its GPU idle, beyond what the site allows every job.
    idle_hours: int | None = None
    #: How many more times the job may run again at twice the size, and the size that it must not grow beyond.
    retries: int = 0
    most_mib: int = 0
    #: The size at which an earlier run was refused memory, if this run is a retry.
    was_mib: int | None = None
    #: The size of the job's first run. It is set from the second retry on.
    first_mib: int | None = None
    #: The key of the job's history for gpu_mem:auto. None if the job's name is too common to have one.
    history_key: int | None = None


@dataclass(frozen=True)
class SubmittedFraction:
    """All that job_submit.lua stored about a fraction. Sizes are per GPU.

    The agent uses only `request`. The rest serves to plan and explain a job that has no allocation yet.
    """

    req_mib: int
    request: Request = Request()
    #: The number of GPUs on all of the job's nodes together.
    gpus: int = 1
    #: This is stored only where the planner runs.
    gpus_per_node: int = 1
    #: The GPU model that the user named, where the job's GRES type does not show it.
    model: str | None = None
    #: The id of the larger job that this one has been made to wait for.
    gives_way_to: int | None = None

    @property
    def limit_mib(self) -> int:
        return self.request.burst_mib or self.req_mib


def read_submitted(tres_per_socket: str, admin_comment: str) -> SubmittedFraction | None:
    """Read the request from these two fields of a queued or running job.

    Returns None if the job has no request, and raises `FractionError` if the request is damaged.
    """
    if match := _IN_TRES_PER_SOCKET.search(tres_per_socket):
        separator = "/"
    elif match := _IN_ADMIN_COMMENT.search(admin_comment):
        separator = "="
    else:
        return None
    values = dict(item.partition(separator)[::2] for item in match[1].split(";"))
    try:
        return _submitted(values)
    except ValueError as error:
        raise FractionError(f"the request {match[1][:200]!r} is damaged: {str(error)[:200]}") from None


def _submitted(values: dict[str, str]) -> SubmittedFraction:
    def number(key: str) -> int | None:
        return int(values[key]) if _NUMBER.fullmatch(values.get(key, "")) else None

    def required(key: str) -> int:
        if not (value := number(key)):
            raise ValueError(f"{key} is not a positive number")
        return value

    def option(key: str) -> int | None:
        """An option that limits the job is not dropped in silence if it is damaged."""
        return required(key) if key in values else None

    req_mib, limit_mib = required("req_mib"), required("limit_mib")
    request = Request(
        mode=Mode(values.get("mode")),
        burst_mib=limit_mib if limit_mib > req_mib else None,
        sm_max_pct=option("sm_max"),
        weight=option("weight"),
        idle_hours=option("idle_h"),
        retries=number("retry") or 0,
        most_mib=number("most_mib") or 0,
        was_mib=number("was_mib"),
        first_mib=number("first_mib"),
        history_key=number("key"),
    )
    return SubmittedFraction(
        req_mib,
        request,
        gpus=required("gpus"),
        gpus_per_node=number("per_node") or 1,
        model=values.get("model"),
        gives_way_to=number("after"),
    )
