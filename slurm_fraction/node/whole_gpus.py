"""Keeping a whole-GPU job off a GPU that still holds fractions.

Before 23.11.5, Slurm takes a shared GPU for free as soon as any one of its fractions ends.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from slurm_fraction.node.job import Job
from slurm_fraction.node.jobdir import JobDir
from slurm_fraction.node.refusal import turn_away
from slurm_fraction.slurm import jobs
from slurm_fraction.waiting import wait_until

#: Slurm sends no new fraction to the GPU meanwhile. A longer wait would eat into the job's time limit.
_PATIENCE = 20.0


def in_the_way(fractions: Iterable[Job], whole: jobs.Job, node: str) -> list[Job]:
    indices = whole.whole_gpus.get(node, ())
    return [job for job in fractions if any(share.index in indices for share in job.shares)]


def wait_or_turn_away(
    slurm: jobs.Controller, directory: JobDir, whole: jobs.Job, node: str, blockers: Callable[[], list[Job]]
) -> None:
    if not wait_until(lambda: not blockers(), _PATIENCE):
        reason = (
            f"Slurm gave it a GPU of {node} that still holds fractions, as Slurm before 23.11.5 can; "
            "submit it again"
        )
        turn_away(slurm, directory, whole.id, whole.address, whole.uid, reason, retry=True)
