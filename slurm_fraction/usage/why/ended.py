"""A job that has ended: what ended or hurt it, from Slurm's state and its record."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from slurm_fraction.core.outcome import failed_near_limit, survived_refusal
from slurm_fraction.core.record import Record
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.core.sm_use import BUSY_PCT
from slurm_fraction.slurm.db.past_runs import PastRun
from slurm_fraction.text.terminal import count, duration, gib
from slurm_fraction.usage.report.figures import slowed
from slurm_fraction.usage.report.figures.usage import NO_GPU, WHOLE, RunUsage
from slurm_fraction.usage.report.output import refusals, slowdown, unknown_peak
from slurm_fraction.usage.why.answer import Answer

AGAINST_PREEMPTION = (
    "Checkpoints limit the loss, and your site may have a QOS or partition that is not preempted."
)
#: Within these many seconds a node has cancelled a job that it refused, or the job's srun has failed in the
#: TaskProlog.
REFUSED_WITHIN, _FAILED_WITHIN = 60, 5


class _Finding(NamedTuple):
    cause: str
    why: str
    advice: str | None = None


_BY_STATE = {
    "COMPLETED": _Finding("completed", "It completed."),
    "PREEMPTED": _Finding(
        "preempted", "It was preempted by another job.", f"Submit it again. {AGAINST_PREEMPTION}"
    ),
    "DEADLINE": _Finding("time_limit", "It could not end by its deadline.", "Give it a later --deadline."),
    "OUT_OF_MEMORY": _Finding(
        "host_memory", "It ran out of the host's memory, not the GPU's.", "Ask for more with --mem."
    ),
    "COMPLETING": _Finding("other", "It has ended, and its nodes are still cleaning up.", "Ask again later."),
    "STAGE_OUT": _Finding("other", "It has ended, and its burst buffer is being copied out."),
    "REVOKED": _Finding("other", "Another cluster of the federation has taken it."),
    "REQUEUED": _Finding("other", "It was sent back to the queue."),
    "NODE_FAIL": _Finding("node_failed", "One of its nodes failed.", "Submit it again."),
    "BOOT_FAIL": _Finding("node_failed", "One of its nodes did not start.", "Submit it again."),
}
#: The ends for which the state alone would mislead, by the state and the start of Slurm's reason.
_BY_REASON = {
    ("TIMEOUT", "InactiveLimit"): _Finding(
        "time_limit",
        "Slurm ended it because its srun or salloc had stopped answering, not for its own time limit.",
        "Keep that command running, or use sbatch.",
    ),
    ("TIMEOUT", "Reservation .* has ended"): _Finding(
        "time_limit", "Its reservation ended.", "Submit it again, in a longer reservation or without one."
    ),
    ("TIMEOUT", "Job is at or exceeds"): _Finding(
        "time_limit",
        "It reached a limit of its QOS or association on the time used, not its own time limit.",
        "`scontrol show job` names that limit. Ask your admin for more.",
    ),
    ("CANCELLED", "DependencyNeverSatisfied"): _Finding(
        "cancelled", "It was cancelled before it started, and its dependency could never have been met."
    ),
    ("FAILED", "BadConstraints"): _Finding(
        "failed", "No nodes could give it what it asked for.", "Submit it again with another request."
    ),
    ("FAILED", "SystemFailure|Unable to load job"): _Finding(
        "failed", "Slurm itself failed to start it.", "Submit it again, and tell your admin."
    ),
}
#: States that tell how a job ended, but not why.
_VAGUE = ("COMPLETED", "FAILED", "CANCELLED", "REQUEUED")
#: The causes for which the agent cancels a job. For these, `why` does not add that an admin cancelled it.
_BY_THE_AGENT = ("over_limit", "evicted", "idle", "refused")


def explain_requeued(run: PastRun, before: RunUsage | None) -> Answer:
    """A job that ended while it waited to run again. `before` is its last run, if that has a record."""
    state = _of_state(run, " while it waited to run again")
    why, advice = [state.why], [state.advice]
    if before and (retry_mib := before.record.number("retry_mib")):
        why.append(
            f"Its last run ran out of GPU memory in {format_mib(before.record.limit_mib)}, "
            f"and it was requeued at {format_mib(retry_mib)}."
        )
    else:
        why.append("It had started before, and was requeued.")
    if run.state == "DEADLINE":
        why.append("A requeued job waits, and must again have room for its whole time limit.")
    gres = before.next_gres if before and before.next_mib else None
    if before:
        why.append(_use(before))
    if gres:
        advice.append(f"Next time, ask for --gres={gres}.")
    return Answer(run.address, run.state, state.cause, why, " ".join(filter(None, advice)) or None, gres)


def explain(run: PastRun, usage: RunUsage | None, reason: str = "") -> Answer:
    """`usage` is that of the last run, if it has a finished record. `reason` is slurmctld's."""
    told = _of_reason(run.state, reason)
    of_gpu = list(_of_record(usage.record, run.state) if usage else () if told else _without_record(run))
    state = told or (_of_timeout(run, usage) if run.state == "TIMEOUT" else _of_state(run))
    findings = [*of_gpu, state] if run.state in _VAGUE else [state, *of_gpu]
    first = findings[0]
    why = [each.why for each in findings if each.cause != "cancelled" or first.cause not in _BY_THE_AGENT]
    advice, gres = [first.advice], usage and usage.next_gres
    against_slowdown = against_refusal = None
    if usage:
        why += refusals.story(usage)
        against_refusal = refusals.remedy(usage)
        if run.state != "TIMEOUT" and slowed.was_slowed(usage.record):
            why.append(slowdown.in_words(usage.record))
            against_slowdown = None if usage.needs_whole_gpus else slowdown.remedy(usage.record)
        why.append(_use(usage))
        if usage.record.peak_mib is None and usage.record.end == "ok" and not (gres or of_gpu):
            why.append(unknown_peak.why_no_advice(usage))
    elif run.has_shards and run.start and not of_gpu:
        why.append("It has no record, so its use of the GPU is unknown. One may still arrive from its node.")
    if gres == NO_GPU:
        advice.append("It never touched the GPU, so leave out --gres next time.")
    elif gres and f"--gres={gres}" not in (first.advice or ""):
        advice.append(f"Next time, ask for --gres={gres}.")
        if usage and usage.record.cap != WHOLE and 0 < (usage.next_mib or 0) < usage.record.req_mib:
            advice += slowdown.cost_of_less(usage.record)
    words = " ".join(filter(None, [*advice, against_refusal, against_slowdown]))
    factor = usage.slowdown if usage else None
    return Answer(run.address, run.state, first.cause, why, words or None, gres or None, factor)


def is_trouble(run: PastRun, usage: RunUsage | None) -> bool:
    return explain(run, usage).cause not in ("completed", "cancelled")


def _of_reason(state: str, reason: str) -> _Finding | None:
    found = (each for (of, start), each in _BY_REASON.items() if of == state and re.match(start, reason))
    return next(found, None)


def _of_timeout(run: PastRun, usage: RunUsage | None) -> _Finding:
    reached, more = "It reached its time limit.", "Ask for more with --time."
    is_fraction = usage.record.cap != WHOLE if usage else run.has_shards
    if not is_fraction:
        return _Finding("time_limit", reached, more)
    if usage is None or usage.slowdown is None:
        return _Finding("time_limit", f"{reached} Whether neighbours slowed it is unknown.", more)
    if not slowed.was_held_up(usage.record):
        how = "did not slow it" if usage.slowdown == 1 else "hardly slowed it"
        return _Finding("time_limit", f"{reached} Neighbours {how}.", more)
    ran, factor = run.ran_s or usage.elapsed_s or 0, usage.slowdown
    why = (
        f"{reached} {slowdown.in_words(usage.record)} "
        f"In its {duration(ran)} it may have done the work of only about {duration(ran / factor)} alone."
    )
    longer = slowdown.longer_time(ran, slowed.working_slowdown(usage.record))
    if usage.needs_whole_gpus and slowed.lacked_a_whole_gpu(usage.record):
        advice = (
            f"It may keep a GPU busy by itself, so ask for --gres={usage.next_gres}. "
            f"If it is to stay a fraction, ask for {longer}."
        )
    else:
        advice = f"Ask for {longer}."
    return _Finding("busy_neighbours", why, advice)


def _of_state(run: PastRun, unstarted: str = " before it started") -> _Finding:
    if run.state == "CANCELLED":
        who = {"": "", run.uid: " by its owner"}.get(run.cancelled_by, " by an admin or by Slurm")
        return _Finding("cancelled", f"It was cancelled{who}{'' if run.start else unstarted}.")
    if run.state == "FAILED":
        status, _, signal = run.exit_code.partition(":")
        how = (
            f" on signal {signal}"
            if signal.strip("0")
            else f" with exit status {status}"
            if status.strip("0")
            else ""
        )
        return _Finding("failed", f"It failed{how}.", "Its output should say why.")
    return _BY_STATE.get(run.state, _Finding("other", f"Slurm's state for it is {run.state}."))


def _without_record(run: PastRun) -> Iterator[_Finding]:
    """Tell whether a fraction without a record was refused by its node.

    Every fraction that runs gets a record, and a refusal leaves no other trace in Slurm.
    """
    if not (run.has_shards and run.start and run.end):
        return
    seconds = run.end - run.start
    cancelled = run.state == "CANCELLED" and run.cancelled_by == "0" and seconds <= REFUSED_WITHIN
    if cancelled or (run.state == "FAILED" and run.exit_code == "1:0" and seconds <= _FAILED_WITHIN):
        yield _Finding(
            "refused",
            "Its node probably refused it: it ended as it started, and has no record.",
            "Submit it again. A refusal's cause is in the job's error output or its node's log; "
            "tell your admin if it recurs.",
        )


def _of_record(record: Record, state: str) -> Iterator[_Finding]:
    is_whole = record.cap == WHOLE
    limit, request = format_mib(record.limit_mib), format_mib(record.req_mib)
    if record.end == "over_limit":
        yield _Finding("over_limit", f"Its GPU processes were stopped for passing its limit of {limit}.")
    if record.end == "idle":
        yield _Finding(
            "idle",
            "The idle guard cancelled it, because it held a GPU and did not use it.",
            "Do work that needs no GPU in a job without one, or claim time: "
            "gpu_idle:4 in --gres allows up to 4 idle hours.",
        )
    if record.end == "evicted":
        yield _Finding(
            "evicted",
            f"It was evicted: it had burst past its guarantee of {request}, and a neighbour needed that.",
        )
    if record.starved:
        yield _Finding(
            "starved",
            f"A neighbour took more than its share, so this job may have run short within its own {request}.",
            "Its size was not at fault. If it went wrong, submit it again as it is.",
        )
    if record.oom and record.end not in ("over_limit", "evicted") and not survived_refusal(record, state):
        held = " on a whole GPU" if is_whole else "" if record.starved else f" at its limit of {limit}"
        smaller = "Make it need less, or use a GPU with more memory." if is_whole else None
        logged = f": the driver logged {count(record.refusals, 'refusal')}" if record.refusals else ""
        yield _Finding("out_of_memory", f"It ran out of GPU memory{held}{logged}.", smaller)
    elif record.end == "ok" and failed_near_limit(record, state):
        held = "with its GPU nearly full" if is_whole else f"close to its limit of {limit}"
        yield _Finding("out_of_memory", f"It ended {held}, so it probably ran out of GPU memory.")


def _use(usage: RunUsage) -> str:
    """A sentence on what the job used.

    A job that requeues itself may have done its work in an earlier run.
    """
    record, basis = usage.record, usage.basis
    if basis.least_mib <= record.least_mib:
        return _use_in_run(usage)
    peak = f"{'at least ' if basis.peak_mib is None else ''}{gib(basis.least_mib)}"
    if record.peak_mib == 0:
        return f"Its peak was {peak}, in an earlier run. Its last run did not reach the GPU."
    return f"{_use_in_run(usage)} That was its last run, and an earlier one used {peak}."


def _use_in_run(usage: RunUsage) -> str:
    record = usage.record
    got = "was retried with" if usage.basis.number("was_mib") else "asked for"
    held = "a whole GPU" if record.cap == WHOLE else f"the {format_mib(record.req_mib)} that it {got}"
    busy = "" if record.sm_pct is None else f", and its kernels ran {record.sm_pct}% of the time"
    if busy and slowed.sm_pct_has_gaps(record):
        busy += " that was seen"
    if busy and slowed.running_part(record) < 1:
        busy += ", suspension included"
    if slowed.was_slowed(record) and (alone := slowed.sm_pct_alone(record)):
        busy += f", which would be up to {alone}% alone"
        if alone < BUSY_PCT and slowed.lacked_a_whole_gpu(record):
            busy += ", and more while it works"
    if record.peak_mib is not None:
        return f"Its peak was {gib(record.peak_mib)} of {held}{busy}."
    if known := unknown_peak.in_words(record):
        return f"Its peak was {known} of {held}{busy}."
    return f"How much it used of {held} was not measured{busy}."
