"""Keeping whole-GPU jobs and fractions off each other's GPUs.

Before 23.11.5, Slurm takes a shared GPU for free as soon as any one of its fractions ends, and the
prologs of the jobs that it then mixes can run in any order. So each side leaves its mark first and looks
for the other's second: a whole-GPU job leaves a claim, and a fraction its entry in the ledger.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from slurm_fraction.core.errors import FractionError
from slurm_fraction.node.publish.rejection import Rejections
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.state.claims import Claims
from slurm_fraction.node.state.entry import LedgerEntry, Share
from slurm_fraction.slurm.jobs.controller import Controller
from slurm_fraction.slurm.jobs.lookup import SlurmJob

#: Slurm sends no new fraction to the GPU meanwhile. A longer wait would eat into the job's time limit.
_TIMEOUT = 20.0


@dataclass
class Separation:
    node: str
    claims: Claims
    slurm: Controller
    rejections: Rejections
    clock: Clock

    def require_unclaimed(self, shares: Iterable[Share]) -> None:
        """Raise if a whole-GPU job has one of a fraction's GPUs."""
        for share in shares:
            for job_id in self.claims.on(share.index):
                # That job's epilog may have been missed.
                self.claims.follow(job_id, self.slurm.job(job_id))
            if self.claims.on(share.index):
                raise FractionError(f"Slurm also gave GPU {share.index} of {self.node} to a whole-GPU job")

    def wait_for_trials(self, whole: SlurmJob) -> None:
        """Wait for any trial client to leave the job's GPUs, since the job would miss its memory."""
        indices = whole.whole_gpus.get(self.node, ())
        with contextlib.suppress(OSError):
            self.clock.wait_until(lambda: not self.claims.has_trial(indices), _TIMEOUT)

    def in_the_way(self, fractions: Iterable[LedgerEntry], whole: SlurmJob) -> list[LedgerEntry]:
        indices = whole.whole_gpus.get(self.node, ())
        return [job for job in fractions if any(share.index in indices for share in job.shares)]

    def wait_or_reject(self, whole: SlurmJob, fractions: Callable[[], Iterable[LedgerEntry]]) -> bool:
        """Return whether the running `fractions` have left the job's GPUs in time. If not, reject the job."""
        if self.clock.wait_until(lambda: not self.in_the_way(fractions(), whole), _TIMEOUT):
            return True
        reason = f"Slurm gave it a GPU of {self.node} that still holds fractions, as Slurm before 23.11.5 can"
        self.rejections.reject(whole.id, whole.address, whole.uid, f"{reason}; submit it again")
        with contextlib.suppress(FractionError):
            self.slurm.note_refusal(whole, self.node, reason)
        return False
