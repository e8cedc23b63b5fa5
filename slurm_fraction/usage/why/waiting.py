"""A job in the queue: what `status` finds, what put it back there, and what to do."""

from __future__ import annotations

from slurm_fraction.slurm.db.past_runs import PastRun
from slurm_fraction.slurm.jobs.queue import QueuedJob
from slurm_fraction.usage.status import reasons
from slurm_fraction.usage.status.waiting import Wait, moment, refusal_in, retried_from
from slurm_fraction.usage.why.answer import Answer
from slurm_fraction.usage.why.ended import AGAINST_PREEMPTION

#: Every requeued job waits for one of these causes for a while, so the cause of the requeue says more.
_PASSING = (
    "begin_time",
    "scheduler",
    "planner",
    "priority",
    "no_room",
    "other_resources",
    "unavailable",
    "other",
)
_ADVICE = {
    "priority": "Wait; a shorter time limit may let it start in a gap. `sprio -j {id}` shows its priority.",
    "scheduler": "Wait a moment.",
    "planner": "Wait; `slurm-fraction status` says whether the planner is alive.",
    "other_resources": "Wait, or ask for fewer CPUs, less memory or any node.",
    "unavailable": "Wait, or ask your admin; `sinfo -R` says why nodes are closed.",
    "begin_time": "Wait, or start it sooner with `scontrol update JobId={id} StartTime=now`.",
    "reservation": "Wait; `scontrol show reservation` gives the times. A job that would end before a "
    "reservation begins can start: `scontrol update JobId={id} TimeLimit=MINUTES`.",
    "refused": "Wait: it is tried again by itself. If it is refused again, tell your admin.",
    "preempted": f"Wait: it runs again from its start. {AGAINST_PREEMPTION}",
}


def explain(job: QueuedJob, wait: Wait, last: PastRun | None, memory_name: str, *, last_ran: bool) -> Answer:
    """Explain a waiting job. `last` is its run before, and `last_ran` says that no node refused that run."""
    cause, why, setback = wait.cause, [wait.why], None
    if job.restarts and (job.preempt_time or (last and last.state == "PREEMPTED")):
        when = job.preempt_time or (last and last.end)
        setback = (
            "preempted",
            f"It was preempted{f' at {moment(when)}' if when else ''}, and is back in the queue.",
        )
    elif refusal_in(job) and not last_ran:
        setback = "refused", "A node refused it, and sent it back to the queue."
        if job.restarts > 1:
            why.append(f"It has been requeued {job.restarts} times.")
    elif job.restarts and last and last.state == "NODE_FAIL":
        why.append("It was requeued after a node had failed.")
    elif job.restarts and not retried_from(job) and "requeued" not in job.reason:
        why.append("It was requeued.")
    if setback and cause in _PASSING and not wait.needs_action:
        cause, why = setback[0], [setback[1], *why]
    elif setback:
        why.append(setback[1])
    if wait.expected_start:
        why.append(f"Slurm expects it to start by {moment(wait.expected_start)}.")
    return Answer(job.address, job.state, cause, why, _advice(job, wait, cause, memory_name))


def _advice(job: QueuedJob, wait: Wait, cause: str, memory_name: str) -> str | None:
    """Returns None if the explanation already has the remedy in it, or if there is none."""
    if wait.advice and cause == wait.cause:
        return wait.advice
    address = reasons.address(job)
    if cause == "no_room" and wait.req_mib:
        resize = f"scontrol update JobId={address} Gres={memory_name}:SIZE"
        return f"Wait, or shrink it in its place with `{resize}`. `slurm-fraction status` shows the room."
    if cause == "no_room":
        return "Wait, or ask for less." + (" A fraction of a GPU may start sooner." if job.uses_gpus else "")
    if cause == "begin_time" and job.restarts:
        return "Wait: Slurm keeps a requeued job back for a while."
    return _ADVICE[cause].format(id=address) if cause in _ADVICE else None
