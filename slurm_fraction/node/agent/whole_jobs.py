"""A whole-GPU job's life on this node, under `observe_whole_gpus`. No job waits for the driver here.

Such a job is admitted until the driver has named its GPUs. Its phase `limited` only means that the sampler
measures it, as it does a fraction.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from dataclasses import dataclass

from slurm_fraction.core import text_file
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.processes import boot_time
from slurm_fraction.node.limit.watchdog import Watchdog
from slurm_fraction.node.measure.accounting_mode import AccountingMode
from slurm_fraction.node.measure.sampler import note_missed_sample
from slurm_fraction.node.publish.records import Records
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.runtime.settings import Settings
from slurm_fraction.node.state.claims import Claims
from slurm_fraction.node.state.entry import LedgerEntry
from slurm_fraction.node.state.gpus import Gpus
from slurm_fraction.node.state.observed_runs import ObservedRuns, entry_of
from slurm_fraction.node.state.part import End
from slurm_fraction.node.state.phase import Phase
from slurm_fraction.node.state.usage import Usage
from slurm_fraction.slurm.jobs.controller import Controller
from slurm_fraction.slurm.jobs.lookup import SlurmJob

log = logging.getLogger(__name__)

#: How often figures are stored, and the driver is asked again about a GPU that it could not find.
_SLOW_ROUND = 60.0
#: For how long after its end a run waits for the driver to give the size of its GPUs.
_ABANDON_AFTER = 7 * 86400


@dataclass
class WholeJobs:
    settings: Settings
    observed: ObservedRuns
    claims: Claims
    gpus: Gpus
    slurm: Controller
    accounting_mode: AccountingMode
    watchdog: Watchdog
    records: Records
    background: Background
    clock: Clock

    def __post_init__(self) -> None:
        self._has_resumed = False
        self._slow_round_at = self.clock.monotonic()
        self.observed.directory.mkdir(mode=0o700, exist_ok=True)
        text_file.remove_drafts(self.observed.directory)

    def observe(self, found: SlurmJob, *, from_its_start: bool) -> None:
        if self.settings.config.observe_whole_gpus:
            job = entry_of(found, self.settings.node, self.clock.now())
            claim = self.claims.descriptor(job.run)
            if claim is not None and not from_its_start:
                job.admitted_at = os.fstat(claim).st_mtime
            for share in job.shares:
                share.usage.accounted = from_its_start and claim is not None
            self._begin(job, claim, is_starting=from_its_start)
            # If the agent dies and the job ends before the next one starts, only its file tells of the run.
            self.observed.wait_for_saves()

    def take_over(self) -> None:
        """Take over the runs that an earlier agent, or a prolog without one, has stored."""
        for job in self.observed.left_by_others():
            claim = self.claims.descriptor(job.run)
            if claim is None and job.phase is not Phase.ENDING:
                # Nobody saw when it ended, so no account since the last reading can be placed.
                job.distrust_accounts()
                job.end = End.LOST if job.admitted_at < boot_time() else job.end
            self._begin(job, claim, is_starting=False)

    def _begin(self, job: LedgerEntry, claim: int | None, is_starting: bool) -> None:
        if not self.observed.add(job, claim):
            return
        indices = {share.index for share in job.shares}
        for earlier in self.observed.all():
            overlaps = earlier.admitted_at < job.admitted_at < (earlier.ended_at or self.clock.now() + 1)
            if overlaps and indices.intersection(share.index for share in earlier.shares):
                # Its epilog was missed, or it ended while no agent ran.
                earlier.ended_at = job.admitted_at
                for share in earlier.shares:
                    if not is_starting and share.usage.settled_at > job.admitted_at:
                        share.usage = Usage()  # It may have been given this job's memory.
        self.observed.save_soon(job)
        self._advance_soon(job)

    def follow_soon(self) -> None:
        if not self.settings.config.observe_whole_gpus:
            self._has_resumed = False
        elif not self._has_resumed:
            self.background.start("find the running whole-GPU jobs", self._resume)
        if self.settings.config.observe_whole_gpus or self.observed.all():
            self.background.start("follow the whole-GPU jobs", self._follow)

    def _follow(self) -> None:
        self.take_over()
        is_slow_round = self.clock.monotonic() - self._slow_round_at > _SLOW_ROUND
        if is_slow_round:
            self._slow_round_at = self.clock.monotonic()
        for job in self.observed.all():
            if is_slow_round:
                self.observed.save_soon(job)
            if is_slow_round or (job.ended_at and job.phase is not Phase.ADMITTED):
                self._advance_soon(job)

    def _resume(self) -> None:
        """Find the jobs that were running when the agent started, or when the setting was turned on."""
        # The survey reports a driver that does not answer.
        with contextlib.suppress(FractionError):
            for device in self.gpus.devices():
                self.accounting_mode.ensure(device)
        for job_id in set(self.claims.ids()) - {job.id for job in self.observed.all() if not job.ended_at}:
            found = self.slurm.job(job_id)
            if found and found.holds_resources and self.settings.node in found.whole_gpus:
                self.observe(found, from_its_start=False)
        self._has_resumed = True

    def _advance_soon(self, job: LedgerEntry) -> None:
        name = f"job {job.id}: observe run {job.run.restart_count}"
        self.background.start(name, functools.partial(self._advance, job))

    def _advance(self, job: LedgerEntry) -> None:
        if job.phase is Phase.ADMITTED:
            if job.ended_at and self.clock.now() - job.ended_at > _ABANDON_AFTER:
                log.warning("job %d: it gets no record, since the driver never found its GPUs", job.id)
                self.observed.drop(job)
                return
            self._find_gpus(job)
        if not job.ended_at:
            self.watchdog.watch(job)
            return
        if job.phase is Phase.LIMITED:
            self._take_last_sample(job)
            job.enter(Phase.ENDING)
            self.observed.save_soon(job)
        self.records.add(job.part(self.settings.node))
        self.observed.drop(job)

    def _take_last_sample(self, job: LedgerEntry) -> None:
        for share in job.shares:
            try:
                self.watchdog.look(share.uuid)
            except FractionError as error:
                note_missed_sample(job, share, error, self.clock.now())

    def _find_gpus(self, job: LedgerEntry) -> None:
        config = self.settings.config
        try:
            gpus = [self.gpus.at(share.index) for share in job.shares]
        except FractionError:
            job.distrust_accounts()
            raise
        for share, (file, device) in zip(job.shares, gpus):
            share.uuid, share.device_file = device.uuid, str(file.path)
            share.mib = device.usable_mib // config.shard_mib * config.shard_mib
            share.limit_mib = share.gpu_mib = share.mib
        try:
            for _, device in gpus:
                self.accounting_mode.ensure(device)
        except FractionError:
            job.distrust_accounts()
        job.enter(Phase.LIMITED)
        self.observed.save_soon(job)
