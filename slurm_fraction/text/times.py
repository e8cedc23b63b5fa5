"""Reading times and durations as Slurm prints them."""

from __future__ import annotations

import re
from datetime import datetime

_NO_TIME = ("", "unknown", "none", "n/a")


_DURATION = re.compile(r"(?:(\d{1,5})-)?(?:(\d{1,6}):)?(\d{1,2}):(\d\d)(?:\.\d+)?")


class RepeatedTime(int):
    """The first of the two moments that a local time means when the clocks have gone back."""

    later: int


def _local_or_offset(text: str) -> int:
    moment = datetime.fromisoformat(text)
    first, second = (int(moment.replace(fold=fold).timestamp()) for fold in (0, 1))
    if second <= first:
        return first
    repeated = RepeatedTime(first)
    repeated.later = second
    return repeated


def parse_time(text: str) -> int | None:
    """Read ISO 8601, local unless it has an offset, or Unix seconds. None for `Unknown`; else ValueError."""
    if text.isdecimal() and len(text) < 12:
        return int(text)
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


def parse_duration(text: str) -> int:
    """Read `[DD-][HH:]MM:SS`, or plain seconds, as seconds. ValueError for anything else."""
    text = text.strip()
    if text.isdecimal() and len(text) < 12:
        return int(text)
    match = _DURATION.fullmatch(text)
    if not match:
        raise ValueError(f"{text[:40]!r} is not a duration such as 1-02:03:04")
    days, hours, minutes, seconds = match.groups("0")
    return ((int(days) * 24 + int(hours)) * 60 + int(minutes)) * 60 + int(seconds)
