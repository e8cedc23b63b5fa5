"""What became of a run that was refused GPU memory, in words. `report` and `why` say the same."""

from __future__ import annotations

from slurm_fraction.core import headroom, outcome
from slurm_fraction.core.record import Record
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.text.terminal import count
from slurm_fraction.usage.report.figures.usage import ANY_SIZE, WHOLE, RunUsage

_NO_RETRY = {
    "used_up": "it had no retries left",
    "largest": "it had the largest size that it can get",
    "limit": "a limit of its QOS or association allows no more",
    "slurm": "Slurm refused to requeue it",
}
#: A record does not say whether its job came from sbatch, or had a gpu_retry that --no-requeue overruled.
_WHAT_IT_TAKES = (
    "Only a job from sbatch that has a count such as gpu_retry:3 in --gres, and no --no-requeue, "
    "is requeued at twice the size when it fails for want of GPU memory."
)


def _outcome(usage: RunUsage) -> str | None:
    found = outcome.of(usage.record, usage.state, outcome.length_s(usage.record, usage.elapsed_s))
    return found[0] if found else None


def died(usage: RunUsage) -> bool:
    """Whether the run ended for want of GPU memory, and was not retried."""
    return _outcome(usage) == headroom.OOM and not outcome.was_retried(usage.record)


def is_unsure(usage: RunUsage) -> bool:
    """Whether the run was too short to show that the job did its work."""
    return _outcome(usage) == headroom.UNSURE


def _are_unknown(record: Record) -> bool:
    return record.refusals is None and record.cap != WHOLE and record.end == "ok" and not record.oom


def story(usage: RunUsage) -> list[str]:
    """Sentences on a run's refusals and retries. If the run died of a refusal, the caller says that."""
    record, said = usage.record, []
    if retry_mib := record.number("retry_mib"):
        said.append(f"It was requeued at {format_mib(retry_mib)}.")
    elif was_mib := usage.basis.number("was_mib"):
        retries = usage.basis.number("retries") or 1
        how = "once" if retries == 1 else count(retries, "time")
        said.append(
            f"It outgrew {format_mib(was_mib)} and was retried {how}, "
            f"{'' if retries == 1 else 'in the end '}at {format_mib(usage.basis.req_mib)}."
        )
    if word := record.text("no_retry"):
        again = " again" if usage.basis.number("was_mib") else ""
        because = f", because {_NO_RETRY[word]}" if word in _NO_RETRY else ""
        said.append(f"It was not retried{again}{because}.")
    if outcome.survived_refusal(record, usage.state):
        said.append(
            f"It was refused more memory at its limit of {format_mib(record.limit_mib)}, and went on."
        )
    if _are_unknown(record):
        said.append("Whether it was refused GPU memory is unknown.")
    return said


def remedy(usage: RunUsage) -> str | None:
    """How a job that died of its size could be retried, or why its own retries did not serve."""
    record = usage.record
    if record.cap == WHOLE or not died(usage) or record.req_mib >= (usage.gpu_mib or ANY_SIZE):
        return None
    if word := record.text("no_retry"):
        return "A higher gpu_retry in --gres would let it grow further." if word == "used_up" else None
    had_retries = record.number("retry") is not None
    if usage.state == "COMPLETED":
        exited = (
            "It exited 0, so it could not be retried. That takes a script that fails, as set -e makes it."
        )
        return exited if had_retries else f"{exited} {_WHAT_IT_TAKES}"
    if not had_retries:
        return _WHAT_IT_TAKES if usage.state in ("FAILED", "") or record.end == "over_limit" else None
    if usage.state not in ("FAILED", ""):
        return "Its gpu_retry did not apply, since only a job that fails is retried."
    if not record.oom and record.end == "ok":
        return "Its gpu_retry did not apply, since no refusal was seen in the driver's log."
    return 'Its gpu_retry did not apply; see "Which jobs are retried" in the manual\'s page on retries.'
