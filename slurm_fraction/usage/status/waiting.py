"""Why a job waits, in words. Slurm's `Resources` says neither which resource nor by how much."""

from __future__ import annotations

import math
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from slurm_fraction.core import hostlist
from slurm_fraction.core.request import SubmittedFraction
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.planner.hold import is_held
from slurm_fraction.slurm.durations import seconds_in
from slurm_fraction.slurm.jobs.queue import QueuedJob
from slurm_fraction.slurm.nodes.partitions import Reservation
from slurm_fraction.slurm.notes import notes_in
from slurm_fraction.usage.status import reasons
from slurm_fraction.usage.status.gpus import GpuStatus
from slurm_fraction.usage.status.quota import Quotas
from slurm_fraction.usage.status.reasons import Explanation

# Behind a job with no time limit, Slurm expects a start in a year.
_NEVER = 180 * 86400
_RESERVED = ("reserved", "maint")
_CLOSED_BY: dict[str | None, str] = {
    **dict.fromkeys(_RESERVED, "reservation"),
    "no spare CPU or memory": "other_resources",
}
_REQUEUE_DELAY = "Slurm keeps a requeued job waiting, by default for two minutes"
#: For other causes, Slurm's estimate of a start is left over from earlier, or assumes what nobody knows.
_MAY_BE_ESTIMATED = ("no_room", "other_resources", "priority", "scheduler", "reservation", "planner")
#: The explanation of the dependency that job_submit adds to make a fraction give way to a larger job.
_GIVES_WAY = (
    "It was submitted with a time limit too long for backfill, so it waits until job {after} has started, "
    "which came first and needs more of a GPU. If that job is held, or you have shortened the limit, "
    "`scontrol update JobId={id} Dependency=` clears this job's dependencies."
)

Reservations = Callable[[], Sequence[Reservation]]


@dataclass(frozen=True)
class Wait:
    job_id: str
    user: str
    name: str
    req_mib: int | None
    mode: str | None
    #: The reason that Slurm gives.
    reason: str
    why: str
    #: Slurm's estimate, in Unix seconds.
    expected_start: int | None
    #: One word for `why`. docs/reference/json.md lists them.
    cause: str
    #: What to do about this very reason, if there is more to say than its cause does.
    advice: str | None = None
    #: Whether someone must act, since waiting alone will not start the job.
    needs_action: bool = False


def explain(
    jobs: Iterable[QueuedJob],
    gpus: Sequence[GpuStatus] | None,
    now: float,
    quotas: Quotas | None = None,
    reservations: Reservations = tuple,
) -> list[Wait]:
    """Explain why each job waits. `gpus` is None where `PrivateData` hides the nodes."""
    # Long queues hold few kinds of job, and each kind costs a look at every GPU.
    room = None if gpus is None else cache(partial(_room, gpus, cache(reservations), now))
    return [_explain(job, room, now, quotas) for job in jobs]


def _find(
    job: QueuedJob,
    asked: SubmittedFraction | None,
    room: Callable[[QueuedJob, SubmittedFraction, bool], Explanation] | None,
    now: float,
    quotas: Quotas | None,
) -> Explanation:
    planned = asked is not None and is_held(job.eligible_time or 0, now)
    after = asked.gives_way_to if asked else None
    if job.reason == "Dependency" and after and re.search(rf"\bafter:{after}(_|\b)", job.dependency):
        return Explanation("dependency", _GIVES_WAY.format(id=reasons.address(job), after=after))
    if job.reason == "BeginTime" and not planned:
        begin = moment(job.eligible_time or now)
        if retried_from(job):
            return Explanation("begin_time", f"{_REQUEUE_DELAY}, here until {begin}.")
        return Explanation("begin_time", f"It may not begin before {begin}.")
    if asked and quotas and (quota := quotas.explain(job, asked)):
        return reasons.in_one_partition(quota, job)
    if obstacle := reasons.obstacle(job):
        return obstacle
    coarse = reasons.lack_of_room(job)
    if not coarse and job.reason != "BeginTime":
        return reasons.unknown(job)
    if asked and room:
        kind = replace(job, id=0, address="", name="", comment="", start_time=None, eligible_time=None)
        found = room(replace(kind, priority=0, submit_time=None, end_time=None), asked, planned)
        # If a GPU has room, a reason other than `Resources` says best what else the job lacks.
        is_vague = found.cause == "other_resources" and job.reason != "Resources"
        return coarse if coarse and is_vague and coarse.cause not in ("priority", "scheduler") else found
    return coarse if coarse and not planned else Explanation("planner", "It waits for the planner.")


def _explain(
    job: QueuedJob,
    room: Callable[[QueuedJob, SubmittedFraction, bool], Explanation] | None,
    now: float,
    quotas: Quotas | None,
) -> Wait:
    asked = job.submitted if job.shard_types else None
    reason, others = reasons.split(job)
    cause, why, advice, needs_action = _find(replace(job, reason=reason), asked, room, now, quotas)
    if others:
        why += f" That is not so for all these tasks: Slurm also gives {others}, so ask about a single one."
    if asked and (was := retried_from(job)):
        sizes = f"{format_mib(was)}, so it is retried with {format_mib(asked.req_mib)}"
        why = f"An earlier run ran out of GPU memory in {sizes}. {why}"
    if note := refusal_in(job):
        why += f' Its comment says "{note}".'
    is_estimated = cause in _MAY_BE_ESTIMATED and not (needs_action or others or reason == "BeginTime")
    start = job.start_time if is_estimated and now < (job.start_time or 0) < now + _NEVER else None
    size, mode = (asked.req_mib, asked.request.mode.value) if asked else (None, None)
    return Wait(
        job.address, job.user, job.name, size, mode, job.reason, why, start, cause, advice, needs_action
    )


def retried_from(job: QueuedJob) -> int | None:
    """The size in MiB that the job has outgrown, if it has been retried."""
    return job.submitted.request.was_mib if job.submitted and job.restarts and job.shard_types else None


def refusal_in(job: QueuedJob) -> str | None:
    """The note that a node left when it requeued the job.

    The job's owner can write there, so only quote it.
    """
    notes = notes_in(job.comment) if job.restarts else ()
    return next((note for note in notes if note.startswith("not started on ")), None)


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def _reserved(
    roomy: Sequence[GpuStatus], reservations: Reservations, now: float, job: QueuedJob, needed: int
) -> str | None:
    """The words for a reservation that keeps the job off the GPUs that have room for it."""
    if job.reservation or len(roomy) < needed:
        return None
    limit = seconds_in(job.time_limit)
    end = math.inf if limit is None else now + limit
    during = [each for each in reservations() if each.start < end and each.end > now and not each.partial]
    taken = {gpu.place: each for gpu in roomy for each in during if gpu.node in each.nodes}
    if len(roomy) - len(taken) >= needed:
        return None
    place, first = max(taken.items(), key=lambda item: item[1].start)
    if first.start > now:
        when = f"from {moment(first.start)}, before this job's time limit would be over"
    else:
        when = f"until {moment(first.end)}" if first.end < now + _NEVER else "for now"
    return f"{place} has room, but reservation {first.name} has its node {when}."


def _room(
    gpus: Sequence[GpuStatus],
    reservations: Reservations,
    now: float,
    job: QueuedJob,
    asked: SubmittedFraction,
    planned: bool,
) -> Explanation:
    named = set(hostlist.expand(job.required_nodes)) if job.required_nodes else set()
    model, mode = asked.model, asked.request.mode.value
    large_enough = [
        gpu
        for gpu in gpus
        if set(job.partitions) & set(gpu.partitions)
        and (None in job.shard_types or gpu.type in job.shard_types or planned)
        and (model is None or model == gpu.model)
        and (gpu.node in named or not named or asked.gpus > len(named))
        and gpu.total_mib >= asked.req_mib
    ]
    suitable = [gpu for gpu in large_enough if gpu.serves(mode) or gpu.mode is None]
    where = f"one {mode} GPU" if asked.gpus == 1 else f"each of {asked.gpus} {mode} GPUs"
    needs = f"It needs {format_mib(asked.req_mib)} on {where}"
    if not large_enough:
        advice = "Cancel it and submit it again with less or for other nodes, or ask your admin."
        return Explanation("no_room", f"{needs}, and no GPU that it may use is that large.", advice, True)
    if not suitable:
        return Explanation(
            "no_room", f"{needs}, and no GPU of that size that it may use is in that mode now."
        )
    roomy = [gpu for gpu in suitable if gpu.free_mib >= asked.req_mib and gpu.closed in (None, *_RESERVED)]
    if reserved := _reserved(roomy, reservations, now, job, asked.gpus):
        return Explanation("reservation", reserved)
    usable = [gpu for gpu in suitable if not gpu.closed]
    fitting = [gpu for gpu in usable if gpu.free_mib >= asked.req_mib]
    if len(fitting) >= asked.gpus:
        per_node = asked.gpus // max(job.nodes, 1)
        on_node = Counter(gpu.node for gpu in fitting)
        fitting = [gpu for gpu in fitting if on_node[gpu.node] >= per_node]
        if per_node > 1 and len({gpu.node for gpu in fitting}) < job.nodes:
            return Explanation(
                "no_room", f"{needs}, and too few nodes have room on {per_node} of their GPUs."
            )
        if planned:
            return Explanation(
                "planner", f"{fitting[0].place} has room, and it waits for the planner to place it."
            )
        if job.reason == "Priority":
            return Explanation(
                "priority", f"{fitting[0].place} has room, but jobs of higher priority go first."
            )
        if job.reason in ("None", ""):
            return Explanation(
                "scheduler", f"{fitting[0].place} has room, and the scheduler has yet to get to it."
            )
        return Explanation(
            "other_resources",
            f"{fitting[0].place} has room, so it waits for something else: CPUs, memory or particular nodes.",
        )
    if fitting:
        return Explanation(
            "no_room",
            f"{needs}, and only {len(fitting)} of them {'has' if len(fitting) == 1 else 'have'} room.",
        )
    shut = next((gpu for gpu in suitable if gpu.closed and gpu.free_mib >= asked.req_mib), None)
    if shut and shut.unfit:
        return Explanation("unavailable", f"{needs}. {shut.place} has room, but is unfit.")
    if shut:
        cause = _CLOSED_BY.get(shut.closed, "unavailable")
        return Explanation(
            cause, f"{needs}. {shut.place} has room, but its node takes no job ({shut.closed})."
        )
    if not usable:
        return Explanation("no_room", f"{needs}, and no node that has one takes jobs now.")
    if not all(gpu.exact for gpu in usable):
        return Explanation("no_room", f"{needs}, and none is known to have that much free.")
    best, free = max(usable, key=lambda gpu: gpu.free_mib), sum(gpu.free_mib for gpu in usable)
    if all(gpu.whole for gpu in usable):
        advice = "Wait: a smaller size would not start sooner."
        return Explanation("no_room", f"{needs}, and whole-GPU jobs hold them all.", advice)
    if not free:
        return Explanation("no_room", f"{needs}, and all are full.")
    why = f"{needs}; the most that is free is {format_mib(best.free_mib)}, on {best.place}."
    if free >= asked.req_mib:
        why += f" The {format_mib(free)} free in all is spread over GPUs."
    return Explanation("no_room", why)
