"""Bounding a job's peak with NVML's accounts. Samples show only the least that it can have been."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from slurm_fraction.node.state.entry import Layout, LedgerEntry
from slurm_fraction.node.state.usage import Usage
from slurm_fraction.nvidia.nvml import ENDED_ACCOUNTS_KEPT, Account, Device, NvmlError
from slurm_fraction.nvidia.trial import CONTEXT_MIB

#: The kernel's start of a process, and the driver's times of its account, are rounded differently.
TICK = 0.1


class Holder(NamedTuple):
    """Whose a process is. Its pid may have been another's before, and may be again."""

    job: LedgerEntry | None
    #: What it holds itself, if it is an MPS server. Some drivers also credit it with its clients' memory.
    server_mib: int | None = None
    #: In Unix time, when it started, and a time by which it had reached the GPU.
    since: float = 0
    until: float = math.inf
    #: The job that it is in, also where the agent had no entry for that yet.
    job_id: int | None = None

    def has(self, account: Account) -> bool:
        return self.since - TICK <= account.start <= self.until


def most_at_once(accounts: Iterable[Account]) -> int:
    """The most that these processes can have held together."""
    changes = [change for a in accounts for change in ((a.start, a.peak_mib), (a.end, -a.peak_mib))]
    held = most = 0
    # A process may start and end within one tick of the clock.
    for _, mib in sorted(changes, key=lambda change: (change[0], -change[1])):
        held += mib
        most = max(most, held)
    return most


def _began_in(job: LedgerEntry, account: Account) -> bool:
    return job.admitted_at <= account.start <= (job.ended_at or math.inf)


def _shares_server(job: LedgerEntry) -> bool:
    return job.layout in (Layout.GPU_DAEMON, Layout.GPU_SERVER)


def _may_hold_for(job: LedgerEntry, holder: Holder | None) -> bool:
    """Whether a process's account may have some of the job's memory, as that of a shared server does."""
    if holder is None or holder.job is job:
        return True
    return _shares_server(job) and holder.server_mib is not None and not holder.job


def bounds(
    job: LedgerEntry, usage: Usage, accounts: Iterable[tuple[Account, Holder | None]], trial_ran_at: float = 0
) -> tuple[int, int]:
    """The least and the most that the job's peak can be, going by these accounts.

    An account without a holder is of a process that no sample could place. `trial_ran_at` is when one of the
    agent's own clients last joined a shared server.
    """
    shares_server = _shares_server(job)
    clients: list[Account] = []
    servers: list[Account] = []
    unknown: list[Account] = []
    least = 0
    for account, holder in accounts:
        began_in_job = _began_in(job, account)
        if holder is None:
            if job.is_whole and usage.accounted and began_in_job:
                clients.append(account)
                least = max(least, account.peak_mib)
            # It may also be the shared server, which is older than the job and holds more than its cap.
            elif shares_server or (began_in_job and account.peak_mib <= _largest_process_mib(usage)):
                unknown.append(account)
            continue
        own = account._replace(peak_mib=max(0, account.peak_mib - (holder.server_mib or 0)))
        if holder.job is job or (began_in_job and not holder.job and holder.job_id == job.id):
            (clients if holder.server_mib is None else servers).append(own)
            least = max(least, own.peak_mib)
        elif shares_server and holder.server_mib is not None and not holder.job:
            # Its account has one peak for all the clients that it ever had. Any part may be this job's.
            servers.append(own)
            if usage.alone and began_in_job:
                least = max(least, own.peak_mib - (CONTEXT_MIB if trial_ran_at > job.admitted_at else 0))
    if usage.clients_have_accounts:
        return least, max(most_at_once(clients + unknown), most_at_once(servers + unknown))
    # Only a process outside MPS then has an account of its own, and the server's does not include it.
    return least, most_at_once(clients + servers + unknown)


def _largest_process_mib(usage: Usage) -> float:
    return usage.cap_mib + CONTEXT_MIB if usage.cap_mib else math.inf


def _forgotten_until(accounts: Mapping[int, Account]) -> float:
    """The latest time at which a process can have ended whose account the driver has dropped for room."""
    ends = [account.end for account in accounts.values() if not account.running]
    return min(ends) if len(ends) >= ENDED_ACCOUNTS_KEPT else -math.inf


class Peaks:
    """The accounts of one GPU."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._accounts: dict[int, Account] = {}
        self._has_shown_an_end = False
        #: Every process that a sample has placed, for as long as its account can matter to a job.
        self.holders: dict[int, Holder] = {}

    def _holder_of(self, pid: int, account: Account, trials: Mapping[int, Holder]) -> Holder | None:
        return next((h for h in (self.holders.get(pid), trials.get(pid)) if h and h.has(account)), None)

    def _holder_after(self, pid: int, ended: Account) -> Holder | None:
        """The holder of the process that has this pid now, if a sample has placed it."""
        holder = self.holders.get(pid)
        return holder if holder and not holder.has(ended) else None

    def began_in(self, job: LedgerEntry, pid: int) -> bool | None:
        """Whether a process came to the GPU in the job's time. None if the last reading does not have it."""
        return _began_in(job, self._accounts[pid]) if pid in self._accounts else None

    def settle(
        self,
        jobs: Collection[LedgerEntry],
        running: Collection[int],
        listed_at: float,
        closing: Collection[LedgerEntry],
        trials: Mapping[int, Holder],
    ) -> None:
        """Bring the bounds in each job's usage up to date. For the `closing` jobs this is the last time.

        `running` was listed just after `listed_at`. `trials` has the agent's own clients by pid.
        """
        usages = {job: job.share(self._device.uuid).usage for job in jobs}
        try:
            accounts, is_on = self._device.accounts(), self._device.keeps_accounts()
        except NvmlError:
            # For the other jobs, the next reading shows whether anything was lost meanwhile.
            for job, usage in usages.items():
                usage.accounted &= job not in closing and not job.is_whole
            return
        forgotten_until, before, self._accounts = _forgotten_until(accounts), self._accounts, accounts
        were_cleared = any(
            pid not in accounts and a.end > forgotten_until + TICK for pid, a in before.items()
        )
        # The driver keeps only a pid's latest account, so the end of the one before was never read.
        were_replaced = any(a.running and accounts.get(pid, a).start != a.start for pid, a in before.items())
        # From driver 570 on, an agent in a pid namespace never sees the account of an ended process.
        self._has_shown_an_end |= any(not account.running for account in accounts.values())
        # The ended account of a reused pid hides the process that has it now, until that has ended too.
        hidden = [
            self._holder_after(pid, accounts[pid])
            for pid in running
            if pid in accounts and accounts[pid].end < listed_at - TICK
        ]
        # A holder keeps its job's entry in memory.
        oldest = min((job.admitted_at for job in jobs), default=listed_at)
        current = {pid for pid, account in accounts.items() if account.end > oldest}.union(running)
        self.holders = {pid: holder for pid, holder in self.holders.items() if pid in current}
        # A process that has come since is not a closing job's, and the next sample may tell whose it is.
        pairs = [(a, self._holder_of(pid, a, trials)) for pid, a in accounts.items() if a.start < listed_at]
        trial_ran_at = max((holder.since for holder in trials.values()), default=0)
        for job, usage in usages.items():
            since = usage.settled_at or job.admitted_at
            if not is_on or forgotten_until > since or ((were_cleared or were_replaced) and usage.settled_at):
                usage.accounted = False
            usage.cap_mib = job.share(self._device.uuid).limit_mib if job.cgroup else None
            # A process that had ended by the last reading was counted then, with what others had held so far.
            recent = [(a, holder) for a, holder in pairs if a.end > max(since - TICK, job.admitted_at)]
            least, most = bounds(job, usage, recent, trial_ran_at)
            usage.peak_mib = max(usage.peak_mib, least)
            usage.most_mib = max(usage.most_mib, most)
            is_hidden = any(_may_hold_for(job, holder) for holder in hidden)
            usage.settled_at = since if is_hidden else listed_at
            if job in closing:
                # Accounts that explain less than half of what was sampled have missed a process.
                explain_samples = 2 * usage.most_mib >= usage.peak_mib
                usage.accounted &= self._has_shown_an_end and explain_samples and not is_hidden
