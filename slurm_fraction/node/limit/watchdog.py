"""Sampling each GPU that has a fraction or an observed job, and finding the fractions that hold too much."""

from __future__ import annotations

import functools
import logging
import threading
from dataclasses import dataclass

from slurm_fraction.core.errors import describe, is_bug
from slurm_fraction.core.request import Mode
from slurm_fraction.node.limit import verdict
from slurm_fraction.node.limit.caps import Caps
from slurm_fraction.node.limit.events import Event, ProcessesChanged
from slurm_fraction.node.limit.lending import Lending
from slurm_fraction.node.limit.loan_notices import LoanNotices
from slurm_fraction.node.limit.stopper import Stopper
from slurm_fraction.node.limit.verdict import Violation
from slurm_fraction.node.measure.peaks import TICK
from slurm_fraction.node.measure.sample import Sample
from slurm_fraction.node.measure.sampler import Samplers
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.runtime.inbox import Inbox
from slurm_fraction.node.runtime.liveness import Liveness
from slurm_fraction.node.runtime.settings import Settings
from slurm_fraction.node.state.entry import LedgerEntry
from slurm_fraction.node.state.gpus import Gpus
from slurm_fraction.nvidia.mps_features import FEWEST_CLIENTS, max_clients

log = logging.getLogger(__name__)

_QUICK_INTERVAL = 0.1
#: Many jobs are short, so a GPU is sampled at the quick interval while its newest job is this young.
_YOUNG_FOR = 3.0
#: So is a shared GPU for this long after a brief process, since one that no sample meets may be any job's.
_WARY_FOR = 30.0
_SETTLE_TIMEOUT = 2.0
#: A GPU that hangs makes a sample fail much sooner than this.
_HUNG_AFTER = 120.0


@dataclass
class Watchdog:
    """Each GPU has a thread of its own, which ends with the GPU's last job."""

    settings: Settings
    gpus: Gpus
    samplers: Samplers
    lending: Lending
    caps: Caps
    stopper: Stopper
    loan_notices: LoanNotices
    events: Inbox[Event]
    liveness: Liveness
    background: Background
    clock: Clock

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._wakers: dict[str, threading.Event] = {}

    def watch(self, job: LedgerEntry) -> None:
        """See to it that the job's GPUs are being sampled."""
        with self._lock:
            for uuid in job.uuids:
                if uuid not in self._wakers:
                    waker = threading.Event()
                    self.background.spawn(uuid, functools.partial(self._loop, uuid, waker))
                    self._wakers[uuid] = waker
                self._wakers[uuid].set()

    def _loop(self, uuid: str, waker: threading.Event) -> None:
        trouble = None
        while True:
            with self._lock:
                if not (jobs := self.samplers.jobs_on(uuid)):
                    del self._wakers[uuid]
                    return
            wary = self._pause(uuid, jobs, waker)
            try:
                with self.liveness.expecting_within(_HUNG_AFTER, f"the watchdog of {uuid}"):
                    if self.samplers.of(uuid).has_news(wary=wary) or self.lending.lost_daemon(uuid):
                        self.look(uuid)
                trouble = None
            except Exception as error:
                if describe(error) != trouble:
                    trouble = describe(error)
                    log.error("cannot watch %s: %s", uuid, trouble, exc_info=is_bug(error))

    def _pause(self, uuid: str, jobs: list[LedgerEntry], waker: threading.Event) -> bool:
        """Wait until the next sample is due. Return whether a process that it missed could be any job's."""
        now, sampler = self.clock.now(), self.samplers.get(uuid)
        young = now - max(job.admitted_at for job in jobs) < _YOUNG_FOR
        met_brief = sampler is not None and now - sampler.brief_process_at < _WARY_FOR
        wary = len(jobs) > 1 and (young or met_brief)
        interval = self.settings.config.sample_interval
        # A loan must end soon after a process has appeared that the driver cannot evict.
        if young or wary or self.lending.is_wanted(uuid):
            interval = min(interval, _QUICK_INTERVAL)
        # All GPUs' threads wake on the same beat, since waking an idle core costs more than the sample.
        if self.clock.wait(waker, interval - self.clock.monotonic() % interval):
            waker.clear()
            # The job that woke this thread is starting, and should not have to compete with it.
            self.clock.sleep(_QUICK_INTERVAL)
        return wary

    def look(self, uuid: str, closing: LedgerEntry | None = None, *, settle: bool = False) -> Sample:
        """Sample the GPU now, and start to stop whoever is over. `Sampler.sample` explains the options."""
        sample = self.samplers.of(uuid).sample(closing, settle=settle)
        free_mib = self._free_mib(uuid, sample)
        self.lending.review(uuid, sample.holdings.values(), free_mib)
        if not sample.holdings:
            return sample  # The GPU has no fraction.
        self.caps.adjust_borrowers(uuid)
        self.loan_notices.tell_evicted(uuid, sample)
        if self.lending.loan(uuid).total_mib:
            self.loan_notices.tell_lenders(uuid, sample, free_mib)
        for violation in self.violations(uuid, sample):
            self.stopper.stop(violation, sample)
        if sample.arrived or sample.left or sample.unknown_pids:
            self.events.put(ProcessesChanged(sample))
        return sample

    def settle(self) -> None:
        """Read NVML's accounts before the agent stops, since the next cannot tell whose an ended one is."""
        self.lending.frozen = True
        # The next agent also counts an account that ended within a tick of this reading.
        self.clock.sleep(2 * TICK)
        readers = (
            self.background.start(
                f"{uuid}: read its accounts", functools.partial(self.look, uuid, settle=True)
            )
            for uuid in list(self._wakers)
        )
        self.background.wait_for(readers, _SETTLE_TIMEOUT)

    def _free_mib(self, uuid: str, sample: Sample) -> int:
        return self.gpus.device(uuid).usable_mib - sample.used_mib

    def violations(self, uuid: str, sample: Sample) -> list[Violation]:
        return self._memory_violations(uuid, sample) or self._client_violations(uuid, sample)

    def _memory_violations(self, uuid: str, sample: Sample) -> list[Violation]:
        device = self.gpus.device(uuid)
        # A job may have ended since the sample, and what it had guaranteed is then free to borrow.
        active = [holding for holding in sample.holdings.values() if holding.job.active]
        clients: set[int] = set()
        if any(uuid in h.job.uuids and verdict.may_be_context(h, uuid) for h in active):
            clients = device.mps_clients()
            # A process that has left the GPU since the sample may have been a client then.
            clients |= {process.pid for h in active for process in h.processes} - device.processes().keys()
        loan = self.lending.loan(uuid)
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
        slots = max_clients(self.gpus.driver_version())
        return verdict.excess_clients(sharing, uuid, slots, self.stopper.stopping.copy())
