"""Deciding, from one sample of a GPU, which processes must go and which neighbours they have hurt."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from slurm_fraction.core.processes import Process
from slurm_fraction.node.accounting.part import End
from slurm_fraction.node.job import Job
from slurm_fraction.node.sampler import Holding

#: NVML's figures move by a few pages as the driver works, and a job at its limit must not die of that.
TOLERANCE_MIB = 32
#: How many of a shared MPS server's client slots are kept free for jobs that are below their share.
RESERVED_CLIENTS = 8


@dataclass(frozen=True)
class Offence:
    job: Job
    #: Those to stop.
    processes: Sequence[Process]
    reason: str
    #: What the job's record will say.
    end: End | None = None
    #: The job took what was not its own. Otherwise it had borrowed something that a neighbour now needs.
    is_own_fault: bool = False
    #: Neighbours whose requests may have failed because of it.
    starved: Sequence[Job] = ()


def choose_evictions(borrowed: Sequence[tuple[Holding, int]], unallocated_mib: int) -> list[Holding]:
    """Of holdings and what each has borrowed, those that must go. The newest jobs lose the least work."""
    excess = sum(mib for _, mib in borrowed) - unallocated_mib
    evicted = []
    for holding, mib in sorted(borrowed, key=lambda pair: -pair[0].job.admitted_at):
        if excess > TOLERANCE_MIB:
            evicted.append(holding)
            excess -= mib
    return evicted


def short_of_memory(holdings: Collection[Holding], uuid: str, free_mib: int) -> list[Job]:
    """The jobs that could not have allocated the rest of their guarantee."""
    return [
        holding.job
        for holding in holdings
        for share in holding.job.shares
        if share.uuid == uuid and share.net_mib - holding.mib > free_mib + TOLERANCE_MIB
    ]


def excess_clients(
    holdings: Collection[Holding], uuid: str, slots: int, stopping: Collection[Process]
) -> list[Offence]:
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
            found.append(Offence(job, newest, reason, is_own_fault=filled, starved=below if filled else ()))
    return found


def is_second(offence: Offence, still_there: Collection[int]) -> bool:
    """Whether the job has offended before. The first offence lasts until the pids stopped for it are gone."""
    first = offence.job.first_offenders
    return offence.is_own_fault and bool(first) and not any(pid in still_there for pid in first)
