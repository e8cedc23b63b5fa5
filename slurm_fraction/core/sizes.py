"""Memory sizes as people write them. Every unit is binary, as in Slurm."""

from __future__ import annotations

import math
import re
from fractions import Fraction

from slurm_fraction.core.errors import FractionError

MIB = 1 << 20

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{0,15})?|\.[0-9]{1,15}) ?([kmgt])i?b?", re.IGNORECASE)
_MIB_PER_UNIT = {"k": Fraction(1, 1024), "m": Fraction(1), "g": Fraction(1024), "t": Fraction(1024**2)}


def parse_mib(text: str) -> int:
    """Read `20G`, `1.5GiB` or `512m` as MiB, rounding up."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise FractionError(f"{text!r} is not a size: give a number and a unit, such as 20G or 512M")
    return math.ceil(Fraction(match[1]) * _MIB_PER_UNIT[match[2].lower()])


def format_mib(mib: int) -> str:
    """Write a size exactly, in a form that `parse_mib` and `--gres` accept."""
    return f"{mib / 1024:.12g}G" if mib >= 1024 and mib % 256 == 0 else f"{mib}M"
