"""The shards, the mode and the type that each GPU of one node gets."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from slurm_fraction.core.config import Config, Model, NodeGroup
from slurm_fraction.core.request import Mode
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.site.inventory.cluster_gpus import SlurmGpu
from slurm_fraction.site.inventory.declared_gpus import UNTYPED, DeclaredGpu, devices, model_name
from slurm_fraction.slurm.conf.files import SlurmConf

#: Finds the size of a model that fraction.yaml does not state, given its name.
Measure = Callable[[str], "Model | None"]
_TYPE = re.compile(r"\w[\w.+-]{0,63}", re.ASCII)


@dataclass(frozen=True)
class SharedGpu:
    """A GPU that gets shards: `device` is how the site declared it, and `gpu` is what it becomes."""

    device: DeclaredGpu
    gpu: SlurmGpu

    @property
    def is_retyped(self) -> bool:
        return self.gpu.gres_type != self.device.type


class ModelSizes:
    """Finds each model's memory, in fraction.yaml or else by measuring, and turns it into shards."""

    def __init__(self, config: Config, conf: SlurmConf, measure: Measure) -> None:
        self._config, self._conf, self._measure = config, conf, measure
        self.measured: dict[str, Model] = {}
        types = {(gres.type or "").lower() for node in conf.nodes.values() for gres in node.gres}
        unused = set(config.models) - types - {group.model for group in config.nodes}
        # A site with untyped GPUs and a single model needs to name it only once.
        self.only_model = unused.pop() if len(config.models) == len(unused) == 1 else None

    def shards(self, node: str, name: str) -> int:
        model = self._config.models.get(name) or self.measured.get(name) or self._measure(name)
        line = self._conf.nodes[node].statement
        if not model:
            what, entry = f"{node}'s {name} GPUs", f"`models: {{{name}: {{memory: 80G}}}}`"
            if name == UNTYPED:
                what = f"{node}'s untyped GPUs"
                entry = f"`models: {{a100: {{memory: 80G}}}}` and `nodes: [{{names: {node}, model: a100}}]`"
            raise line.fault(
                f"the memory of {what} is unknown; state it in fraction.yaml, as in {entry}, "
                f"or run configure on {node}, or leave it out with `nodes: [{{names: {node}, share: false}}]`"
            )
        if name not in self._config.models:
            self.measured[name] = model
        if model.usable_mib < max(self._config.min_size_mib, self._config.shard_mib):
            raise line.fault(f"{node}'s GPUs offer {format_mib(model.usable_mib)}, less than one fraction")
        return model.usable_mib // self._config.shard_mib


def node_gpus(config: Config, conf: SlurmConf, group: NodeGroup, sizes: ModelSizes) -> list[SharedGpu]:
    """One node's GPUs with their shards and modes. The list is empty if the node cannot be shared."""
    node, record = group.names, conf.nodes[group.names]
    autodetect = conf.autodetect(node)
    if autodetect and not re.search("(?i)nvml|nvidia|full", autodetect.get("AutoDetect") or ""):
        return []
    declared = devices(conf, node)
    # One GPU that cannot be shared rules out the whole node. slurmd would report shards for every type of
    # GPU, and slurmctld rejects a type that has none.
    if not declared or not all(device.shareable for device in declared):
        return []
    indices = set(range(len(declared)))
    sm = indices if group.sm_gpus == "all" else set(group.sm_gpus or ())
    if sm - indices:
        raise record.statement.fault(
            f"sm_gpus in fraction.yaml names GPU {min(sm - indices)} of {node}, "
            f"whose GPUs count from 0 to {len(declared) - 1}"
        )
    if group.model and len({device.type for device in declared}) > 1:
        raise record.statement.fault(
            f"{node} mixes GPU types, so fraction.yaml cannot give it one model; list each type under models"
        )
    if record.count("mps"):
        raise record.statement.fault(
            f"{node} has gres/mps, and beside shards Slurm gives one GPU to two kinds of job at once; remove "
            f"mps from the node, or leave it out with `nodes: [{{names: {node}, share: false}}]`"
        )
    shared_gpus = []
    for index, device in enumerate(declared):
        if device.named_type and not _TYPE.fullmatch(device.named_type):
            raise record.statement.fault(
                f"the GPU type {device.named_type!r} must be made of letters, digits and _ . + -"
            )
        size_name = model_name(device, group) or sizes.only_model or UNTYPED
        mode = None
        if config.placement != "planner":
            mode = Mode.SM if index in sm else Mode.TIMESLICE
        gpu = SlurmGpu(index, device.type or size_name, device.type, sizes.shards(node, size_name), mode)
        shared_gpus.append(SharedGpu(device, gpu))
    return shared_gpus


def split_models(shared_gpus: list[SharedGpu]) -> set[str]:
    """The models of a node's GPUs if the node hosts both modes, and otherwise none."""
    gpus = [shared.gpu for shared in shared_gpus]
    return {gpu.model for gpu in gpus} if len({gpu.mode for gpu in gpus}) > 1 else set()


def with_types(conf: SlurmConf, node: str, shared_gpus: list[SharedGpu], split: set[str]) -> list[SharedGpu]:
    """Give a GPU a new type where a job could not otherwise ask for it, and leave the others as they are.

    The planner picks single GPUs, so each gets a type of its own. With pools, the `sm` GPUs of the models in
    `split` get the suffix `_sm`. They get it on every node, because a job can name only one type.
    """

    def type_of(gpu: SlurmGpu) -> str | None:
        if gpu.mode is None:
            return f"{gpu.model}_g{gpu.index}"
        if gpu.model in split:
            return f"{gpu.model}_sm" if gpu.mode is Mode.SM else gpu.model
        return gpu.gres_type

    shared_gpus = [
        replace(shared, gpu=replace(shared.gpu, gres_type=type_of(shared.gpu))) for shared in shared_gpus
    ]
    _require_files(conf, node, shared_gpus)
    # Slurm numbers a node's GPUs type by type, so new types can change the order.
    order = list(dict.fromkeys(shared.gpu.gres_type for shared in shared_gpus))
    shared_gpus.sort(key=lambda shared: order.index(shared.gpu.gres_type))
    return [replace(shared, gpu=replace(shared.gpu, index=i)) for i, shared in enumerate(shared_gpus)]


def _require_files(conf: SlurmConf, node: str, shared_gpus: list[SharedGpu]) -> None:
    """Refuse new types and unequal shards unless gres.conf lists each GPU, which Slurm needs for those."""
    autodetect = conf.autodetect(node)
    if autodetect and any(shared.is_retyped for shared in shared_gpus):
        raise autodetect.fault(
            f"{node} needs GPU types of our own, for two modes on one node or for the planner, and "
            "AutoDetect accepts only parts of the product's name; list its GPUs as `slurmd -G` shows them, "
            f"on lines like `NodeName={node} AutoDetect=off Name=gpu Type=... File=... Cores=...`, or give "
            "each node one mode"
        )
    unlisted = next((shared.device for shared in shared_gpus if not shared.device.file), None)
    if not unlisted:
        return
    example = (
        f"`NodeName={node} Name=gpu{f' Type={unlisted.type}' if unlisted.type else ''} File=/dev/nvidia0`"
    )
    statement = conf.nodes[node].statement
    if not autodetect:
        raise statement.fault(
            f"{conf.directory / 'gres.conf'} does not list all of {node}'s GPUs and has no AutoDetect for "
            f"it; add lines like {example}, in one gres.conf for all nodes"
        )
    if len({(shared.gpu.gres_type, shared.gpu.shards) for shared in shared_gpus}) > 1:
        raise statement.fault(
            f"{node} mixes kinds of GPU, and Slurm would spread shards evenly over them; keep AutoDetect, "
            f"and add each GPU to gres.conf as `slurmd -G` shows it, on lines like {example}"
        )
