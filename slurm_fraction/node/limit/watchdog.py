"""Sampling each GPU that has a fraction or an observed job, and stopping a fraction that holds too much."""

from __future__ import annotations

import functools
import logging
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence

from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.processes import Process
from slurm_fraction.core.request import Mode
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.node.context import Node
from slurm_fraction.node.limit import verdict
from slurm_fraction.node.limit.burst import NO_LOAN
from slurm_fraction.node.limit.caps import Caps
from slurm_fraction.node.limit.lending import Lending
from slurm_fraction.node.limit.verdict import Violation
from slurm_fraction.node.measure.peaks import TICK
from slurm_fraction.node.measure.sampler import Sample, Sampler
from slurm_fraction.node.publish.rejection import NOTICE_DELAY
from slurm_fraction.node.state.entry import LedgerEntry
from slurm_fraction.node.state.part import End
from slurm_fraction.nvidia.mps_features import FEWEST_CLIENTS, max_clients
from slurm_fraction.nvidia.trial import CONTEXT_MIB

log = logging.getLogger(__name__)


#: Many jobs are quick trials, so a new job is sampled more often.
_YOUNG_FOR, _YOUNG_INTERVAL = 3.0, 0.1
#: So is a shared GPU for this long after a brief process, since one that no sample meets may be any job's.
_WARY_FOR = 30.0
_NOTICE_TIMEOUT = 0.5
_SETTLE_TIMEOUT = 2.0
#: A GPU that hangs makes a look fail much sooner.
_HUNG_AFTER = 120.0


class Watchdog:
    """Each GPU has a thread of its own, which ends with the GPU's last job."""

    def __init__(
        self,
        node: Node,
        caps: Caps,
        on_sample: Callable[[Sample], None],
        end_job: Callable[[LedgerEntry], None],
    ) -> None:
        self._node, self._caps = node, caps
        self._on_sample, self._end_job = on_sample, end_job
        self._lock = threading.Lock()
        self._wakers: dict[str, threading.Event] = {}
        self._stopping: set[Process] = set()
        #: Pids of bursting jobs that the last look at each GPU did not find.
        self._gone: dict[str, set[int]] = {}
        self._searching = threading.Lock()
        self._lending = Lending(node)
        self._told_of_loan: weakref.WeakSet[LedgerEntry] = weakref.WeakSet()
        self.samplers: dict[str, Sampler] = {}
        self.stops: Counter[End] = Counter()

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
                if not (jobs := [*self._node.ledger.running_on(uuid), *self._node.observed.on(uuid)]):
                    del self._wakers[uuid]
                    return
            young = time.time() - max(job.admitted_at for job in jobs) < _YOUNG_FOR
            sampler = self.samplers.get(uuid)
            met_brief = sampler is not None and time.time() - sampler.brief_process_at < _WARY_FOR
            wary = len(jobs) > 1 and (young or met_brief)
            interval = self._node.config.sample_interval
            # A loan must end soon after a process has appeared that the driver cannot evict.
            if young or wary or self._lending.is_wanted(uuid):
                interval = min(interval, _YOUNG_INTERVAL)
            # All GPUs' threads wake on the same beat: waking an idle core costs more than the look itself.
            if waker.wait(interval - time.monotonic() % interval):
                waker.clear()
                # Not at once: the job that woke us is starting, and has no use for the competition.
                time.sleep(_YOUNG_INTERVAL)
            try:
                with self._node.liveness.expecting_within(_HUNG_AFTER, f"the watchdog of {uuid}"):
                    # The GPU's total does not show that one process has replaced another of its size.
                    if self._sampler(uuid).has_news() or wary or self._lending.lost_daemon(uuid):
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
            self.samplers.setdefault(uuid, Sampler(self._node.gpus.device(uuid), self._node))
        return self.samplers[uuid]

    def look(self, uuid: str, closing: LedgerEntry | None = None, *, settle: bool = False) -> Sample:
        """Sample the GPU now, and start to stop whoever is over."""
        sample = self._sampler(uuid).sample(closing, settle=settle)
        self._lending.review(uuid, sample.holdings.values(), self._free_mib(uuid, sample))
        if not sample.holdings:
            return sample  # It has no fraction.
        self._caps.adjust_borrowers(uuid)
        with self._searching:
            self._find_evictions(uuid, sample)
        self._tell_lenders(uuid, sample)
        for violation in self.violations(uuid, sample):
            self.stop(violation, sample)
        self._on_sample(sample)
        return sample

    def _free_mib(self, uuid: str, sample: Sample) -> int:
        return self._node.gpus.device(uuid).usable_mib - sample.used_mib

    def _find_evictions(self, uuid: str, sample: Sample) -> None:
        """The daemon may log one only after NVML has dropped the process, so two looks search for it."""
        searched, self._gone[uuid] = self._gone.get(uuid, set()), set()
        for holding in sample.holdings.values():
            job = holding.job
            if not (job.request.burst_mib and uuid in job.uuids):
                continue
            share, present = job.share(uuid), {process.pid for process in holding.processes}
            gone = set(share.pids) - present
            if evicted := set(filter(self._node.mps.evicted_by_driver, gone)):
                reason = "the driver took back GPU memory that it had borrowed"
                self._announce(Violation(job, (), reason, End.EVICTED))
                # A process that had several GPUs has lost them all.
                for other in job.shares:
                    other.pids = [pid for pid in other.pids if pid not in evicted]
            self._gone[uuid] |= gone
            if (pids := sorted(present | (gone - searched - evicted))) != share.pids or evicted:
                share.pids = pids
                self._node.ledger.save_soon(job)

    def _tell_lenders(self, uuid: str, sample: Sample) -> None:
        """A program that sizes itself by what is free never asks for what is on loan."""
        if not self._node.loans.get(uuid, NO_LOAN).total_mib:
            return
        short = verdict.short_of_memory(sample.holdings.values(), uuid, self._free_mib(uuid, sample))
        for job in {job for job, _ in sample.arrived if job in short and job not in self._told_of_loan}:
            self._told_of_loan.add(job)
            most = format_mib(max(0, job.share(uuid).net_mib - CONTEXT_MIB))
            message = (
                f"a neighbour has borrowed idle GPU memory of job {job.id}, which may therefore not show as "
                "free. Allocating it takes it back. Before a program that sizes itself by free memory, run "
                f"`slurm-fraction probe hold {most}`"
            )
            self._notify(job, "a loan", message)

    def settle(self) -> None:
        """Read the accounts before the agent stops, since the next cannot tell whose an ended one is."""
        self._lending.frozen = True
        # The next agent also counts an account that ended within a tick of this reading.
        time.sleep(2 * TICK)
        start, deadline = self._node.background.start, time.monotonic() + _SETTLE_TIMEOUT
        look = functools.partial(self.look, settle=True)
        uuids = list(self._wakers)
        for reader in [start(f"{uuid}: read its accounts", functools.partial(look, uuid)) for uuid in uuids]:
            reader.join(max(0.0, deadline - time.monotonic()))

    def violations(self, uuid: str, sample: Sample) -> list[Violation]:
        return self._memory_violations(uuid, sample) or self._client_violations(uuid, sample)

    def _memory_violations(self, uuid: str, sample: Sample) -> list[Violation]:
        device, holdings = self._node.gpus.device(uuid), sample.holdings.values()
        # A job may have ended since the sample, and what it had guaranteed is then free to borrow.
        active = [holding for holding in holdings if holding.job.active]
        in_doubt = any(uuid in h.job.uuids and verdict.may_be_context(h, uuid) for h in active)
        clients: set[int] = set()
        if in_doubt:
            clients = device.mps_clients()
            # A process that has left the GPU since the sample may have been a client then.
            clients |= {process.pid for h in active for process in h.processes} - device.processes().keys()
        loan = self._node.loans.get(uuid, NO_LOAN)
        return verdict.excess_memory(active, uuid, self._free_mib(uuid, sample), clients, loan)

    def is_crowded(self, uuid: str) -> bool:
        """Whether the last sample had so many processes that a shared MPS server may be nearly full."""
        sampler = self.samplers.get(uuid)
        count = sum(len(holding.processes) for holding in sampler.latest.holdings.values()) if sampler else 0
        return count > FEWEST_CLIENTS - verdict.RESERVED_CLIENTS

    def _client_violations(self, uuid: str, sample: Sample) -> list[Violation]:
        if not self.is_crowded(uuid):
            return []
        sharing = [h for h in sample.holdings.values() if h.job.request.mode is Mode.SM]
        slots = max_clients(self._node.gpus.driver_version())
        return verdict.excess_clients(sharing, uuid, slots, self._stopping.copy())

    def _notify(self, job: LedgerEntry, subject: str, message: str) -> threading.Thread:
        return self._node.background.start(
            f"job {job.id}: tell it of {subject}",
            lambda: self._node.slurm.notify(job.id, f"slurm-fraction: {message}"),
        )

    def _announce(self, violation: Violation, ends_job: bool = False) -> threading.Thread:
        job, reason = violation.job, violation.reason
        if violation.end:
            self.stops[violation.end] += 1
            if job.end is End.OK:
                job.end = violation.end
        if violation.is_own_fault and not job.first_violators:
            job.first_violators = [process.pid for process in violation.processes]
        self._node.ledger.save_soon(job)
        if ends_job:
            log.warning("job %d: cancelling it for a second violation: %s", job.id, reason)
            return self._notify(
                job, "its end", f"cancelling job {job.id}, for this is the second time: {reason}"
            )
        log.warning("job %d: stopping its GPU processes: %s", job.id, reason)
        warning = ". The next time, the job is cancelled" if violation.is_own_fault else ""
        return self._notify(job, "a stop", f"stopping the GPU processes of job {job.id}: {reason}{warning}")

    def _tell_starved(self, job: LedgerEntry) -> None:
        log.warning("job %d: a neighbour may have left it short", job.id)
        job.starved = True
        self._node.ledger.save_soon(job)
        message = (
            f"another job took more than its share of the GPU of job {job.id}, and is being stopped. "
            "If CUDA has just refused this job memory or a context, that is the cause"
        )
        self._notify(job, "its neighbour", message)

    def stop(self, violation: Violation, sample: Sample) -> None:
        """Tell the job why, then end the processes. The first time, its script runs on."""
        job = violation.job
        for neighbour in violation.starved:
            if not neighbour.starved:
                self._tell_starved(neighbour)
        # NVML lists a process until the driver has freed its memory, and the first may be on another GPU.
        still_there = {process.pid for process in sample.holdings[job.id].processes}
        still_there.update(filter(Process.find, job.first_violators))
        ends_job = verdict.is_second(violation, still_there)
        with self._lock:
            if self._stopping.issuperset(violation.processes):
                return
            # Slurm's signals would meet the job's other MPS clients in mid-kernel.
            chosen = sample.holdings[job.id].processes if ends_job else violation.processes
            victims = [process for process in chosen if process not in self._stopping]
            self._stopping.update(victims)

        def forget() -> None:
            """A process that is still there is then stopped again at the next look."""
            with self._lock:
                self._stopping.difference_update(victims)

        def finish(notice: threading.Thread) -> None:
            try:
                # The job often ends with these processes, and a notice that comes later is dropped.
                notice.join(_NOTICE_TIMEOUT)
                time.sleep(NOTICE_DELAY)
                self.kill(job, victims)
                if ends_job and job.active:
                    self._node.background.start(f"job {job.id}: cancel it", lambda: self._end_job(job))
                time.sleep(_YOUNG_FOR)
            finally:
                forget()

        try:
            task = functools.partial(finish, self._announce(violation, ends_job))
            self._node.background.start_another(f"job {job.id}: stop process {victims[0].pid}", task)
        except Exception:
            forget()
            raise

    def kill(self, job: LedgerEntry, processes: Sequence[Process]) -> None:
        """A failure with MPS, or with one process, spares no other."""
        pids = [process.pid for process in processes]
        try:
            ending = self._node.background.start(
                f"job {job.id}: end MPS client {pids[0]}", lambda: self._node.mps.end_clients(job, pids)
            )
            # Only a shared server has neighbours for whom a safe end is worth a longer wait.
            ending.join(None if job.request.mode is Mode.SM else _NOTICE_TIMEOUT)
        finally:
            for process in processes:
                try:
                    process.kill()
                except OSError as error:
                    log.error("job %d: cannot kill process %d yet: %s", job.id, process.pid, describe(error))
