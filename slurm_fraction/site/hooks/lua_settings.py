"""What the Lua plugins know of a site: `settings.lua`, made from its configuration and its GPUs."""

from __future__ import annotations

import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from slurm_fraction.core import commands, hostlist, resources
from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError
from slurm_fraction.site.files import templates
from slurm_fraction.site.inventory.cluster_gpus import Inventory, SlurmGpu, SlurmNode
from slurm_fraction.site.inventory.gres_names import GRES_NAMES, IDLE_GRES
from slurm_fraction.slurm import releases

_INTERPRETERS = ("lua", "lua5.4", "lua5.3", "lua5.2", "lua5.1", "luajit")


def render(config: Config, inventory: Inventory) -> str:
    """Return the text of `settings.lua`."""
    settings, kinds = _settings(config, inventory), _kinds(inventory.nodes)
    return templates.render("settings.lua.j2", settings=settings, kinds=kinds)


def check_profiles(config: Config, inventory: Inventory | None = None) -> None:
    """Raise `FractionError` for a profile that submission would refuse.

    The plugin's own parser does the checking. Without a Lua interpreter on this host, a faulty profile is
    therefore refused only when a job uses it. Without `inventory`, every configured model counts as present.
    """
    names = Counter(name.lower() for name in config.profiles)
    for name, count in names.items():
        if count > 1:
            raise FractionError(f"profile {name!r} is given twice: profile names ignore letter case")
    interpreter = next(filter(None, map(shutil.which, _INTERPRETERS)), None)
    if not names or interpreter is None:
        return
    if inventory is None:
        gpus = tuple(SlurmGpu(index, model, model, 1, None) for index, model in enumerate(config.models))
        inventory = Inventory((SlurmNode("any", gpus, None),), False, releases.SHARDS)
    directory = resources.shipped("etc/lua")
    argv = [interpreter, str(directory / "request/check_profiles.lua"), str(directory)]
    faults = commands.run(argv, timeout=30, stdin=render(config, inventory)).stdout.strip()
    if faults:
        raise FractionError(faults)


def _settings(config: Config, inventory: Inventory) -> dict[str, object]:
    gpus = [gpu for node in inventory.nodes for gpu in node.gpus]
    ours = [name for name in (*GRES_NAMES, IDLE_GRES) if name not in inventory.foreign_gres]
    return {
        "shard_mib": config.shard_mib,
        "min_shards": max(1, -(-config.min_size_mib // config.shard_mib)),
        "default_unit": config.default_unit and config.default_unit.lower(),
        "max_gpu_sm": config.max_gpu_sm,
        "max_gpu_weight": config.max_gpu_weight,
        "max_idle_hours": config.idle.max_claim // 3600 if config.idle else 0,
        "auto_size": {"mib": config.auto_mib} if config.auto_mib else {"share": config.auto_pct / 100},
        "state_save_location": inventory.state_save_location,
        "profiles": {name.lower(): text for name, text in sorted(config.profiles.items())},
        "hard_only": config.enforcement == "hard",
        "planner": config.placement == "planner",
        "release": inventory.slurm_release[0] * 100 + inventory.slurm_release[1],
        "gres_names": _set([*ours, "shard"]),
        "gres_types": _set([*inventory.gres_types, *inventory.foreign_gres]),
        "memory_name": "gpu_mem" if "gpu_mem" in ours else "vram",
        "multiple_sharing": inventory.multiple_sharing,
        "apart": inventory.separate_nodes,
        "fraction_partitions": config.fraction_partitions,
        "backfill_minutes": inventory.backfill_minutes,
        "requeues": inventory.requeues,
        "appends": inventory.appends,
        "gpu_defaults": inventory.gpu_defaults.get("", {}),
        "partition_defaults": {name: found for name, found in inventory.gpu_defaults.items() if name},
        "node_count": len(inventory.nodes),
        "models": _set(gpu.model.lower() for gpu in gpus if gpu.shards),
        "types": _types(gpus),
        "retyped": _retyped(gpus),
    }


def _set(names: Iterable[str]) -> dict[str, bool]:
    return dict.fromkeys(sorted(set(names)), True)


def _types(gpus: Iterable[SlurmGpu]) -> dict[str, object]:
    """For each type of shard, its model, and its mode if all GPUs of that type have the same one."""
    found = defaultdict(set)
    for gpu in gpus:
        if gpu.shards and gpu.gres_type:
            found[gpu.gres_type.lower(), gpu.model.lower()].add(gpu.mode and gpu.mode.value)
    return {
        gres_type: {"model": model, "mode": modes.pop() if len(modes) == 1 else None}
        for (gres_type, model), modes in sorted(found.items())
    }


def _retyped(gpus: Iterable[SlurmGpu]) -> dict[str, str]:
    """The models of which some GPU has a new type, each with the types that its GPUs have now."""
    found = defaultdict(set)
    for gpu in gpus:
        if gpu.gres_type and gpu.model:
            found[gpu.model.lower()].add(gpu.gres_type.lower())
    return {model: ", ".join(sorted(types)) for model, types in sorted(found.items()) if types != {model}}


def _kinds(nodes: Iterable[SlurmNode]) -> list[dict[str, Any]]:
    """Group the nodes that have the same GPUs and driver, so that more nodes do not slow submission."""
    groups = defaultdict(list)
    for node in nodes:
        gpus = Counter(
            (gpu.model.lower(), gpu.gres_type.lower() if gpu.gres_type else "", gpu.shards, gpu.mode or "")
            for gpu in node.gpus
        )
        groups[tuple(sorted(gpus.items())), node.driver].append(node)
    return [
        {
            "nodes": hostlist.fold(node.name for node in members),
            "count": len(members),
            "cpus": max(node.cpus for node in members),
            "driver": driver,
            "gpus": [
                {
                    "model": model,
                    "type": gres_type or None,
                    "shards": shards,
                    "mode": mode or None,
                    "count": n,
                }
                for (model, gres_type, shards, mode), n in gpu_counts
            ],
        }
        for (gpu_counts, driver), members in groups.items()
    ]
