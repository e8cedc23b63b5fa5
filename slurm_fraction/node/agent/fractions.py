"""A fraction's life on this node. Each change of its phase is made here, under the job's lock."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from slurm_fraction.core.errors import FractionError, describe, is_bug
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.node.admit import admission
from slurm_fraction.node.admit.offer import Offer
from slurm_fraction.node.admit.separation import Separation
from slurm_fraction.node.limit.caps import Caps, LevelUnknown
from slurm_fraction.node.limit.enforcer import Enforcer, lacks_cgroup
from slurm_fraction.node.measure.cuda_logs import CudaLogs
from slurm_fraction.node.publish.records import Records
from slurm_fraction.node.publish.rejection import Rejections
from slurm_fraction.node.publish.retries import Retries
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.state.claims import Claims
from slurm_fraction.node.state.entry import LedgerEntry
from slurm_fraction.node.state.gpus import Gpus
from slurm_fraction.node.state.jobdir import ENV, INTERRUPTED, REFUSED, RELEASED, JobDirs
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.node.state.part import End
from slurm_fraction.node.state.phase import Phase
from slurm_fraction.slurm.jobs.controller import Controller
from slurm_fraction.slurm.jobs.lookup import OnNode, SlurmJob

log = logging.getLogger(__name__)

#: How long a newcomer waits for Slurm's word on the jobs that seem to be in its way.
_RECONCILE_TIMEOUT = 5.0


class Arrival(NamedTuple):
    """A job's prolog, or one of its tasks, is waiting for the job to be admitted."""

    uid: int
    #: The prolog's SLURM_JOB_GPUS.
    gpus: str = ""


class RunningJob(NamedTuple):
    """A job that Slurm shows as running."""

    job: SlurmJob
    had_claim_before_lookup: bool


@dataclass
class Fractions:
    node: str
    ledger: Ledger
    directories: JobDirs
    claims: Claims
    gpus: Gpus
    slurm: Controller
    offer: Offer
    separation: Separation
    enforcer: Enforcer
    caps: Caps
    cuda_logs: CudaLogs
    rejections: Rejections
    retries: Retries
    records: Records
    background: Background
    clock: Clock

    def __post_init__(self) -> None:
        self._locks: weakref.WeakValueDictionary[int, threading.Lock] = weakref.WeakValueDictionary()
        self._locks_guard = threading.Lock()
        #: The jobs for which a thread is waiting for Slurm to make a cgroup.
        self._awaiting_cgroup: set[LedgerEntry] = set()

    def _locked(self, job_id: int) -> contextlib.AbstractContextManager[None]:
        """A thread takes a job's lock before any GPU's."""
        with self._locks_guard:
            return self.clock.holding(self._locks.setdefault(job_id, threading.Lock()))

    def take_over(self) -> None:
        """Take over the last agent's jobs. Nobody has sampled them since, and a reboot has ended them."""
        for job in self.ledger.running():
            rebooted = job.boot_id != self.offer.boot_id
            job.refusals.incomplete = True
            for share in job.shares:
                # The last agent may not have stored that a neighbour came.
                share.usage.alone = False
                share.usage.accounted &= not rebooted
                share.usage.waits.add(job.age(self.clock.now()))
            if rebooted:
                job.cgroup = None
                self._close(job, End.LOST)
            elif (phase := self._phase_shown_to_tasks(job)) is not job.phase:
                job.enter(phase)

    def _phase_shown_to_tasks(self, job: LedgerEntry) -> Phase:
        """No task waits for the disk, so the ledger may lag behind the file that lets tasks start."""
        return Phase.LIMITED if self.directories.of(job.id).has(ENV) else Phase.ADMITTED

    def reconcile(self, job_id: int, arrival: Arrival | None = None) -> RunningJob | None:
        """Bring all that the node has of a job in line with Slurm. Return the job if Slurm shows it running.

        The prolog, a task that checks in, and each doubt about a job all lead here. Without an `arrival` it
        raises if slurmctld does not answer, and does not ask about a job of which nothing is left.
        """
        with self._locked(job_id):
            self._finish_if_over(job_id)
            job, directory = self.ledger.get(job_id), self.directories.of(job_id)
            is_in_doubt = job.active if job else directory.path.exists() or self.claims.has(job_id)
            if not (arrival or is_in_doubt):
                return None
            try:
                found = self.slurm.job(job_id, OnNode(self.node, arrival.gpus) if arrival else None)
            except FractionError as error:
                if not arrival:
                    raise
                self.rejections.hold_back(job_id, arrival.uid, error)
                return None
            claimed_run = self.claims.run_of(job_id)
            self.claims.follow(job_id, found)
            running = found if found and found.holds_resources else None
            if job and job.active and not self._is_still_running(job, found):
                self._finish_unreleased(job)
            if not (running and self.node in running.shards):
                if not self.ledger.get(job_id):
                    directory.remove()
            elif arrival:
                directory.forget(REFUSED)
                self._admit(running)
            elif not job:
                self._admit_late(running)
            return RunningJob(running, claimed_run == running.restart_count) if running else None

    def reconcile_soon(self, job_id: int) -> threading.Event:
        return self.background.start(f"job {job_id}: reconcile it", lambda: self.reconcile(job_id))

    def reconcile_and_wait(self, in_the_way: Iterable[LedgerEntry]) -> None:
        """Slurm has given these jobs' GPU to another, so they may have ended without an epilog."""
        self.background.wait_for((self.reconcile_soon(job.id) for job in in_the_way), _RECONCILE_TIMEOUT)

    def _finish_if_over(self, job_id: int) -> None:
        """Go on with a clean-up that has failed, or act on an epilog that ran while the agent was down."""
        job, directory = self.ledger.get(job_id), self.directories.of(job_id)
        if directory.has(RELEASED):
            self._release(job_id)
        elif job and not job.active:
            self._clean_up(job)

    def _is_still_running(self, job: LedgerEntry, found: SlurmJob | None) -> bool:
        """Whether Slurm still shows this very run here. A completing run's epilog is yet to come."""
        # A requeued job keeps its id, and so may a later job once ids have wrapped.
        this_run = job.run.start_time, job.run.restart_count
        if not found or (found.start_time, found.restart_count) != this_run:
            return False
        return found.state == "COMPLETING" or (found.holds_resources and self.node in found.shards)

    def _admit_late(self, found: SlurmJob) -> None:
        """Decide on a job whose prolog has returned without an admission, or whose ledger entry is lost."""
        if self.directories.of(found.id).has(REFUSED):
            reason = "it was refused earlier, while slurmctld could not be reached"
            self.rejections.reject(found.id, found.address, found.uid, reason)
        else:
            self._admit(found)

    def _admit(self, found: SlurmJob) -> None:
        """Admit the job and put its limits in place, or else refuse it. This never raises."""
        job = self.ledger.get(found.id)
        arrived_at = self.clock.monotonic()
        try:
            if job and not job.active:
                raise FractionError("its previous run on this node has not been cleaned up yet")
            job = job or self._enter_in_ledger(found)
            self._enforce(job, arrived_at)
        except LevelUnknown as error:
            self.rejections.hold_back(found.id, found.uid, error)
        except Exception as error:
            if is_bug(error):
                log.exception("job %d: a bug kept it from starting", found.id)
            if job and job.phase is Phase.LIMITED:
                # Its tasks may be running, so it keeps what it has until `repair_soon` has put back the rest.
                log.error("job %d: cannot renew its limits yet: %s", job.id, describe(error))
                return
            if job and job.phase is Phase.ADMITTED:
                self._refuse(job)
            self.rejections.send_elsewhere(found, describe(error))

    def _enter_in_ledger(self, found: SlurmJob) -> LedgerEntry:
        directory = self.directories.of(found.id)
        # A job whose tasks were let start, and which the ledger lacks, has lost its entry.
        is_running = directory.has(ENV)
        shares, mode = self.offer.shares(found, is_running), found.request.mode
        uuids = [share.uuid for share in shares]
        if admission.conflict(shares, mode, self.ledger.running(), self.node):
            self.reconcile_and_wait(job for uuid in uuids for job in self.ledger.running_on(uuid))
        with self.gpus.locked(uuids), self.claims.marking_trial({share.index for share in shares}):
            if not is_running:
                # The offer may run a trial client, whose memory a whole-GPU job would miss.
                self.separation.require_unclaimed(shares)
            job = self.offer.entry(found, shares)
            if is_running:
                job.enter(Phase.LIMITED)
            if is_running or directory.has(INTERRUPTED):
                job.refusals.incomplete = True
                job.distrust_accounts()
                for share in shares:
                    share.usage.waits.unseen = max(0.0, job.admitted_at - found.start_time)
            self.ledger.add(job)
        sizes = ", ".join(f"{format_mib(share.mib)} of {share.uuid}" for share in shares)
        log.info("job %d: admitted: %s, mode %s, level %s", job.id, sizes, mode.value, job.level.value)
        return job

    def _enforce(self, job: LedgerEntry, arrived_at: float = 0.0) -> None:
        """Put in place whatever an admitted or limited job lacks."""
        if job.phase is Phase.ADMITTED:
            self.separation.require_unclaimed(job.shares)
        with self.gpus.locked(job.uuids):
            self.enforcer.set_up(job, arrived_at)
            if lacks_cgroup(job):
                self._hold_for_cgroup(job)
            elif job.phase is Phase.LIMITED:
                self.enforcer.renew(job)
            else:
                self.enforcer.start(job)
                job.enter(Phase.LIMITED)

    def _hold_for_cgroup(self, job: LedgerEntry) -> None:
        directory = self.directories.of(job.id)
        directory.forget(ENV)
        if job.phase is Phase.LIMITED:
            (directory.path / INTERRUPTED).touch()
            job.enter(Phase.ADMITTED)
        if job not in self._awaiting_cgroup:
            name = f"job {job.id}: cap run {job.run.restart_count}"
            self.background.start_another(name, lambda: self._cap_on_sight(job))
            self._awaiting_cgroup.add(job)

    def _cap_on_sight(self, job: LedgerEntry) -> None:
        """The cap does not wait for the job's lock, whose holder may be waiting for slurmctld."""
        try:
            has_started = self.enforcer.start_on_sight(job)
        except (FractionError, OSError) as error:
            self._admit_without_cap(job, describe(error))
        else:
            with self._locked(job.id):
                if has_started and job.phase is Phase.ADMITTED:
                    job.enter(Phase.LIMITED)
        finally:
            self._awaiting_cgroup.discard(job)

    def _admit_without_cap(self, job: LedgerEntry, reason: str) -> None:
        """The job gets the watched level or a refusal instead. Its tasks are still waiting."""
        self.caps.give_up(job, reason)
        with self._locked(job.id):
            if job.phase is Phase.ADMITTED:
                self._refuse(job)
        self.reconcile(job.id)

    def repair_soon(self) -> None:
        """Put back whatever is missing of the running jobs' limits."""
        for job in self.enforcer.in_need_of_repair():
            self.background.start(f"job {job.id}: restore its limits", functools.partial(self._repair, job))

    def _repair(self, job: LedgerEntry) -> None:
        with self._locked(job.id):
            directory = self.directories.of(job.id)
            # A job also seems to need repair while it is being admitted, which has ended by now.
            needs_repair = job.active and self.enforcer.needs_repair(job)
            if needs_repair and not (directory.has(RELEASED) or directory.has(REFUSED)):
                self._enforce(job)

    def retry(self, job: LedgerEntry, status: int) -> bool:
        """Requeue a job that is about to exit with `status`, if its size is why. Return whether it is."""
        with self._locked(job.id):
            return self._retry_running(job, status) if job.active else job.retry_mib is not None

    def retry_or_cancel(self, job: LedgerEntry) -> None:
        with self._locked(job.id):
            if job.active and not self._retry_running(job, 1):
                self.slurm.cancel(job.run.address)

    def _retry_running(self, job: LedgerEntry, status: int) -> bool:
        self.cuda_logs.read(job)
        return self.retries.requeue(job, status)

    def release(self, job_id: int) -> None:
        """Answer the job's epilog."""
        # A busy slurmd can launch a requeued job after its epilog has begun. Its tasks would get no limit.
        self.directories.of(job_id).mark_released()
        with self._locked(job_id):
            self._release(job_id)

    def _release(self, job_id: int) -> None:
        if job := self.ledger.get(job_id):
            self._finish(job)
        if not self.ledger.get(job_id):
            self.directories.of(job_id).remove()

    def _finish_unreleased(self, job: LedgerEntry) -> None:
        """The record says `lost` if the job's tasks were let start and no epilog ran."""
        directory = self.directories.of(job.id)
        # A refusal of the job's next run removes `env`, and a cap writes `env` before the phase changes.
        has_started = job.phase is Phase.LIMITED or directory.has(ENV)
        self._finish(job, End.LOST if has_started and not directory.has(RELEASED) else None)

    def _finish(self, job: LedgerEntry, end: End | None = None) -> None:
        if job.active:
            self.enforcer.take_last_sample(job)
            self.cuda_logs.read(job)
            self.retries.requeue(job)
            self._close(job, end)
        self._clean_up(job)

    def _close(self, job: LedgerEntry, end: End | None) -> None:
        """Make the job's figures final."""
        if end and job.end is End.OK:
            job.end = end
        job.enter(Phase.ENDING)
        self.ledger.save(job)

    def _refuse(self, job: LedgerEntry) -> None:
        """Take down what was set up for a job that cannot start."""
        job.enter(Phase.REFUSED)
        self.ledger.save(job)
        self._clean_up(job)

    def _clean_up(self, job: LedgerEntry) -> None:
        """Release an ending or refused job. A failure leaves it in the ledger, to be tried again."""
        try:
            try:
                if job.phase is Phase.ENDING:
                    self.records.add(job.part(self.node))
            finally:
                self.enforcer.dismantle(job)
            # A refused job keeps its directory, in which its tasks will find the reason.
            if job.phase is Phase.ENDING:
                self.directories.of(job.id).remove()
            self.ledger.drop(job)
            job.enter(Phase.RELEASED)
            self.retries.resize_soon()
        except (FractionError, OSError) as error:
            log.error("job %d: cannot clean up yet: %s", job.id, describe(error))
        else:
            log.info("job %d: released, end=%s", job.id, job.end.value)
