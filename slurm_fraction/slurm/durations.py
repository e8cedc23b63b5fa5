"""Reading durations as Slurm prints them."""

from __future__ import annotations

import re
from functools import lru_cache

_DURATION = re.compile(r"(?:(\d{1,5})-)?(?:(\d{1,6}):)?(\d{1,2}):(\d\d)(?:\.\d+)?")


@lru_cache(maxsize=16)  # A report reads each of a row's durations twice.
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


def seconds_in(text: str) -> int | None:
    """Like `parse_duration`, but returns None for a word such as `UNLIMITED` or `INVALID`."""
    try:
        return parse_duration(text)
    except ValueError:
        return None
