"""What holds for an array as a whole: its retries, its one size, and what became of its dependants."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from slurm_fraction.core.outcome import was_retried
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.slurm.jobs.queue import QueuedJob
from slurm_fraction.text.terminal import count
from slurm_fraction.usage.report.figures.sizing import NextSize
from slurm_fraction.usage.report.figures.usage import RunUsage
from slurm_fraction.usage.why.answer import Answer

_FAILED_ARRAY = re.compile(r"\bafterok:([0-9]{1,10})_\*\(failed\)")


def sized_for_all(usage: RunUsage, runs: Sequence[RunUsage], min_mib: int, *, has_gaps: bool) -> RunUsage:
    """One task's run, with the advice that `report --by name` has for the runs of all tasks."""
    size = NextSize(min_mib)
    size.has_unlisted = has_gaps
    for run in runs:
        size.add(run)
    advised = size.advised
    return usage._replace(next_mib=advised.next_mib if advised else None)


def retries(runs: Sequence[RunUsage]) -> list[str]:
    """A sentence, if any task was retried."""
    retried = [run for run in runs if was_retried(run.record)]
    if not retried:
        return []
    tasks = len({run.job_id for run in retried})
    first = min(run.record.req_mib for run in retried)
    most = max(run.record.number("retry_mib") or 0 for run in retried)
    return [
        f"In its array, {count(tasks, 'task')} outgrew {format_mib(first)} and "
        f"{'was' if tasks == 1 else 'were'} retried, with up to {format_mib(most)}."
    ]


def failed_for(job: QueuedJob) -> str | None:
    """The id of the array whose failure keeps this job from ever starting."""
    match = _FAILED_ARRAY.search(job.dependency) if job.reason == "DependencyNeverSatisfied" else None
    return match[1] if match else None


def with_retry_as_cause(answer: Answer, job: QueuedJob, array: str) -> Answer:
    """For a job that is `afterok` an array in which tasks were retried, and all completed."""
    why = (
        f"Every task of array {array} completed. Slurm counts the array as failed only because a task "
        "was shown as FAILED for a moment before it was retried."
    )
    advice = (
        f"Instead of cancelling it, you can clear all its dependencies with "
        f"`scontrol update JobId={job.id} Dependency=`. "
        'To avoid this, see "What clients see" in the manual\'s page on retries.'
    )
    return replace(answer, why=[*answer.why, why], advice=advice)
