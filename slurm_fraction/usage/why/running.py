"""A job that holds its resources: its use against its limit, and what its neighbours cost it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.core.sm_use import BUSY_PCT
from slurm_fraction.slurm.durations import seconds_in
from slurm_fraction.slurm.jobs.queue import QueuedJob
from slurm_fraction.text.terminal import count, duration, gib
from slurm_fraction.usage.report.figures.slowed import SLOWED, while_running
from slurm_fraction.usage.report.output.slowdown import WHOLE_GPU, YEAR, longer_time, time_limit
from slurm_fraction.usage.status.live import LiveUse, idle_warning
from slurm_fraction.usage.status.waiting import moment, retried_from
from slurm_fraction.usage.why.answer import Answer

_NEAR_LIMIT = 0.9
#: A longer time limit is usually a site's default, so a timeout is warned of only once half of it is spent.
_LONG_LIMIT = 7 * 86400
#: Slurm's answer may be this many seconds old, and that gap must not pass for a suspension.
_ANSWER_AGE = 3
_AGAINST_IDLENESS = (
    "Any work on the GPU starts its idle time again. If it is done, free the GPU with `scancel {id}`."
)


def explain(job: QueuedJob, look: Callable[[], list[LiveUse]]) -> Answer:
    """Explain a running job. `look` starts a step in the job, so it is called only where that can help."""
    answer = _of_state(job, look)
    if job.reason == "Prolog" and answer.cause == "running" and not answer.live:
        answer = replace(answer, cause="starting", why=[*answer.why, "Its prolog is still running."])
    if was_mib := retried_from(job):
        retry = f"This run is a retry: an earlier one ran out of GPU memory in {format_mib(was_mib)}."
        return replace(answer, why=[*answer.why, retry])
    return answer


def _of_state(job: QueuedJob, look: Callable[[], list[LiveUse]]) -> Answer:
    def plainly(cause: str, why: str, advice: str | None = None) -> Answer:
        return Answer(job.address, job.state, cause, [why], advice)

    keeps = ", and it keeps its GPU memory meanwhile" if job.uses_gpus else ""
    # Slurm marks a job that an admin has suspended with a priority of 0.
    if job.state == "SUSPENDED" and job.priority:
        why = f"Slurm has suspended it so that another job can run{keeps}."
        return plainly("preempted", why, "Wait: it goes on by itself when it has its node back.")
    if job.state == "SUSPENDED":
        advice = f"Ask your admin for `scontrol resume {job.address}`."
        return plainly("suspended", f"An admin has suspended it{keeps}.", advice)
    if job.state == "STOPPED":
        advice = f"`scancel --signal=CONT {job.address}` lets it go on."
        return plainly("suspended", f"It was stopped by a signal{keeps}.", advice)
    if job.state == "CONFIGURING":
        return plainly("starting", f"It has {job.node_list}, and waits for that to be ready.")
    if job.preempt_time:
        why = f"It is being preempted, and has until {moment(job.end_time or job.preempt_time)}."
        return plainly("preempted", why, "Save its work now.")
    if not job.shard_types:
        held = "whole GPUs, so it has no neighbours on them and no limit" if job.uses_gpus else "no GPU"
        return plainly("running", f"It runs on {job.node_list} with {held}.")
    try:
        now = time.time()
        return of_use(job, look(), now)
    except FractionError as error:
        return plainly("running", f"It runs on {job.node_list}. Its use is unknown, because {error}.")


def of_use(job: QueuedJob, uses: Sequence[LiveUse], now: float) -> Answer:
    """A job on several GPUs is judged by the fullest and by the slowest."""
    uses = [_without_suspension(use, job, now) for use in uses]
    fullest = max(uses, key=lambda use: -1 if use.used_mib is None else use.used_mib / use.limit_mib)
    slowest = max(uses, key=_pace)
    factor, so_far = slowest.slowdown, max(use.slowdown_so_far or 0 for use in uses)
    is_slow = (factor or 1) >= SLOWED
    memory, compute = list(_memory(fullest, uses)), [_compute(slowest, is_slow, len(uses))]
    advice = []
    refusals = max(use.refusals or 0 for use in uses)
    if refusals:
        memory.append(f"The driver has refused it GPU memory {count(refusals, 'time')} so far.")
    if so_far >= SLOWED:
        compute.append(
            f"Since its start, its work has taken up to about {so_far:.1f} times as long as alone."
        )
    if is_slow or so_far >= SLOWED:
        if times := _limit_and_time_left(job, now):
            limit, left = times
            room = (limit - left) / (so_far or factor or 1) + left / (factor or so_far)
            compute.append(
                f"At this speed, its time limit of {duration(limit)} may have room for the work of only "
                f"about {duration(room)} alone, so it may time out."
            )
            advice.append(_more_time(job, limit, max(factor or 1, so_far)))
        advice += _against_neighbours(slowest) if is_slow else []
    why = [*compute, *memory] if is_slow else [*memory, *compute]
    if (answered := len({use.node for use in uses})) < job.nodes:
        why.append(f"These figures are from {answered} of its {count(job.nodes, 'node')}.")
    peak = max(use.peak_mib or 0 for use in uses)
    if peak > fullest.req_mib < fullest.limit_mib:
        advice.append(f"Next time, ask for more than its peak of {gib(peak)}, so that it is guaranteed.")
    elif refusals:
        advice.append("If it cannot do its work without the memory that it was refused, ask for more.")
    elif peak >= _NEAR_LIMIT * fullest.limit_mib:
        advice.append("It has been close to its limit, so ask for more next time if its use may grow.")
    cause = "busy_neighbours" if is_slow else "running"
    if warning := idle_warning(uses[0].idle_s, uses[0].cancel_in_s, now):
        cause, why = "idle", [warning, *why]
        advice.insert(0, _AGAINST_IDLENESS.format(id=job.address))
    return Answer(job.address, job.state, cause, why, " ".join(advice) or None, None, factor, list(uses))


def _without_suspension(use: LiveUse, job: QueuedJob, now: float) -> LiveUse:
    so_far, held = use.slowdown_so_far, now - (job.start_time or now)
    ran = seconds_in(job.time_used)  # squeue shows INVALID if the clocks disagree.
    if so_far and ran is not None and held - ran > _ANSWER_AGE:
        so_far = while_running(so_far, held, ran)
    return replace(use, slowdown_so_far=so_far and round(so_far, 2))


def _pace(use: LiveUse) -> tuple[bool, bool, float]:
    """Rank a job's GPUs: first a slow one, and then one of which nothing is known, since it may be slow."""
    return (use.slowdown or 1) >= SLOWED, use.slowdown is None, use.slowdown or 1


def _limit_and_time_left(job: QueuedJob, now: float) -> tuple[int, float] | None:
    limit = seconds_in(job.time_limit)
    if limit is None or not job.end_time or limit >= YEAR:
        return None
    left = min(max(job.end_time - now, 0), limit)
    return None if limit > _LONG_LIMIT and left > limit / 2 else (limit, left)


def _more_time(job: QueuedJob, limit: int, factor: float) -> str:
    update = f"scontrol update JobId={job.address} TimeLimit={time_limit(limit * factor)}"
    return (
        f"If it needs more, ask your admin for `{update}`. Next time, ask for {longer_time(limit, factor)}."
    )


def _against_neighbours(use: LiveUse) -> Iterator[str]:
    if use.higher_weight:
        yield f"With gpu_weight:{use.higher_weight} in --gres, it would get longer turns on the GPU."
    if (use.sm_pct or 0) * (use.slowdown or 1) >= BUSY_PCT:
        yield WHOLE_GPU


def _memory(use: LiveUse, uses: Sequence[LiveUse]) -> Iterator[str]:
    """Sentences on the job's memory. `use` is the fullest of its GPUs that are measured."""
    unseen = sum(each.used_mib is None for each in uses)
    is_fullest = len(uses) > 1 and not unseen
    where = f"on {use.node}" + (f", the fullest of its {len(uses)} GPUs" if is_fullest else "")
    limit = format_mib(use.limit_mib)
    if use.used_mib is None:
        yield f"Its use of its {limit} of GPU memory on {use.node} is not measured."
        return
    peaks = [each.peak_mib for each in uses if each.peak_mib is not None]
    peak = f" Its peak is {gib(max(peaks))}." if peaks else ""
    part = use.used_mib / use.limit_mib
    yield f"It uses {gib(use.used_mib)} of its limit of {limit} ({part:.0%}) {where}.{peak}"
    if unseen:
        yield f"Its use of {unseen} of its {len(uses)} GPUs is not measured, and may be higher."
    if use.used_mib > use.req_mib < use.limit_mib:
        yield f"Only {format_mib(use.req_mib)} is guaranteed, so it is evicted if a neighbour needs the rest."


def _compute(use: LiveUse, is_slow: bool, gpus: int) -> str:
    own, others = use.sm_pct, use.neighbours_sm_pct
    if own is None and use.slowdown == 1:
        return "No neighbour has competed with it for the GPU in the last seconds."
    if use.mode == "sm":
        return "In mode:sm the driver does not tell jobs' work apart, so what neighbours cost it is unknown."
    if own is None:
        return "Its SM use is not measured, so what neighbours cost it is unknown."
    if not own:
        return "It ran next to no kernels in the last seconds, so it is not waiting for the GPU."
    if others is None or use.slowdown is None:
        return f"Its kernels run {own}% of the time. Its node's agent is too old to tell of its slowdown."
    shares = f"its kernels run {own}% of the time, and other jobs' {others}%"
    if not is_slow:
        return f"Neighbours {'hardly' if others or use.slowdown > 1 else 'do not'} slow it: {shares}."
    where = f" on {use.node}" if gpus > 1 else ""
    cost = f"Its work takes up to about {use.slowdown:.1f} times as long as alone."
    return f"Busy neighbours slow it{where}: {shares}. {cost}"
