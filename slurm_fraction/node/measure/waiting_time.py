"""How much of its time a job spends waiting for its neighbours' turns, from each process's SM use.

NVML shows only for how long each process ran. For every turn of its own, a process waits for one turn of
each other that has work just then, and the others have work for longer the longer they wait themselves.
That gives one linear equation for each process, as in the mean value analysis of a queue.
docs/benchmarks.md has the errors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

#: Part of the others' waiting is for the process itself, and is over when its next kernel comes. The exact
#: solution leaves between 0.83 and 0.91 for a wide range of loads, and all of it on a GPU that never rests.
_STILL_THERE = 0.9


class Contender(NamedTuple):
    """What takes turns on a GPU: a process with a context of its own, or an MPS server."""

    #: None if it belongs to no job.
    job_id: int | None
    sm_pct: float
    #: The length of its time slice, against the others'.
    weight: int = 1


def waiting_shares(
    contenders: Sequence[Contender], gpu_pct: Callable[[], int | None]
) -> dict[int | None, float]:
    """By job, the share of the time that it lost to others. A job is as slow as its slowest process.

    `gpu_pct` reads the whole GPU's utilisation, which is rounded once and not for each process.
    """
    working = [each for each in contenders if each.sm_pct]
    total = sum(each.sm_pct for each in working)
    never_rests = len(working) > 1 and total + len(working) >= 90 and (gpu_pct() or 0) >= 99
    # NVML's figures are rounded, and those of several processes may add up to more than the whole.
    runs = [each.sm_pct / (total if never_rests else max(total, 100)) for each in working]
    has_work = _shares_with_work(working, runs, 1 if never_rests else _STILL_THERE)
    if never_rests:
        # Whoever gets the most for its weight, to within NVML's rounding, is taken to have work all the time.
        most = max(each.sm_pct / each.weight for each in working)
        has_work = [1 if (c.sm_pct + 1) / c.weight >= most else share for c, share in zip(working, has_work)]
    claims = [share * each.weight for each, share in zip(working, has_work)]
    lost: dict[int | None, float] = {}
    for each, run, share, claim in zip(working, runs, has_work, claims):
        if neighbours := sum(theirs for c, theirs in zip(working, claims) if c.job_id != each.job_id):
            # It would wait for the other processes of its own job also if that were alone.
            waits = max(0.0, share - run) * neighbours / (sum(claims) - claim)
            lost[each.job_id] = max(lost.get(each.job_id, 0), waits)
    return lost


def _shares_with_work(working: list[Contender], runs: list[float], met: float) -> list[float]:
    """Solve share = run * (1 + met * others / weight), where `others` sums the rest's share * weight."""
    parts = [run / (1 + met * run) for run in runs]
    everyone = sum(part * each.weight for each, part in zip(working, parts)) / (1 - met * sum(parts))
    return [min(1, part * (1 + met * everyone / each.weight)) for each, part in zip(working, parts)]
