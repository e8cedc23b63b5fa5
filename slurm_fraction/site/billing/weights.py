"""Lists of TRES weights, such as `CPU=1,GRES/gpu:h100=20`, as slurm.conf has them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from decimal import ROUND_CEILING, Context, Decimal

from slurm_fraction.slurm.conf.syntax import Statement, items

#: Weights are rounded up. Slurm drops the decimals of a job's bill, so a quarter of 100 must not come out as
#: 24.99999.
UPWARDS = Context(prec=6, rounding=ROUND_CEILING)

_WEIGHT = re.compile(
    r"([-+]?(?:\d{1,15}\.?\d{0,30}|\.\d{1,30})(?:e[-+]?\d\d?)?)(?:([kmgtp])i?b?)?", re.A | re.I
)


def _number(item: str, statement: Statement) -> tuple[Decimal, str]:
    match = _WEIGHT.fullmatch(item.partition("=")[2].strip())
    if not match:
        raise statement.fault(f"the weight in {item[:80]!r} is not a plain number")
    return Decimal(match[1]), match[2] or ""


def of(value: str | None, statement: Statement, tres: str) -> dict[str, Decimal]:
    """The weights of one TRES, such as `gres/gpu`, by type. The untyped weight has the key ''."""
    found = {}
    for item in items(value):
        name, _, kind = item.partition("=")[0].lower().partition(":")
        if name == tres:
            number, unit = _number(item, statement)
            # To Slurm, `1K` is 1 for each 1024.
            found[kind] = number / 1024 ** " kmgtp".index(unit.lower() or " ")
    return found


def merged(value: str | None, new: Mapping[str, Decimal]) -> str:
    """The list with these weights set, and without any earlier weight on shards."""
    names = {name.lower() for name in new}
    kept = [
        i
        for i in items(value)
        if not re.match(r"(?i)gres/shard\b", i) and i.partition("=")[0].lower() not in names
    ]
    return ",".join([*kept, *(f"{name}={weight.normalize():f}" for name, weight in new.items())])


def times(value: str, statement: Statement, factor: int) -> str:
    """The list with every weight multiplied by `factor`."""
    numbers = ((item.partition("=")[0], *_number(item, statement)) for item in items(value))
    return ",".join(f"{name}={(number * factor).normalize():f}{unit}" for name, number, unit in numbers)
