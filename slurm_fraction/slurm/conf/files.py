"""A site's slurm.conf and the files beside it, as Slurm understands them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from slurm_fraction.core import hostlist, text_file
from slurm_fraction.core.errors import FractionError
from slurm_fraction.slurm.conf import syntax
from slurm_fraction.slurm.conf.syntax import BOM, Statement, items
from slurm_fraction.slurm.gres import Gres

USUAL_PATH = Path("/etc/slurm/slurm.conf")
#: This file beside slurm.conf has the `NodeName` lines of nodes that join with `slurmd -Z`. Slurm itself does
#: not read it.
DYNAMIC_NODES = "fraction-nodes.conf"

MAX_FILE_MIB = 8
#: These two limits are for all files together.
MAX_TOTAL_MIB = 32
MAX_TOTAL_LINES = 200_000
MAX_INCLUDE_DEPTH = 16
MAX_INCLUDES = 4096

#: A line that starts with one of these keys describes a node, a partition or the like. The keys on every
#: other line are the cluster's settings.
_RECORDS = ("nodename", "partitionname", "nodeset", "downnodes", "frontendname")

Reader = Callable[[Path], str]


def read_text(path: Path) -> str:
    text = text_file.decode(text_file.read_bytes(path, MAX_FILE_MIB), path)
    _refuse_excess(path, len(text), text.count("\n"))
    return text


def _refuse_excess(path: Path, size: int, lines: int) -> None:
    if size > MAX_TOTAL_MIB << 20 or lines > MAX_TOTAL_LINES:
        raise FractionError(
            f"{path}: the files pass the limit of {MAX_TOTAL_LINES:,} lines or {MAX_TOTAL_MIB} MiB together"
        )


@dataclass(frozen=True, eq=False)
class ConfEntry:
    """A NodeName or PartitionName line, with the DEFAULT lines before it."""

    statement: Statement
    defaults: tuple[Statement, ...]

    def get(self, key: str) -> str | None:
        values = (statement.get(key) for statement in (self.statement, *reversed(self.defaults)))
        return next((value for value in values if value is not None), None)

    @cached_property
    def gres(self) -> list[Gres]:
        return [Gres.parse(item) for item in items(self.get("Gres"))]

    def count(self, name: str) -> int:
        return sum(gres.count for gres in self.gres if gres.name == name)


@dataclass(frozen=True)
class ConfFile:
    has_bom: bool
    statements: list[Statement]


@dataclass
class SlurmConf:
    path: Path
    read: Reader = read_text
    #: Set where the configuration is a copy. It gives the copy of a file that the configuration names, or
    #: None.
    locate: Callable[[str], Path | None] | None = None
    #: Every file read so far, by its real path.
    files: dict[Path, ConfFile] = field(default_factory=dict, init=False)
    #: slurm.conf's statements, with those of included files in their place.
    statements: list[Statement] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.path = Path(os.path.abspath(self.path))
        self._includes = self._size = self._lines = 0
        # The statements are added one by one, because an Include's %c needs the ClusterName before it.
        for statement in self._walk(self.path, ()):
            self.statements.append(statement)
            # `file` counts a file only once, however often it is included, so the statements are counted too.
            _refuse_excess(statement.path, 0, len(self.statements))
        for statement in self.beside(DYNAMIC_NODES):
            if statement.kind != "nodename":
                raise statement.fault("this file takes only NodeName lines")
            self.statements.append(statement)

    @property
    def directory(self) -> Path:
        return self.path.parent

    def named(self, name: str) -> Path:
        """The file that a setting or an Include means."""
        copy = self.locate(name) if self.locate else None
        return copy or self.directory / name

    def file(self, path: Path) -> ConfFile:
        real = Path(os.path.realpath(path))
        if real not in self.files:
            text = self.read(path)
            self._size, self._lines = self._size + len(text), self._lines + text.count("\n")
            _refuse_excess(path, self._size, self._lines)
            self.files[real] = ConfFile(text.startswith(BOM), syntax.parse(text.removeprefix(BOM), path))
        return self.files[real]

    def _walk(self, path: Path, parents: tuple[str, ...]) -> Iterator[Statement]:
        parents = (*parents, os.path.realpath(path))
        for statement in self.file(path).statements:
            if statement.pairs:
                yield statement
            if statement.include is None:
                continue
            name = statement.include
            if "%c" in name:
                cluster = next((s.get("ClusterName") for s in self.statements if s.get("ClusterName")), None)
                if not cluster:
                    raise statement.fault("Include uses %c before ClusterName is set")
                name = name.replace("%c", cluster.lower())
            included = self._included(statement, name)
            self._includes += 1
            if os.path.realpath(included) in parents:
                raise statement.fault(f"Include loop: {included} is already being read")
            if len(parents) > MAX_INCLUDE_DEPTH or self._includes > MAX_INCLUDES:
                raise statement.fault(f"more than {MAX_INCLUDES} Includes, or over {MAX_INCLUDE_DEPTH} deep")
            if not included.exists():
                hint = "; Slurm does not expand patterns here" if "*" in name else ""
                raise statement.fault(f"the included file {included} does not exist{hint}")
            yield from self._walk(included, parents)

    def _included(self, statement: Statement, name: str) -> Path:
        """The file that an Include names.

        Slurm 22.05 looks beside the including file, and later releases look beside slurm.conf.
        """
        usual, nearby = self.named(name), statement.path.parent / name
        if os.path.isabs(name) or statement.path.parent == self.directory or not nearby.exists():
            return usual
        if usual.exists() and not usual.samefile(nearby):
            raise statement.fault(f"this is {usual} or {nearby}, by Slurm's release; give the absolute path")
        return nearby

    def beside(self, name: str) -> list[Statement]:
        """The statements of a file such as cgroup.conf. Empty if there is no such file."""
        path = self.directory / name
        return list(self._walk(path, ())) if path.exists() else []

    @cached_property
    def _settings(self) -> list[Statement]:
        return [statement for statement in self.statements if statement.kind not in _RECORDS]

    def setting(self, key: str) -> list[Statement]:
        """The lines that set a key. For most keys only the last counts."""
        return [statement for statement in self._settings if statement.pair(key)]

    def get(self, key: str) -> str | None:
        found = self.setting(key)
        return found[-1].get(key) if found else None

    def has(self, key: str, item: str) -> bool:
        """Whether a comma-separated setting lists an item, in any letter case."""
        return item.lower() in items((self.get(key) or "").lower())

    def where(self, key: str) -> str:
        """The file and line that set a key, or else the path of slurm.conf."""
        found = self.setting(key)
        return found[-1].where if found else str(self.path)

    def _records(self, kind: str) -> Iterator[ConfEntry]:
        defaults: tuple[Statement, ...] = ()
        for statement in self.statements:
            if statement.kind == kind and statement.pairs[0].value.upper() == "DEFAULT":
                defaults += (statement,)
            elif statement.kind == kind:
                yield ConfEntry(statement, defaults)

    @cached_property
    def nodes(self) -> dict[str, ConfEntry]:
        nodes: dict[str, ConfEntry] = {}
        for record in self._records("nodename"):
            for name in record.statement.names("NodeName"):
                if name in nodes:
                    raise record.statement.fault(
                        f"{name} is already defined at {nodes[name].statement.where}"
                    )
                nodes[name] = record
            if len(nodes) > hostlist.MAX_NAMES:
                raise record.statement.fault(f"more than {hostlist.MAX_NAMES} nodes")
        return nodes

    @cached_property
    def partitions(self) -> dict[str, ConfEntry]:
        return {record.statement.pairs[0].value: record for record in self._records("partitionname")}

    def is_dynamic(self, node: str) -> bool:
        return self.nodes[node].statement.path.name == DYNAMIC_NODES

    def members(self, partition: ConfEntry) -> set[str]:
        """A partition's nodes, with `ALL` and node sets spelled out."""
        sources = (partition.statement, *reversed(partition.defaults))
        listed = next((s.names("Nodes") for s in sources if s.pair("Nodes")), [])
        sets = {s.pairs[0].value: s for s in self.statements if s.kind == "nodeset"}
        members: set[str] = set()
        for name in listed:
            if name in sets:
                members.update(sets[name].names("Nodes"), self._with_feature(sets[name].get("Feature")))
            else:
                members.add(name)
        return set(self.nodes) if members & {"ALL", "all", "All"} else members & self.nodes.keys()

    def _with_feature(self, feature: str | None) -> list[str]:
        return [
            name
            for name, node in self.nodes.items()
            if feature in items(node.get("Features") or node.get("Feature"))
        ]

    @cached_property
    def gres_statements(self) -> list[Statement]:
        return self.beside("gres.conf")

    @cached_property
    def _gres_by_node(self) -> dict[str, list[Statement]]:
        found: dict[str, list[Statement]] = {name: [] for name in self.nodes}
        for statement in self.gres_statements:
            for name in statement.names("NodeName") if statement.pair("NodeName") else self.nodes:
                found.setdefault(name, []).append(statement)
        return found

    def gres_lines(self, node: str, name: str) -> list[Statement]:
        """The lines of gres.conf that describe one GRES on one node."""
        return [s for s in self._gres_by_node[node] if (s.get("Name") or "").lower() == name]

    def autodetect(self, node: str) -> Statement | None:
        """The line of gres.conf that turns AutoDetect on for a node. A node's own line beats a global one."""
        found = [s for s in self._gres_by_node[node] if s.pair("AutoDetect")]
        line = next(reversed([s for s in found if s.pair("NodeName")] or found), None)
        return line if line and not re.search(r"(?i)\boff\b", line.get("AutoDetect") or "") else None
