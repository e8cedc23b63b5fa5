"""Which GPUs a job's `AllocTRES` names, and how much memory such a GPU has."""

from __future__ import annotations

import re
from functools import lru_cache

_GPUS = re.compile(r"gres/gpu(?::([^=,]{1,100}))?=(\d{1,9})")
_TYPES = re.compile(r"gres/(?:gpu|shard):([^=,]{1,100})=")
_STATED_GIB = re.compile(r"(?<!\d)([1-9]\d{0,2})gb?(?![a-z])")
#: Where a model comes in several sizes, the smallest, which promises the least.
_GIB = {
    "p100": 12,
    "v100": 16,
    "t4": 16,
    "a10": 24,
    "a10g": 24,
    "a30": 24,
    "a40": 48,
    "a100": 40,
    "a5000": 24,
    "a6000": 48,
    "l4": 24,
    "l40": 48,
    "l40s": 48,
    "h100": 80,
    "h200": 141,
    "gh200": 96,
    "b200": 180,
}


@lru_cache(maxsize=4096)
def whole_gpus(tres: str) -> int:
    """A site may track GPUs as a whole, by type, or both."""
    counts = {kind: int(count) for kind, count in _GPUS.findall(tres)}
    return counts.get("") or sum(counts.values())


@lru_cache(maxsize=4096)
def model_in(tres: str) -> str:
    """Empty if the site does not track types. Several are joined by `+`."""
    return "+".join(sorted(set(_TYPES.findall(tres))))


@lru_cache(maxsize=256)
def usual_mib(model: str) -> int | None:
    """Going by its name alone, such as `l40s` or `a100_80gb`."""
    name = model.lower()
    if "+" in name:
        return None
    words = re.split("[^a-z0-9]", name)
    stated = [int(gib) for word in words if word not in _GIB for gib in _STATED_GIB.findall(word)]
    gib = stated[-1] if stated else next((_GIB[word] for word in words if word in _GIB), None)
    return gib and gib * 1024
