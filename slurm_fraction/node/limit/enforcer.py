"""Putting an admitted job's limits in place, keeping them there, and taking them away."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from pathlib import Path

from slurm_fraction.core.commands import CommandError, CommandTimeout
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.request import Level, Mode
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.node.context import Node
from slurm_fraction.node.limit import environment
from slurm_fraction.node.limit.caps import Caps
from slurm_fraction.node.limit.verdict import Violation
from slurm_fraction.node.limit.watchdog import Watchdog
from slurm_fraction.node.measure.cuda_logs import CudaLogs
from slurm_fraction.node.measure.sampler import Sample
from slurm_fraction.node.mps.servers import SharedServers
from slurm_fraction.node.state.entry import LedgerEntry, Phase
from slurm_fraction.node.state.jobdir import ENV
from slurm_fraction.nvidia.daemon import MpsError, MpsMissing

log = logging.getLogger(__name__)

_EVICTION_TIMEOUT = 30.0
#: A step that has run for this long outside any job cgroup will not get one.
_CGROUP_TIMEOUT = 10.0
_CAP_ATTEMPTS = 3


class Enforcer:
    def __init__(
        self,
        node: Node,
        caps: Caps,
        watchdog: Watchdog,
        servers: SharedServers,
        cuda_logs: CudaLogs,
        on_cap_failure: Callable[[LedgerEntry], None],
    ) -> None:
        self._node, self._caps, self._watchdog = node, caps, watchdog
        self._cuda_logs, self._on_cap_failure = cuda_logs, on_cap_failure
        self._servers = servers

    def enforce(self, job: LedgerEntry, arrived_at: float = 0.0) -> None:
        """Bring everything about a job into place. Safe to repeat, from whatever state."""
        with self._node.gpus.locked(job.uuids):
            if not job.active:
                return
            directory = self._node.directory(job.id)
            # The file is what lets tasks start, and an earlier agent may have written it.
            job.enter(Phase.LIMITED if directory.has(ENV) else Phase.ADMITTED)
            started = job.phase is Phase.LIMITED
            for uuid in job.uuids:
                self._watchdog.watch(uuid)
            if not started:
                directory.open_to(job.uid)
            directory.mark_run(job.run.restart_count)
            if started and job.request.burst_mib:
                for uuid in job.uuids:
                    self._watchdog.look(uuid)  # Or a new agent would renew its cap without the loan.
            try:
                self._prepare_mps(job, started, arrived_at)
            except (CommandTimeout, MpsMissing):
                raise
            except (CommandError, MpsError) as error:
                # A daemon may have died under our hands, or borrowers have taken the room for a server.
                log.warning("job %d: setting up MPS once more: %s", job.id, describe(error))
                self._prepare_mps(job, started, arrived_at)
            if job.level is Level.HARD and not (job.cgroup and Path(job.cgroup).exists()):
                directory.forget(ENV)
                job.enter(Phase.ADMITTED)
                name = f"job {job.id}: cap run {job.run.restart_count}"
                self._node.background.start(name, lambda: self._cap_on_sight(job))
            elif started:
                self._renew_cap(job)
            else:
                self._let_start(job)

    def _prepare_mps(self, job: LedgerEntry, started: bool, arrived_at: float) -> None:
        if not started:
            for uuid in job.uuids:
                self._reclaim(uuid)
        if job.request.mode is Mode.SM:
            self._servers.prepare(job, started, arrived_at)
        self._node.mps.ensure(job, started)

    def _reclaim(self, uuid: str) -> None:
        """Free a newcomer's client slots, and what the driver would not take back for it or its server."""
        jobs = self._node.ledger.running_on(uuid)
        if len(jobs) > 1 and jobs[0].request.mode is Mode.SM:
            self._watchdog.look(uuid)  # A neighbour may have filled the server since the last sample.
        bursting = any(job.request.burst_mib for job in jobs)
        if not (bursting or self._watchdog.is_crowded(uuid)):
            return

        def settled() -> bool:
            return not self._watchdog.violations(uuid, self._watchdog.look(uuid))

        # A borrower may have grown between the first sample and the cap that followed from it.
        if not wait_until(lambda: settled() and settled(), _EVICTION_TIMEOUT):
            raise FractionError(f"another job's processes on {uuid} do not give back what they borrowed")

    def _cap_on_sight(self, job: LedgerEntry) -> None:
        with self._node.directory(job.id).keeping_tasks_waiting():
            try:
                self._await_cgroup(job)
            except (FractionError, OSError) as error:
                self._caps.give_up(job, describe(error))
                self._on_cap_failure(job)

    def _await_cgroup(self, job: LedgerEntry) -> None:
        """Slurm makes the cgroup after the prolog, or for an idle allocation much later."""
        began = checked = time.monotonic()
        had_step = False
        scope = None
        while job.active:
            scope = scope or self._node.steps.scope()
            cgroup = self._node.steps.cgroup_of_job(scope, job.id) if scope else None
            if cgroup and self._adopt_cgroup(job, cgroup):
                return
            if not cgroup and time.monotonic() - checked > _CGROUP_TIMEOUT:
                has_step = self._node.steps.has_step(job.id)
                if had_step and has_step:
                    raise FractionError("Slurm makes no cgroup for jobs; set ProctrackType=proctrack/cgroup")
                checked, had_step = time.monotonic(), has_step
            time.sleep(min(0.25, max(0.005, (time.monotonic() - began) / 20)))

    def _adopt_cgroup(self, job: LedgerEntry, cgroup: Path) -> bool:
        with self._node.gpus.locked(job.uuids):
            if not job.active:
                return True
            job.cgroup = str(cgroup)
            self._node.ledger.save(job)
            for _ in range(_CAP_ATTEMPTS):
                try:
                    self._let_start(job)
                    return True
                except (FractionError, OSError) as error:
                    failure = error
                    # Its only step was quicker than we were, or it already holds more than the limit,
                    # which the driver then refuses. Neither is a reason to distrust the hard level.
                    if not cgroup.exists() or self._end_early_processes(job, job.uuids):
                        return False
            raise failure

    def _renew_cap(self, job: LedgerEntry) -> None:
        """A running job is not to blame for a limit that the driver lost. The watchdog covers the gap."""
        for uuid in self._caps.apply(job):
            log.warning("job %d: %s had lost its limit; is persistence mode on?", job.id, uuid)

    def _let_start(self, job: LedgerEntry) -> None:
        self._end_early_processes(job, self._caps.apply(job))
        max_sm_pct, gpus = self._node.config.max_gpu_sm, self._node.gpus
        directory = self._node.directory(job.id)
        self._cuda_logs.create(job)
        if job.request.retries:
            directory.allow_retry()
        node = (self._node.paths.socket, gpus.devices(), gpus.files(), gpus.driver_version())
        directory.write(ENV, environment.lines(job, max_sm_pct, *node, self._cuda_logs.path(job)))
        job.enter(Phase.LIMITED)

    def _end_early_processes(self, job: LedgerEntry, uuids: list[str]) -> bool:
        """Memory that was allocated before the limit existed is never charged to it."""
        found = False
        for sample in [self._watchdog.look(uuid) for uuid in uuids]:
            if (holding := sample.holdings.get(job.id)) and holding.processes:
                reason = "they reached the GPU before its memory limit was in place"
                self._watchdog.stop(Violation(job, holding.processes, reason), sample)
                found = True
        return found

    def follow(self, sample: Sample) -> None:
        self._servers.note_departures(job for job, _ in sample.left)
        for job in {job for job, _ in sample.arrived if job.cgroup}:
            # A new step may have enabled the controller below the job again.
            self.check_cap(job)

    def check_cap(self, job: LedgerEntry) -> None:
        def check() -> None:
            with self._node.gpus.locked(job.uuids):
                # A job's first limit is left to `_let_start`, which also ends processes that came before it.
                if job.phase is Phase.LIMITED:
                    self._renew_cap(job)

        self._node.background.start(f"job {job.id}: check its limit", check)

    def take_last_sample(self, job: LedgerEntry) -> None:
        """Also ends what the job has left on its GPUs, which must be clean for whoever comes next."""
        for share in job.shares:
            try:
                holding = self._watchdog.look(share.uuid, closing=job).holdings.get(job.id)
            except FractionError as error:
                log.error("job %d: no last sample: %s", job.id, describe(error))
                share.usage.accounted = False
                share.usage.waits.add(time.time() - job.admitted_at)
                continue
            if holding and (
                left := [p for p in holding.processes if self._node.steps.job_of(p) in (job.id, None)]
            ):
                self._watchdog.kill(job, left)

    def dismantle(self, job: LedgerEntry) -> None:
        with self._node.gpus.locked(job.uuids):
            self._node.mps.remove(job)
            self._caps.clear(job)
            for uuid in job.uuids:
                self._caps.adjust_borrowers(uuid)
