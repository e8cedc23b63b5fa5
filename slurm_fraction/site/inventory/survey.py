"""Going through a site's nodes, to decide which are shared and to build the inventory of its GPUs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from slurm_fraction.core import hostlist
from slurm_fraction.core.config import Config, Model
from slurm_fraction.core.errors import FractionError, suggest
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.site.inventory import shard_bugs
from slurm_fraction.site.inventory.cluster_gpus import Inventory, Release, SlurmGpu, SlurmNode
from slurm_fraction.site.inventory.declared_gpus import UNTYPED, devices, node_settings
from slurm_fraction.site.inventory.gres_names import GRES_NAMES, IDLE_GRES
from slurm_fraction.site.inventory.node_cpus import node_cpus
from slurm_fraction.site.inventory.shared_gpus import (
    Measure,
    ModelSizes,
    SharedGpu,
    node_gpus,
    split_models,
    with_types,
)
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.conf.files import SlurmConf
from slurm_fraction.slurm.conf.syntax import items


@dataclass
class SiteSurvey:
    inventory: Inventory
    #: For each shared node, its GPUs in Slurm's order.
    shared_gpus: Mapping[str, list[SharedGpu]]
    #: The sizes that were measured on a node, because fraction.yaml does not state them.
    measured: dict[str, Model]

    def notes(self) -> Iterator[str]:
        """What the admin should know about the result."""
        if self.inventory.separate_nodes:
            whole = hostlist.fold(
                node.name for node in self.inventory.nodes if node.name not in self.shared_gpus
            )
            others = f"Whole-GPU jobs keep to {whole}" if whole else "No node is left for whole-GPU jobs"
            yield f"Only fractions get the GPUs of {hostlist.fold(self.shared_gpus)}. {others}."
        for name, model in self.measured.items():
            yield (
                f"All {'untyped' if name == UNTYPED else name} GPUs are taken to have the "
                f"{format_mib(model.memory_mib)} measured on one node. Where they differ, give those nodes a "
                "model in fraction.yaml."
            )
        for name in self.inventory.foreign_gres:
            instead = (
                "users ask for vram:20G instead" if name == "gpu_mem" else "fractions cannot use that name"
            )
            yield f"Nodes already have a GRES named {name}. It stays as it is, so {instead}."


def _require_known_nodes(config: Config, conf: SlurmConf) -> None:
    for name in (name for group in config.nodes for name in hostlist.expand(group.names)):
        if name not in conf.nodes:
            hint = suggest(name, conf.nodes) if 0 < len(conf.nodes) <= 20 else "check its spelling"
            raise FractionError(f"fraction.yaml names the node {name}, which {conf.path} lacks; {hint}")


def survey(config: Config, conf: SlurmConf, release: Release, measure: Measure) -> SiteSurvey:
    """Decide which GPUs are shared, and how. Raises `FractionError` if the site's files do not allow it."""
    if config.placement == "planner" and release < releases.PLANNER_PLACEMENT:
        raise FractionError("placement: planner needs Slurm 24.11 or later; use placement: pools")
    _require_known_nodes(config, conf)
    sizes = ModelSizes(config, conf, measure)
    settings = node_settings(config, conf)
    separate_nodes = shard_bugs.needs_separate_nodes(config, release)
    chosen = [
        group for group in settings.values() if (not separate_nodes if group.share is None else group.share)
    ]
    if (
        separate_nodes
        and not chosen
        and (with_gpus := [n for n, record in conf.nodes.items() if record.count("gpu")])
    ):
        raise FractionError(shard_bugs.question(config, release, with_gpus))
    shared_gpus = {group.names: node_gpus(config, conf, group, sizes) for group in chosen}
    shared_gpus = {name: found for name, found in shared_gpus.items() if found}
    split = {model for found in shared_gpus.values() for model in split_models(found)}
    shared_gpus = {name: with_types(conf, name, found, split) for name, found in shared_gpus.items()}
    if not shared_gpus:
        raise FractionError(
            f"{conf.path}: no node has a GPU to share; fractions need whole NVIDIA GPUs in a node's Gres=, "
            "such as Gres=gpu:h100:4"
        )
    nodes = tuple(
        SlurmNode(
            name,
            tuple(shared.gpu for shared in shared_gpus.get(name, ()))
            or tuple(SlurmGpu(i, d.type or "", d.type, 0, None) for i, d in enumerate(devices(conf, name))),
            settings[name].driver,
            node_cpus(record),
        )
        for name, record in conf.nodes.items()
        if record.count("gpu")
    )
    several = conf.has("SelectTypeParameters", "MULTIPLE_SHARING_GRES_PJ") or (
        config.several_gpus
        and config.placement == "pools"
        and release >= releases.SHARDS_ON_SEVERAL_GPUS
        and any(sum(gpu.shards > 0 for gpu in node.gpus) > 1 for node in nodes)
    )
    present = {gres.name for record in conf.nodes.values() for gres in record.gres}
    foreign = tuple(name for name in GRES_NAMES if name in present)
    others = tuple(
        name
        for name in items(conf.get("GresTypes") or "")
        if name not in ("gpu", "shard", IDLE_GRES, *GRES_NAMES)
    )
    state = conf.get("StateSaveLocation") or Inventory.state_save_location
    inventory = Inventory(
        nodes,
        multiple_sharing=several,
        slurm_release=release,
        foreign_gres=foreign,
        gres_types=others,
        separate_nodes=separate_nodes,
        gpu_defaults=_gpu_defaults(conf),
        state_save_location=state,
        requeues=conf.get("JobRequeue") != "0",
        appends=(conf.get("JobFileAppend") or "0") != "0",
    )
    return SiteSurvey(inventory, shared_gpus, sizes.measured)


def _gpu_defaults(conf: SlurmConf) -> dict[str, dict[str, int]]:
    """Read `DefCpuPerGPU` and `DefMemPerGPU` into the form of `Inventory.gpu_defaults`."""
    found: dict[str, dict[str, int]] = {}
    for name, get in (("", conf.get), *((name, record.get) for name, record in conf.partitions.items())):
        for key, setting in (("cpus", "DefCpuPerGPU"), ("mib", "DefMemPerGPU")):
            if (value := get(setting) or "").isdecimal() and int(value):
                found.setdefault(name, {})[key] = int(value)
    return found
