"""Bounding a job's peak with NVML's accounting, which also has the processes that no sample met."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from slurm_fraction.core.processes import PidCounter
from slurm_fraction.node.entry import Layout, LedgerEntry
from slurm_fraction.nvidia.nvml import ACCOUNTS_KEPT, Account, Device, NvmlError
from slurm_fraction.nvidia.trial import CONTEXT_MIB

#: The kernel's start of a process, and the driver's of its account, are rounded differently.
_TICK = 0.1


class Holder(NamedTuple):
    """Whose a process is. Its pid may have been another's before, and may be again."""

    job: LedgerEntry | None
    #: What it holds itself, if it is an MPS server. Some drivers also credit it with its clients' memory.
    server_mib: int | None = None
    #: In Unix time, when it started, and a time by which it had reached the GPU.
    since: float = 0
    until: float = math.inf

    def has(self, account: Account) -> bool:
        return self.since - _TICK <= account.start <= self.until


def most_at_once(accounts: Iterable[Account]) -> int:
    """The most that these processes can have held together."""
    changes = [change for a in accounts for change in ((a.start, a.peak_mib), (a.end, -a.peak_mib))]
    held = most = 0
    # A process may start and end within one tick of the clock.
    for _, mib in sorted(changes, key=lambda change: (change[0], -change[1])):
        held += mib
        most = max(most, held)
    return most


def bounds(
    job: LedgerEntry, cap_mib: float, accounts: Iterable[tuple[Account, Holder | None]]
) -> tuple[int, int]:
    """The least and the most that the job's peak can be. A process that no sample met may be anyone's.

    A job under a cap, which is otherwise infinite, can have had no process that held more than it.
    """
    clients: list[Account] = []
    servers: list[Account] = []
    unknown, least = [], 0
    for account, holder in accounts:
        if holder is None:
            unknown += [account] * (account.end > job.admitted_at and account.peak_mib <= cap_mib)
        elif holder.job is job:
            own = account._replace(peak_mib=max(0, account.peak_mib - (holder.server_mib or 0)))
            (clients if holder.server_mib is None else servers).append(own)
            least = max(least, own.peak_mib)
    return least, max(most_at_once(clients + unknown), most_at_once(servers + unknown))


class Peaks:
    """The accounts of one GPU."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._accounts: dict[int, Account] = {}
        #: Every process that a sample has met, for as long as NVML has its account.
        self.holders: dict[int, Holder] = {}
        #: The most that a sample, or else an account, has shown on the GPU since its shared server started.
        self.highest_mib = 0

    def _still_true(self, closing: LedgerEntry | None) -> dict[int, Account]:
        """The accounts that need not be read again. A process that gets an old pid replaces its account."""
        known = self._accounts
        reused = {pid for pid, holder in self.holders.items() if pid in known and not holder.has(known[pid])}
        if closing:
            counter = closing.pid_counter
            reused.update(PidCounter(*counter).issued_since(known) if counter else known)
        return {pid: account for pid, account in known.items() if pid not in reused}

    def _holder_of(self, pid: int, account: Account, trials: Mapping[int, Holder]) -> Holder | None:
        return next((h for h in (self.holders.get(pid), trials.get(pid)) if h and h.has(account)), None)

    def settle(
        self,
        jobs: list[LedgerEntry],
        running: Iterable[int],
        listed_at: float,
        closing: LedgerEntry | None,
        trials: Mapping[int, Holder],
    ) -> None:
        """Bring the bounds in each job's usage up to date. For the `closing` job this is the last time.

        `running` was listed just after `listed_at`. `trials` has the agent's own clients by pid.
        """
        try:
            self._accounts = accounts = self._device.accounts(self._still_true(closing))
            complete = self._device.keeps_accounts()
        except NvmlError:
            accounts, complete = {}, False
        kept = {*accounts, *running}
        self.holders = {pid: holder for pid, holder in self.holders.items() if pid in kept}
        # A process that has come since is not the closing job's, and the next sample may tell whose it is.
        due = {pid: a for pid, a in accounts.items() if a.start < listed_at or not a.running}
        pairs = [(account, self._holder_of(pid, account, trials)) for pid, account in due.items()]
        shared = [a.peak_mib for a, h in pairs if h and h.server_mib is not None and not h.job and a.running]
        # The agent's own trial clients come and go unseen.
        unexplained = max((mib for mib in shared if mib > self.highest_mib + CONTEXT_MIB), default=0)
        self.highest_mib = max(self.highest_mib, unexplained) if shared else 0
        oldest = min((account.end for account in accounts.values()), default=0)
        for job in jobs:
            share = job.share(self._device.uuid)
            cap_mib = share.limit_mib + CONTEXT_MIB if job.cgroup else math.inf
            usage, (least, most) = share.usage, bounds(job, cap_mib, pairs)
            if job.layout in (Layout.GPU_DAEMON, Layout.GPU_SERVER):
                most = max(most, unexplained)
            usage.peak_mib = max(usage.peak_mib, least)
            usage.most_mib = max(usage.most_mib, min(most, share.limit_mib) if job.cgroup else most)
            overflowed = len(accounts) >= ACCOUNTS_KEPT and oldest > job.admitted_at
            usage.accounted &= complete and not (overflowed and usage.incomplete)
