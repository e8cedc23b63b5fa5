"""How much of a GPU may be borrowed, and who must give it back. These functions have no effects."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from slurm_fraction.node.entry import LedgerEntry, Share
from slurm_fraction.nvidia.nvml import Limit

#: NVML's figures move by a few pages as the driver works, and a job at its limit must not die of that.
TOLERANCE_MIB = 32


def unallocated_mib(jobs: Iterable[LedgerEntry], uuid: str) -> int:
    """What is guaranteed to none of a GPU's jobs, and so may be borrowed."""
    shares = [job.share(uuid) for job in jobs]
    return max(0, shares[0].gpu_mib - sum(share.mib for share in shares)) if shares else 0


def cgroup_limit(share: Share, unallocated_mib: int) -> Limit:
    """A borrower gets an out-of-memory error, not an eviction, where memory is another job's already."""
    ceiling = min(share.limit_mib, share.mib + unallocated_mib)
    return Limit(share.net_mib, ceiling - share.charge_mib)


def evictions(borrowed_mib: Mapping[LedgerEntry, int], unallocated_mib: int) -> list[LedgerEntry]:
    """The borrowers that must go. The newest jobs lose the least work."""
    excess = sum(borrowed_mib.values()) - unallocated_mib
    evicted = []
    for job in sorted(borrowed_mib, key=lambda job: -job.admitted_at):
        if excess > TOLERANCE_MIB:
            evicted.append(job)
            excess -= borrowed_mib[job]
    return evicted
