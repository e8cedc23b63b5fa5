"""Stopping a job's GPU processes, and telling the job and its neighbours why."""

from __future__ import annotations

import functools
import logging
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from slurm_fraction.core.errors import describe
from slurm_fraction.core.processes import Process
from slurm_fraction.core.request import Mode
from slurm_fraction.node.limit import verdict
from slurm_fraction.node.limit.events import Event, StoppedAgain
from slurm_fraction.node.limit.verdict import Violation
from slurm_fraction.node.measure.sample import Sample
from slurm_fraction.node.mps.supervisor import Supervisor
from slurm_fraction.node.publish.notices import NOTICE_DELAY, Notices
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.runtime.inbox import Inbox
from slurm_fraction.node.state.entry import LedgerEntry
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.node.state.part import End

log = logging.getLogger(__name__)

#: How long a kill waits for its notice to be sent, and for a job's own MPS server to let go of the process.
_COURTESY_TIMEOUT = 0.5
#: A killed process that is still on the GPU after this long is stopped again.
_STOP_AGAIN_AFTER = 3.0


@dataclass
class Stopper:
    ledger: Ledger
    mps: Supervisor
    notices: Notices
    events: Inbox[Event]
    background: Background
    clock: Clock

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        #: The processes that are being stopped.
        self.stopping: set[Process] = set()
        self.counts: Counter[End] = Counter()

    def stop(self, violation: Violation, sample: Sample) -> None:
        """Tell the job why, and then end the processes. The first time, the job's script runs on."""
        job = violation.job
        for neighbour in violation.starved:
            if not neighbour.starved:
                self._tell_starved(neighbour)
        # NVML lists a process until the driver has freed its memory, and the first may be on another GPU.
        still_there = {process.pid for process in sample.holdings[job.id].processes}
        still_there.update(filter(Process.find, job.first_violators))
        ends_job = verdict.is_second(violation, still_there)
        with self._lock:
            if self.stopping.issuperset(violation.processes):
                return
            # Slurm's signals would meet the job's other MPS clients in mid-kernel.
            chosen = sample.holdings[job.id].processes if ends_job else violation.processes
            victims = [process for process in chosen if process not in self.stopping]
            self.stopping.update(victims)
        try:
            task = functools.partial(self._finish, job, victims, self.announce(violation, ends_job), ends_job)
            self.background.start_another(f"job {job.id}: stop process {victims[0].pid}", task)
        except Exception:
            self._forget(victims)
            raise

    def _finish(
        self, job: LedgerEntry, victims: list[Process], told: threading.Event, ends_job: bool
    ) -> None:
        try:
            # The job often ends with these processes, and a notice that comes later is dropped.
            self.clock.wait(told, _COURTESY_TIMEOUT)
            self.clock.sleep(NOTICE_DELAY)
            self.kill(job, victims)
            if ends_job:
                self.events.put(StoppedAgain(job))
            self.clock.sleep(_STOP_AGAIN_AFTER)
        finally:
            self._forget(victims)

    def _forget(self, victims: list[Process]) -> None:
        with self._lock:
            self.stopping.difference_update(victims)

    def announce(self, violation: Violation, ends_job: bool = False) -> threading.Event:
        """Note a stop in the job's figures, the metrics and the log, and tell the job."""
        job, reason = violation.job, violation.reason
        if violation.end:
            self.counts[violation.end] += 1
            if job.end is End.OK:
                job.end = violation.end
        if violation.is_own_fault and not job.first_violators:
            job.first_violators = [process.pid for process in violation.processes]
        self.ledger.save_soon(job)
        if ends_job:
            log.warning("job %d: cancelling it for a second violation: %s", job.id, reason)
            message = f"cancelling job {job.id}, for this is the second time: {reason}"
            return self.notices.send(job.id, "its end", message)
        log.warning("job %d: stopping its GPU processes: %s", job.id, reason)
        warning = ". The next time, the job is cancelled" if violation.is_own_fault else ""
        message = f"stopping the GPU processes of job {job.id}: {reason}{warning}"
        return self.notices.send(job.id, "a stop", message)

    def _tell_starved(self, job: LedgerEntry) -> None:
        log.warning("job %d: a neighbour may have left it short", job.id)
        job.starved = True
        self.ledger.save_soon(job)
        message = (
            f"another job took more than its share of the GPU of job {job.id}, and is being stopped. "
            "If CUDA has just refused this job memory or a context, that is the cause"
        )
        self.notices.send(job.id, "its neighbour", message)

    def kill(self, job: LedgerEntry, processes: Sequence[Process]) -> None:
        """End every process, even if MPS fails to let go of them or another cannot be killed."""
        pids = [process.pid for process in processes]
        try:
            ended = self.background.start(
                f"job {job.id}: end MPS client {pids[0]}", lambda: self.mps.end_clients(job, pids)
            )
            # Only a shared server has neighbours for whom a safe end is worth a longer wait.
            self.clock.wait(ended, None if job.request.mode is Mode.SM else _COURTESY_TIMEOUT)
        finally:
            for process in processes:
                try:
                    process.kill()
                except OSError as error:
                    log.error("job %d: cannot kill process %d yet: %s", job.id, process.pid, describe(error))
