"""The syntax of Slurm's `Key=value` files, read without loss so that one value can be changed in place."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from slurm_fraction.core import hostlist
from slurm_fraction.core.errors import FractionError

BOM = "\ufeff"
#: The most characters in a line, together with the lines that continue it.
LONGEST_LINE = 1 << 20

_PAIR = re.compile(r'\s*([\w.]+)\s*[-*+/]?=\s*("[^"]*"(?!\S)|\S*)', re.ASCII)
_INCLUDE = re.compile(r"\s*include\s+(\S+)\s*", re.IGNORECASE)
_CODE = re.compile(r"(?:[^#\\]+|\\.?)*", re.DOTALL)
_CONTINUED = re.compile(r"(?<!\\)(?:\\\\)*(\\)\s*\Z")


@dataclass(frozen=True)
class Pair:
    key: str
    value: str
    #: Where the key starts, the value starts and the value ends in the statement's text.
    start: int
    value_start: int
    end: int


@dataclass(frozen=True, eq=False)
class Statement:
    """A line with its continuations. Blank lines and comments are statements with no pairs."""

    path: Path
    line: int
    #: The statement as it is written, with its comments and line ends.
    text: str
    pairs: tuple[Pair, ...] = ()
    include: str | None = None

    @property
    def where(self) -> str:
        return f"{self.path}:{self.line}"

    @property
    def kind(self) -> str:
        """The first key, in lower case."""
        return self.pairs[0].key.lower() if self.pairs else ""

    def fault(self, problem: str) -> FractionError:
        return FractionError(f"{self.where}: {problem}")

    def pair(self, key: str) -> Pair | None:
        """The pair with this key. As in Slurm, letter case is ignored and the last such pair counts."""
        return next((pair for pair in reversed(self.pairs) if pair.key.lower() == key.lower()), None)

    def get(self, key: str) -> str | None:
        pair = self.pair(key)
        return pair.value if pair else None

    def names(self, key: str) -> list[str]:
        try:
            return hostlist.expand(self.get(key) or "")
        except FractionError as error:
            raise self.fault(f"{key}: {error}") from None


def quote(value: str) -> str:
    escaped = re.sub(r"[#\\]", r"\\\g<0>", value)
    return f'"{escaped}"' if re.search(r"\s|^$", value) else escaped


def is_yes(value: str | None) -> bool:
    """Whether a value is one of Slurm's spellings of true."""
    return (value or "").lower() in ("yes", "true", "up", "1")


def items(value: str | None) -> list[str]:
    """Split a comma-separated value."""
    return [item.strip() for item in (value or "").split(",") if item.strip()]


def lines(text: str) -> list[str]:
    """Split at line feeds alone, which `str.splitlines` does not."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def parse(text: str, path: Path) -> list[Statement]:
    """Parse a file's text, given without a byte order mark. The statements' texts add up to that text."""
    statements = []
    first, raw, code = 1, "", ""
    offsets: list[int] = []
    physical = lines(text)
    for number, line in enumerate(physical, 1):
        if len(raw) + len(line) > LONGEST_LINE:
            raise FractionError(f"{path}:{first}: longer than the limit of {LONGEST_LINE:,} characters")
        part = _CODE.match(line)[0]  # type: ignore[index]
        if "\r" in line.strip():
            raise FractionError(
                f"{path}:{number}: lines end in a carriage return alone; Slurm needs line feeds"
            )
        if "\xa0" in part:
            raise FractionError(
                f"{path}:{number}: holds a no-break space, which Slurm does not take for a space"
            )
        continued = _CONTINUED.search(part) if "\\" in part else None
        part = part[: continued.start(1)] if continued else part
        offsets += range(len(raw), len(raw) + len(part))
        raw += line
        code += part
        if not continued or number == len(physical):
            statements.append(_statement(path, first, raw, code, offsets))
            first, raw, code, offsets = number + 1, "", "", []
    return statements


def _statement(path: Path, line: int, text: str, code: str, offsets: Sequence[int]) -> Statement:
    """`code` is `text` without comments and continuations, and `offsets` maps its positions to `text`."""
    if include := _INCLUDE.fullmatch(code):
        return Statement(path, line, text, include=include[1])
    code = code.rstrip(" \t\r\n\f\v")
    pairs = []
    position = 0
    while position < len(code):
        match = _PAIR.match(code, position)
        if not match:
            found = code[position:].strip(" \t")[:60]
            raise FractionError(f"{path}:{line}: expected Key=value, found {found!r}")
        quoted = len(match[2]) > 1 and match[2][0] == match[2][-1] == '"'
        value = re.sub(r"\\(.)", r"\1", match[2][1:-1] if quoted else match[2])
        end = offsets[match.end() - 1] + 1
        pairs.append(
            Pair(match[1], value, offsets[match.start(1)], offsets[match.start(2)] if match[2] else end, end)
        )
        position = match.end()
    return Statement(path, line, text, tuple(pairs))
