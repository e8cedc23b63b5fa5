"""Why a job waits, in words. Slurm's `Resources` says neither which resource nor by how much."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from slurm_fraction.core import hostlist
from slurm_fraction.core.record import Record
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.planner.hold import is_held
from slurm_fraction.slurm import unfit_gpus
from slurm_fraction.slurm.queue import QueuedJob
from slurm_fraction.usage.status.gpus import Gpu, request_of
from slurm_fraction.usage.status.quota import Quotas

# Behind a job with no time limit, Slurm expects a start in a year.
_NEVER = 180 * 86400
_FOR_ROOM = re.compile(r"Resources|Priority|None|ReqNodeNotAvail|Nodes.required.for.job|$")
_PLAIN = {
    "JobHeldUser": "It is held; `scontrol release {id}` lets it go.",
    "JobHeldAdmin": "An admin holds it.",
    "Dependency": "It depends on {dependency}.",
    "DependencyNeverSatisfied": "Its dependency {dependency} can never be met; cancel it.",
    "JobArrayTaskLimit": "Its array already runs as many tasks as it may.",
    "PartitionDown": "Its partition is down.",
    "PartitionInactive": "Its partition is inactive.",
    "PartitionTimeLimit": "Its time limit is longer than its partition allows.",
    "Reservation": "Its reservation has not begun, or is full.",
    "Licenses": "It waits for a licence.",
}


@dataclass(frozen=True)
class Wait:
    job_id: str
    user: str
    name: str
    req_mib: int | None
    mode: str | None
    #: Slurm's own word.
    reason: str
    why: str
    #: Slurm's estimate, in Unix seconds.
    expected_start: int | None


def explain(
    jobs: Iterable[QueuedJob], gpus: Sequence[Gpu] | None, now: float, quotas: Quotas | None = None
) -> list[Wait]:
    """`gpus` is None where `PrivateData` hides the nodes."""
    # Long queues hold few kinds of job, and each kind costs a look at every GPU.
    room = None if gpus is None else cache(partial(_room, gpus))
    return [_explain(job, room, now, quotas) for job in jobs]


def _explain(
    job: QueuedJob, room: Callable[[QueuedJob, Record, bool], str] | None, now: float, quotas: Quotas | None
) -> Wait:
    request = request_of(job) if job.shard_types else None
    planned = request is not None and is_held(job.eligible_time or 0, now)
    reason = job.reason
    if reason in _PLAIN:
        why = _PLAIN[reason].format(id=re.sub(r"%\d+", "", job.address), dependency=job.dependency)
    elif reason == "BeginTime" and not planned:
        why = f"It may not begin before {moment(job.eligible_time or now)}."
    elif request and quotas and (quota := quotas.explain(job, request.req_mib)):
        why = quota
    elif re.match("QOS|Assoc|Max", reason):
        whose = "its association" if reason.startswith("Assoc") else f"QOS {job.qos}"
        limit = "A limit on GPU memory (gres/shard)" if request and "GRES" in reason else "A limit"
        why = f"{limit} of {whose} holds it back: {reason}."
    elif request and room and (reason == "BeginTime" or _FOR_ROOM.match(reason)):
        kind = replace(job, id=0, address="", name="", comment="", start_time=None, eligible_time=None)
        kind = replace(kind, priority=0, submit_time=None, end_time=None)
        why = room(kind, request, planned)
    else:
        why = "It waits for the planner." if planned else f"Slurm's reason is {reason or 'None'}."
    why += "".join(f" It was {note}." for note in unfit_gpus.notes_in(job.comment)[:1])
    start = job.start_time if reason != "BeginTime" and now < (job.start_time or 0) < now + _NEVER else None
    size, mode = (request.req_mib, request.mode) if request else (None, None)
    return Wait(job.address, job.user, job.name, size, mode, reason, why, start)


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def _room(gpus: Sequence[Gpu], job: QueuedJob, request: Record, planned: bool) -> str:
    named = set(hostlist.expand(job.required_nodes)) if job.required_nodes else set()
    model = request.text("model")
    suitable = [
        gpu
        for gpu in gpus
        if set(job.partitions) & set(gpu.partitions)
        and (gpu.serves(request.mode) or gpu.mode is None)
        and (None in job.shard_types or gpu.type in job.shard_types or planned)
        and (model is None or model == gpu.model)
        and (gpu.node in named or not named or request.gpus > len(named))
        and gpu.total_mib >= request.req_mib
    ]
    where = f"one {request.mode} GPU" if request.gpus == 1 else f"each of {request.gpus} {request.mode} GPUs"
    needs = f"It needs {format_mib(request.req_mib)} on {where}"
    if not suitable:
        return f"{needs}, and no GPU that it may use is that large."
    usable = [gpu for gpu in suitable if not gpu.closed]
    fitting = [gpu for gpu in usable if gpu.free_mib >= request.req_mib]
    if len(fitting) >= request.gpus:
        if planned:
            return f"{fitting[0].place} has room, and it waits for the planner to place it."
        if job.reason == "Priority":
            return f"{fitting[0].place} has room, but jobs of higher priority go first."
        if job.reason in ("None", ""):
            return f"{fitting[0].place} has room, and the scheduler has yet to get to it."
        return (
            f"{fitting[0].place} has room, so it waits for something else: CPUs, memory or particular nodes."
        )
    if fitting:
        return f"{needs}, and only {len(fitting)} of them {'has' if len(fitting) == 1 else 'have'} room."
    shut = next((gpu for gpu in suitable if gpu.closed and gpu.free_mib >= request.req_mib), None)
    if shut and shut.unfit:
        return f"{needs}. {shut.place} has room, but is unfit."
    if shut:
        return f"{needs}. {shut.place} has room, but its node takes no job ({shut.closed})."
    if not usable:
        return f"{needs}, and no node that has one takes jobs now."
    if not all(gpu.exact for gpu in usable):
        return f"{needs}, and none is known to have that much free."
    best, free = max(usable, key=lambda gpu: gpu.free_mib), sum(gpu.free_mib for gpu in usable)
    if not free:
        return f"{needs}, and all are full."
    why = f"{needs}; the most that is free is {format_mib(best.free_mib)}, on {best.place}."
    return why + (
        f" The {format_mib(free)} free in all is spread over GPUs." if free >= request.req_mib else ""
    )
