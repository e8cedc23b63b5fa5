"""YAML values that remember their file and line, so that every fault can name them.

Values are read as text and converted by what the key expects. YAML's own guesses (`no` as false, `010` as
eight, `1:30` as ninety) never apply, and no tag can construct an object.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import yaml

from slurm_fraction.core import text_file
from slurm_fraction.core.errors import FractionError, suggest
from slurm_fraction.core.sizes import format_mib, parse_mib

MAX_FILE_MIB = 1
MAX_VALUES = 20_000
MAX_DEPTH = 12

Choice = TypeVar("Choice", bound=str)

_NULL = "tag:yaml.org,2002:null"
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Value:
    path: Path
    #: The keys that lead here, such as `models.h100.memory`.
    key: str
    node: yaml.Node

    def fault(self, problem: str) -> FractionError:
        key = f"{self.key}: " if self.key else ""
        return FractionError(f"{self.path}:{self.node.start_mark.line + 1}: {key}{problem}")

    @property
    def is_null(self) -> bool:
        return self.node.tag == _NULL

    @property
    def is_scalar(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode)

    def text(self) -> str:
        if not self.is_scalar:
            raise self.fault("expected one value, not a list or a mapping")
        return str(self.node.value).strip()

    def matching(self, pattern: str, expected: str) -> str:
        if not re.fullmatch(pattern, self.text(), re.ASCII):
            raise self.fault(f"{self.text()[:80]!r} is not {expected}")
        return self.text()

    def choice(self, choices: Iterable[Choice]) -> Choice:
        known = {choice.lower(): choice for choice in choices}
        if self.text().lower() not in known:
            raise self.fault(f"unknown value {self.text()[:80]!r}; {suggest(self.text(), known.values())}")
        return known[self.text().lower()]

    def flag(self) -> bool:
        if self.text().lower() not in _FLAGS:
            raise self.fault(f"{self.text()[:80]!r} is neither true nor false")
        return _FLAGS[self.text().lower()]

    def integer(self, low: int, high: int) -> int:
        number = int(self.matching(r"[-+]?\d{1,18}", "a whole number"))
        if not low <= number <= high:
            raise self.fault(f"{number} is out of range: give {low} to {high}")
        return number

    def size(self, low: int, high: int, reason: str = "") -> int:
        text = self.text()
        try:
            mib = parse_mib(text[:80])
        except FractionError as error:
            raise self.fault(str(error)) from None
        if not low <= mib <= high:
            raise self.fault(f"{text} is out of range: give {format_mib(low)} to {format_mib(high)}{reason}")
        return mib

    def items(self) -> list[Value]:
        if not isinstance(self.node, yaml.SequenceNode):
            raise self.fault("expected a list, with '- ' before each entry")
        return [Value(self.path, f"{self.key}[{i}]", node) for i, node in enumerate(self.node.value)]

    def pairs(self) -> list[tuple[Value, Value]]:
        """The entries of a mapping, with `<<` merged in. Keys that differ only in letter case are one key."""
        if not isinstance(self.node, yaml.MappingNode):
            raise self.fault("expected 'key: value' entries, with a space after each colon")
        merged: dict[str, tuple[Value, Value]] = {}
        own: dict[str, tuple[Value, Value]] = {}
        for key_node, node in self.node.value:
            key = Value(self.path, self.key, key_node)
            name = key.text().lower()
            if name == "<<":
                merged.update((k.text().lower(), (k, v)) for k, v in Value(self.path, self.key, node).pairs())
            elif name in own:
                first = own[name][0].node.start_mark.line + 1
                raise key.fault(f"{name[:80]!r} is given twice, first on line {first}")
            else:
                own[name] = key, Value(self.path, f"{self.key}.{name}".lstrip("."), node)
        return list({**merged, **own}.values())

    def fields(self, known: Iterable[str], required: Iterable[str] = ()) -> dict[str, Value]:
        """A mapping with fixed keys. A key with no value counts as absent."""
        names = set(known)
        found = {}
        for key, value in self.pairs():
            name = key.text().lower()
            if name not in names:
                raise key.fault(f"unknown key {key.text()[:80]!r}; {suggest(name, names)}")
            if not value.is_null:
                found[name] = value
        for name in required:
            if name not in found:
                raise self.fault(f"{name!r} is missing")
        return found


def read(path: Path) -> Value | None:
    """Parse a file. None if it holds only comments."""
    text = text_file.decode(text_file.read_bytes(path, MAX_FILE_MIB), path).lstrip("\ufeff")
    tabbed = re.search(r"(?m)^ *\t[ \t]*[^\s#]", text)
    # YAML trips over tabs, no-break spaces and stray bytes. No value of ours holds any, and a comment may.
    text = re.sub("[\udc80-\udcff]", "\ufffd", text.expandtabs(8).replace("\xa0", " "))
    try:
        _refuse_excess(text, path)
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        start = error.context_mark
        context = f" ({error.context} on line {start.line + 1})" if error.context and start else ""
        if tabbed:
            first = tabbed.string.count("\n", 0, tabbed.start()) + 1
            context += f"; line {first} is indented with a tab, so try spaces"
        raise FractionError(f"{path}:{line}: not valid YAML: {error.problem}{context}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise FractionError(f"{path}:{line}: holds the control character {text[error.position]!r}") from None
    return None if root is None or root.tag == _NULL else Value(path, "", root)


def _refuse_excess(text: str, path: Path) -> None:
    """Count the values that aliases stand for, without expanding any."""
    total = 0
    sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        where = f"{path}:{event.start_mark.line + 1 if event.start_mark else 1}"
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            sizes[anchor] = total - before
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_collections):
                raise FractionError(f"{where}: the alias *{event.anchor} refers to itself")
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            total += 1
        if total > MAX_VALUES:
            raise FractionError(f"{where}: more than {MAX_VALUES} values, counting what aliases stand for")
        if len(open_collections) > MAX_DEPTH:
            raise FractionError(f"{where}: nested more than {MAX_DEPTH} levels deep")
