"""Changes to a site's Slurm files that can be undone from the files alone.

Every change leaves a comment that says what was there. So the way back survives a copy to another host, and
lines that the admin changes later keep those changes.
"""

from __future__ import annotations

import json
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from slurm_fraction.core import text_file
from slurm_fraction.slurm.conf import syntax
from slurm_fraction.slurm.conf.files import Record, SlurmConf, read_text
from slurm_fraction.slurm.conf.syntax import BOM, Statement, items, quote

_STRING = r'"(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-f]{4})*"'
_SET = re.compile(rf" # slurm-fraction set (\w+) ({_STRING})(?: \((was|default) ({_STRING})\))?")
_SPLIT = re.compile(rf"# slurm-fraction split this into the next (\d{{1,6}}) lines \((\w+)\): ({_STRING})\s*")
_ADDED = " # added by slurm-fraction"
_DISABLED = "# disabled by slurm-fraction: "


@dataclass(frozen=True)
class Part:
    """One of the lines that a statement becomes."""

    #: Values that narrow the line to some of its nodes or devices, which changes nothing for Slurm.
    scope: Mapping[str, str] = field(default_factory=dict)
    changes: Mapping[str, str] = field(default_factory=dict)
    disabled: bool = False


class Editor:
    """Collects changes to the files of one configuration."""

    def __init__(self, conf: SlurmConf) -> None:
        self._conf = conf
        self._rewritten: dict[Statement, str] = {}
        self._before: dict[Statement, str] = {}
        self._appended: dict[Path, list[str]] = {}

    def set(self, key: str, value: str) -> None:
        """Set one of the cluster's settings where it stands, or on a new line."""
        found = self._conf.setting(key)
        if found:
            self.change(found[-1], key, value)
        else:
            self.append_setting(key, value)

    def extend(self, key: str, wanted: Sequence[str]) -> None:
        """Add what a comma-separated setting lacks."""
        missing = [item for item in wanted if not self._conf.has(key, item)]
        if missing:
            self.set(key, ",".join([*items(self._conf.get(key)), *missing]))

    def change(self, statement: Statement, key: str, value: str, record: Record | None = None) -> None:
        text = self._rewritten.get(statement, statement.text)
        self._rewritten[statement] = _changed(statement.path, text, {key: value}, record)

    def append_setting(self, key: str, value: str) -> None:
        """Add a line after all of the site's own."""
        self._appended.setdefault(self._conf.path, []).append(_setting(key, value))

    def insert_setting(self, key: str, value: str, *, before: Statement) -> None:
        self._before[before] = (
            self._before.get(before, "") + _setting(key, value) + self._newline(before.path)
        )

    def append(self, path: Path, line: str) -> None:
        self._appended.setdefault(path, []).append(line + _ADDED)

    def rewrite(self, statement: Statement, parts: Sequence[Part], record: Record | None = None) -> None:
        path, newline = statement.path, self._newline(statement.path)
        header, texts = "", [statement.text]
        if any(part.scope for part in parts):
            texts = [_narrowed(statement, part.scope) + newline for part in parts]
            header = f"# slurm-fraction split this into the next {len(texts)} lines ({_checksum(texts)}): "
            header += json.dumps(statement.text) + newline
        self._rewritten[statement] = header + "".join(
            "".join(_DISABLED + line for line in syntax.lines(text))
            if part.disabled
            else _changed(path, text, part.changes, record)
            for part, text in zip(parts, texts)
        )

    def _newline(self, path: Path) -> str:
        statements = self._conf.file(path).statements
        return "\r\n" if statements and statements[0].text.endswith("\r\n") else "\n"

    def texts(self) -> dict[Path, str]:
        """The new text of every file that was read, by its real path."""
        appended = {Path(os.path.realpath(path)): lines for path, lines in self._appended.items()}
        result = {}
        for path, file in self._conf.files.items():
            texts = [self._before.get(s, "") + self._rewritten.get(s, s.text) for s in file.statements]
            # Nothing can follow a last line that has no end, or that asks to be continued.
            open_end = file.statements and re.search(r"([^\n]|\\\s*)\Z", file.statements[-1].text)
            new = "".join(line + self._newline(path) for line in appended.get(path, ()))
            texts.insert(len(texts) - 1 if open_end else len(texts), new)
            result[path] = (BOM if file.has_bom else "") + "".join(texts)
        return result


def _setting(key: str, value: str) -> str:
    return f"{key}={quote(value)} # slurm-fraction set {key} {json.dumps(value)}"


def _narrowed(statement: Statement, scope: Mapping[str, str]) -> str:
    values = {pair.key.lower(): (pair.key, pair.value) for pair in statement.pairs}
    # NodeName counts only at the start of a line.
    values = {"nodename": ("", ""), **values} if "NodeName" in scope else values
    values.update((key.lower(), (key, value)) for key, value in scope.items())
    return " ".join(f"{key}={quote(value)}" for key, value in values.values())


def _checksum(texts: Sequence[str]) -> str:
    return f"{zlib.crc32(text_file.encode(' '.join(text.strip() for text in texts))):08x}"


def _changed(path: Path, text: str, changes: Mapping[str, str], record: Record | None) -> str:
    for key, value in changes.items():
        (statement,) = syntax.parse(text, path)
        pair = statement.pair(key)
        mark = f" # slurm-fraction set {key} {json.dumps(value)}"
        if pair:
            mark += f" (was {json.dumps(text[pair.value_start : pair.end])})"
            text = text[: pair.value_start] + quote(value) + text[pair.end :]
        else:
            if record and record.get(key):
                mark += f" (default {json.dumps(record.get(key))})"
            end = statement.pairs[-1].end
            text = f"{text[:end]} {key}={quote(value)}{text[end:]}"
        body = text.removesuffix("\n").removesuffix("\r")
        text = body + mark + text[len(body) :]
    return text


def read_stock(path: Path) -> str:
    """Read a file as it would be without our changes."""
    return undo(read_text(path), path)


def undo(text: str, path: Path) -> str:
    if "slurm-fraction" not in text:
        return text
    statements = syntax.parse(text.removeprefix(BOM), path)
    restored = "".join(map(_restored, statements))
    bom = BOM if text.startswith(BOM) else ""
    return bom + _rejoined([s.text for s in syntax.parse(restored, path)])


def _restored(statement: Statement) -> str:
    text = statement.text
    if text.startswith(_DISABLED):
        return text.removeprefix(_DISABLED)
    if not statement.pairs:
        return text
    if _ADDED in text:
        return ""
    marks = list(_SET.finditer(text))
    text = _SET.sub("", text)
    for mark in reversed(marks):
        (current,) = syntax.parse(text, statement.path)
        text = _unset(current, mark[1], json.loads(mark[2]), mark[3], json.loads(mark[4] or '""'))
    return text if text.strip() else ""


def _unset(statement: Statement, key: str, ours: str, origin: str | None, earlier: str) -> str:
    text, pair = statement.text, statement.pair(key)
    if not pair:
        return text
    before = earlier
    if origin == "was":
        before = syntax.parse(f"{key}={earlier}", statement.path)[0].pairs[0].value
    value = before if pair.value == ours else _merged(items(before), items(ours), items(pair.value))
    if value == before and origin == "was":
        return text[: pair.value_start] + earlier + text[pair.end :]
    if value and value != before:
        return text[: pair.value_start] + quote(value) + text[pair.end :]
    return text[: pair.start].removesuffix(" ") + text[pair.end :]


def _merged(before: list[str], ours: list[str], now: list[str]) -> str:
    """Take our part out of a list that the admin has changed since."""
    added = [item for item in ours if item not in before]
    # Shards cannot stay without the rest of our lines, whatever count or weight they have by now.
    shard = re.compile(r"(?i)(gres/)?shard\b")
    all_shards = any(map(shard.match, added))
    kept = [item for item in now if item not in added and not (all_shards and shard.match(item))]
    replaced = [item for item in before if item not in ours and item not in kept]
    if all(item in now or shard.match(item) for item in added):
        kept = replaced + kept
    return ",".join(kept)


def _rejoined(texts: list[str]) -> str:
    """Put split lines together again. Those that the admin has changed stay apart, which means the same."""
    result = []
    position = 0
    while position < len(texts):
        split = _SPLIT.fullmatch(texts[position])
        position += 1
        if not split:
            result.append(texts[position - 1])
        elif _checksum(texts[position : position + int(split[1])]) == split[2]:
            position += int(split[1])
            original = json.loads(split[3])
            result.append(original if position == len(texts) or original.endswith("\n") else original + "\n")
    return "".join(result)


def stock_conf(path: Path) -> SlurmConf:
    """The site's configuration without our changes, which every run starts from."""
    return SlurmConf(path, read_stock)


def planned_conf(conf: SlurmConf, texts: Mapping[Path, str]) -> SlurmConf:
    """The configuration once these files, by their real paths, have these texts."""

    def read(path: Path) -> str:
        text = texts.get(Path(os.path.realpath(path)))
        return conf.read(path) if text is None else text

    return SlurmConf(conf.path, read)
