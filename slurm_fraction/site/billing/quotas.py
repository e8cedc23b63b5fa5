"""What a site's limits must become, so that they allow as much GPU memory as before and no more."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from slurm_fraction.site.billing.kinds import GpuKind, GpuKinds
from slurm_fraction.slurm.conf.files import SlurmConf
from slurm_fraction.slurm.db.limits import Setting, TresLimit

_GPU, _SHARD = "gres/gpu", "gres/shard"


@dataclass
class LimitNeeds:
    """The changes that a site's limits need."""

    settings: list[Setting] = field(default_factory=list)
    #: Whether some settings convert a count of old shards into new ones, which must happen exactly once.
    converts: bool = False
    #: The limits that no setting can preserve, each with the cause and the admin's choices.
    obstacles: list[tuple[TresLimit, str, str]] = field(default_factory=list)


def needs(
    limits: Iterable[TresLimit],
    conf: SlurmConf,
    kinds: GpuKinds,
    ratio: Fraction | None = None,
    *,
    add: bool = True,
) -> LimitNeeds:
    """Work out the new limits.

    `ratio` is how many new shards an old one makes. It is None unless the old shards were ours, since only
    ours stand for a fixed amount of memory. Without `add`, existing limits on shards are converted and no
    limit is added.
    """
    result, everywhere = LimitNeeds(), kinds.everywhere()
    scopes: dict[tuple[str | None, str | None], Collection[GpuKind]] = {}
    for limit in limits:
        if (key := (limit.qos, limit.partition)) not in scopes:
            local = kinds.in_partitions(*_partitions(limit, conf))
            scopes[key] = local if any(kind.shards for kind in local) else everywhere
        converted = {} if limit.is_relative else _converted(limit.counts, scopes[key], ratio)
        counts = {**limit.counts, **converted}
        if add and limit.field != "MinTRESPerJob":
            counts.update(_added(limit, counts, scopes[key], result))
        if changed := {tres: n for tres, n in counts.items() if limit.counts.get(tres) != n}:
            result.settings.append(Setting(limit, changed))
            result.converts |= not changed.keys().isdisjoint(converted)
    return result


def _partitions(limit: TresLimit, conf: SlurmConf) -> tuple[str, ...]:
    """The partitions that a limit applies to: the one that it names, or those that have its QOS."""
    return tuple(
        name
        for name, partition in conf.partitions.items()
        if name.lower() == (limit.partition or "").lower()
        or (partition.get("QOS") or "").lower() == limit.qos
    )


def _of(counts: Mapping[str, int], name: str) -> dict[str, int]:
    """The limits on one GRES, by type, with the untyped one first."""
    return {tres.partition(":")[2]: n for tres, n in sorted(counts.items()) if tres.partition(":")[0] == name}


def _converted(
    counts: Mapping[str, int], kinds: Collection[GpuKind], ratio: Fraction | None
) -> dict[str, int]:
    """The existing limits on shards, counted in the new shards."""
    result = {}
    for name, count in _of(counts, _SHARD).items():
        both = [k for k in kinds if k.old_shards and k.shards and name in ("", k.old_type, k.model)]
        if both:
            largest = max(both, key=lambda kind: max(kind.shards, kind.old_shards))
            factor = ratio or Fraction(largest.shards, largest.old_shards)
            # When the site's own, larger shards come back, rounding up undoes the earlier rounding down.
            rounded = math.ceil if factor < 1 and not ratio else math.floor
            result[f"{_SHARD}:{name}".rstrip(":")] = rounded(count * factor)
    return result


def _added(
    limit: TresLimit, counts: Mapping[str, int], kinds: Collection[GpuKind], result: LimitNeeds
) -> dict[str, int]:
    """`counts`, with the limits added without which fractions, or GPUs with new types, would escape them."""
    now = dict(counts)

    def require(gres: str, model: str, count: int) -> None:
        types = sorted({kind.type for kind in kinds if kind.shards and model in ("", kind.model)})
        typed = [f"{gres}:{name}" for name in types]
        if gres in now and (not model or now[gres] <= count):
            return
        # A limit that the admin has put on each type stands, whatever its count.
        if all(tres in now for tres in typed):
            return
        if not model or all(kind.model == model for kind in kinds):
            now[gres] = count
        elif len(typed) == 1 or not count:
            now.update((tres, now.get(tres, count)) for tres in typed)
        else:
            problem = f"{limit.field} limits {model}, whose GPUs have several types that Slurm cannot add up"
            remedy = f"split {count} over {', '.join(typed)}, or limit {gres} to {count} for all models"
            result.obstacles.append((limit, problem, remedy))

    for model, gpus in _of(counts, _GPU).items():
        shards = max((kind.shards for kind in kinds if model in ("", kind.model)), default=0)
        if shards and model:
            require(_GPU, model, gpus)
        if shards and (not model or f"{_SHARD}:{model}" not in counts):
            require(_SHARD, model, gpus if limit.is_relative else gpus * shards)
    for model, shards in _of(counts, _SHARD).items():
        if model and any(kind.shards and kind.model == model for kind in kinds):
            require(_SHARD, model, shards)
    return now
