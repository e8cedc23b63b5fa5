"""How much of a GPU may be borrowed, and who must give it back. These functions have no effects."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from slurm_fraction.node.state.entry import LedgerEntry, Share, unallocated_mib
from slurm_fraction.nvidia.nvml import Limit
from slurm_fraction.nvidia.trial import CONTEXT_MIB, SERVER_MIB

#: NVML's figures move by a few pages as the driver works, and a job at its limit must not die of that.
TOLERANCE_MIB = 32
#: What a loan leaves free. An MPS server and a trial client are in no job, and cannot ask for an eviction.
ROOM_MIB = SERVER_MIB + CONTEXT_MIB


@dataclass(frozen=True)
class Loan:
    """What a GPU lends of the memory that its jobs have been given but do not use."""

    #: How much the borrowers may hold together above their guarantees.
    total_mib: int = 0
    #: Up to where each may grow, by job id.
    ceilings: Mapping[int, int] = field(default_factory=dict)
    #: The jobs that have ended the loan, because the driver's eviction does not reach them.
    stranded: Collection[LedgerEntry] = ()


NO_LOAN = Loan()


def want_more(jobs: Collection[LedgerEntry], uuid: str) -> bool:
    """Whether the jobs' ceilings come to more than the GPU has."""
    return sum(job.share(uuid).limit_mib - job.share(uuid).mib for job in jobs) > unallocated_mib(jobs, uuid)


def loan(held_mib: Mapping[LedgerEntry, int], uuid: str, free_mib: int, frozen: bool) -> Loan:
    """Decide on a GPU's loan. With `frozen`, the borrowers keep what they hold and get no more.

    The ceilings stop a context short of the total, so that a job that fills its cap is not evicted.
    """
    borrowed_mib = sum(max(0, mib - job.share(uuid).mib) for job, mib in held_mib.items())
    growth_mib = 0 if frozen else max(0, free_mib - ROOM_MIB - CONTEXT_MIB)
    ceilings = {job.id: mib + growth_mib for job, mib in held_mib.items()}
    # NVML's lists are read one after another. Only those of both sides of an eviction add up to more than
    # the GPU has, and the driver has then made room already.
    return Loan(borrowed_mib + (free_mib - ROOM_MIB if free_mib >= 0 else 0), ceilings)


def cgroup_limit(share: Share, free_to_borrow_mib: int, loan_ceiling_mib: int) -> Limit:
    """A borrower gets an out-of-memory error, not an eviction, where memory is another job's already."""
    ceiling = max(share.net_mib + free_to_borrow_mib, loan_ceiling_mib)
    return Limit(share.net_mib, min(share.net_limit_mib, ceiling))


def evictions(borrowed_mib: Mapping[LedgerEntry, int], lendable_mib: int) -> list[LedgerEntry]:
    """The borrowers that must go. After those that left MPS come the newest, which lose the least work."""
    excess = sum(borrowed_mib.values()) - lendable_mib
    evicted = []
    for job in sorted(borrowed_mib, key=lambda job: (not job.left_mps, -job.admitted_at)):
        if excess > TOLERANCE_MIB:
            evicted.append(job)
            excess -= borrowed_mib[job]
    # A large borrower may have made room for the small ones that came before it.
    for job in evicted[::-1]:
        if excess + borrowed_mib[job] <= TOLERANCE_MIB:
            evicted.remove(job)
            excess += borrowed_mib[job]
    return evicted
