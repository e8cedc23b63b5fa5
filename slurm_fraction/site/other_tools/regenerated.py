"""Files that a cluster's own tooling writes again, which would undo our changes to them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from slurm_fraction.core import hostlist
from slurm_fraction.site.files.changes import Change
from slurm_fraction.slurm.conf.files import SlurmConf

#: Each tool with a pattern for a file's name, its directory's name or its opening comment.
_TOOLS = (
    ("ParallelCluster", r"parallelcluster|pcluster"),
    ("CycleCloud", r"cyclecloud|azslurm|/azure\.conf"),
    ("slurm-gcp", r"slurm-gcp|/cloud(_gres)?\.conf"),
    ("Magic Castle", r"magic.?castle"),
    ("Soperator", r"soperator|/slurm_base\.conf"),
    (
        "its generator",
        r"(auto-?|automatically )generated|(managed|generated) by (?!configurator)|do not (edit|modify)",
    ),
)


def tool(path: Path, text: str) -> str | None:
    """The name of the tool that seems to generate this file, if any."""
    head = re.match(r"(?:\s*#.*\n)*", text[:2000])
    clues = f"{path.parent.name}/{path.name}\n{head[0] if head else ''}"
    return next((name for name, pattern in _TOOLS if re.search(pattern, clues, re.IGNORECASE)), None)


def remedy(path: Path, conf: SlurmConf, name: str) -> str:
    """Tell the admin how to make our changes to this file last. `conf` already has those changes.

    If the tool itself writes the lines as we want them, `configure` leaves them alone.
    """
    groups: dict[str, list[str]] = {}
    for node, record in conf.nodes.items():
        if record.count("shard") and record.statement.path.resolve() == path.resolve():
            groups.setdefault(record.get("Gres") or "", []).append(node)
    lines = "; ".join(f"Gres={gres} for {hostlist.fold(nodes)}" for gres, nodes in groups.items())
    again = "run `slurm-fraction configure --apply` after each of its runs, before Slurm restarts"
    return (
        f"have {name} itself write {lines}, or {again}"
        if lines
        else f"have {name} write our lines, or {again}"
    )


def edited(conf: SlurmConf) -> Iterator[tuple[Path, str]]:
    """The files that hold changes of ours and that a tool owns, each with the tool."""
    for path, file in conf.files.items():
        text = "".join(statement.text for statement in file.statements)
        if re.search("# (added by |disabled by )?slurm-fraction", text) and (name := tool(path, text)):
            yield path, name


def notes(changes: Sequence[Change], planned: SlurmConf) -> list[str]:
    changed = {change.path.resolve() for change in changes if not change.is_ours}
    return [
        f"{path} looks generated, so our changes to it would be lost. To make them last, "
        f"{remedy(path, planned, name)}."
        for path, name in edited(planned)
        if path in changed
    ]
