"""Which GPUs a job's `AllocTRES` names, and how much memory such a GPU has."""

from __future__ import annotations

import re
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

# Without --noconvert, sacct writes 2048 as 2K.
_COUNTS = re.compile(r"gres/(gpu|shard)(?::([^=,]{1,100}))?=(\d{1,9}(?:\.\d{1,9})?)(K?)")
OUR_SUFFIX = re.compile(r"_(sm|g\d{1,4})$")
_NODES = re.compile(r"\bnode=([1-9]\d{0,8})")
_TYPES = re.compile(r"gres/(?:gpu|shard):([^=,]{1,100})=")
_STATED_GIB = re.compile(r"(?<!\d)([1-9]\d{0,2})gb?(?![a-z])")
_MIG = re.compile(r"(?<!\d)(?:([1-7])c[._-])?([1-7])g[._-]?([1-9]\d{0,2})gb")
#: The sizes of memory in GiB in which each model is made. Only the smallest and the largest matter.
_GIB = {
    "p100": (12, 16),
    "v100": (16, 32),
    "t4": (16,),
    "a10": (24,),
    "a10g": (24,),
    "a30": (24,),
    "a40": (48,),
    "a100": (40, 80),
    "a5000": (24,),
    "a6000": (48,),
    "l4": (24,),
    "l40": (48,),
    "l40s": (48,),
    "h100": (80, 96),
    "h200": (141,),
    "gh200": (96, 144),
    "b200": (180, 192),
}


class MigSlice(NamedTuple):
    #: The model of the whole card, or empty if the GRES type does not name it.
    card: str
    #: The MIG profile as NVIDIA writes it, such as `1g.10gb`.
    profile: str
    mib: int
    #: The slice's part of the card's compute, from 0 to 1.
    part: float


@lru_cache(maxsize=256)
def mig_slice(model: str) -> MigSlice | None:
    """Read a type such as `1g.10gb` or `a100_3g.40gb`. None for a whole card."""
    name = model.lower()
    match = _MIG.search(name)
    if match is None:
        return None
    card, slices, gib = name[: match.start()].rstrip("_-.").removesuffix("_mig"), int(match[2]), int(match[3])
    if "pro_5000" in card or "pro_4500" in card:
        on_card = 2
    elif "a30" in card or "pro_6000" in card or gib == 6 * slices or (slices > 1 and gib == 24 * slices):
        on_card = 4
    else:
        on_card = 7
    return MigSlice(card, f"{slices}g.{gib}gb", gib * 1024, min(int(match[1] or slices) / on_card, 1))


def site_type(name: str) -> str:
    """A type as the site named it, in lower case. `configure` adds a suffix for a pool or a single GPU."""
    return OUR_SUFFIX.sub("", name.lower())


@lru_cache(maxsize=4096)
def counts_by_type(tres: str, gres: str) -> tuple[tuple[str, int], ...]:
    """How many of `gres`, which is `gpu` or `shard`, an AllocTRES has of each type.

    A site may track the total, some types, or both. What the tracked types do not cover is given the empty
    type.
    """
    counts: Counter[str] = Counter()
    for name, kind, count, unit in _COUNTS.findall(tres):
        if name == gres:
            counts[site_type(kind)] += round(float(count) * (1024 if unit else 1))
    total = counts.pop("", 0)
    counts[""] = total - sum(counts.values())
    return tuple((kind, count) for kind, count in counts.items() if count > 0)


@lru_cache(maxsize=4096)
def whole_gpus(tres: str) -> int:
    return sum(count for _, count in counts_by_type(tres, "gpu"))


@lru_cache(maxsize=4096)
def shards_in(tres: str) -> int:
    return sum(count for _, count in counts_by_type(tres, "shard"))


def nodes_in(tres: str) -> int | None:
    match = _NODES.search(tres)
    return int(match[1]) if match else None


@lru_cache(maxsize=4096)
def model_in(tres: str) -> str:
    """The GPU types in an AllocTRES, joined by `+`. Empty if the site does not track types."""
    return "+".join(sorted(set(_TYPES.findall(tres))))


def _sizes_mib(name: str) -> list[int]:
    """The sizes that a GPU may have, judged by its name alone, such as `l40s` or `a100_80gb`."""
    words = re.split("[^a-z0-9]", name.lower())
    stated = [int(gib) for word in words if word not in _GIB for gib in _STATED_GIB.findall(word)]
    known = next((_GIB[word] for word in words if word in _GIB), ())
    return [gib * 1024 for gib in stated[-1:] or known]


@lru_cache(maxsize=256)
def usual_mib(model: str) -> int | None:
    """The smallest size of a model, which promises the least. None for an unknown model, or for several."""
    return None if "+" in model else min(_sizes_mib(model), default=None)


@lru_cache(maxsize=256)
def most_mib(model: str) -> int | None:
    """The largest size of a model. Of several models joined by `+`, the smallest model counts."""
    return min((max(sizes) for sizes in map(_sizes_mib, model.split("+")) if sizes), default=None)
