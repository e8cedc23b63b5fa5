"""How a fraction waits for the planner: job_submit.lua moves its begin time ten years ahead.

Slurm's own hold would zero the job's priority, stop its dependencies being tested, and hide a hold that its
owner or an admin adds. A begin time does none of that, and the owner's own can be read back from it.
"""

from __future__ import annotations

HOLD_SECONDS = 315_360_000


def is_held(begin_time: float, now: float) -> bool:
    """Whether a pending fraction with this begin time waits for the planner."""
    return begin_time > now + HOLD_SECONDS / 2
