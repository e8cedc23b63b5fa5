"""Watching each shared GPU, and stopping a job that holds more than it may."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence

from slurm_fraction.accounting.part import End
from slurm_fraction.errors import FractionError, describe
from slurm_fraction.node.background import Background
from slurm_fraction.node.gpus import Gpus
from slurm_fraction.node.job import Job
from slurm_fraction.node.ledger import Ledger
from slurm_fraction.node.refusal import NOTICE_DELAY
from slurm_fraction.node.sampler import Holding, Sample, Sampler
from slurm_fraction.node.sharing.supervisor import Supervisor
from slurm_fraction.nvidia.trial import CONTEXT_MIB
from slurm_fraction.processes import Process
from slurm_fraction.request import Mode
from slurm_fraction.sizes import format_mib
from slurm_fraction.slurm.jobs import Controller
from slurm_fraction.slurm.steps import Steps

log = logging.getLogger(__name__)

#: NVML's figures move by a few pages as the driver works, and a job at its limit must not die of that.
TOLERANCE_MIB = 32
#: A process that the driver holds to its limit must never die of NVML's count, which may add its context.
LIMITED_TOLERANCE_MIB = CONTEXT_MIB

#: Many jobs are quick trials, so a new job is sampled more often.
_YOUNG_FOR, _YOUNG_INTERVAL = 3.0, 0.1
_NOTICE_PATIENCE = 0.5


def choose_evictions(borrowed: Sequence[tuple[Holding, int]], unallocated_mib: int) -> list[Holding]:
    """Of holdings and what each has borrowed, those that must go. The newest jobs lose the least work."""
    excess = sum(mib for _, mib in borrowed) - unallocated_mib
    evicted = []
    for holding, mib in sorted(borrowed, key=lambda pair: -pair[0].job.admitted_at):
        if excess > TOLERANCE_MIB:
            evicted.append(holding)
            excess -= mib
    return evicted


class Watchdog:
    """Each GPU has a thread of its own, which ends with the GPU's last job."""

    def __init__(
        self,
        interval: float,
        ledger: Ledger,
        gpus: Gpus,
        steps: Steps,
        supervisor: Supervisor,
        slurm: Controller,
        background: Background,
    ) -> None:
        self._interval = interval
        self._ledger = ledger
        self._gpus = gpus
        self._steps = steps
        self._supervisor = supervisor
        self._slurm = slurm
        self._background = background
        self._lock = threading.Lock()
        self._wakers: dict[str, threading.Event] = {}
        self._stopping: set[Process] = set()
        self.samplers: dict[str, Sampler] = {}
        self.stops: Counter[End] = Counter()
        self.listeners: list[Callable[[Sample], None]] = []

    def watch(self, uuid: str) -> None:
        with self._lock:
            if uuid not in self._wakers:
                waker = threading.Event()
                threading.Thread(target=self._loop, args=(uuid, waker), name=uuid, daemon=True).start()
                self._wakers[uuid] = waker
            self._wakers[uuid].set()

    def _loop(self, uuid: str, waker: threading.Event) -> None:
        trouble = None
        while True:
            with self._lock:
                if not (jobs := self._ledger.running_on(uuid)):
                    del self._wakers[uuid]
                    return
            young = time.time() - max(job.admitted_at for job in jobs) < _YOUNG_FOR
            interval = min(self._interval, _YOUNG_INTERVAL) if young else self._interval
            # All GPUs' threads wake on the same beat: waking an idle core costs more than the look itself.
            if waker.wait(interval - time.monotonic() % interval):
                waker.clear()
                # Not at once: the job that woke us is starting, and has no use for the competition.
                time.sleep(_YOUNG_INTERVAL)
            try:
                if self._sampler(uuid).has_news():
                    self.look(uuid)
                trouble = None
            except Exception as error:
                if describe(error) != trouble:
                    trouble = describe(error)
                    log.error(
                        "cannot watch %s: %s", uuid, trouble, exc_info=not isinstance(error, FractionError)
                    )

    def _sampler(self, uuid: str) -> Sampler:
        if uuid not in self.samplers:
            fresh = Sampler(
                self._gpus.device(uuid), self._ledger, self._steps, self._supervisor, self._interval
            )
            self.samplers.setdefault(uuid, fresh)
        return self.samplers[uuid]

    def look(self, uuid: str, closing: bool = False) -> Sample:
        """Sample the GPU now, and start to stop whoever is over."""
        sample = self._sampler(uuid).sample(closing)
        for job, pid in sample.left:
            if job.request.burst_mib and job.end is End.OK and self._supervisor.evicted_by_driver(pid):
                self._announce(job, End.EVICTED, "the driver took back GPU memory that it had borrowed")
        for holding, end, reason in self.offenders(uuid, sample):
            self.stop(holding, end, reason)
        for listener in self.listeners:
            listener(sample)
        return sample

    def offenders(self, uuid: str, sample: Sample) -> list[tuple[Holding, End, str]]:
        found = []
        borrowed = []
        for holding in sample.holdings.values():
            job = holding.job
            if uuid not in job.uuids:
                found.append((holding, End.OVER_LIMIT, f"it used {uuid}, which was not allocated to it"))
                continue
            share = job.share(uuid)
            if self._is_over(holding, uuid):
                held, limit = format_mib(holding.mib), format_mib(share.limit_mib)
                reason = f"it held {held} of GPU memory, over its limit of {limit}; ask for more with --gres"
                found.append((holding, End.OVER_LIMIT, reason))
            elif min(holding.mib, share.limit_mib) > share.mib:
                borrowed.append((holding, holding.mib - share.mib))
        if borrowed:
            for holding in choose_evictions(borrowed, self._ledger.unallocated_mib(uuid)):
                held, request = format_mib(holding.mib), format_mib(holding.job.share(uuid).mib)
                reason = f"it held {held} with {request} guaranteed, and another job needs what it borrowed"
                found.append((holding, End.EVICTED, reason))
        return found

    def _is_over(self, holding: Holding, uuid: str) -> bool:
        excess = holding.mib - holding.job.share(uuid).limit_mib
        if not TOLERANCE_MIB < excess <= LIMITED_TOLERANCE_MIB:
            return excess > TOLERANCE_MIB
        if holding.job.cgroup:
            return False
        # An MPS limit is for each process, so only a job with one process is held by it.
        first, *others = holding.processes
        return bool(others) or not self._gpus.device(uuid).is_mps_client(first.pid)

    def _announce(self, job: Job, end: End | None, reason: str) -> threading.Thread:
        log.warning("job %d: stopping its GPU processes: %s", job.id, reason)
        if end:
            self.stops[end] += 1
            if job.end is End.OK:
                job.end = end
                self._ledger.save(job)
        message = f"slurm-fraction: stopping the GPU processes of job {job.id}: {reason}"
        return self._background.start(f"job {job.id}: notify it", lambda: self._slurm.notify(job.id, message))

    def stop(self, holding: Holding, end: End | None, reason: str) -> None:
        """Tell the job why, then end its processes on this GPU. Its script runs on, as after any OOM kill."""
        with self._lock:
            victims = [process for process in holding.processes if process not in self._stopping]
            self._stopping.update(victims)
        if not victims:
            return
        notice = self._announce(holding.job, end, reason)

        def finish() -> None:
            try:
                # The job often ends with these processes, and a notice that comes later is dropped.
                notice.join(_NOTICE_PATIENCE)
                time.sleep(NOTICE_DELAY)
                self.kill(holding.job, victims)
                # NVML lists a process until the driver has freed its memory.
                time.sleep(_YOUNG_FOR)
            finally:
                with self._lock:
                    self._stopping.difference_update(victims)

        self._background.start(f"job {holding.job.id}: stop process {victims[0].pid}", finish)

    def kill(self, job: Job, processes: Sequence[Process]) -> None:
        pids = [process.pid for process in processes]
        ending = self._background.start(
            f"job {job.id}: end MPS client {pids[0]}", lambda: self._supervisor.end_clients(job, pids)
        )
        # Only a shared server has neighbours for whom a safe end is worth a longer wait.
        ending.join(None if job.request.mode is Mode.SM else _NOTICE_PATIENCE)
        for process in processes:
            process.kill()
