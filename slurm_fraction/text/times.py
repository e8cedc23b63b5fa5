"""Reading times as Slurm prints them."""

from __future__ import annotations

import re
from datetime import datetime
from functools import lru_cache

_NO_TIME = ("", "unknown", "none", "n/a")
_HOUR = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}")
_INTO_HOUR = {f":{at // 60:02}:{at % 60:02}": at for at in range(3600)}


class RepeatedTime(int):
    """The first of the two moments that a local time can mean after the clocks have gone back."""

    later: int


def _local_or_offset(text: str) -> int:
    moment = datetime.fromisoformat(text)
    first, second = (int(moment.replace(fold=fold).timestamp()) for fold in (0, 1))
    if second <= first:
        return first
    repeated = RepeatedTime(first)
    repeated.later = second
    return repeated


@lru_cache(maxsize=1 << 14)
def _plain_hour(text: str) -> int | None:
    """The start of a local hour such as 2026-01-31T23. None for other text, or if the clocks change in it."""
    if not _HOUR.fullmatch(text):
        return None
    try:
        first, last = _local_or_offset(f"{text}:00:00"), _local_or_offset(f"{text}:59:59")
    except (ValueError, OverflowError, OSError):
        return None
    return first if type(first) is type(last) is int and last - first == 3599 else None


def parse_time(text: str) -> int | None:
    """Read Unix seconds, or ISO 8601, which is local time unless it has an offset.

    Returns None for Slurm's `Unknown` and `None`, and raises ValueError for any other text.
    """
    if text.isdecimal() and len(text) < 12:
        return int(text)
    # Converting each time on its own would take a fifth of a long report's time.
    if (seconds := _INTO_HOUR.get(text[13:])) is not None and (hour := _plain_hour(text[:13])) is not None:
        return hour + seconds
    if text in ("", "Unknown", "None"):
        return None
    try:
        return _local_or_offset(text)
    except (ValueError, OverflowError, OSError):
        bare = text.strip()
        if bare.lower() in _NO_TIME:
            return None
        if bare != text or bare.endswith("Z"):
            return parse_time(re.sub("Z$", "+00:00", bare))
        raise ValueError(f"{text[:40]!r} is not a time such as 2026-01-31T23:59:00") from None
