"""Lists of GRES and TRES, in each of the spellings that Slurm uses."""

from __future__ import annotations

import re
from dataclasses import dataclass

from slurm_fraction.core import hostlist

_ITEM = re.compile(r"(?:[^,(]|\([^()]*\))+")
_COUNT = re.compile(r"([0-9]{1,20})(?:([kmgtp])(?:i?b)?)?", re.IGNORECASE)


def parse_count(text: str) -> int | None:
    """Read a GRES count such as `4` or `80G`. Returns None if the text is not a count."""
    match = _COUNT.fullmatch(text)
    return int(match[1]) << 10 * " kmgtp".index((match[2] or " ").lower()) if match else None


@dataclass(frozen=True)
class Gres:
    """One item, such as `gpu:h100:4`, `gres/shard=80` or `shard:h100:20(IDX:0)`."""

    name: str
    type: str | None
    count: int
    text: str
    #: The text in the item's brackets, such as `IDX:0`.
    detail: str = ""

    @classmethod
    def parse(cls, text: str) -> Gres:
        body, _, detail = re.sub(r"^gres[:/]|:\(null\)", "", text).partition("(")
        name, *rest = (word for word in re.split("[:=]", body) if word.lower() != "no_consume")
        count = parse_count(rest[-1]) if rest else None
        if count is not None:
            rest.pop()
        return cls(name.lower(), ":".join(rest) or None, 1 if count is None else count, text, detail[:-1])

    @property
    def indices(self) -> list[int]:
        """The indices of the GPUs that the item lists after `IDX:`."""
        ranges = self.detail[4:] if re.match("IDX:[0-9]", self.detail) else ""
        return [int(index) for index in hostlist.expand(f"[{ranges}]")] if ranges else []


def named(text: str, *names: str) -> list[Gres]:
    """The items of a list that have one of these names."""
    return [item for item in map(Gres.parse, _ITEM.findall(text)) if item.name in names]


def parse_tres(text: str) -> dict[str, str]:
    """Read `cpu=2,gres/shard=80,mem=4G` as names and values."""
    return {
        name.strip(): value.strip() for name, _, value in (i.partition("=") for i in text.split(",")) if value
    }
