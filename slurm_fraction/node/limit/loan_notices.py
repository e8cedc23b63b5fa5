"""Telling jobs what a loan has done to them: borrowers that the driver has evicted, and their lenders."""

from __future__ import annotations

import threading
import weakref
from dataclasses import dataclass

from slurm_fraction.core.sizes import format_mib
from slurm_fraction.node.limit import verdict
from slurm_fraction.node.limit.stopper import Stopper
from slurm_fraction.node.limit.verdict import Violation
from slurm_fraction.node.measure.sample import Sample
from slurm_fraction.node.mps.supervisor import Supervisor
from slurm_fraction.node.publish.notices import Notices
from slurm_fraction.node.state.entry import LedgerEntry
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.node.state.part import End
from slurm_fraction.nvidia.trial import CONTEXT_MIB


@dataclass
class LoanNotices:
    ledger: Ledger
    mps: Supervisor
    stopper: Stopper
    notices: Notices

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        #: By GPU, the pids of bursting jobs that the last sample did not have.
        self._gone: dict[str, set[int]] = {}
        self._told: weakref.WeakSet[LedgerEntry] = weakref.WeakSet()

    def tell_evicted(self, uuid: str, sample: Sample) -> None:
        """The daemon may log an eviction after NVML has dropped the process, so two samples look for it."""
        with self._lock:
            searched, self._gone[uuid] = self._gone.get(uuid, set()), set()
            for holding in sample.holdings.values():
                job = holding.job
                if not (job.request.burst_mib and uuid in job.uuids):
                    continue
                share, present = job.share(uuid), {process.pid for process in holding.processes}
                gone = set(share.pids) - present
                if evicted := set(filter(self.mps.evicted_by_driver, gone)):
                    self._note_eviction(job, evicted)
                self._gone[uuid] |= gone
                if (pids := sorted(present | (gone - searched - evicted))) != share.pids or evicted:
                    share.pids = pids
                    self.ledger.save_soon(job)

    def _note_eviction(self, job: LedgerEntry, pids: set[int]) -> None:
        reason = "the driver took back GPU memory that it had borrowed"
        self.stopper.announce(Violation(job, (), reason, End.EVICTED))
        # A process that had several GPUs has lost them all.
        for share in job.shares:
            share.pids = [pid for pid in share.pids if pid not in pids]

    def tell_lenders(self, uuid: str, sample: Sample, free_mib: int) -> None:
        """Warn each lender once: a program that sizes itself by free memory never asks for the rest."""
        short = verdict.short_of_memory(sample.holdings.values(), uuid, free_mib)
        for job in {job for job, _ in sample.arrived if job in short and job not in self._told}:
            self._told.add(job)
            most = format_mib(max(0, job.share(uuid).net_mib - CONTEXT_MIB))
            message = (
                f"a neighbour has borrowed idle GPU memory of job {job.id}, which may therefore not show as "
                "free. Allocating it takes it back. Before a program that sizes itself by free memory, run "
                f"`slurm-fraction probe hold {most}`"
            )
            self.notices.send(job.id, "a loan", message)
