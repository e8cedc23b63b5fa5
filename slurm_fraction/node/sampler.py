"""Measuring each job's use of one GPU, from NVML's figures for each process."""

from __future__ import annotations

import os
import threading
import time
from dataclasses import dataclass

from slurm_fraction.core.processes import Process
from slurm_fraction.core.request import Mode
from slurm_fraction.node import idle
from slurm_fraction.node.context import Node
from slurm_fraction.node.entry import Layout, LedgerEntry, Usage
from slurm_fraction.node.peaks import Holder, Peaks
from slurm_fraction.node.series import Point
from slurm_fraction.node.verdict import Holding
from slurm_fraction.node.waiting_time import Contender, Waits, waiting_shares
from slurm_fraction.nvidia.daemon import SERVER
from slurm_fraction.nvidia.nvml import Device

#: NVML takes up to a second over each utilisation sample, so asking more often would read as idle.
SM_INTERVAL = 2.0
#: A look that comes this much early still counts, or it would often be put off by a whole beat.
_JITTER = 0.04
#: A look that comes later than this leaves a gap in which a peak can hide.
LATE = 1.0
#: A longer pause between samples is left out of the averages.
_LONGEST_PAUSE = 5.0
#: NVML's accounts are read this often, lest it forget some, and at each job's end.
_ACCOUNTS_INTERVAL = 30.0


@dataclass
class Sample:
    #: By job id. Also has any job that is on this GPU without a share of it.
    holdings: dict[int, Holding]
    used_mib: int
    #: Job and pid of each process that has come or gone since the last sample.
    arrived: list[tuple[LedgerEntry, int]]
    left: list[tuple[LedgerEntry, int]]
    #: Pids that have come, and are in no job that we know.
    unknown_pids: list[int]


@dataclass(frozen=True)
class _Owner:
    process: Process
    job: LedgerEntry | None
    #: An MPS server, the job's own or a shared one. Its SM use is the job's, and its memory is not.
    is_server: bool = False


def _by_job(busy: dict[int, float], owners: dict[int, _Owner]) -> dict[int, float]:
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
    busy: dict[int, float], owners: dict[int, _Owner], by_job: dict[int, float]
) -> list[Contender]:
    """Each process takes turns, except that the clients of a job's own MPS server take one together."""
    found: dict[int | LedgerEntry, Contender] = {}
    for pid, percent in busy.items():
        job = owners[pid].job if pid in owners else None
        if job and job.layout in (Layout.OWN_DAEMON, Layout.OWN_SERVER):
            found[job] = Contender(job.id, by_job[job.id], job.request.weight or 1)
        else:
            found[pid] = Contender(job.id if job else None, percent)
    return list(found.values())


class Sampler:
    def __init__(self, device: Device, node: Node) -> None:
        self._node = node
        self._peaks = Peaks(device)
        self._device = device
        self._lock = threading.Lock()
        self._owners: dict[int, _Owner] = {}
        #: Also those that have exited since the last utilisation sample.
        self._recent_owners: dict[int, _Owner] = {}
        self._sampled_at = self._sm_sampled_at = self._unchanged_at = self._settled_at = time.time()
        self._used_bytes: int | None = None
        self.latest = Sample({}, 0, [], [], [])
        self.sm_pct: dict[int, float] = {}
        #: By job, the share of the last seconds in which it waited for neighbours, where that is known.
        self.waiting: dict[int, float] = {}

    @property
    def _gap(self) -> float:
        return self._node.config.sample_interval + LATE

    @property
    def _longest_pause(self) -> float:
        return max(_LONGEST_PAUSE, self._gap)

    def is_current(self) -> bool:
        return time.time() - self._sampled_at <= self._longest_pause

    def _sm_is_due(self, now: float) -> bool:
        return abs(now - self._sm_sampled_at) >= SM_INTERVAL - _JITTER

    @property
    def _looked_at(self) -> float:
        return max(self._sampled_at, self._unchanged_at)

    def has_news(self) -> bool:
        """Whether a sample is worth its cost. While the GPU's total stands still, one in 2 s will do."""
        used, before = self._device.used_bytes(), self._used_bytes
        self._used_bytes = used
        now = time.time()
        if used is None or used != before or self._sm_is_due(now) or now - self._looked_at > self._gap:
            return True
        self._unchanged_at = now
        return False

    def _identify(self, process: Process, jobs: list[LedgerEntry]) -> _Owner:
        if (job_id := self._node.steps.job_of(process)) is not None:
            return _Owner(process, self._node.ledger.get(job_id))
        for job in jobs:
            if self._node.mps.serves_only(job, process):
                return _Owner(process, job, is_server=True)
        # Without cgroups a process can leave its job's tree, but it cannot leave its user.
        uid = process.real_uid()
        if uid == os.getuid() and process.name == SERVER[:15]:
            return _Owner(process, None, is_server=True)
        candidates = [job for job in jobs if job.uid == uid != os.getuid()]
        if len(candidates) == 1:
            return _Owner(process, candidates[0])
        return _Owner(process, None)

    def sample(self, closing: LedgerEntry | None = None) -> Sample:
        """Add a sample to the usage of every job on the GPU. `closing` is a job that gets its last."""
        with self._lock:
            jobs = self._node.ledger.running_on(self._device.uuid)
            listed_at, held, now = time.time(), self._device.processes(), time.time()
            sm_due = bool(closing) or self._sm_is_due(now)
            sample = Sample({job.id: Holding(job) for job in jobs}, 0, [], [], [])
            self._follow_processes(held, jobs, sample, recheck_unknown=sm_due)
            for pid, mib in held.items():
                sample.used_mib += mib or 0
                if owner := self._owners.get(pid):
                    server_mib = (mib or 0) if owner.is_server else None
                    self._peaks.holders[pid] = Holder(owner.job, server_mib, owner.process.start_time(), now)
                if owner and owner.job and owner.job.active:
                    self._count(owner, owner.job, mib, sample)
            for job in jobs:
                holding, before = sample.holdings[job.id], self.latest.holdings.get(job.id)
                holding.grew = before is not None and holding.mib > before.mib
                self._add_memory(job, holding.mib, now)
            self._sampled_at = now
            self._peaks.highest_mib = max(self._peaks.highest_mib, sample.used_mib)
            if closing or abs(now - self._settled_at) > _ACCOUNTS_INTERVAL:
                self._settled_at = now
                self._peaks.settle(jobs, held, listed_at, closing, dict(self._node.mps.trial_clients))
            if sm_due:
                self._add_utilisation(jobs, now, closing)
            self.latest = sample
            return sample

    def _usage(self, job: LedgerEntry) -> Usage:
        """A throwaway for a job that has no share here."""
        return job.share(self._device.uuid).usage if self._device.uuid in job.uuids else Usage()

    def _follow_processes(
        self, held: dict[int, int | None], jobs: list[LedgerEntry], sample: Sample, recheck_unknown: bool
    ) -> None:
        for pid in self._owners.keys() - held.keys():
            owner = self._owners.pop(pid)
            if owner.job and not owner.is_server:
                sample.left.append((owner.job, pid))
        for pid in held:
            known = self._owners.get(pid)
            if known and known.job and self._node.ledger.get(known.job.id) not in (None, known.job):
                # Its job was admitted again, as after a failed cap, and has a new entry in the ledger.
                known = None
            # A process that is in no job can be adopted into a job later.
            if (not known or (recheck_unknown and not known.job)) and (process := Process.find(pid)):
                self._owners[pid] = self._recent_owners[pid] = owner = self._identify(process, jobs)
                if owner.job and not owner.is_server:
                    sample.arrived.append((owner.job, pid))
                elif not known and not owner.job:
                    sample.unknown_pids.append(pid)

    def _count(self, owner: _Owner, job: LedgerEntry, mib: int | None, sample: Sample) -> None:
        if mib is None:
            self._usage(job).incomplete = True
        if not owner.is_server:
            holding = sample.holdings.get(job.id) or sample.holdings.setdefault(job.id, Holding(job))
            holding.processes.append(owner.process)
            holding.mib += mib or 0

    def _add_memory(self, job: LedgerEntry, mib: int, now: float) -> None:
        usage = self._usage(job)
        seconds = now - max(self._sampled_at, job.admitted_at)
        usage.incomplete |= not 0 <= now - max(self._looked_at, job.admitted_at) <= self._gap
        if 0 <= seconds <= self._longest_pause:
            before = self.latest.holdings.get(job.id)
            changed_for = min(seconds, max(0.0, now - self._unchanged_at))
            usage.seconds += seconds
            usage.mib_seconds += mib * changed_for + (before.mib if before else 0) * (seconds - changed_for)
        usage.series.add(now - job.admitted_at, Point(mib))
        usage.held_at = now if mib else usage.held_at
        if mib > usage.peak_mib and job.active:
            usage.peak_mib = mib
            self._node.ledger.save_soon(job)

    def _add_utilisation(self, jobs: list[LedgerEntry], now: float, closing: LedgerEntry | None) -> None:
        since, self._sm_sampled_at = self._sm_sampled_at, now
        owners, self._recent_owners = self._recent_owners, dict(self._owners)
        self.sm_pct, self.waiting, elapsed = {}, {}, now - since
        # Under a shared server NVML may credit all work to the server, which would make every job look idle.
        measurable = [job for job in jobs if job.request.mode is Mode.TIMESLICE]
        since = max(since, min((job.admitted_at for job in measurable), default=now))
        busy = self._device.sm_use(since) if measurable else None
        if self._node.config.idle:
            self._add_idleness(jobs, owners, busy, elapsed)
        self._add_waits(jobs, owners, busy, now, elapsed, closing)
        if busy is None:
            return
        by_job = _by_job(busy, owners)
        for job in measurable:
            percent = by_job.get(job.id, 0)
            seconds = min(max(0.0, now - max(since, job.admitted_at)), SM_INTERVAL + self._longest_pause)
            self._usage(job).add_sm(now - job.admitted_at, seconds, percent)
            self.sm_pct[job.id] = percent

    def _add_waits(
        self,
        jobs: list[LedgerEntry],
        owners: dict[int, _Owner],
        busy: dict[int, float] | None,
        now: float,
        elapsed: float,
        closing: LedgerEntry | None,
    ) -> None:
        trials = dict(self._node.mps.trial_clients)
        present = {
            owner.job.id if owner.job else None
            for pid, owner in owners.items()
            if not owner.is_server and (owner.job or pid not in trials)
        }
        if busy is not None and elapsed < SM_INTERVAL / 2 and len(present) > 1:
            # A job's end has cut this look so short that NVML may have no sample of it.
            busy = self._device.sm_use(now - SM_INTERVAL)
        by_job, seconds = _by_job(busy or {}, owners), min(elapsed, SM_INTERVAL + self._longest_pause)
        shares = waiting_shares(_contenders(busy or {}, owners, by_job), self._device.busy_pct)
        for job in jobs:
            age, has_company = now - job.admitted_at, job.id in present and len(present) > 1
            if has_company and job is closing and age < SM_INTERVAL:
                self._usage(job).waits = Waits(age, unseen=age)
            elif has_company and busy is None:
                self._usage(job).waits.add(age)
            else:
                share = self.waiting[job.id] = shares.get(job.id, 0)
                self._usage(job).waits.add(age, seconds, share, by_job.get(job.id, 0))

    def _add_idleness(
        self,
        jobs: list[LedgerEntry],
        owners: dict[int, _Owner],
        busy: dict[int, float] | None,
        elapsed: float,
    ) -> None:
        job_of = {pid: owner.job.id for pid, owner in owners.items() if owner.job}
        look = idle.Look(
            present={owner.job.id for owner in owners.values() if owner.job and not owner.is_server},
            working=None if busy is None else {job_of.get(pid) for pid, percent in busy.items() if percent},
            has_strangers=any(not owner.job and not owner.is_server for owner in owners.values()),
            gpu_is_idle=self._device.busy_pct() == 0,
        )
        unbroken = 0 <= elapsed <= SM_INTERVAL + self._longest_pause
        for job in jobs:
            usage = self._usage(job)
            lasted = min(usage.idle_seconds + elapsed, time.time() - job.admitted_at)
            usage.idle_seconds = lasted if unbroken and look.shows_idle(job.id) else 0
