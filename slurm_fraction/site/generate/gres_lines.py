"""Declaring shards and GPU types, in the nodes' `Gres=` and in gres.conf."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping

from slurm_fraction.core import hostlist
from slurm_fraction.core.config import Config
from slurm_fraction.site.files.edits import Editor, LinePart
from slurm_fraction.site.inventory import slurm_settings
from slurm_fraction.site.inventory.declared_gpus import devices
from slurm_fraction.site.inventory.shared_gpus import SharedGpu
from slurm_fraction.slurm.conf.files import ConfEntry, SlurmConf
from slurm_fraction.slurm.conf.syntax import Statement, quote

GpusByNode = Mapping[str, list[SharedGpu]]

#: Keys of a node line that hold a value for each node.
_PER_NODE = ("NodeName", "NodeHostname", "NodeAddr", "BcastAddr", "Port")


def edit(editor: Editor, conf: SlurmConf, config: Config, shared_gpus: GpusByNode) -> list[str]:
    """Declare the shards and types, disable the site's own shards, and return what the admin should know."""
    notes = []
    for record, group in itertools.groupby(conf.nodes, conf.nodes.get):
        assert record
        _edit_node_line(editor, record, list(group), shared_gpus)
    for statement in conf.gres_statements:
        name = (statement.get("Name") or "").lower()
        if name == "shard":
            editor.rewrite(statement, [LinePart(disabled=True)])
        elif name == "gpu":
            nodes = statement.names("NodeName") or [n for n, r in conf.nodes.items() if r.count("gpu")]
            _retype(editor, statement, nodes, shared_gpus)
    _add_shard_lines(editor, conf, shared_gpus)

    if had := slurm_settings.shared_nodes(conf):
        notes.append(
            f"The site's own shards on {hostlist.fold(had)} are taken off, because a shard now means "
            f"{config.shard_mib} MiB on every node. Scripts that count shards need new numbers."
        )
    left = (node for node in conf.nodes if node not in shared_gpus)
    if mixed := [node for node in left if len({device.shareable for device in devices(conf, node)}) > 1]:
        notes.append(
            f"{hostlist.fold(mixed)} cannot be shared: Slurm rejects shards on a node that also has MIG "
            "devices or another vendor's GPUs."
        )
    return notes


def _item(name: str, gres_type: str | None, count: int) -> str:
    return f"{name}:{gres_type}:{count}" if gres_type else f"{name}:{count}"


def _node_gres(record: ConfEntry, shared_gpus: list[SharedGpu]) -> list[str]:
    """The items of a node's new `Gres=`. Shards get their GPU's type, or steps could not use them."""
    retyped = any(shared.is_retyped for shared in shared_gpus)
    dropped = ("shard", "gpu") if retyped else ("shard",)
    gpus = Counter(shared.gpu.gres_type for shared in shared_gpus if retyped)
    shards: Counter[str | None] = Counter()
    for shared in shared_gpus:
        shards[shared.gpu.gres_type] += shared.gpu.shards
    return [
        *(_item("gpu", gres_type, count) for gres_type, count in gpus.items()),
        *(gres.text for gres in record.gres if gres.name not in dropped),
        *(_item("shard", gres_type, count) for gres_type, count in shards.items()),
    ]


def _edit_node_line(editor: Editor, record: ConfEntry, nodes: list[str], shared_gpus: GpusByNode) -> None:
    """Set `Gres=` on a NodeName line, and split the line if its nodes need different values."""
    stock = [gres.text for gres in record.gres]
    wanted = [_node_gres(record, shared_gpus.get(node, [])) for node in nodes]
    if all(gres == stock for gres in wanted):
        return
    statement = record.statement
    lists = {key: statement.names(key) for key in _PER_NODE if key != "Port"}
    if ports := record.get("Port"):
        lists["Port"] = hostlist.expand(f"[{ports.strip('[]')}]")
    parts = []
    # Only consecutive nodes share a line, because Slurm takes the order of nodes for their closeness.
    for gres, group in itertools.groupby(range(len(nodes)), wanted.__getitem__):
        run = list(group)
        scope = {
            key: hostlist.fold(values[run[0] : run[-1] + 1])
            for key, values in lists.items()
            if len(values) >= len(nodes) > len(run)
        }
        parts.append(LinePart(scope, {} if gres == stock else {"Gres": ",".join(gres)}))
    editor.rewrite(statement, parts, record)


def _retype(editor: Editor, statement: Statement, nodes: list[str], shared_gpus: GpusByNode) -> None:
    """Set the new types on a GPU line of gres.conf, and split the line if its GPUs need different ones."""
    files = statement.names("File")
    groups: dict[tuple[str | None, ...], list[str]] = {}
    for node in nodes:
        new = {s.device.file: s.gpu.gres_type for s in shared_gpus.get(node, ()) if s.is_retyped}
        groups.setdefault(tuple(new.get(file) for file in files), []).append(node)
    if not any(map(any, groups)):
        return
    parts = []
    for types, group in groups.items():
        for gres_type, pairs in itertools.groupby(zip(files, types), lambda pair: pair[1]):
            run = [file for file, _ in pairs]
            scope = {"NodeName": hostlist.fold(group)} if len(groups) > 1 else {}
            if len(run) < len(files):
                scope["File"] = hostlist.fold(run)
                if statement.pair("Count"):
                    scope["Count"] = str(len(run))
            parts.append(LinePart(scope, {"Type": gres_type} if gres_type else {}))
    editor.rewrite(statement, parts)


def _add_shard_lines(editor: Editor, conf: SlurmConf, shared_gpus: GpusByNode) -> None:
    groups: dict[tuple[str, ...], list[str]] = {}
    for node, found in shared_gpus.items():
        groups.setdefault(_shard_lines(found), []).append(node)
    for lines, nodes in groups.items():
        for line in lines:
            editor.append(conf.directory / "gres.conf", f"NodeName={hostlist.fold(nodes)} Name=shard {line}")


def _shard_lines(shared_gpus: list[SharedGpu]) -> tuple[str, ...]:
    # Without File, Slurm spreads the count evenly over the GPUs that AutoDetect finds.
    listed = all(shared.device.file for shared in shared_gpus)
    lines = []
    for (gres_type, shards), group in itertools.groupby(
        shared_gpus, lambda s: (s.gpu.gres_type, s.gpu.shards)
    ):
        files = [shared.device.file or "" for shared in group]
        words = []
        if gres_type:
            words.append(f"Type={gres_type}")
        if listed:
            words.append(f"File={quote(hostlist.fold(files))}")
        lines.append(" ".join([*words, f"Count={shards * len(files)}"]))
    return tuple(lines)
