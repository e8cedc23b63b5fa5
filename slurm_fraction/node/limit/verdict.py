"""Deciding, from one sample of a GPU, which processes must go and which neighbours they have hurt.

These functions have no effects. The watchdog acts on what they return.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from slurm_fraction.core.processes import Process
from slurm_fraction.core.request import Level
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.node.limit import burst
from slurm_fraction.node.limit.burst import NO_LOAN, TOLERANCE_MIB, Loan
from slurm_fraction.node.measure.sample import Holding
from slurm_fraction.node.state.entry import LedgerEntry, unallocated_mib
from slurm_fraction.node.state.part import End
from slurm_fraction.node.state.phase import Phase
from slurm_fraction.nvidia.trial import CONTEXT_MIB

#: A process that the driver holds to its limit must never die of NVML's count, which may add its context.
LIMITED_TOLERANCE_MIB = CONTEXT_MIB
#: How many of a shared MPS server's client slots are kept free for jobs that are below their share.
RESERVED_CLIENTS = 8


@dataclass(frozen=True)
class Violation:
    job: LedgerEntry
    #: The processes to stop.
    processes: Sequence[Process]
    reason: str
    #: What the job's record will say.
    end: End | None = None
    #: The job took what was not its own. Otherwise it had borrowed something that a neighbour now needs.
    is_own_fault: bool = False
    #: Neighbours whose requests may have failed because of it.
    starved: Sequence[LedgerEntry] = ()


def short_of_memory(holdings: Collection[Holding], uuid: str, free_mib: int) -> list[LedgerEntry]:
    """The jobs that could not have allocated the rest of their guarantee. A newcomer has yet to try."""
    return [
        holding.job
        for holding in holdings
        if holding.job.phase is Phase.LIMITED
        for share in holding.job.shares
        if share.uuid == uuid and share.net_mib - holding.mib > max(0, free_mib) + TOLERANCE_MIB
    ]


def may_be_context(holding: Holding, uuid: str) -> bool:
    """Whether the job is over its limit by no more than NVML may add for a context."""
    return TOLERANCE_MIB < holding.mib - holding.job.share(uuid).limit_mib <= LIMITED_TOLERANCE_MIB


def _is_over(holding: Holding, uuid: str, mps_clients: Collection[int]) -> bool:
    if not may_be_context(holding, uuid):
        return holding.mib - holding.job.share(uuid).limit_mib > TOLERANCE_MIB
    # An MPS limit is for each process, so only a job with one process is held by it.
    first, *others = holding.processes
    return not holding.job.cgroup and (bool(others) or first.pid not in mps_clients)


def excess_memory(
    holdings: Collection[Holding],
    uuid: str,
    free_mib: int,
    mps_clients: Collection[int],
    loan: Loan = NO_LOAN,
) -> list[Violation]:
    """The jobs that are over their limits, and the borrowers whose memory another job needs."""

    def violation(holding: Holding, reason: str, end: End, is_own_fault: bool = True) -> Violation:
        starved = short_of_memory(holdings, uuid, free_mib)
        if not is_own_fault and holding.job not in loan.stranded:
            # The driver would have evicted this borrower for any other.
            starved = [job for job in starved if job in loan.stranded]
        return Violation(holding.job, holding.processes, reason, end, is_own_fault, starved)

    found, borrowed = [], {}
    by_job = {holding.job: holding for holding in holdings}
    for job, holding in by_job.items():
        if uuid not in job.uuids:
            found.append(violation(holding, f"it used {uuid}, which was not allocated to it", End.OVER_LIMIT))
        elif _is_over(holding, uuid, mps_clients):
            held, limit = format_mib(holding.mib), format_mib(job.share(uuid).limit_mib)
            reason = f"it held {held} of GPU memory, over its limit of {limit}; ask for more with --gres"
            found.append(violation(holding, reason, End.OVER_LIMIT))
        elif min(holding.mib, job.share(uuid).limit_mib) > job.share(uuid).mib:
            borrowed[job] = holding.mib - job.share(uuid).mib
    unallocated = unallocated_mib((job for job in by_job if uuid in job.uuids), uuid)
    for job in burst.evictions(borrowed, max(unallocated, loan.total_mib)):
        held, request = format_mib(by_job[job].mib), format_mib(job.share(uuid).mib)
        reason = f"it held {held} with {request} guaranteed, and what it borrowed can no longer be lent"
        if job.left_mps:
            reason += "; a job with a process outside MPS may borrow only what is guaranteed to nobody"
        # Neither a cap nor the driver's eviction kept its neighbours' guarantees from it.
        took_it = by_job[job].grew and (job.level is Level.WATCHED or job.left_mps)
        found.append(violation(by_job[job], reason, End.EVICTED, took_it))
    return found


def excess_clients(
    holdings: Collection[Holding], uuid: str, slots: int, stopping: Collection[Process]
) -> list[Violation]:
    """The processes that must leave a shared MPS server, which takes `slots` clients.

    A job's share of the slots follows its memory. It keeps any more that it has until the server is nearly
    full and a neighbour is below its own share.
    """
    free = slots - sum(len(holding.processes) for holding in holdings)
    shares = {h.job: max(1, slots * h.job.share(uuid).mib // h.job.share(uuid).gpu_mib) for h in holdings}
    excess = {holding.job: len(holding.processes) - shares[holding.job] for holding in holdings}
    below = [job for job, count in excess.items() if count < 0]
    wanted = min(RESERVED_CLIENTS, -sum(excess[job] for job in below))
    kept = dict(excess)
    for _ in range(wanted - max(free, 0)):
        greediest = max(kept, key=kept.__getitem__)
        if kept[greediest] > 0:
            kept[greediest] -= 1
    found = []
    for holding in holdings:
        job = holding.job
        if count := excess[job] - kept[job]:
            # Those that are being stopped already come first, or each sample would choose more.
            newest = sorted(holding.processes, key=lambda p: (p in stopping, p.started, p.pid))[-count:]
            reason = (
                f"it has {len(holding.processes)} processes on an MPS server that takes {slots}, of which "
                f"its share is {shares[job]}, and another job needs room there, so the newest {count} must "
                "go; start fewer, or use mode:timeslice"
            )
            filled = free <= 0 and holding.grew
            found.append(Violation(job, newest, reason, is_own_fault=filled, starved=below if filled else ()))
    return found


def is_second(violation: Violation, still_there: Collection[int]) -> bool:
    """Whether this is the job's second violation. Its first lasts until the stopped processes are gone."""
    first = violation.job.first_violators
    return violation.is_own_fault and bool(first) and not any(pid in still_there for pid in first)
