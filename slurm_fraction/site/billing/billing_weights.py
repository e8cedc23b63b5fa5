"""Giving shards a price in `TRESBillingWeights`, and having slurmdbd track them.

Slurm treats shards as unrelated to GPUs, so a fraction would otherwise cost nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction

from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError
from slurm_fraction.site.billing import priority, weights
from slurm_fraction.site.billing.kinds import GpuKind, GpuKinds
from slurm_fraction.site.billing.weights import UPWARDS
from slurm_fraction.site.files.edits import Editor
from slurm_fraction.site.inventory.slurm_settings import has_database
from slurm_fraction.slurm.conf.files import ConfEntry, SlurmConf

KEY = "TRESBillingWeights"
_ZERO = Decimal(0)


class CoarseWeights(FractionError):
    """The weights are so small that fractions would be free, unless all are multiplied by `factor`."""

    def __init__(self, message: str, factor: int) -> None:
        super().__init__(message)
        self.factor = factor


def edit(editor: Editor, conf: SlurmConf, config: Config, kinds: GpuKinds) -> list[str]:
    """Change the billing, priority and accounting settings, and return what the admin should know."""
    if not has_database(conf):
        return ["This site has no slurmdbd, so fractions will run without usage records, quotas or billing."]
    if config.record_field == "Comment":
        editor.extend("AccountingStoreFlags", ["job_comment"])

    tracked = ["gres/shard"]
    for kind in kinds.everywhere():
        if kind.shards and kind.type and conf.has("AccountingStorageTRES", f"gres/gpu:{kind.model}"):
            tracked += [f"gres/gpu:{kind.type}", f"gres/shard:{kind.type}"]

    notes, coarse, rounded = [], {}, []
    for name, partition in conf.partitions.items():
        value = partition.get(KEY)
        shared = [kind for kind in kinds.in_partitions(name) if kind.shards] if value else []
        if added := _new_weights(conf, partition, shared):
            value = weights.merged(value, added)
            editor.change(partition.statement, KEY, value, partition)
            tracked += added
            if len({kind.shards for kind in shared}) > 1 and not _sized_by_type(shared):
                notes.append(
                    f"In partition {name}, GPUs of several sizes share a type or have none. Their shards are "
                    "billed at the largest GPU's rate; give each size its own type to bill exactly."
                )
        factor, is_free = coarseness(conf, config, partition, value, shared)
        if is_free:
            coarse[name] = factor
        elif factor > 1:
            rounded.append(name)
    if coarse:
        raise _refusal(conf, coarse)
    if rounded:
        notes.append(
            f"In partition {', '.join(rounded)}, the smallest fraction's GPU memory is worth less than 1, "
            f"and Slurm drops the decimals of a job's bill. Larger {KEY} bill it more exactly."
        )
    tracked += priority.edit(editor, conf, kinds, notes)
    editor.extend("AccountingStorageTRES", list({tres.lower(): tres for tres in tracked}.values()))
    return notes


def _sized_by_type(shared: Iterable[GpuKind]) -> bool:
    """Whether each size of GPU has a type of its own, so that each can have its own weight."""
    sizes = {(kind.type, kind.shards) for kind in shared}
    return len({name for name, _ in sizes if name}) == len(sizes)


def _together(conf: SlurmConf, *parts: Decimal) -> Decimal:
    """Combine the parts of a bill as Slurm does: their sum, or with MAX_TRES the highest."""
    return max(parts) if conf.has("PriorityFlags", "MAX_TRES") else sum(parts, _ZERO)


def _new_weights(conf: SlurmConf, partition: ConfEntry, shared: Collection[GpuKind]) -> dict[str, Decimal]:
    """The weights to add to a partition, by TRES.

    All of a GPU's new shards together cost what the site's own shards on it did. If the site had none, or
    gave them no weight, they cost what the GPU does.
    """
    gpu, shard = (weights.of(partition.get(KEY), partition.statement, f"gres/{n}") for n in ("gpu", "shard"))
    usual = max((kind.old_shards for kind in shared), default=0)

    def price(kind: GpuKind) -> tuple[Decimal, Decimal]:
        """What a whole GPU of this kind costs through the untyped weight, and through the typed one."""
        typed = kind.old_type or None
        # If the admin copied this line from one that we changed, its weight is for the new shards already.
        is_ours = shard.get("") == UPWARDS.divide(gpu.get("", _ZERO), kind.shards) != 0
        if usual and ("" in shard or typed in shard) and not is_ours:
            had = kind.old_shards or usual
            return shard.get("", _ZERO) * had, (shard.get(typed, _ZERO) * had if typed else _ZERO)
        return gpu.get("", _ZERO), (gpu.get(typed, _ZERO) if typed else _ZERO)

    prices = {kind: price(kind) for kind in sorted(shared, key=lambda kind: kind.shards)}
    rates = [UPWARDS.divide(untyped, kind.shards) for kind, (untyped, _) in prices.items()]
    by_type = len(set(rates)) > 1 and all(kind.type for kind in shared)
    result = {}
    # A weight of 0 is written too if the site had one, since its shards may be free on purpose.
    if rates and not by_type and (rates[-1] or (usual and "" in shard)):
        result["gres/shard"] = rates[-1]
    for kind, (untyped, typed) in prices.items():
        if kind.old_type and kind.type != kind.old_type and gpu.get(kind.old_type):
            result[f"gres/gpu:{kind.type}"] = gpu[kind.old_type]
        worth = _together(conf, untyped, typed) if by_type else typed
        if kind.type and (worth or (usual and kind.old_type and kind.old_type in shard)):
            result[f"gres/shard:{kind.type}"] = UPWARDS.divide(worth, kind.shards)
    return result


def coarseness(
    conf: SlurmConf, config: Config, partition: ConfEntry, value: str | None, shared: Iterable[GpuKind]
) -> tuple[int, bool]:
    """Return the power of ten that makes the smallest fraction worth 1, and whether fractions are free.

    Slurm drops the decimals of a bill. Fractions count as free if a whole GPU is billed, but the smallest job
    is billed 0 or half a GPU adds nothing.
    """
    shard, cpu, node = (
        weights.of(value, partition.statement, name) for name in ("gres/shard", "cpu", "node")
    )
    least = -(-config.min_size_mib // config.shard_mib)
    factor, is_free = 1, False
    for kind in shared:
        rate = _together(conf, shard.get("", _ZERO), shard.get(kind.type, _ZERO) if kind.type else _ZERO)
        while 0 < rate * least * factor < 1:
            factor *= 10
        bill = _together(conf, rate * least, cpu.get("", _ZERO), node.get("", _ZERO))
        is_free |= rate * kind.shards >= 1 and rate * least < 1 and (bill < 1 or rate * kind.shards < 2)
    return factor, is_free


def _refusal(conf: SlurmConf, coarse: Mapping[str, int]) -> CoarseWeights:
    """The error, with new weights for every partition, so that their prices stay in proportion.

    A partition without weights bills 1 for each CPU.
    """
    factor = max(coarse.values())
    lines = [
        f"Slurm drops the decimals of a job's bill, so fractions would be free in partition "
        f"{', '.join(coarse)}. Multiply every weight, and every limit on billing, by {factor}. That keeps "
        "all prices in proportion:"
    ]
    for name, partition in conf.partitions.items():
        value = weights.times(partition.get(KEY) or "CPU=1", partition.statement, factor)
        lines.append(f'  {partition.statement.where}: PartitionName={name} {KEY}="{value}"')
    return CoarseWeights("\n".join(lines), factor)


def refuse_stale_weights(live: SlurmConf, new: SlurmConf, ratio: Fraction) -> None:
    """Refuse a new shard size while a weight that the admin wrote for shards is still the old one.

    We work out only our own weights again. `ratio` is how many new shards an old one makes.
    """
    lines = []
    for name, partition in new.partitions.items():
        before, after = (
            weights.of(c.partitions[name].get(KEY), partition.statement, "gres/shard") for c in (live, new)
        )
        if before == after and any(after.values()):
            scaled = {
                f"gres/shard:{kind}".rstrip(":"): UPWARDS.divide(weight * ratio.denominator, ratio.numerator)
                for kind, weight in after.items()
            }
            value = weights.merged(partition.get(KEY), scaled)
            lines.append(f'  PartitionName={name} {KEY}="{value}"')
    if lines:
        head = (
            "another shard size would change what fractions cost. Set these weights, and then give --force:"
        )
        raise FractionError("\n".join([head, *lines]))
