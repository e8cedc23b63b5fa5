"""Slurm's host lists, such as `gpu[01-04,7]`, in the order written.

Order pairs a `NodeName` with its `NodeAddr` and a device file with its index, and ClusterShell loses it.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

from slurm_fraction.core.errors import FractionError

MAX_NAMES = 1 << 17
#: Of a list, and of all its names together. Slurm has no limit for a job's lists.
_LONGEST_LIST, _MOST_CHARACTERS = 1 << 20, 1 << 23

_ITEM = re.compile(r"(?:[^,\[\]\s]|\[[^\[\]]*\])+")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})")


def expand(text: str) -> list[str]:
    if len(text) > _LONGEST_LIST:
        raise FractionError(f"{text[:80]!r} is longer than {_LONGEST_LIST} characters")
    if _ITEM.sub("", text).strip(", \t\n"):
        raise FractionError(f"the brackets in {text[:80]!r} do not match")
    names: list[str] = []
    characters = 0
    for item in _ITEM.findall(text):
        choices, count, width = [], 1, 0
        for at, piece in enumerate(re.split(r"\[([^\[\]]*)\]", item)):
            choices.append(_numbers(piece) if at % 2 else [piece])
            count *= len(choices[-1])
            width += max(map(len, choices[-1]))
            if len(names) + count > MAX_NAMES:
                raise FractionError(f"{text[:80]!r} stands for more than {MAX_NAMES} names")
        characters += count * width
        if characters > _MOST_CHARACTERS:
            raise FractionError(f"{text[:80]!r} stands for more than {_MOST_CHARACTERS} characters")
        names += map("".join, itertools.product(*choices))
    return names


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for span in ranges.split(","):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", span)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise FractionError(f"[{ranges[:80]}] is not a range such as [1-4,7]")
        first, last = int(match[1]), int(match[2] or match[1])
        if len(numbers) + last - first >= MAX_NAMES:
            raise FractionError(f"[{ranges[:80]}] stands for more than {MAX_NAMES} names")
        numbers += (str(number).zfill(len(match[1])) for number in range(first, last + 1))
    return numbers


def fold(names: Iterable[str]) -> str:
    """The reverse of `expand`. Only a name's last number is folded, which every Slurm release reads."""
    items = []
    for (prefix, numbered), group in itertools.groupby(names, _prefix):
        run = list(group)
        if not numbered or len(run) == 1:
            items += run
            continue
        spans: list[list[str]] = []
        for number in (name[len(prefix) :] for name in run):
            if spans and number == str(int(spans[-1][-1]) + 1).zfill(len(spans[-1][0])):
                spans[-1][1:] = [number]
            else:
                spans.append([number])
        items.append(f"{prefix}[{','.join('-'.join(span) for span in spans)}]")
    return ",".join(items)


def _prefix(name: str) -> tuple[str, bool]:
    match = _NUMBERED.fullmatch(name)
    return (match[1], True) if match else (name, False)
