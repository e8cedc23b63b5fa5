"""Measuring the use of one GPU by each fraction or observed whole-GPU job, from NVML's figures."""

from __future__ import annotations

import logging
import threading
import weakref
from collections import Counter
from dataclasses import dataclass

from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.processes import Process
from slurm_fraction.core.request import Mode
from slurm_fraction.node.measure.idle_time import IdleTime, Seen
from slurm_fraction.node.measure.owners import Owner, identify
from slurm_fraction.node.measure.peaks import Holder, Peaks
from slurm_fraction.node.measure.sample import Holding, Sample
from slurm_fraction.node.measure.waiting_time import Contender, waiting_shares
from slurm_fraction.node.mps.supervisor import Supervisor
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.runtime.settings import Settings
from slurm_fraction.node.state.entry import Layout, LedgerEntry, Share
from slurm_fraction.node.state.gpus import Gpus
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.node.state.observed_runs import ObservedRuns
from slurm_fraction.node.state.series import Point
from slurm_fraction.node.state.usage import Usage, Waits, sm_is_known
from slurm_fraction.nvidia.nvml import ENDED_ACCOUNTS_KEPT, Device, NvmlError
from slurm_fraction.slurm.local.steps import Steps

log = logging.getLogger(__name__)

#: NVML takes up to a second over each utilisation sample, so asking more often would read as idle.
SM_INTERVAL = 2.0
#: A look that comes this much early still counts, or it would often be put off by a whole beat.
_JITTER = 0.04
#: A look that comes later than this leaves a gap.
_LATE = 1.0
#: A longer pause between samples is left out of the averages.
_LONGEST_PAUSE = 5.0
#: The driver keeps few ended accounts, so they are read this often, and once so many processes have left.
_ACCOUNTS_INTERVAL, _ACCOUNTS_AFTER = 10.0, ENDED_ACCOUNTS_KEPT // 4
#: A process that stays on the GPU for less than this might as well have been missed.
_BRIEF = 1.0
#: A GPU counts as idle once this many samples in a row have found only servers and an unchanged total.
_IDLE_AFTER = 2


def note_missed_sample(job: LedgerEntry, share: Share, error: FractionError, now: float) -> None:
    """The job's last sample has failed, so its peak and its last seconds on that GPU are unknown."""
    log.error("job %d: no last sample: %s", job.id, describe(error))
    share.usage.accounted = False
    share.usage.waits.add(job.age(now))


def _by_job(busy: dict[int, float], owners: dict[int, Owner]) -> dict[int, float]:
    """Drivers differ on whether a server or its clients get the credit. It must not count twice."""
    totals: dict[tuple[int, bool], float] = {}
    for pid, percent in busy.items():
        if (owner := owners.get(pid)) and owner.job:
            key = owner.job.id, owner.is_server
            totals[key] = totals.get(key, 0) + percent
    return {
        job_id: min(100.0, max(totals.get((job_id, False), 0), totals.get((job_id, True), 0)))
        for job_id, _ in totals
    }


def _contenders(
    busy: dict[int, float], owners: dict[int, Owner], by_job: dict[int, float]
) -> list[Contender]:
    """Each process takes turns, except that the clients of a job's own MPS server take one together."""
    found: dict[int | LedgerEntry, Contender] = {}
    # The slice of a process outside MPS is not published. It is taken to be like the shortest job's.
    shortest = min((o.job.turn_pct for o in owners.values() if o.job and o.job.turn_pct), default=1)
    for pid, percent in busy.items():
        job = owners[pid].job if pid in owners else None
        if job and job.layout in (Layout.OWN_DAEMON, Layout.OWN_SERVER):
            found[job] = Contender(job.id, by_job[job.id], job.turn_pct or shortest)
        else:
            found[pid] = Contender(job.id if job else None, percent, shortest)
    return list(found.values())


@dataclass
class Sampler:
    device: Device
    settings: Settings
    ledger: Ledger
    observed: ObservedRuns
    steps: Steps
    mps: Supervisor
    idle_time: IdleTime
    clock: Clock

    def __post_init__(self) -> None:
        self._peaks = Peaks(self.device)
        self._lock = threading.Lock()
        self._owners: dict[int, Owner] = {}
        self._met_at: dict[int, float] = {}
        #: These are the same owners, and those of the processes that have exited since SM use was last read.
        self._recent_owners: dict[int, Owner] = {}
        self._sampled_at = self._sm_sampled_at = self._unchanged_at = self._settled_at = self.clock.now()
        self._used_bytes: int | None = None
        self._idle_looks = 0
        self._held_mib: Counter[LedgerEntry] = Counter()
        self._left_since_settled = 0
        #: The whole-GPU jobs that have had their last sample.
        self._closed: weakref.WeakSet[LedgerEntry] = weakref.WeakSet()
        #: When a process last left that had hardly been there.
        self.brief_process_at = 0.0
        self.latest = Sample()
        self.sm_pct: dict[int, float] = {}
        #: By job, the share of the last seconds in which it waited for neighbours, where that is known.
        self.waiting: dict[int, float] = {}

    @property
    def _gap(self) -> float:
        return self.settings.config.sample_interval + _LATE

    @property
    def _longest_pause(self) -> float:
        return max(_LONGEST_PAUSE, self._gap)

    def is_current(self) -> bool:
        return self.clock.now() - self._sampled_at <= self._longest_pause

    def _sm_is_due(self, now: float) -> bool:
        return abs(now - self._sm_sampled_at) >= SM_INTERVAL - _JITTER

    @property
    def _looked_at(self) -> float:
        return max(self._sampled_at, self._unchanged_at)

    def _whole_jobs(self) -> list[LedgerEntry]:
        return [job for job in self.observed.on(self.device.uuid) if job not in self._closed]

    def has_news(self, *, wary: bool = False) -> bool:
        """Whether a sample is worth its cost. While the GPU's total stands still, one in 2 s will do.

        The total does not show that a process has replaced another of its size. With `wary`, a sample is
        therefore always worth its cost, unless the GPU has had nothing but MPS servers for a while.
        """
        used, before = self.device.used_bytes(), self._used_bytes
        self._used_bytes = used
        # A sample on another thread would take a time later than its own for a clock that was set back.
        with self._lock:
            now = self.clock.now()
            is_idle = used == before and all(owner.is_server for owner in self._owners.values())
            self._idle_looks = self._idle_looks + 1 if is_idle else 0
            if wary and self._idle_looks <= _IDLE_AFTER:
                return True
            if used is None or used != before or self._sm_is_due(now) or now - self._looked_at > self._gap:
                return True
            if any(job.ended_at for job in self._whole_jobs()):
                return True
            self._unchanged_at = now
            return False

    def sample(self, closing: LedgerEntry | None = None, *, settle: bool = False) -> Sample:
        """Add a sample to the usage of every job on the GPU. `closing` is a fraction that gets its last.

        With `settle` the accounts are read even if that is not due.
        """
        with self._lock:
            try:
                return self._sample(closing, settle)
            except NvmlError:
                self._used_bytes = None  # The next look must not take the GPU for unchanged.
                # No trial client has vouched for a whole GPU's driver, so one fault ends our trust in it.
                for job in self._whole_jobs():
                    self._usage(job).accounted = False
                raise

    def _sample(self, last: LedgerEntry | None, settle: bool) -> Sample:
        # A job that ends during this sample may have had a process after the listing, and so needs another.
        ended = [job for job in self._whole_jobs() if job.ended_at]
        listed_at, held, now = self.clock.now(), self.device.processes(), self.clock.now()
        # List the jobs after the processes, so that a running whole-GPU job had the GPU at that time.
        fractions, whole = self.ledger.running_on(self.device.uuid), self._whole_jobs()
        jobs = [*fractions, *whole]
        closing = [job for job in jobs if job is last or job in ended]
        sm_due = bool(closing) or self._sm_is_due(now)
        sample = Sample({job.id: Holding(job) for job in fractions})
        self._follow_processes(held, jobs, sample, now, recheck_unknown=sm_due)
        held_mib = self._count(held, sample, now)
        for job in jobs:
            self._add_memory(job, held_mib[job], now)
        for holding in sample.holdings.values():
            holding.grew = (
                holding.job.id in self.latest.holdings and holding.mib > self._held_mib[holding.job]
            )
        self._sampled_at, self._held_mib = now, held_mib
        is_due = abs(now - self._settled_at) > _ACCOUNTS_INTERVAL
        if closing or settle or is_due or self._left_since_settled >= _ACCOUNTS_AFTER:
            self._settled_at, self._left_since_settled = now, 0
            self._peaks.settle(jobs, held, listed_at, closing, self._trial_clients())
        if self.settings.config.idle and fractions:
            self._add_idleness(fractions, held)
        if sm_due:
            self._add_utilisation(jobs, now, closing)
        self._closed.update(job for job in closing if job.is_whole)
        self.latest = sample
        return sample

    def _trial_clients(self) -> dict[int, Holder]:
        return {pid: Holder(None, None, *times) for pid, times in dict(self.mps.trial_clients).items()}

    def _usage(self, job: LedgerEntry) -> Usage:
        """A job that has no share of this GPU gets totals that nothing keeps."""
        return job.share(self.device.uuid).usage if self.device.uuid in job.uuids else Usage()

    def _follow_processes(
        self,
        held: dict[int, int | None],
        jobs: list[LedgerEntry],
        sample: Sample,
        now: float,
        recheck_unknown: bool,
    ) -> None:
        gone = self._owners.keys() - held.keys()
        if now - self._looked_at > self._gap:
            # A pid may have passed to another process meanwhile.
            gone.update(pid for pid, owner in self._owners.items() if not owner.process.alive())
        self._left_since_settled += len(gone)
        for pid in gone:
            owner, met_at = self._owners.pop(pid), self._met_at.pop(pid)
            if owner.fraction:
                sample.left.append((owner.fraction, pid))
                if now - met_at < _BRIEF:
                    self.brief_process_at = now
        for pid in held:
            known = self._owners.get(pid)
            if known and known.job and self.ledger.get(known.job.id) not in (None, known.job):
                # Its job was admitted again, as after a failed cap, and has a new entry in the ledger.
                known = None
            elif known and known.job in self._closed:
                # It has outlived the whole-GPU job that it was taken to be of, and may serve later jobs.
                known = None
            # A process that is in no job can be adopted into a job later.
            if (not known or (recheck_unknown and not known.job)) and (process := Process.find(pid)):
                owner = identify(process, jobs, self.steps, self.ledger, self.mps)
                self._owners[pid] = self._recent_owners[pid] = owner
                self._met_at[pid] = now
                if owner.fraction:
                    sample.arrived.append((owner.fraction, pid))
                elif not known and not owner.job:
                    sample.unknown_pids.append(pid)

    def _count(self, held: dict[int, int | None], sample: Sample, now: float) -> Counter[LedgerEntry]:
        """Fill in the sample, and return what each job holds."""
        held_mib: Counter[LedgerEntry] = Counter()
        sample.used_mib = sum(filter(None, held.values()))
        for pid, owner in self._owners.items():
            job, mib = owner.job, held[pid] or 0
            if not owner.is_doubtful:
                server_mib = mib if owner.is_server else None
                self._peaks.holders[pid] = Holder(
                    job, server_mib, owner.process.start_time(), now, owner.job_id
                )
            if job and job.active and not owner.is_server:
                held_mib[job] += mib
                if not job.is_whole:
                    holding = sample.holdings.get(job.id) or sample.holdings.setdefault(job.id, Holding(job))
                    holding.processes.append(owner.process)
                    holding.mib += mib
        return held_mib

    def _add_memory(self, job: LedgerEntry, mib: int, now: float) -> None:
        usage = self._usage(job)
        seconds = now - max(self._sampled_at, job.admitted_at)
        if now < self._looked_at:
            usage.accounted = False  # The clock was set back, and accounts are placed by their times.
        if 0 <= seconds <= self._longest_pause:
            changed_for = min(seconds, max(0.0, now - self._unchanged_at))
            usage.seconds += seconds
            usage.mib_seconds += mib * changed_for + self._held_mib[job] * (seconds - changed_for)
        usage.series.add(job.age(now), Point(mib))
        usage.held_at = now if mib else usage.held_at
        if mib > usage.peak_mib and job.active:
            usage.peak_mib = mib
            (self.observed if job.is_whole else self.ledger).save_soon(job)

    def _add_utilisation(self, jobs: list[LedgerEntry], now: float, closing: list[LedgerEntry]) -> None:
        since, self._sm_sampled_at = self._sm_sampled_at, now
        owners, self._recent_owners = self._recent_owners, dict(self._owners)
        self.sm_pct, self.waiting, elapsed = {}, {}, now - since
        # Under a shared server NVML may credit all work to the server, which would make every job look idle.
        measurable = [job for job in jobs if job.request.mode is Mode.TIMESLICE]
        since = max(since, min((job.admitted_at for job in measurable), default=now))
        busy = self.device.sm_use(since) if measurable else None
        self._add_waits(jobs, owners, busy, now, elapsed, closing)
        if busy is None:
            return
        by_job = _by_job(busy, owners)
        for job in measurable:
            own_pct, unplaced_pct = self._work_of_strangers(job, busy, owners)
            percent = min(100.0, by_job.get(job.id, 0) + own_pct)
            seconds = min(max(0.0, now - max(since, job.admitted_at)), SM_INTERVAL + self._longest_pause)
            self._usage(job).add_sm(job.age(now), seconds, percent, unplaced_pct)
            if sm_is_known(percent, unplaced_pct):
                self.sm_pct[job.id] = percent

    def _work_of_strangers(
        self, job: LedgerEntry, busy: dict[int, float], owners: dict[int, Owner]
    ) -> tuple[float, float]:
        """The SM use of processes that no sample placed in a job: what is this job's, and what may be."""
        own_pct = unplaced_pct = 0.0
        for pid, percent in busy.items():
            owner = owners.get(pid)
            if owner and (owner.job or not (owner.is_doubtful or owner.job_id == job.id)):
                continue
            is_own = None
            if job.is_whole:
                # A process that was met may be an earlier job's, and one after its end the next job's.
                is_own = self._peaks.began_in(job, pid) if owner or job.ended_at else True
            if is_own:
                own_pct += percent
            elif is_own is None:
                unplaced_pct += percent
        return own_pct, unplaced_pct

    def _add_waits(
        self,
        jobs: list[LedgerEntry],
        owners: dict[int, Owner],
        busy: dict[int, float] | None,
        now: float,
        elapsed: float,
        closing: list[LedgerEntry],
    ) -> None:
        trials = dict(self.mps.trial_clients)
        present = {
            owner.job.id if owner.job else None
            for pid, owner in owners.items()
            if not owner.is_server and (owner.job or pid not in trials)
        }
        if busy is not None and elapsed < SM_INTERVAL / 2 and len(present) > 1:
            # A job's end has cut this look so short that NVML may have no sample of it.
            busy = self.device.sm_use(now - SM_INTERVAL)
        by_job, seconds = _by_job(busy or {}, owners), min(elapsed, SM_INTERVAL + self._longest_pause)
        shares = waiting_shares(_contenders(busy or {}, owners, by_job), self.device.busy_pct)
        for job in jobs:
            age, has_company = job.age(now), job.id in present and len(present) > 1
            if has_company and job in closing and age < SM_INTERVAL:
                self._usage(job).waits = Waits(age, unseen=age)
            elif has_company and busy is None:
                self._usage(job).waits.add(age)
            else:
                share = self.waiting[job.id] = shares.get(job.id, 0)
                self._usage(job).waits.add(age, seconds, share, by_job.get(job.id, 0))

    def _add_idleness(self, jobs: list[LedgerEntry], held: dict[int, int | None]) -> None:
        seen = {pid: Seen(None, mib) for pid, mib in held.items()}
        for pid, owner in self._owners.items():
            seen[pid] = Seen(owner.job.id if owner.job else None, held[pid], owner.is_server)
        self.idle_time.see(self.device, jobs, seen, self.settings.config.sample_interval)


@dataclass
class Samplers:
    """One sampler for each GPU, made when that GPU is first sampled."""

    settings: Settings
    gpus: Gpus
    ledger: Ledger
    observed: ObservedRuns
    steps: Steps
    mps: Supervisor
    idle_time: IdleTime
    clock: Clock

    def __post_init__(self) -> None:
        self._made: dict[str, Sampler] = {}

    def get(self, uuid: str) -> Sampler | None:
        return self._made.get(uuid)

    def of(self, uuid: str) -> Sampler:
        if uuid not in self._made:
            sources = (self.ledger, self.observed, self.steps, self.mps, self.idle_time)
            self._made.setdefault(uuid, Sampler(self.gpus.device(uuid), self.settings, *sources, self.clock))
        return self._made[uuid]

    def jobs_on(self, uuid: str) -> list[LedgerEntry]:
        """Return the jobs for whose sake the GPU is sampled."""
        return [*self.ledger.running_on(uuid), *self.observed.on(uuid)]
