"""A job's life on this node: admitted by the prolog, released by the epilog, and reconciled in between."""

from __future__ import annotations

import functools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable

from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.processes import Process
from slurm_fraction.core.record import request_in
from slurm_fraction.core.request import Level, Request
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.node import output, whole_gpus
from slurm_fraction.node.accounting.part import End, Part
from slurm_fraction.node.admission import Admission, boot_id
from slurm_fraction.node.background import Background
from slurm_fraction.node.caps import Caps, LevelUnknown
from slurm_fraction.node.detours import Detours
from slurm_fraction.node.enforcer import Enforcer
from slurm_fraction.node.gpus import Gpus
from slurm_fraction.node.health import Health
from slurm_fraction.node.job import Job
from slurm_fraction.node.jobdir import ENV, REFUSED, RELEASED, JobDir
from slurm_fraction.node.ledger import Ledger
from slurm_fraction.node.refusal import hold_back, turn_away
from slurm_fraction.node.sharing.supervisor import Supervisor
from slurm_fraction.node.trials import Trials
from slurm_fraction.node.watchdog import Watchdog
from slurm_fraction.nvidia.nvml import Device
from slurm_fraction.slurm import jobs
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.steps import Steps

log = logging.getLogger(__name__)

#: How long a whole-GPU job waits for a trial client to leave its GPU.
_TRIAL_PATIENCE = 20.0


def _is_run_of(job: Job, found: jobs.Job | None) -> bool:
    """A requeued job keeps its id, and so may a later job once ids have wrapped."""
    return bool(
        found and (found.start_time, found.restart_count) == (job.run.start_time, job.run.restart_count)
    )


class Agent:
    def __init__(self, config: Config, node: str, report: Callable[[Part], None]) -> None:
        self.node = node
        self.paths = paths = config.paths.on_node(node)
        client = SlurmClient(config.paths.slurm_bin_dir)
        self._steps = steps = Steps(node, paths.cgroup_root, client)
        #: Jobs that Slurm has said hold no shards here, and that have no claim to show it.
        self.bystanders: set[int] = set()
        #: Slurm's indices of the idle GPUs on which a trial client may be running.
        self._on_trial: set[int] = set()
        self.claims = whole_gpus.Claims(paths.run_dir, node)
        self._detours = Detours(client, paths.state_dir, node)
        self.health = Health(client, node, self._detours)
        self._report = report
        self._slurm = jobs.connect(client)
        self._job_locks: weakref.WeakValueDictionary[int, threading.Lock] = weakref.WeakValueDictionary()
        self._job_locks_guard = threading.Lock()
        self.background = background = Background()
        self.ledger = ledger = Ledger(paths.state_dir)
        self.gpus = gpus = Gpus(client, node)
        self.supervisor = supervisor = Supervisor(paths.run_dir, config, ledger)
        self.watchdog = watchdog = Watchdog(
            config.sample_interval, ledger, gpus, steps, supervisor, self._slurm, background
        )
        caps = Caps(paths.cgroup_root, ledger, gpus, steps, client)
        self.trials = Trials(paths.run_dir, supervisor)
        self.admission = Admission(config, node, ledger, gpus, caps, supervisor, self.trials)
        self.enforcer = Enforcer(
            paths, ledger, gpus, steps, caps, supervisor, watchdog, self._slurm, background
        )
        self.enforcer.on_cap_failure = self._admit_again
        watchdog.listeners.append(lambda sample: self.notice(sample.strangers))
        for job in ledger.running():
            for share in job.shares:
                share.usage.incomplete = True
                share.usage.accounted &= job.boot_id == boot_id()
            if job.boot_id != boot_id():
                job.cgroup = None
                self._close(job, End.LOST)

    def directory(self, job_id: int) -> JobDir:
        return JobDir(self.paths.run_dir, job_id)

    def _lock(self, job_id: int) -> threading.Lock:
        """Taken before any GPU's lock."""
        with self._job_locks_guard:
            return self._job_locks.setdefault(job_id, threading.Lock())

    def admit(self, job_id: int, uid: int, gpus: str = "") -> bool:
        """The prolog's call, for every job with a GPU. Whatever goes wrong, the prolog need not fail.

        Return whether Slurm says that the job is running, and holds no shards here.
        """
        with self._lock(job_id):
            directory = self.directory(job_id)
            try:
                found = self._slurm.job(job_id, jobs.OnNode(self.node, gpus))
            except FractionError as error:
                hold_back(self._slurm, directory, job_id, uid, error)
                return False
            if (earlier := self.ledger.get(job_id)) and (earlier.ending or not _is_run_of(earlier, found)):
                self._finish_unreleased(earlier)
            self.claims.follow(job_id, found)
            running = found if found and found.holds_resources else None
            if running and self.node in running.shards:
                directory.forget(REFUSED, RELEASED)
                self._admit(running)
                return False
            if not self.ledger.get(job_id):
                self._remove_directory(job_id)
        if not running:
            return False
        if not self.claims.has(job_id):
            self.bystanders.add(job_id)
        if self.node in running.whole_gpus:
            self._make_way_for(running)
        return True

    def _make_way_for(self, whole: jobs.Job) -> None:
        wait_until(lambda: self._on_trial.isdisjoint(whole.whole_gpus[self.node]), _TRIAL_PATIENCE)
        self._verify(whole_gpus.in_the_way(self.ledger.jobs(), whole, self.node))
        whole_gpus.wait_or_turn_away(
            self._slurm,
            self.directory(whole.id),
            whole,
            self.node,
            lambda: whole_gpus.in_the_way(self.ledger.running(), whole, self.node),
        )

    def try_gpu(self, index: int, device: Device, level: Level) -> bool:
        """Run a trial client if no job would notice, and return whether the GPU is known to take fractions.

        Raises if it is known not to. The caller holds the GPU's lock.
        """
        uuid = device.uuid
        if self.trials.passed(uuid) or (self.ledger.running_on(uuid) and not self.trials.in_doubt(uuid)):
            return True
        # As with a claim, each side leaves its mark before it looks for the other's.
        self._on_trial.add(index)
        try:
            if self.ledger.running_on(uuid) or self.claims.on(index) or device.processes():
                return False
            self.trials.require(device, level)
            return True
        finally:
            self._on_trial.discard(index)

    def check_in(self, pid: int, uid: int) -> int:
        """Return the job that a process is in, and admit it if no prolog has.

        Slurm skips the prolog of a requeued job that starts again on the same node within two minutes.
        """
        process = Process.find(pid)
        job_id = self._steps.job_of(process) if process and process.real_uid() == uid else None
        if job_id is None:
            raise FractionError("this process is in no job")
        if not self._see_to(job_id, uid):
            raise FractionError(f"slurmctld does not confirm that job {job_id} is running")
        return job_id

    def _see_to(self, job_id: int, uid: int) -> bool:
        """Return whether the job either has no fraction, or has word in its directory for its tasks."""
        directory = self.directory(job_id)

        def has_word() -> bool:
            return directory.path.exists() and not directory.has(RELEASED)

        has_no_fraction = job_id in self.bystanders or self.claims.has(job_id)
        return has_no_fraction or has_word() or self.admit(job_id, uid) or has_word()

    def notice(self, pids: Iterable[int]) -> None:
        """Check in processes that are on a GPU, since their TaskProlog may have been subverted."""
        for pid in pids:
            self.background.start(f"find the job of process {pid}", functools.partial(self._notice, pid))

    def _notice(self, pid: int) -> None:
        process = Process.find(pid)
        job_id = self._steps.job_of(process) if process else None
        if process and job_id is not None and (uid := process.real_uid()) is not None:
            self._see_to(job_id, uid)

    def _admit(self, found: jobs.Job) -> None:
        directory = self.directory(found.id)
        job = self.ledger.get(found.id)
        arrived_at = time.monotonic()
        try:
            if job and job.ending:
                raise FractionError("its previous run on this node has not been cleaned up yet")
            job = job or self._enter(found)
            self._enforce(job, arrived_at)
        except LevelUnknown as error:
            hold_back(self._slurm, directory, found.id, found.uid, error)
        except Exception as error:
            if not isinstance(error, (FractionError, OSError)):
                log.exception("job %d: a bug kept it from starting", found.id)
            if job and not job.ending:
                if directory.has(ENV):
                    # Its tasks may be running, so it keeps what it has until `restore` has put back the rest.
                    log.error("job %d: cannot renew its limits yet: %s", job.id, describe(error))
                    return
                self._roll_back(job)
            turn_away(self._slurm, directory, found.id, found.address, found.uid, describe(error), retry=True)
            self._detours.divert(found, describe(error))

    def _enforce(self, job: Job, arrived_at: float = 0.0) -> None:
        if not self.directory(job.id).has(ENV):
            self.claims.keep_off(job, self._slurm)
        self.enforcer.enforce(job, arrived_at)

    def _enter(self, found: jobs.Job) -> Job:
        request = request_in(found.submitted_record) or Request()
        shares = self.admission.shares(found, request)
        uuids = [share.uuid for share in shares]
        if self.admission.conflict(shares, request):
            self._verify(job for uuid in uuids for job in self.ledger.running_on(uuid))
        with self.gpus.locked(uuids):
            job = self.admission.decide(found, request, shares)
            for share in shares:
                if self.directory(job.id).has(ENV):
                    # It is running already, and its ledger entry was lost.
                    share.usage.incomplete, share.usage.accounted = True, False
            self.ledger.add(job)
        sizes = ", ".join(f"{format_mib(share.mib)} of {share.uuid}" for share in shares)
        log.info(
            "job %d: admitted: %s, mode %s, level %s", job.id, sizes, request.mode.value, job.level.value
        )
        return job

    def _verify(self, in_the_way: Iterable[Job]) -> None:
        """Slurm has given their GPU to another job, so they may have ended without our hearing of it."""
        for check in [self.reconcile_soon(job.id) for job in in_the_way]:
            check.join(5)

    def _admit_again(self, job: Job) -> None:
        """Its cap has failed, so it now gets the watched level or a refusal. Its tasks are still waiting."""
        with self._lock(job.id):
            if not job.ending:
                self._roll_back(job)
        self.reconcile(job.id)

    def restore(self, job: Job) -> None:
        """Put back whatever of a running job's enforcement is missing."""
        with self._lock(job.id):
            directory = self.directory(job.id)
            if not (job.ending or directory.has(RELEASED) or directory.has(REFUSED)):
                self._enforce(job)

    def release(self, job_id: int) -> None:
        """The epilog's call."""
        with self._lock(job_id):
            if job := self.ledger.get(job_id):
                self._finish(job)
            if not self.ledger.get(job_id):
                self._remove_directory(job_id)

    def _roll_back(self, job: Job) -> None:
        job.refused = True
        self._close(job)
        self._clean_up(job)

    def _finish_unreleased(self, job: Job) -> None:
        """A job that was never let start has lost nothing, and may have had no directory for its epilog."""
        directory = self.directory(job.id)
        self._finish(job, End.LOST if directory.has(ENV) and not directory.has(RELEASED) else None)

    def _finish(self, job: Job, end: End | None = None) -> None:
        if not job.ending:
            self.enforcer.take_last_sample(job)
            job.oom = output.tells_of_refusal(job)
            self._close(job, end)
        self._clean_up(job)

    def _close(self, job: Job, end: End | None = None) -> None:
        """Make the job's figures final."""
        if end and job.end is End.OK:
            job.end = end
        job.ending = True
        self.ledger.save(job)

    def _clean_up(self, job: Job) -> None:
        """A failure leaves the job in the ledger, to be tried again."""
        try:
            try:
                if not job.refused:
                    self._report(job.part(self.node))
            finally:
                self.enforcer.dismantle(job)
            if not job.refused:
                self.directory(job.id).remove()
            self.ledger.drop(job)
        except (FractionError, OSError) as error:
            log.error("job %d: cannot clean up yet: %s", job.id, describe(error))
        else:
            log.info("job %d: released, end=%s", job.id, job.end.value)

    def _remove_directory(self, job_id: int) -> None:
        directory = self.directory(job_id)
        if directory.path.exists():
            directory.remove()

    def reconcile_soon(self, job_id: int) -> threading.Thread:
        return self.background.start(f"job {job_id}: reconcile it", lambda: self.reconcile(job_id))

    def reconcile(self, job_id: int) -> None:
        """Compare what we have of a job, in the ledger or on disk, with what Slurm says."""
        with self._lock(job_id):
            job, directory = self.ledger.get(job_id), self.directory(job_id)
            if job and (job.ending or directory.has(RELEASED)):
                self._finish(job)
            elif not job and (
                directory.has(RELEASED) or not (directory.path.exists() or self.claims.has(job_id))
            ):
                self._remove_directory(job_id)
            else:
                self._reconcile_with(self._slurm.job(job_id), job_id)

    def _reconcile_with(self, found: jobs.Job | None, job_id: int) -> None:
        job, directory = self.ledger.get(job_id), self.directory(job_id)
        running = found if found and found.holds_resources and self.node in found.shards else None
        self.claims.follow(job_id, found)
        if job:
            # A completing job's epilog is still to come.
            if not (_is_run_of(job, found) and found and (running or found.state == "COMPLETING")):
                self._finish_unreleased(job)
        elif not running:
            self._remove_directory(job_id)
        elif directory.has(REFUSED):
            reason = "it was refused earlier, while slurmctld could not be reached"
            turn_away(self._slurm, directory, job_id, running.address, running.uid, reason, retry=True)
        else:
            self._admit(running)
