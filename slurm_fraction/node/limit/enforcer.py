"""Putting an admitted job's limits in place, keeping them there, and taking them away.

The agent calls each step in the phase that it belongs to. Every step can be repeated.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from slurm_fraction.core.commands import CommandError, CommandTimeout
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.request import Level, Mode
from slurm_fraction.node.limit import environment
from slurm_fraction.node.limit.caps import Caps
from slurm_fraction.node.limit.stopper import Stopper
from slurm_fraction.node.limit.verdict import Violation
from slurm_fraction.node.limit.watchdog import Watchdog
from slurm_fraction.node.measure.cuda_logs import CudaLogs
from slurm_fraction.node.measure.sampler import note_missed_sample
from slurm_fraction.node.mps.servers import SharedServers
from slurm_fraction.node.mps.supervisor import Supervisor
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.runtime.settings import Settings
from slurm_fraction.node.state.entry import LedgerEntry
from slurm_fraction.node.state.gpus import Gpus
from slurm_fraction.node.state.jobdir import ENV, RELEASED, JobDirs
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.node.state.phase import Phase
from slurm_fraction.nvidia.daemon import MpsError, MpsMissing
from slurm_fraction.slurm.local.steps import Steps

log = logging.getLogger(__name__)

_EVICTION_TIMEOUT = 30.0
#: A step that has run for this long outside any job cgroup will not get one.
_CGROUP_TIMEOUT = 10.0
_CAP_ATTEMPTS = 3


def lacks_cgroup(job: LedgerEntry) -> bool:
    """Whether the job's cap has to wait for Slurm to make the job's cgroup."""
    return job.level is Level.HARD and not (job.cgroup and Path(job.cgroup).exists())


@dataclass
class Enforcer:
    settings: Settings
    ledger: Ledger
    directories: JobDirs
    gpus: Gpus
    steps: Steps
    mps: Supervisor
    servers: SharedServers
    caps: Caps
    watchdog: Watchdog
    stopper: Stopper
    cuda_logs: CudaLogs
    background: Background
    clock: Clock

    def in_need_of_repair(self) -> list[LedgerEntry]:
        """Return the jobs of an earlier agent, and those whose MPS has died or whose renewal has failed.

        Their GPUs are watched from now on, since a repair may have to wait for a lock.
        """
        jobs = self.mps.in_need_of_repair(self.ledger.running())
        for job in jobs:
            self.watchdog.watch(job)
        return jobs

    def needs_repair(self, job: LedgerEntry) -> bool:
        return bool(self.mps.in_need_of_repair([job]))

    def set_up(self, job: LedgerEntry, arrived_at: float) -> None:
        """Give the job its watchdog, directory and MPS processes. The caller holds its GPUs' locks."""
        self.watchdog.watch(job)
        directory = self.directories.of(job.id)
        if not directory.has(ENV):
            directory.open_to(job.uid)
        directory.mark_run(job.run.restart_count)
        if job.phase is Phase.LIMITED and job.request.burst_mib:
            for uuid in job.uuids:
                # Without a sample, a new agent would renew the cap without the loan.
                self.watchdog.look(uuid)
        try:
            self._prepare_mps(job, arrived_at)
        except (CommandTimeout, MpsMissing):
            raise
        except (CommandError, MpsError) as error:
            self._prepare_mps_again(job, arrived_at, error)

    def _prepare_mps(self, job: LedgerEntry, arrived_at: float) -> None:
        started = job.phase is Phase.LIMITED
        if not started:
            for uuid in job.uuids:
                self._reclaim(uuid)
        if job.request.mode is Mode.SM:
            self.servers.prepare(job, started, arrived_at)
        self.mps.ensure(job, started)

    def _prepare_mps_again(self, job: LedgerEntry, arrived_at: float, error: FractionError) -> None:
        """A daemon may have died during the set-up, or borrowers may have taken the room for a server."""
        log.warning("job %d: setting up MPS once more: %s", job.id, describe(error))
        self._prepare_mps(job, arrived_at)

    def _reclaim(self, uuid: str) -> None:
        """Free a newcomer's client slots, and what the driver would not take back for it or its server."""
        jobs = self.ledger.running_on(uuid)
        if len(jobs) > 1 and jobs[0].request.mode is Mode.SM:
            self.watchdog.look(uuid)  # A neighbour may have filled the server since the last sample.
        bursting = any(job.request.burst_mib for job in jobs)
        if not (bursting or self.watchdog.is_crowded(uuid)):
            return

        def settled() -> bool:
            return not self.watchdog.violations(uuid, self.watchdog.look(uuid))

        # A borrower may have grown between the first sample and the cap that followed from it.
        if not self.clock.wait_until(lambda: settled() and settled(), _EVICTION_TIMEOUT):
            raise FractionError(f"another job's processes on {uuid} do not give back what they borrowed")

    def start_on_sight(self, job: LedgerEntry) -> bool:
        """Cap the job's cgroup as it appears, and let its tasks start. Return False if the job moves on."""
        directory = self.directories.of(job.id)
        with directory.keeping_tasks_waiting():
            for cgroup in self._poll_for_cgroup(job):
                with self.gpus.locked(job.uuids):
                    may_start = job.phase is Phase.ADMITTED and not directory.has(RELEASED)
                    if may_start and self._start_in(job, cgroup):
                        return True
        return False

    def _poll_for_cgroup(self, job: LedgerEntry) -> Iterator[Path]:
        """Yield the job's cgroup each time that it is seen, for as long as the job is only admitted.

        Slurm makes the cgroup after the prolog, or much later for an allocation that starts no step.
        """
        began = checked = self.clock.monotonic()
        had_step = False
        scope = None
        while job.phase is Phase.ADMITTED:
            scope = scope or self.steps.scope()
            if scope and (cgroup := self.steps.cgroup_of_job(scope, job.id)):
                yield cgroup
            elif self.clock.monotonic() - checked > _CGROUP_TIMEOUT:
                has_step = self.steps.has_step(job.id)
                if had_step and has_step:
                    raise FractionError("Slurm makes no cgroup for jobs; set ProctrackType=proctrack/cgroup")
                checked, had_step = self.clock.monotonic(), has_step
            self.clock.sleep(min(0.25, max(0.005, (self.clock.monotonic() - began) / 20)))

    def _start_in(self, job: LedgerEntry, cgroup: Path) -> bool:
        """Return False if the cap must be tried again later."""
        job.cgroup = str(cgroup)
        self.ledger.save(job)
        for _ in range(_CAP_ATTEMPTS):
            try:
                self.start(job)
                return True
            except (FractionError, OSError) as error:
                failure = error
                # The job's only step may have ended already, or the job may hold more than the limit, which
                # the driver then refuses. Neither is a reason to distrust the hard level.
                if not cgroup.exists() or self._end_early_processes(job, job.uuids):
                    return False
        raise failure

    def start(self, job: LedgerEntry) -> None:
        """Apply any cap, and let the job's tasks start. The caller holds the locks of the job's GPUs."""
        self._end_early_processes(job, self.caps.apply(job))
        self._write_environment(job)

    def renew(self, job: LedgerEntry) -> None:
        """Put back a running job's cap, and the file that its new tasks need. The caller holds the locks."""
        try:
            self._renew_cap(job)
            if not self.directories.of(job.id).has(ENV):
                self._write_environment(job)
        except Exception:
            self.mps.mark_for_repair(job)
            raise

    def _renew_cap(self, job: LedgerEntry) -> None:
        """A running job is not to blame for a limit that the driver lost. The watchdog covers the gap."""
        for uuid in self.caps.apply(job):
            log.warning("job %d: %s had lost its limit; is persistence mode on?", job.id, uuid)

    def _write_environment(self, job: LedgerEntry) -> None:
        directory, gpus = self.directories.of(job.id), self.gpus
        self.cuda_logs.create(job)
        if job.request.retries:
            directory.allow_retry()
        node = (self.settings.paths.socket, gpus.devices(), gpus.files(), gpus.driver_version())
        lines = environment.lines(job, self.settings.config.max_gpu_sm, *node, self.cuda_logs.path(job))
        directory.write(ENV, lines)

    def _end_early_processes(self, job: LedgerEntry, uuids: list[str]) -> bool:
        """Stop the job's processes, since memory that was taken before the cap is never charged to it."""
        found = False
        for sample in [self.watchdog.look(uuid) for uuid in uuids]:
            if (holding := sample.holdings.get(job.id)) and holding.processes:
                reason = "they reached the GPU before its memory limit was in place"
                self.stopper.stop(Violation(job, holding.processes, reason), sample)
                found = True
        return found

    def check_cap_soon(self, job: LedgerEntry) -> None:
        def check() -> None:
            with self.gpus.locked(job.uuids):
                # A job's first cap is left to `start`, which also ends the processes that came before it.
                if job.phase is Phase.LIMITED:
                    self._renew_cap(job)

        if job.cgroup:
            self.background.start(f"job {job.id}: check its limit", check)

    def check_caps_soon(self) -> None:
        for job in self.ledger.running():
            self.check_cap_soon(job)

    def take_last_sample(self, job: LedgerEntry) -> None:
        """Also end what the job has left on its GPUs, which must be clean for whoever comes next."""
        for share in job.shares:
            try:
                holding = self.watchdog.look(share.uuid, closing=job).holdings.get(job.id)
            except FractionError as error:
                note_missed_sample(job, share, error, self.clock.now())
                continue
            if holding and (left := [p for p in holding.processes if self.steps.job_of(p) in (job.id, None)]):
                self.stopper.kill(job, left)

    def dismantle(self, job: LedgerEntry) -> None:
        with self.gpus.locked(job.uuids):
            self.mps.remove(job)
            self.caps.clear(job)
            for uuid in job.uuids:
                self.caps.adjust_borrowers(uuid)
