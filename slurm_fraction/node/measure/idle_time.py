"""For how long each fraction has been seen to do no work. Any doubt starts that time again."""

from __future__ import annotations

import math
import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from slurm_fraction.core.config import Idle
from slurm_fraction.core.request import Mode
from slurm_fraction.node.mps.supervisor import Supervisor
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.state.entry import LedgerEntry
from slurm_fraction.nvidia.client_log import ClientLog
from slurm_fraction.nvidia.nvml import Account, Device, NvmlError

#: NVML takes up to a second over each sample of utilisation, so asking much more often would read as idle.
_SHORTEST_LOOK = 1.5
#: How much longer than `sample_interval` a GPU may go without a look before that time counts as not seen.
_LONGEST_DELAY = 6.0
#: NVML's samples go by the wall clock, so a larger step of that clock can hide some.
_CLOCK_STEP = 0.5


class Seen(NamedTuple):
    """A process in a sample of a GPU."""

    #: None if it is no one job's.
    job_id: int | None
    mib: int | None
    is_server: bool = False


class Look(NamedTuple):
    """What one GPU has shown since the last look. Jobs go by their ids."""

    #: The jobs that NVML credits with work, with None for work that is no one job's. None if it does not say.
    working: set[int | None] | None
    gpu_is_idle: bool

    def shows_idle(self, job_id: int) -> bool:
        """Work that NVML does not credit to a job could be anyone's, so it counts for everyone."""
        if self.working and job_id in self.working:
            return False
        if self.working and None in self.working:
            return False
        return self.gpu_is_idle or bool(self.working)


class Warned(NamedTuple):
    """A warning that a job was given."""

    settings: Idle
    #: The idle time at which it said that the job is cancelled, or None if it did not.
    cancel_at: float | None


@dataclass
class Stretch:
    """An unbroken time in which a job was seen to be idle on all its GPUs. Times are monotonic."""

    since: float
    #: The seconds of it in which the job may have been suspended.
    paused: float = 0
    warned: Warned | None = None
    #: When the guard last asked Slurm about the job, and whether it was running then.
    asked_at: float = -math.inf
    was_running: bool = True
    #: The guard has cancelled the job, or on trial has said that it would.
    is_over: bool = False


@dataclass
class Timer:
    """One job's idle time. Work replaces the stretch, so a thread that holds the old one can tell."""

    clock: Clock
    stretch: Stretch
    #: By each of the job's GPUs, when it was last looked at, and whether a short process would show.
    looked_at: dict[str, float]
    shows_short: dict[str, bool] = field(default_factory=dict)
    #: Each GPU's thread reads on its own. A log's path changes once the job's directory is made.
    client_logs: dict[tuple[str, Path], ClientLog] = field(default_factory=dict)
    #: For how long Slurm had suspended the job in all, when the guard last asked.
    suspended_s: int = 0
    longest_gap: float = _LONGEST_DELAY

    def restart(self) -> None:
        self.stretch = Stretch(self.clock.monotonic())

    def seconds(self, stretch: Stretch) -> float:
        """Return the idle time. It is 0 if the stretch has ended, or a GPU has not been sampled lately."""
        seen_until = min(self.looked_at.values())
        if stretch is not self.stretch or self.clock.monotonic() - seen_until > self.longest_gap:
            return 0
        return max(0.0, seen_until - stretch.since - stretch.paused)


class _Gpu:
    """What one GPU has shown so far."""

    def __init__(self, device: Device, clock: Clock) -> None:
        self._device, self.clock = device, clock
        self._processes: dict[int, Seen] = {}
        #: The processes of the samples since the last look, and those of the look before.
        self._recent: dict[int, Seen] = {}
        self._earlier: dict[int, Seen] = {}
        #: Empty while the GPU keeps no accounts, or they cannot be read.
        self._accounts: dict[int, Account] = {}
        self.looked_at = self._unix_looked_at = -math.inf

    @property
    def known(self) -> dict[int, Seen]:
        return {**self._earlier, **self._recent}

    @property
    def shows_ended_accounts(self) -> bool:
        """There is at least the trial client's, unless the driver hides them, as from a pid namespace."""
        return any(not account.running for account in self._accounts.values())

    def accounts_would_show_a_client(self, job: LedgerEntry) -> bool:
        """A server that was credited with a client's memory hides any later client below that peak."""
        has_mps_accounts = job.share(self._device.uuid).usage.accounted
        for pid, seen in self._processes.items():
            if seen.is_server and seen.job_id in (job.id, None):
                peak_mib = self._accounts[pid].peak_mib if pid in self._accounts else 0
                if not has_mps_accounts or peak_mib > (seen.mib or 0):
                    return False
        return True

    def changed(self, processes: Mapping[int, Seen]) -> set[int | None]:
        """The jobs of processes that have come or gone, or whose memory has changed or is unknown."""
        before, self._processes = self._processes, dict(processes)
        self._recent.update(processes)
        different = before.items() ^ processes.items()
        unmeasured = {seen.job_id for seen in processes.values() if seen.mib is None}
        return unmeasured | {seen.job_id for _, seen in different}

    def _changed_accounts(self, known: Mapping[int, Seen]) -> set[int | None]:
        """The jobs whose accounts show what no sample did. None stands for a process that no sample met."""
        before = self._accounts
        try:
            self._accounts = self._device.accounts() if self._device.keeps_accounts() else {}
        except NvmlError:
            self._accounts = {}
        # A process that has only just come is left to the next sample, which can tell whose it is.
        return {
            known[pid].job_id if pid in known else None
            for pid, account in self._accounts.items()
            if account != before.get(pid) and (pid in known or not account.running)
        }

    def idle_jobs(self, jobs: Collection[LedgerEntry], longest_gap: float) -> set[int]:
        """The jobs that NVML shows to have done no work since the last look."""
        since, now, unix_now = self._unix_looked_at, self.clock.monotonic(), self.clock.now()
        elapsed, self.looked_at, self._unix_looked_at = now - self.looked_at, now, unix_now
        known = self.known
        self._earlier, self._recent = self._recent, dict(self._processes)
        changed = self._changed_accounts(known)
        if elapsed > longest_gap or abs(unix_now - since - elapsed) > _CLOCK_STEP or None in changed:
            return set()
        try:
            busy, busy_pct = self._device.sm_use(since), self._device.busy_pct()
        except NvmlError:
            return set()
        # NVML leaves out idle processes, so one at 0% has run a few kernels, or has copied or decoded data.
        working = {known[pid].job_id if pid in known else None for pid in busy or ()}
        # Under a shared server NVML may credit one job's work to the server or to another job.
        tells_apart = busy is not None and all(job.request.mode is Mode.TIMESLICE for job in jobs)
        look = Look(working if tells_apart else None, gpu_is_idle=busy_pct == 0 and not busy)
        return {job.id for job in jobs if look.shows_idle(job.id)} - changed


class IdleTime:
    """The timers of a node's fractions. None is stored, since nobody looks while the agent is down."""

    def __init__(self, mps: Supervisor, clock: Clock) -> None:
        self._mps, self.clock = mps, clock
        self._gpus: dict[str, _Gpu] = {}
        self._timers: weakref.WeakKeyDictionary[LedgerEntry, Timer] = weakref.WeakKeyDictionary()

    def of(self, job: LedgerEntry) -> Timer:
        if timer := self._timers.get(job):
            return timer
        # Another thread may be making one too.
        new = Timer(self.clock, Stretch(self.clock.monotonic()), dict.fromkeys(job.uuids, -math.inf))
        return self._timers.setdefault(job, new)

    def see(
        self, device: Device, jobs: Collection[LedgerEntry], processes: Mapping[int, Seen], interval: float
    ) -> None:
        """Take in a sample of a GPU that has these jobs. `interval` is the site's `sample_interval`."""
        gpu = self._gpus.setdefault(device.uuid, _Gpu(device, self.clock))
        changed = gpu.changed(processes)
        for job in jobs:
            if job.id in changed or None in changed:
                self.of(job).restart()
        if self.clock.monotonic() - gpu.looked_at < _SHORTEST_LOOK:
            return
        longest_gap = interval + _LONGEST_DELAY
        idle = gpu.idle_jobs(jobs, longest_gap)
        for job in jobs:
            timer, shows_short = self.of(job), gpu.shows_ended_accounts
            if path := self._mps.client_log(job):
                log = timer.client_logs.setdefault((device.uuid, path), ClientLog(path))
                if self._may_have_connected(job, log, gpu.known):
                    timer.restart()
                shows_short &= log.has_named_a_client or gpu.accounts_would_show_a_client(job)
            if job.id not in idle or timer.shows_short.get(device.uuid, shows_short) != shows_short:
                timer.restart()
            timer.shows_short[device.uuid], timer.longest_gap = shows_short, longest_gap
            timer.looked_at[device.uuid] = gpu.looked_at

    def _may_have_connected(self, job: LedgerEntry, log: ClientLog, known: Mapping[int, Seen]) -> bool:
        """Whether its MPS daemon has had a client that may be the job's. A container's can be root's."""
        clients = log.read()
        neighbours = {pid for pid, seen in known.items() if seen.job_id not in (job.id, None)}
        return clients is None or any(
            uid in (job.uid, 0) and pid not in neighbours and not self._mps.is_trial_client(pid)
            for pid, uid in clients
        )
