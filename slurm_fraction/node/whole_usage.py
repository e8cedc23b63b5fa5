"""The start and end of a whole-GPU job's record, for `observe_whole_gpus`. No job ever waits for this.

In between, the sampler measures the job as it does a fraction.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable

from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.processes import boot_time
from slurm_fraction.node.context import Node
from slurm_fraction.node.limit.watchdog import Watchdog
from slurm_fraction.node.state.claims import Claims
from slurm_fraction.node.state.entry import LedgerEntry, Phase, Usage
from slurm_fraction.node.state.observed_runs import entry_of
from slurm_fraction.node.state.part import End, Part
from slurm_fraction.slurm.jobs.lookup import SlurmJob

log = logging.getLogger(__name__)

#: How often figures are stored, and the driver is asked again about a GPU that it could not find.
_SLOW_ROUND = 60.0
#: For how long after its end a run waits for the driver to give the size of its GPUs.
_ABANDON_AFTER = 7 * 86400


class WholeUsage:
    def __init__(
        self, node: Node, claims: Claims, watchdog: Watchdog, report: Callable[[Part], None]
    ) -> None:
        self._node, self._claims, self._watchdog, self._report = node, claims, watchdog, report
        self._runs = node.observed
        self._has_resumed = False
        self._slow_round_at = time.monotonic()
        self._runs.directory.mkdir(mode=0o700, exist_ok=True)
        # Before any prolog is answered, since a late one must not replace what an earlier agent knew.
        self._take_over()

    def observe(self, found: SlurmJob, *, from_its_start: bool) -> None:
        if self._node.config.observe_whole_gpus:
            job = entry_of(found, self._node.name, time.time())
            claim = self._claims.descriptor(job.run)
            if claim is not None and not from_its_start:
                job.admitted_at = os.fstat(claim).st_mtime
            for share in job.shares:
                share.usage.accounted = from_its_start and claim is not None
            self._begin(job, claim, is_starting=from_its_start)

    def _take_over(self) -> None:
        for job in self._runs.left_by_others():
            claim = self._claims.descriptor(job.run)
            if claim is None and job.phase is not Phase.ENDING:
                # Nobody saw when it ended, so no account since the last reading can be placed.
                job.distrust_accounts()
                job.end = End.LOST if job.admitted_at < boot_time() else job.end
            self._begin(job, claim, is_starting=False)

    def _begin(self, job: LedgerEntry, claim: int | None, is_starting: bool) -> None:
        if not self._runs.add(job, claim):
            return
        indices = {share.index for share in job.shares}
        for earlier in self._runs.all():
            overlaps = earlier.admitted_at < job.admitted_at < (earlier.ended_at or time.time() + 1)
            if overlaps and indices.intersection(share.index for share in earlier.shares):
                # Its epilog was missed, or it ended while no agent ran.
                earlier.ended_at = job.admitted_at
                for share in earlier.shares:
                    if not is_starting and share.usage.settled_at > job.admitted_at:
                        share.usage = Usage()  # It may have been given this job's memory.
        self._runs.save_soon(job)
        self._advance_soon(job)

    def follow_soon(self) -> None:
        """A round of housekeeping."""
        if not self._node.config.observe_whole_gpus:
            self._has_resumed = False
        elif not self._has_resumed:
            self._node.background.start("find the running whole-GPU jobs", self._resume)
        if self._node.config.observe_whole_gpus or self._runs.all():
            self._node.background.start("follow the whole-GPU jobs", self._follow)

    def _follow(self) -> None:
        self._take_over()
        is_slow_round = time.monotonic() - self._slow_round_at > _SLOW_ROUND
        if is_slow_round:
            self._slow_round_at = time.monotonic()
        for job in self._runs.all():
            if is_slow_round:
                self._runs.save_soon(job)
            if is_slow_round or (job.ended_at and job.phase is not Phase.ADMITTED):
                self._advance_soon(job)

    def _resume(self) -> None:
        """The agent has started, or the setting has been turned on."""
        # The survey reports a driver that does not answer.
        with contextlib.suppress(FractionError):
            for device in self._node.gpus.devices():
                self._node.keep_accounts(device)
        for job_id in set(self._claims.ids()) - {job.id for job in self._runs.all() if not job.ended_at}:
            found = self._node.slurm.job(job_id)
            if found and found.holds_resources and self._node.name in found.whole_gpus:
                self.observe(found, from_its_start=False)
        self._has_resumed = True

    def _advance_soon(self, job: LedgerEntry) -> None:
        name = f"job {job.id}: observe run {job.run.restart_count}"
        self._node.background.start(name, functools.partial(self._advance, job))

    def _advance(self, job: LedgerEntry) -> None:
        if job.phase is Phase.ADMITTED:
            if job.ended_at and time.time() - job.ended_at > _ABANDON_AFTER:
                log.warning("job %d: it gets no record, since the driver never found its GPUs", job.id)
                self._runs.drop(job)
                return
            self._find_gpus(job)
        if not job.ended_at:
            for uuid in job.uuids:
                self._watchdog.watch(uuid)
            return
        for uuid in job.uuids if job.active else ():
            try:
                self._watchdog.look(uuid)
            except FractionError as error:
                log.error("job %d: no last sample: %s", job.id, describe(error))
                job.distrust_accounts()
                job.share(uuid).usage.waits.add(job.age(time.time()))
        job.enter(Phase.ENDING)
        self._runs.save_soon(job)
        self._report(job.part(self._node.name))
        self._runs.drop(job)

    def _find_gpus(self, job: LedgerEntry) -> None:
        config = self._node.config
        try:
            gpus = [self._node.gpus.at(share.index) for share in job.shares]
        except FractionError:
            job.distrust_accounts()
            raise
        for share, (file, device) in zip(job.shares, gpus):
            share.uuid, share.device_file = device.uuid, str(file.path)
            share.mib = device.usable_mib // config.shard_mib * config.shard_mib
            share.limit_mib = share.gpu_mib = share.mib
        try:
            for _, device in gpus:
                self._node.keep_accounts(device)
        except FractionError:
            job.distrust_accounts()
        job.enter(Phase.LIMITED)
        self._runs.save_soon(job)
