"""Which GPUs a site can share, and the type, shards and mode that each one gets."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from slurm_fraction.core import hostlist
from slurm_fraction.core.config import Config, Model, NodeGroup
from slurm_fraction.core.errors import FractionError, suggest
from slurm_fraction.core.request import Mode
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.site.inventory import shard_faults
from slurm_fraction.site.inventory.cluster_gpus import Gpu, Inventory, Node, Release
from slurm_fraction.site.inventory.declared_gpus import UNTYPED, Device, devices, model_name, node_settings
from slurm_fraction.site.inventory.gres_names import GRES_NAMES, IDLE_GRES
from slurm_fraction.site.inventory.node_cpus import node_cpus
from slurm_fraction.slurm import releases
from slurm_fraction.slurm.conf.files import SlurmConf
from slurm_fraction.slurm.conf.syntax import items

#: Finds the size of a model that fraction.yaml does not state, given its name.
Measure = Callable[[str], "Model | None"]

_TYPE = re.compile(r"\w[\w.+-]{0,63}", re.ASCII)


@dataclass(frozen=True)
class Slot:
    """A shared GPU as declared, and what it becomes."""

    device: Device
    gpu: Gpu

    @property
    def is_retyped(self) -> bool:
        return self.gpu.gres_type != self.device.type


@dataclass
class Survey:
    inventory: Inventory
    #: For each shared node, its GPUs in Slurm's order.
    slots: Mapping[str, list[Slot]]
    #: The sizes that were measured rather than stated.
    measured: dict[str, Model] = field(default_factory=dict)


def _require_known_nodes(config: Config, conf: SlurmConf) -> None:
    for name in (name for group in config.nodes for name in hostlist.expand(group.names)):
        if name not in conf.nodes:
            hint = suggest(name, conf.nodes) if 0 < len(conf.nodes) <= 20 else "check its spelling"
            raise FractionError(f"fraction.yaml names the node {name}, which {conf.path} lacks; {hint}")


def survey(config: Config, conf: SlurmConf, release: Release, measure: Measure) -> Survey:
    if config.placement == "planner" and release < releases.PLANNER_PLACEMENT:
        raise FractionError("placement: planner needs Slurm 24.11 or later; use placement: pools")
    _require_known_nodes(config, conf)
    sizes = _Sizes(config, conf, measure)
    settings = node_settings(config, conf)
    apart = shard_faults.keeps_apart(config, release)
    chosen = [group for group in settings.values() if (not apart if group.share is None else group.share)]
    if apart and not chosen and (with_gpus := [n for n, record in conf.nodes.items() if record.count("gpu")]):
        raise FractionError(shard_faults.question(config, release, with_gpus))
    slots = {group.names: _slots(config, conf, group, sizes) for group in chosen}
    slots = {name: found for name, found in slots.items() if found}
    split = {model for found in slots.values() for model in _split_models(found)}
    slots = {name: _typed(conf, name, found, split) for name, found in slots.items()}
    if not slots:
        raise FractionError(
            f"{conf.path}: no node has a GPU to share; fractions need whole NVIDIA GPUs in a node's Gres=, "
            "such as Gres=gpu:h100:4"
        )
    nodes = tuple(
        Node(
            name,
            tuple(slot.gpu for slot in slots.get(name, ()))
            or tuple(Gpu(i, d.type or "", d.type, 0, None) for i, d in enumerate(devices(conf, name))),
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
        several,
        release,
        foreign,
        others,
        apart,
        _gpu_defaults(conf),
        state,
        requeues=conf.get("JobRequeue") != "0",
        appends=(conf.get("JobFileAppend") or "0") != "0",
    )
    return Survey(inventory, slots, sizes.measured)


def _gpu_defaults(conf: SlurmConf) -> dict[str, dict[str, int]]:
    found: dict[str, dict[str, int]] = {}
    for name, get in (("", conf.get), *((name, record.get) for name, record in conf.partitions.items())):
        for key, setting in (("cpus", "DefCpuPerGPU"), ("mib", "DefMemPerGPU")):
            if (value := get(setting) or "").isdecimal() and int(value):
                found.setdefault(name, {})[key] = int(value)
    return found


class _Sizes:
    def __init__(self, config: Config, conf: SlurmConf, measure: Measure) -> None:
        self._config, self._conf, self._measure = config, conf, measure
        self.measured: dict[str, Model] = {}
        types = {(gres.type or "").lower() for node in conf.nodes.values() for gres in node.gres}
        unused = set(config.models) - types - {group.model for group in config.nodes}
        # A site with untyped GPUs and a single model needs to name it only once.
        self.only = unused.pop() if len(config.models) == len(unused) == 1 else None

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


def _slots(config: Config, conf: SlurmConf, group: NodeGroup, sizes: _Sizes) -> list[Slot]:
    node, record = group.names, conf.nodes[group.names]
    autodetect = conf.autodetect(node)
    if autodetect and not re.search("(?i)nvml|nvidia|full", autodetect.get("AutoDetect") or ""):
        return []
    declared = devices(conf, node)
    # slurmd reports shards of every type on a node, and slurmctld rejects a type that has none.
    if not declared or not all(device.shareable for device in declared):
        return []
    shared = dict(enumerate(declared))
    sm = set(shared) if group.sm_gpus == "all" else set(group.sm_gpus or ())
    if sm - set(shared):
        raise record.statement.fault(
            f"sm_gpus in fraction.yaml names GPU {min(sm - set(shared))} of {node}, "
            f"whose GPUs count from 0 to {len(shared) - 1}"
        )
    if group.model and len({device.type for device in shared.values()}) > 1:
        raise record.statement.fault(
            f"{node} mixes GPU types, so fraction.yaml cannot give it one model; list each type under models"
        )
    if record.count("mps"):
        raise record.statement.fault(
            f"{node} has gres/mps, and beside shards Slurm gives one GPU to two kinds of job at once; remove "
            f"mps from the node, or leave it out with `nodes: [{{names: {node}, share: false}}]`"
        )
    slots = []
    for index, device in shared.items():
        hinted = device.type or (device.line and device.line.get("Type"))
        if hinted and not _TYPE.fullmatch(hinted):
            raise record.statement.fault(
                f"the GPU type {hinted!r} must be made of letters, digits and _ . + -"
            )
        size_name = model_name(device, group) or sizes.only or UNTYPED
        mode = None if config.placement == "planner" else Mode.SM if index in sm else Mode.TIMESLICE
        gpu = Gpu(index, device.type or size_name, device.type, sizes.shards(node, size_name), mode)
        slots.append(Slot(device, gpu))
    return slots


def _split_models(slots: list[Slot]) -> set[str]:
    """The models on a node that hosts both modes."""
    gpus = [slot.gpu for slot in slots]
    return {gpu.model for gpu in gpus} if len({gpu.mode for gpu in gpus}) > 1 else set()


def _typed(conf: SlurmConf, node: str, slots: list[Slot], split: set[str]) -> list[Slot]:
    """Give types to GPUs that a job could not otherwise pick, and leave all others as they are.

    A job names one type. So where a model has both modes on some node, its `sm` GPUs get one suffix on all.
    """

    def type_of(gpu: Gpu) -> str | None:
        if gpu.mode is None:
            return f"{gpu.model}_g{gpu.index}"
        if gpu.model in split:
            return f"{gpu.model}_sm" if gpu.mode is Mode.SM else gpu.model
        return gpu.gres_type

    slots = [replace(slot, gpu=replace(slot.gpu, gres_type=type_of(slot.gpu))) for slot in slots]
    _require_files(conf, node, slots)
    # Slurm numbers a node's GPUs type by type, so new types can change the order.
    order = list(dict.fromkeys(slot.gpu.gres_type for slot in slots))
    slots.sort(key=lambda slot: order.index(slot.gpu.gres_type))
    return [replace(slot, gpu=replace(slot.gpu, index=i)) for i, slot in enumerate(slots)]


def _require_files(conf: SlurmConf, node: str, slots: list[Slot]) -> None:
    """Refuse what Slurm can do only for GPUs that gres.conf lists."""
    autodetect = conf.autodetect(node)
    if autodetect and any(slot.is_retyped for slot in slots):
        raise autodetect.fault(
            f"{node} needs GPU types of our own, for two modes on one node or for the planner, and "
            "AutoDetect accepts only parts of the product's name; list its GPUs as `slurmd -G` shows them, "
            f"on lines like `NodeName={node} AutoDetect=off Name=gpu Type=... File=... Cores=...`, or give "
            "each node one mode"
        )
    unlisted = next((slot.device for slot in slots if not slot.device.file), None)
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
    if len({(slot.gpu.gres_type, slot.gpu.shards) for slot in slots}) > 1:
        raise statement.fault(
            f"{node} mixes kinds of GPU, and Slurm would spread shards evenly over them; keep AutoDetect, "
            f"and add each GPU to gres.conf as `slurmd -G` shows it, on lines like {example}"
        )
