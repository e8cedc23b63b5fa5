"""A job's life on this node: admitted by the prolog, released by the epilog, and reconciled in between."""

from __future__ import annotations

import functools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from enum import Enum, auto

from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.processes import Process
from slurm_fraction.core.request import Level
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.node.admit import admission
from slurm_fraction.node.admit.offer import Offer
from slurm_fraction.node.admit.trials import Trials
from slurm_fraction.node.context import Node
from slurm_fraction.node.limit.caps import Caps, LevelUnknown
from slurm_fraction.node.limit.enforcer import Enforcer
from slurm_fraction.node.limit.watchdog import Watchdog
from slurm_fraction.node.measure.cuda_logs import CudaLogs
from slurm_fraction.node.measure.sampler import Sample
from slurm_fraction.node.mps.servers import SharedServers
from slurm_fraction.node.publish.exclusions import Exclusions
from slurm_fraction.node.publish.rejection import block_launch, reject_job
from slurm_fraction.node.state import claims
from slurm_fraction.node.state.entry import LedgerEntry, Phase
from slurm_fraction.node.state.jobdir import ENV, REFUSED, RELEASED
from slurm_fraction.node.state.part import End, Part
from slurm_fraction.node.whole_usage import WholeUsage
from slurm_fraction.nvidia.nvml import Device
from slurm_fraction.slurm.jobs.lookup import OnNode, SlurmJob

log = logging.getLogger(__name__)


def _is_run_of(job: LedgerEntry, found: SlurmJob | None) -> bool:
    """A requeued job keeps its id, and so may a later job once ids have wrapped."""
    return bool(
        found and (found.start_time, found.restart_count) == (job.run.start_time, job.run.restart_count)
    )


class Holds(Enum):
    """What Slurm says that a job holds on this node."""

    SHARDS = auto()
    NO_SHARDS = auto()
    #: The job is not running, or slurmctld did not answer.
    UNCONFIRMED = auto()


class Agent:
    def __init__(self, node: Node, report: Callable[[Part], None]) -> None:
        self._node, self._report = node, report
        #: CPU-only jobs, cached so that we ask slurmctld about each once.
        self.jobs_without_shards: set[int] = set()
        self._job_locks: weakref.WeakValueDictionary[int, threading.Lock] = weakref.WeakValueDictionary()
        self._job_locks_guard = threading.Lock()
        self.claims = claims.Claims(node.paths.run_dir, node.name)
        self.exclusions = Exclusions(node.client, node.paths.state_dir, node.name)
        self.cuda_logs = CudaLogs(node)
        self.trials, caps = Trials(node, self.claims), Caps(node)
        self.watchdog = Watchdog(node, caps, self._follow, self._retry_or_cancel)
        self.offer = Offer(node, caps, self.trials)
        self.servers = SharedServers(node, self.claims, self.trials)
        self.enforcer = Enforcer(node, caps, self.watchdog, self.servers, self.cuda_logs, self._admit_again)
        for job in node.ledger.running():
            self._take_over(job)
        self.whole_usage = WholeUsage(node, self.claims, self.watchdog, self._report)

    def _take_over(self, job: LedgerEntry) -> None:
        """Nobody has sampled it since the last agent ended, and a reboot has ended it."""
        rebooted = job.boot_id != self.offer.boot_id
        job.refusals.incomplete = True
        for share in job.shares:
            # That a neighbour came may not have been stored.
            share.usage.alone = False
            share.usage.accounted &= not rebooted
            share.usage.waits.add(time.time() - job.admitted_at)
        job.enter(Phase.LIMITED if self._node.directory(job.id).has(ENV) else Phase.ADMITTED)
        if rebooted:
            job.cgroup = None
            self._close(job, End.LOST)

    def _follow(self, sample: Sample) -> None:
        self.enforcer.follow(sample)
        self.cuda_logs.check_processes(sample.arrived)
        self.notice(sample.unknown_pids)

    def _lock(self, job_id: int) -> threading.Lock:
        """Taken before any GPU's lock."""
        with self._job_locks_guard:
            return self._job_locks.setdefault(job_id, threading.Lock())

    def admit(self, job_id: int, uid: int, gpus: str = "", *, may_be_running: bool = False) -> Holds:
        """The prolog's call, for every job with a GPU. Whatever goes wrong, the prolog need not fail."""
        with self._lock(job_id):
            directory = self._node.directory(job_id)
            try:
                found = self._node.slurm.job(job_id, OnNode(self._node.name, gpus))
            except FractionError as error:
                block_launch(self._node.slurm, directory, job_id, uid, error)
                return Holds.UNCONFIRMED
            if (earlier := self._node.ledger.get(job_id)) and (
                not earlier.active or not _is_run_of(earlier, found)
            ):
                self._finish_unreleased(earlier)
            # A prolog that has given up on a frozen agent has made the claim, and let the job start.
            may_be_running |= bool(found and self.claims.is_for(job_id, found.restart_count))
            self.claims.follow(job_id, found)
            running = found if found and found.holds_resources else None
            if running and self._node.name in running.shards:
                directory.forget(REFUSED, RELEASED)
                self._admit(running)
                return Holds.SHARDS
            if not self._node.ledger.get(job_id):
                directory.remove()
        if not running:
            return Holds.UNCONFIRMED
        if not self.claims.has(job_id):
            self.jobs_without_shards.add(job_id)
        if self._node.name in running.whole_gpus:
            self._make_way_for(running)
            if not directory.has(REFUSED):
                self.whole_usage.observe(running, from_its_start=not may_be_running)
        return Holds.NO_SHARDS

    def _make_way_for(self, whole: SlurmJob) -> None:
        indices = whole.whole_gpus[self._node.name]
        # A job whose epilog was missed still has its claim.
        for job_id in self.claims.on(*indices) - {whole.id}:
            self.reconcile_soon(job_id)
        self.claims.wait_for_trials(indices)
        self._verify(claims.in_the_way(self._node.ledger.jobs(), whole, self._node.name))
        claims.wait_or_reject(
            self._node.slurm,
            self._node.directory(whole.id),
            whole,
            self._node.name,
            lambda: claims.in_the_way(self._node.ledger.running(), whole, self._node.name),
        )

    def try_gpu(self, index: int, device: Device, level: Level) -> bool:
        """Run a trial client if no job would notice, and return whether the GPU is known to take fractions.

        Raises if it is known not to. The caller holds the GPU's lock.
        """
        uuid = device.uuid
        if self.trials.passed(uuid) or self.trials.inherited(uuid):
            return True
        with self.claims.on_trial([index]):
            if self.claims.on(index) or not self._node.is_empty(device):
                return False
            self.trials.require(device, level)
            return True

    def check_in(self, pid: int, uid: int, restarts: str) -> int:
        """Return the job that a process is in, and admit it if no prolog has.

        Slurm skips the prolog of a requeued job that starts again on the same node within two minutes.
        `restarts` is the task's SLURM_RESTART_COUNT. It is the user's word, so it only prompts a look-up.
        """
        job_id = self._job_of(pid, uid)
        if restarts and (job := self._node.ledger.get(job_id)) and restarts != str(job.run.restart_count):
            self.reconcile(job_id)
        elif restarts and self.claims.has(job_id) and not self.claims.is_for(job_id, restarts):
            self.admit(job_id, uid, may_be_running=True)
        if not self._ensure_admitted(job_id, uid):
            raise FractionError(f"slurmctld does not confirm that job {job_id} is running")
        return job_id

    def _job_of(self, pid: int, uid: int) -> int:
        process = Process.find(pid)
        job_id = self._node.steps.job_of(process) if process and process.real_uid() == uid else None
        if job_id is None:
            raise FractionError("this process is in no job")
        return job_id

    def failing(self, pid: int, uid: int, status: int) -> bool:
        """A job's own word that it is about to exit with `status`. Return whether it is requeued."""
        job = self._node.ledger.get(self._job_of(pid, uid))
        if not job or job.uid != uid:
            return False
        with self._lock(job.id):
            return self._retry_running(job, status)

    def _retry_running(self, job: LedgerEntry, status: int = 1) -> bool:
        if not job.active:
            return job.retry_mib is not None
        self.cuda_logs.read(job)
        return self._node.retries.requeue(job, status)

    def _retry_or_cancel(self, job: LedgerEntry) -> None:
        """The watchdog has had to stop it a second time."""
        with self._lock(job.id):
            if job.active and not self._retry_running(job):
                self._node.slurm.cancel(job.run.address)

    def _ensure_admitted(self, job_id: int, uid: int) -> bool:
        """Return whether the job either has no fraction, or has a directory for its tasks to read."""
        directory = self._node.directory(job_id)
        if job_id in self.jobs_without_shards or self.claims.has(job_id) or directory.is_current():
            return True
        return self.admit(job_id, uid, may_be_running=True) is Holds.NO_SHARDS or directory.is_current()

    def notice(self, pids: Iterable[int]) -> None:
        """Check in processes that are on a GPU, since their TaskProlog may have been subverted."""
        for pid in pids:
            self._node.background.start(
                f"find the job of process {pid}", functools.partial(self._notice, pid)
            )

    def _notice(self, pid: int) -> None:
        process = Process.find(pid)
        job_id = self._node.steps.job_of(process) if process else None
        if process and job_id is not None and (uid := process.real_uid()) is not None:
            self._ensure_admitted(job_id, uid)

    def _admit(self, found: SlurmJob) -> None:
        directory = self._node.directory(found.id)
        job = self._node.ledger.get(found.id)
        arrived_at = time.monotonic()
        try:
            if job and not job.active:
                raise FractionError("its previous run on this node has not been cleaned up yet")
            job = job or self._enter(found)
            self._enforce(job, arrived_at)
        except LevelUnknown as error:
            block_launch(self._node.slurm, directory, found.id, found.uid, error)
        except Exception as error:
            if not isinstance(error, (FractionError, OSError)):
                log.exception("job %d: a bug kept it from starting", found.id)
            if job and job.active:
                if job.phase is Phase.LIMITED:
                    # Its tasks may be running, so it keeps what it has until `restore` has put back the rest.
                    log.error("job %d: cannot renew its limits yet: %s", job.id, describe(error))
                    return
                self._roll_back(job)
            reject_job(
                self._node.slurm, directory, found.id, found.address, found.uid, describe(error), retry=True
            )
            self.exclusions.divert(found, describe(error))

    def _enforce(self, job: LedgerEntry, arrived_at: float = 0.0) -> None:
        if job.phase is Phase.ADMITTED:
            self.claims.keep_off(job.shares, self._node.slurm)
        self.enforcer.enforce(job, arrived_at)

    def _enter(self, found: SlurmJob) -> LedgerEntry:
        request = found.request
        shares = self.offer.shares(found, request)
        uuids = [share.uuid for share in shares]
        if admission.conflict(shares, request.mode, self._node.ledger.running(), self._node.name):
            self._verify(job for uuid in uuids for job in self._node.ledger.running_on(uuid))
        with self._node.gpus.locked(uuids), self.claims.on_trial({share.index for share in shares}):
            if not (is_running := self._node.directory(found.id).has(ENV)):
                # The offer may run a trial client, whose memory a whole-GPU job would miss.
                self.claims.keep_off(shares, self._node.slurm)
            job = self.offer.entry(found, request, shares)
            if is_running:
                # Its ledger entry was lost.
                job.enter(Phase.LIMITED)
                job.refusals.incomplete = True
                for share in shares:
                    share.usage.accounted = False
                    share.usage.waits.unseen = max(0.0, job.admitted_at - found.start_time)
            self._node.ledger.add(job)
        sizes = ", ".join(f"{format_mib(share.mib)} of {share.uuid}" for share in shares)
        log.info(
            "job %d: admitted: %s, mode %s, level %s", job.id, sizes, request.mode.value, job.level.value
        )
        return job

    def _verify(self, in_the_way: Iterable[LedgerEntry]) -> None:
        """Slurm has given their GPU to another job, so they may have ended without our hearing of it."""
        for check in [self.reconcile_soon(job.id) for job in in_the_way]:
            check.join(5)

    def _admit_again(self, job: LedgerEntry) -> None:
        """Its cap has failed, so it now gets the watched level or a refusal. Its tasks are still waiting."""
        with self._lock(job.id):
            if job.phase is Phase.ADMITTED:
                self._roll_back(job)
        self.reconcile(job.id)

    def restore(self, job: LedgerEntry) -> None:
        """Put back whatever of a running job's enforcement is missing."""
        with self._lock(job.id):
            directory = self._node.directory(job.id)
            if job.active and not (directory.has(RELEASED) or directory.has(REFUSED)):
                self._enforce(job)

    def release(self, job_id: int) -> None:
        """The epilog's call."""
        with self._lock(job_id):
            if job := self._node.ledger.get(job_id):
                self._finish(job)
            if not self._node.ledger.get(job_id):
                self._node.directory(job_id).remove()

    def _roll_back(self, job: LedgerEntry) -> None:
        job.enter(Phase.REFUSED)
        self._node.ledger.save(job)
        self._clean_up(job)

    def _finish_unreleased(self, job: LedgerEntry) -> None:
        """A job that was never let start has lost nothing, and may have had no directory for its epilog."""
        directory = self._node.directory(job.id)
        self._finish(job, End.LOST if directory.has(ENV) and not directory.has(RELEASED) else None)

    def _finish(self, job: LedgerEntry, end: End | None = None) -> None:
        if job.active:
            self.enforcer.take_last_sample(job)
            self.cuda_logs.read(job)
            self._node.retries.requeue(job)
            self._close(job, end)
        self._clean_up(job)

    def _close(self, job: LedgerEntry, end: End | None = None) -> None:
        """Make the job's figures final."""
        if end and job.end is End.OK:
            job.end = end
        job.enter(Phase.ENDING)
        self._node.ledger.save(job)

    def _clean_up(self, job: LedgerEntry) -> None:
        """A failure leaves the job in the ledger, to be tried again."""
        try:
            try:
                if job.phase is Phase.ENDING:
                    self._report(job.part(self._node.name))
            finally:
                self.enforcer.dismantle(job)
            if job.phase is Phase.ENDING:
                self._node.directory(job.id).remove()
            self._node.ledger.drop(job)
            job.enter(Phase.RELEASED)
            self._node.retries.resize_soon()
        except (FractionError, OSError) as error:
            log.error("job %d: cannot clean up yet: %s", job.id, describe(error))
        else:
            log.info("job %d: released, end=%s", job.id, job.end.value)

    def reconcile_soon(self, job_id: int) -> threading.Thread:
        return self._node.background.start(f"job {job_id}: reconcile it", lambda: self.reconcile(job_id))

    def reconcile(self, job_id: int) -> None:
        """Compare what we have of a job, in the ledger or on disk, with what Slurm says."""
        with self._lock(job_id):
            job, directory = self._node.ledger.get(job_id), self._node.directory(job_id)
            if job and (not job.active or directory.has(RELEASED)):
                self._finish(job)
            elif not job and (
                directory.has(RELEASED) or not (directory.path.exists() or self.claims.has(job_id))
            ):
                directory.remove()
            else:
                self._reconcile_with(self._node.slurm.job(job_id), job_id)

    def _reconcile_with(self, found: SlurmJob | None, job_id: int) -> None:
        job, directory = self._node.ledger.get(job_id), self._node.directory(job_id)
        running = found if found and found.holds_resources and self._node.name in found.shards else None
        self.claims.follow(job_id, found)
        if job:
            # A completing job's epilog is still to come.
            if not (_is_run_of(job, found) and found and (running or found.state == "COMPLETING")):
                self._finish_unreleased(job)
        elif not running:
            directory.remove()
        elif directory.has(REFUSED):
            reason = "it was refused earlier, while slurmctld could not be reached"
            reject_job(self._node.slurm, directory, job_id, running.address, running.uid, reason, retry=True)
        else:
            self._admit(running)
