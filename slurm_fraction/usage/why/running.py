"""A job that holds its resources: its use against its limit, and what its neighbours cost it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.slurm.queue import QueuedJob
from slurm_fraction.text.terminal import count, gib
from slurm_fraction.usage.status.waiting import moment
from slurm_fraction.usage.why.answer import Answer, LiveUse

#: A job that takes less than this many times as long is not called slow.
_SLOW = 1.2
_NEAR_LIMIT = 0.9


def explain(job: QueuedJob, look: Callable[[], list[LiveUse]]) -> Answer:
    """`look` starts a step in the job, so it is called only where that can tell something."""

    def plainly(cause: str, why: str, advice: str | None = None) -> Answer:
        return Answer(job.address, job.state, cause, [why], advice)

    keeps = ", and keeps its GPU memory meanwhile" if job.uses_gpus else ""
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
        return of_use(job, look())
    except FractionError as error:
        return plainly("running", f"It runs on {job.node_list}. Its use is unknown, because {error}.")


def slowdown(use: LiveUse) -> float | None:
    """Jobs take turns, so the most that one can lose is the time in which its neighbours' kernels run."""
    own, others = use.sm_pct, use.neighbours_sm_pct
    if not own or others is None:
        return None
    # NVML's figures for several processes may add up to more than the whole.
    return round(max(100, own + others) / max(100 - others, own), 1)


def of_use(job: QueuedJob, uses: Sequence[LiveUse]) -> Answer:
    """A job on several GPUs is judged by the fullest and by the slowest."""
    fullest = max(uses, key=lambda use: (use.used_mib or 0) / use.limit_mib)
    slowest = max(uses, key=lambda use: (slowdown(use) or 0, use.sm_pct is not None))
    factor = slowdown(slowest)
    is_slow = factor is not None and factor >= _SLOW
    memory, compute = list(_memory(fullest, len(uses))), _compute(slowest, is_slow, len(uses))
    why = [compute, *memory] if is_slow else [*memory, compute]
    if (answered := len({use.node for use in uses})) < job.nodes:
        why.append(f"These figures are from {answered} of its {count(job.nodes, 'node')}.")
    advice = []
    if is_slow:
        advice.append(
            "If its speed matters, ask for a larger fraction next time, which leaves room for fewer "
            "neighbours, or for a whole GPU."
        )
    peak = max(use.peak_mib or 0 for use in uses)
    if peak > fullest.req_mib < fullest.limit_mib:
        advice.append(f"Next time, ask for more than its peak of {gib(peak)}, so that it is guaranteed.")
    elif peak >= _NEAR_LIMIT * fullest.limit_mib:
        advice.append("It has been close to its limit, so ask for more next time if its use may grow.")
    cause = "busy_neighbours" if is_slow else "running"
    return Answer(job.address, job.state, cause, why, " ".join(advice) or None, None, factor, list(uses))


def _memory(use: LiveUse, gpus: int) -> Iterator[str]:
    where = f"on {use.node}" + (f", the fullest of its {gpus} GPUs" if gpus > 1 else "")
    limit = format_mib(use.limit_mib)
    if use.used_mib is None:
        yield f"Its use of its {limit} of GPU memory on {use.node} is not measured."
        return
    peak = "" if use.peak_mib is None else f" Its peak is {gib(use.peak_mib)}."
    part = use.used_mib / use.limit_mib
    yield f"It uses {gib(use.used_mib)} of its limit of {limit} ({part:.0%}) {where}.{peak}"
    if use.used_mib > use.req_mib < use.limit_mib:
        yield f"Only {format_mib(use.req_mib)} is guaranteed, so it is evicted if a neighbour needs the rest."


def _compute(use: LiveUse, is_slow: bool, gpus: int) -> str:
    own, others = use.sm_pct, use.neighbours_sm_pct
    if use.mode == "sm":
        return "In mode:sm the driver does not tell jobs' work apart, so what neighbours cost it is unknown."
    if own is None:
        return "Its SM use is not measured, so what neighbours cost it is unknown."
    if not own:
        return "It ran next to no kernels in the last seconds, so it is not waiting for the GPU."
    if others is None:
        return f"Its kernels run {own}% of the time. Its node's agent is too old to tell of its neighbours."
    shares = f"its kernels run {own}% of the time, and theirs {others}%"
    if not is_slow:
        return f"Neighbours {'hardly' if others else 'do not'} slow it: {shares}."
    where = f" on {use.node}" if gpus > 1 else ""
    cost = f"It takes up to about {slowdown(use):g} times as long as alone."
    return f"Busy neighbours slow it{where}: {shares}. {cost}"
