"""The largest fractions that have room, and that sbatch would accept from the caller."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from slurm_fraction.core.request import Mode
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.slurm.jobs.submit_check import Refusal
from slurm_fraction.slurm.nodes.partitions import Partition
from slurm_fraction.usage.status.gpus import GpuStatus, Site

#: Makes a test submission with these options of sbatch, and returns why it was refused, if it was.
SubmitCheck = Callable[[Sequence[str]], "Refusal | None"]


@dataclass(frozen=True)
class LargestFraction:
    """The largest fraction of one mode that has room in a partition."""

    partition: str
    mode: str
    mib: int
    node: str | None
    #: The GPU's index. It is None also if one of the node's GPUs must have the room, but Slurm does not say
    #: which.
    index: int | None
    #: The options of sbatch that ask for this fraction. None if there is no room.
    options: str | None = None
    #: The account to name, where the partition bars the caller's default one.
    account: str | None = None
    #: The reservation that the room is in.
    reservation: str | None = None


def rooms(
    gpus: Sequence[GpuStatus], partitions: Mapping[str, Partition], site: Site
) -> list[LargestFraction]:
    """The largest fraction for each partition and each of its modes. The default partition comes first."""
    found = []
    for name, partition in sorted(partitions.items(), key=lambda item: not item[1].default):
        for mode in Mode:
            serving = [gpu for gpu in gpus if name in gpu.partitions and gpu.serves(mode.value)]
            # A GPU whose mode is hidden may be in either mode, so it is not offered.
            usable = [g for g in serving if not g.closed and (g.mode or not site.modes) and partition.up]
            mib, node, index = max(_free(usable, site), key=lambda free: free[0], default=(0, None, None))
            if mib >= site.min_mib:
                found.append(LargestFraction(name, mode.value, mib, node, index))
            elif serving:
                found.append(LargestFraction(name, mode.value, 0, None, None))
    return found


def _free(gpus: Sequence[GpuStatus], site: Site) -> Iterator[tuple[int, str, int | None]]:
    """Sizes that are certainly free on one GPU, with the node and the GPU."""
    vague = defaultdict(list)
    for gpu in gpus:
        yield gpu.free_mib, gpu.node, gpu.index
        if not gpu.exact:
            vague[gpu.node].append(gpu)
    # However the hidden jobs are spread, one GPU has at least the mean free.
    for node, group in vague.items():
        seen = sum(job.mib or 0 for gpu in group for job in gpu.jobs)
        free = sum(gpu.total_mib for gpu in group) - seen - group[0].unplaced_mib
        yield free // len(group) // site.shard_mib * site.shard_mib, node, None


def accepted(
    found: Sequence[LargestFraction], partitions: Mapping[str, Partition], site: Site, refusal_of: SubmitCheck
) -> tuple[list[LargestFraction], list[str]]:
    """Cut each room down to what the caller may ask for. Return those that remain, and notes on the rest."""
    offers = []
    limited: dict[str, None] = {}
    barred: dict[str, None] = {}
    allowed_mib = None
    for room in found:
        refusal = refusal_of(_options(room, site)) if room.mib else None
        if not refusal:
            offers.append(room)
        elif refusal.is_limit:
            allowed_mib = _most_allowed(room, site, refusal_of, allowed_mib)
            if allowed_mib >= site.min_mib:
                offers.append(replace(room, mib=allowed_mib))
            limited[f"In partition {room.partition}, a limit keeps you from more: {refusal.cause}."] = None
        else:
            barred[f"sbatch would refuse a fraction in partition {room.partition}: {refusal.cause}."] = None
    plain = all(partitions[room.partition].default for room in offers)
    offers = [
        replace(room, options=" ".join(_options(room, site)[2 if plain else 0 :])) if room.mib else room
        for room in offers
    ]
    # Nobody needs to hear of every partition that is not theirs, as long as another one is.
    return offers, [*limited, *(() if any(room.mib for room in offers) else barred)]


def _options(room: LargestFraction, site: Site) -> list[str]:
    gres = f"--gres={site.memory_name}:{format_mib(room.mib)},mode:{room.mode}"
    reservation = [f"--reservation={room.reservation}"] if room.reservation else []
    return ["-p", room.partition, *(["-A", room.account] if room.account else []), *reservation, gres]


def _most_allowed(room: LargestFraction, site: Site, refusal_of: SubmitCheck, guess_mib: int | None) -> int:
    """Find the largest size that sbatch accepts, by bisection.

    One limit usually holds in every partition, so the last partition's answer, `guess_mib`, is tried first.
    """
    good, bad = -(-site.min_mib // site.shard_mib) - 1, room.mib // site.shard_mib
    guesses = [] if guess_mib is None else [guess_mib // site.shard_mib, guess_mib // site.shard_mib + 1]
    while bad - good > 1:
        shards = next((guess for guess in guesses if good < guess < bad), (good + bad) // 2)
        if refusal_of(_options(replace(room, mib=shards * site.shard_mib), site)):
            bad = shards
        else:
            good = shards
    return good * site.shard_mib
