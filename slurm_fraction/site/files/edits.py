"""Changes to a site's Slurm files that can be undone from the files alone.

Every change leaves a comment that says what was there before. So it can still be undone after the files were
copied to another host, and undoing it keeps whatever the admin has changed since.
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
from slurm_fraction.slurm.conf.files import ConfEntry, SlurmConf, read_text
from slurm_fraction.slurm.conf.syntax import BOM, Statement, items, quote

_STRING = r'"(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-f]{4})*"'
#: The four comments that we leave: on a value that we have set, above a line that we have split, on a line
#: that we have added, and before a line that we have disabled.
_SET = re.compile(rf" # slurm-fraction set (\w+) ({_STRING})(?: \((was|default) ({_STRING})\))?")
_SPLIT = re.compile(rf"# slurm-fraction split this into the next (\d{{1,6}}) lines \((\w+)\): ({_STRING})\s*")
_ADDED = " # added by slurm-fraction"
_DISABLED = "# disabled by slurm-fraction: "


@dataclass(frozen=True)
class LinePart:
    """One of the lines that `Editor.rewrite` makes of a statement."""

    #: Values that narrow the line to some of its nodes or devices, which changes nothing for Slurm.
    scope: Mapping[str, str] = field(default_factory=dict)
    changes: Mapping[str, str] = field(default_factory=dict)
    disabled: bool = False


class Editor:
    """Collects changes to the files of one configuration. It writes nothing; `texts` gives the result."""

    def __init__(self, conf: SlurmConf) -> None:
        self._conf = conf
        self._rewritten: dict[Statement, str] = {}
        self._before: dict[Statement, str] = {}
        self._appended: dict[Path, list[str]] = {}

    def set(self, key: str, value: str) -> None:
        """Set a cluster-wide setting on the line where it stands, or else on a new line."""
        found = self._conf.setting(key)
        if found:
            self.change(found[-1], key, value)
        else:
            self.append_setting(key, value)

    def extend(self, key: str, wanted: Sequence[str]) -> None:
        """Add to a comma-separated setting the items that it lacks."""
        missing = [item for item in wanted if not self._conf.has(key, item)]
        if missing:
            self.set(key, ",".join([*items(self._conf.get(key)), *missing]))

    def change(self, statement: Statement, key: str, value: str, record: ConfEntry | None = None) -> None:
        """Set a key on one line. With `record`, our comment also notes a value from a DEFAULT line."""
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
        """Add a whole line to the end of a file, such as gres.conf."""
        self._appended.setdefault(path, []).append(line + _ADDED)

    def rewrite(
        self, statement: Statement, parts: Sequence[LinePart], record: ConfEntry | None = None
    ) -> None:
        """Replace a statement by one line for each part. If that splits it, a comment keeps the original."""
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
            # A line cannot be added after one that has no line end or that ends in a backslash, so ours then
            # go before it.
            open_end = file.statements and re.search(r"([^\n]|\\\s*)\Z", file.statements[-1].text)
            new = "".join(line + self._newline(path) for line in appended.get(path, ()))
            texts.insert(len(texts) - 1 if open_end else len(texts), new)
            result[path] = (BOM if file.has_bom else "") + "".join(texts)
        return result


def _setting(key: str, value: str) -> str:
    return f"{key}={quote(value)} # slurm-fraction set {key} {json.dumps(value)}"


def _narrowed(statement: Statement, scope: Mapping[str, str]) -> str:
    """The statement on one line, with the values of `scope` in place of its own."""
    values = {pair.key.lower(): (pair.key, pair.value) for pair in statement.pairs}
    # Slurm recognises NodeName only at the start of a line.
    values = {"nodename": ("", ""), **values} if "NodeName" in scope else values
    values.update((key.lower(), (key, value)) for key, value in scope.items())
    return " ".join(f"{key}={quote(value)}" for key, value in values.values())


def _checksum(texts: Sequence[str]) -> str:
    return f"{zlib.crc32(text_file.encode(' '.join(text.strip() for text in texts))):08x}"


def _changed(path: Path, text: str, changes: Mapping[str, str], record: ConfEntry | None) -> str:
    """A line's text with these values set, and with a comment for each that says what it was."""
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
    """Take all our changes out of a file's text."""
    if "slurm-fraction" not in text:
        return text
    statements = syntax.parse(text.removeprefix(BOM), path)
    restored = "".join(map(_restored, statements))
    bom = BOM if text.startswith(BOM) else ""
    return bom + _rejoined([s.text for s in syntax.parse(restored, path)])


def _restored(statement: Statement) -> str:
    """One statement as it was before our changes. The text is empty if we added the statement."""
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
    """Undo one value that we set. `origin` is `was` or `default`, as our comment has it, or None."""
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
    """Take our items out of a list that the admin has changed since we extended it."""
    added = [item for item in ours if item not in before]
    # Shards do not work without our other lines, so they go even if the admin has changed their count or
    # weight.
    shard = re.compile(r"(?i)(gres/)?shard\b")
    all_shards = any(map(shard.match, added))
    kept = [item for item in now if item not in added and not (all_shards and shard.match(item))]
    replaced = [item for item in before if item not in ours and item not in kept]
    if all(item in now or shard.match(item) for item in added):
        kept = replaced + kept
    return ",".join(kept)


def _rejoined(texts: list[str]) -> str:
    """Join split lines again. If the admin has changed one they stay split, which Slurm reads alike."""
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
    """The site's configuration without our changes. Every run of `configure` starts from this."""
    return SlurmConf(path, read_stock)


def planned_conf(conf: SlurmConf, texts: Mapping[Path, str]) -> SlurmConf:
    """The configuration as it will be once the files have these texts, which are keyed by real path."""

    def read(path: Path) -> str:
        text = texts.get(path.resolve())
        return conf.read(path) if text is None else text

    return SlurmConf(conf.path, read)
