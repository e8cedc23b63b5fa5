"""Watching each shared GPU, and stopping a job that holds more than it may."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence

from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.processes import Process
from slurm_fraction.core.request import Level, Mode
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.node import offences
from slurm_fraction.node.accounting.part import End
from slurm_fraction.node.background import Background
from slurm_fraction.node.gpus import Gpus
from slurm_fraction.node.job import Job
from slurm_fraction.node.ledger import Ledger
from slurm_fraction.node.offences import TOLERANCE_MIB, Offence
from slurm_fraction.node.refusal import NOTICE_DELAY
from slurm_fraction.node.sampler import Holding, Sample, Sampler
from slurm_fraction.node.sharing.supervisor import Supervisor
from slurm_fraction.nvidia.mps_features import FEWEST_CLIENTS, max_clients
from slurm_fraction.nvidia.trial import CONTEXT_MIB
from slurm_fraction.slurm.jobs import Controller
from slurm_fraction.slurm.steps import Steps

log = logging.getLogger(__name__)

#: A process that the driver holds to its limit must never die of NVML's count, which may add its context.
LIMITED_TOLERANCE_MIB = CONTEXT_MIB

#: Many jobs are quick trials, so a new job is sampled more often.
_YOUNG_FOR, _YOUNG_INTERVAL = 3.0, 0.1
_NOTICE_PATIENCE = 0.5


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
                reason = "the driver took back GPU memory that it had borrowed"
                self._announce(Offence(job, (), reason, End.EVICTED))
        for offence in self.offences(uuid, sample):
            self.stop(offence, sample)
        for listener in self.listeners:
            listener(sample)
        return sample

    def offences(self, uuid: str, sample: Sample) -> list[Offence]:
        return self._memory_offences(uuid, sample) or self._client_offences(uuid, sample)

    def _memory_offences(self, uuid: str, sample: Sample) -> list[Offence]:
        def offence(holding: Holding, reason: str, end: End, is_own_fault: bool = True) -> Offence:
            free_mib = max(0, self._gpus.device(uuid).usable_mib - sample.used_mib)
            starved = offences.short_of_memory(sample.holdings.values(), uuid, free_mib) * is_own_fault
            return Offence(holding.job, holding.processes, reason, end, is_own_fault, starved)

        found = []
        borrowed = []
        for holding in sample.holdings.values():
            job = holding.job
            if uuid not in job.uuids:
                found.append(
                    offence(holding, f"it used {uuid}, which was not allocated to it", End.OVER_LIMIT)
                )
                continue
            share = job.share(uuid)
            if self._is_over(holding, uuid):
                held, limit = format_mib(holding.mib), format_mib(share.limit_mib)
                reason = f"it held {held} of GPU memory, over its limit of {limit}; ask for more with --gres"
                found.append(offence(holding, reason, End.OVER_LIMIT))
            elif min(holding.mib, share.limit_mib) > share.mib:
                borrowed.append((holding, holding.mib - share.mib))
        if borrowed:
            for holding in offences.choose_evictions(borrowed, self._ledger.unallocated_mib(uuid)):
                held, request = format_mib(holding.mib), format_mib(holding.job.share(uuid).mib)
                reason = f"it held {held} with {request} guaranteed, and another job needs what it borrowed"
                # Only a cap keeps a borrower from growing into its neighbours' guarantees.
                took_it = holding.grew and holding.job.level is Level.WATCHED
                found.append(offence(holding, reason, End.EVICTED, took_it))
        return found

    def is_crowded(self, uuid: str) -> bool:
        """Whether the last sample had so many processes that a shared MPS server may be nearly full."""
        sampler = self.samplers.get(uuid)
        count = sum(len(holding.processes) for holding in sampler.latest.holdings.values()) if sampler else 0
        return count > FEWEST_CLIENTS - offences.RESERVED_CLIENTS

    def _client_offences(self, uuid: str, sample: Sample) -> list[Offence]:
        if not self.is_crowded(uuid):
            return []
        sharing = [h for h in sample.holdings.values() if h.job.request.mode is Mode.SM]
        slots = max_clients(self._gpus.driver_version())
        return offences.excess_clients(sharing, uuid, slots, self._stopping.copy())

    def _is_over(self, holding: Holding, uuid: str) -> bool:
        excess = holding.mib - holding.job.share(uuid).limit_mib
        if not TOLERANCE_MIB < excess <= LIMITED_TOLERANCE_MIB:
            return excess > TOLERANCE_MIB
        if holding.job.cgroup:
            return False
        # An MPS limit is for each process, so only a job with one process is held by it.
        first, *others = holding.processes
        return bool(others) or not self._gpus.device(uuid).is_mps_client(first.pid)

    def _notify(self, job: Job, subject: str, message: str) -> threading.Thread:
        return self._background.start(
            f"job {job.id}: tell it of {subject}",
            lambda: self._slurm.notify(job.id, f"slurm-fraction: {message}"),
        )

    def _announce(self, offence: Offence, ends_job: bool = False) -> threading.Thread:
        job, reason = offence.job, offence.reason
        if offence.end:
            self.stops[offence.end] += 1
            if job.end is End.OK:
                job.end = offence.end
        if offence.is_own_fault and not job.first_offenders:
            job.first_offenders = [process.pid for process in offence.processes]
        self._ledger.save(job)
        if ends_job:
            log.warning("job %d: cancelling it for a second offence: %s", job.id, reason)
            return self._notify(
                job, "its end", f"cancelling job {job.id}, for this is the second time: {reason}"
            )
        log.warning("job %d: stopping its GPU processes: %s", job.id, reason)
        warning = ". The next time, the job is cancelled" if offence.is_own_fault else ""
        return self._notify(job, "a stop", f"stopping the GPU processes of job {job.id}: {reason}{warning}")

    def _tell_starved(self, job: Job) -> None:
        log.warning("job %d: a neighbour may have left it short", job.id)
        job.starved = True
        self._ledger.save(job)
        message = (
            f"another job took more than its share of the GPU of job {job.id}, and is being stopped. "
            "If CUDA has just refused this job memory or a context, that is the cause"
        )
        self._notify(job, "its neighbour", message)

    def stop(self, offence: Offence, sample: Sample) -> None:
        """Tell the job why, then end the processes. The first time, its script runs on."""
        job = offence.job
        for neighbour in offence.starved:
            if not neighbour.starved:
                self._tell_starved(neighbour)
        # NVML lists a process until the driver has freed its memory, and the first may be on another GPU.
        still_there = {process.pid for process in sample.holdings[job.id].processes}
        still_there.update(filter(Process.find, job.first_offenders))
        ends_job = offences.is_second(offence, still_there)
        with self._lock:
            if self._stopping.issuperset(offence.processes):
                return
            # Slurm's signals would meet the job's other MPS clients in mid-kernel.
            chosen = sample.holdings[job.id].processes if ends_job else offence.processes
            victims = [process for process in chosen if process not in self._stopping]
            self._stopping.update(victims)
        notice = self._announce(offence, ends_job)

        def finish() -> None:
            try:
                # The job often ends with these processes, and a notice that comes later is dropped.
                notice.join(_NOTICE_PATIENCE)
                time.sleep(NOTICE_DELAY)
                self.kill(job, victims)
                if ends_job and not job.ending:
                    self._background.start(
                        f"job {job.id}: cancel it", lambda: self._slurm.cancel(job.run.address)
                    )
                time.sleep(_YOUNG_FOR)
            finally:
                with self._lock:
                    self._stopping.difference_update(victims)

        self._background.start(f"job {job.id}: stop process {victims[0].pid}", finish)

    def kill(self, job: Job, processes: Sequence[Process]) -> None:
        pids = [process.pid for process in processes]
        ending = self._background.start(
            f"job {job.id}: end MPS client {pids[0]}", lambda: self._supervisor.end_clients(job, pids)
        )
        # Only a shared server has neighbours for whom a safe end is worth a longer wait.
        ending.join(None if job.request.mode is Mode.SM else _NOTICE_PATIENCE)
        for process in processes:
            process.kill()
