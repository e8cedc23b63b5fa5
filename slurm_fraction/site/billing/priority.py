"""Giving a fraction its share of the priority that `PriorityWeightTRES` gives a GPU.

Slurm divides a job's count of each TRES by its partition's total. Where only some GPUs are shared, a GPU is
a larger part of the shards than of the GPUs, so the same weight on both would favour fractions.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

from slurm_fraction.site.billing import weights
from slurm_fraction.site.billing.kinds import GpuKind, GpuKinds
from slurm_fraction.site.files.edits import Editor
from slurm_fraction.slurm.conf.files import SlurmConf

_KEY = "PriorityWeightTRES"


def edit(editor: Editor, conf: SlurmConf, kinds: GpuKinds, notes: list[str]) -> list[str]:
    """Change the setting, add to `notes`, and return the TRES that slurmdbd must track for it."""
    value = conf.get(_KEY)
    if not value:
        return []
    statement = conf.setting(_KEY)[-1]
    gpu, shard = (weights.of(value, statement, f"gres/{name}") for name in ("gpu", "shard"))
    if shard and not any(kind.old_shards for kind in kinds.everywhere()):
        return []  # The admin has weighed our shards.
    normal = not any(conf.has("PriorityFlags", flag) for flag in ("NO_NORMAL_TRES", "NO_NORMAL_ALL"))
    candidates: dict[str, set[Fraction]] = {}
    for partition in conf.partitions:
        here = kinds.in_partitions(partition)
        for name in dict.fromkeys([*gpu, *shard]):
            chosen = Counter({kind: n for kind, n in here.items() if name in ("", kind.old_type)})
            for tres, weight in _weights(name, gpu.get(name), shard.get(name), chosen, normal).items():
                candidates.setdefault(tres, set()).add(weight)
    # One weight serves all partitions. With the smallest, no fraction gets more than its share.
    slightest = {tres: min(found, key=abs) for tres, found in candidates.items()}
    new = {tres: weights.UPWARDS.divide(w.numerator, w.denominator) for tres, w in slightest.items()}
    if any(len(found) > 1 for found in candidates.values()):
        notes.append(
            f"The partitions differ in how many of their GPUs are shared, and {_KEY} is one for all. "
            "In some, a fraction gets less than its share of a GPU's weight."
        )
    if new:
        editor.set(_KEY, weights.merged(value, new))
    return list(new)


def _weights(
    name: str, gpu: Decimal | None, shard: Decimal | None, kinds: Counter[GpuKind], normal: bool
) -> dict[str, Fraction]:
    """The weights that one partition needs for its GPUs of the type `name`, or of all types if that is ''.

    `normal` says whether Slurm divides a job's count by the partition's total.
    """

    def total(count: Callable[[GpuKind], int], of_type: str = "") -> int:
        return (
            sum(count(kind) * n for kind, n in kinds.items() if of_type in ("", kind.type)) if normal else 1
        )

    largest = max(kinds, key=lambda kind: (kind.shards, kind.old_shards), default=None)
    if not largest or not largest.shards:
        return {}
    whole = worth = Fraction(gpu or 0) / total(lambda kind: 1)
    had = largest.old_shards or max(kind.old_shards for kind in kinds)
    if shard is not None and had:
        worth = Fraction(shard) * had / total(lambda kind: kind.old_shards)
    elif not whole:
        return {}
    if not name:
        return {"gres/shard": worth * total(lambda kind: kind.shards) / largest.shards}
    result = {}
    for new_type in dict.fromkeys(kind.type for kind in kinds if kind.shards):
        result[f"gres/shard:{new_type}"] = worth * total(lambda kind: kind.shards, new_type) / largest.shards
        if whole and any(kind.type != name for kind in kinds):
            result[f"gres/gpu:{new_type}"] = whole * total(lambda kind: 1, new_type)
    return result
