"""How fast jobs run when they share one GPU, from how busy each keeps it when alone.

A job's time on the GPU stretches until the work of all jobs fits, and its time off the GPU stays as it is.
The model is fitted to measured pairs of jobs. For three or more it is not measured, and errs on the slow
side. docs/benchmarks.md has the method and the error.
"""

from __future__ import annotations

from collections.abc import Sequence

#: The part of a pair's demand above one GPU that still gets done. `benchmarks/planner_slowdown.py` fits it.
OVERLAP = 0.32
_TOLERANCE = 1e-9


def speeds(sm_pcts: Sequence[float], overlap: float = OVERLAP) -> list[float]:
    """Each job's speed, where 1 is its speed alone. `sm_pcts` has each job's SM use alone, from 0 to 100."""
    uses = [min(sm_pct, 100) / 100 for sm_pct in sm_pcts]
    capacity = _capacity(uses, overlap)
    stretch = 0.0
    while True:
        result = [1 / (1 + use * stretch) for use in uses]
        shares = [use * speed for use, speed in zip(uses, result)]
        total = sum(shares)
        if not total > capacity + _TOLERANCE:
            return result
        # Newton's method on 1 / total, which is concave in the stretch, so no step goes too far.
        stretch += total * (total - capacity) / (capacity * sum(share * share for share in shares))


def _capacity(uses: Sequence[float], overlap: float) -> float:
    """The summed SM use that the GPU can serve.

    SM use counts the time in which any kernel runs, so two jobs together get more than 100% done. That gain
    was measured for pairs only, so it is withdrawn as further jobs add their load.
    """
    busiest_first = sorted(uses, reverse=True)
    pair, others = sum(busiest_first[:2]), sum(busiest_first[2:])
    return 1 + max(0, pair - 1) * max(0, overlap - others)
