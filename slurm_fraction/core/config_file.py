"""Reading `fraction.yaml`. Every fault names its file, line and cause."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

from slurm_fraction.core import hostlist, yaml_values
from slurm_fraction.core.config import (
    Config,
    Idle,
    Model,
    Mps,
    NodeGroup,
    Paths,
    PlannerSettings,
    RecordField,
    SmPartition,
)
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.core.yaml_values import Value

FORMAT_VERSION = 1

_CUDA_CONTEXT_MIB = 512
_LARGEST_GPU_MIB = 4 << 20
_MOST_NAMES = 500_000
_LARGEST_SITE_FACTOR = 2147483645

#: For each YAML key, the field that it sets and how to read it.
_Keys = Mapping[str, tuple[str, Callable[[Value], Any]]]


def load(path: Path) -> Config:
    """Read and validate a site's settings. An empty file gives the defaults."""
    root = yaml_values.read(path)
    if root is None:
        return Config()
    # The version is checked first, so that a newer file is not blamed for its unknown keys.
    for key, value in root.pairs():
        if key.text().lower() == "version" and value.text() != str(FORMAT_VERSION):
            raise value.fault(f"this release reads version {FORMAT_VERSION}, not {value.text()[:80]!r}")
    found = root.fields(["version", "auto_size", *_TOP])
    found.pop("version", None)
    auto = _auto_size(found.pop("auto_size")) if "auto_size" in found else {}
    config = Config(**{_TOP[key][0]: _TOP[key][1](value) for key, value in found.items()}, **auto)
    smallest = max(config.min_size_mib, config.shard_mib)
    for name, value in found["models"].pairs() if "models" in found else ():
        usable = config.models[name.text().lower()].usable_mib
        if usable < smallest:
            raise value.fault(
                f"offers {format_mib(max(usable, 0))} after the reserve, which is less than the smallest "
                f"fraction ({format_mib(smallest)}); check memory, reserve, min_size and shard_size"
            )
    return _with_fraction_partitions_exempt(config)


def _with_fraction_partitions_exempt(config: Config) -> Config:
    """If the idle guard spares a partition, have it also spare the copy that takes its fractions."""
    if not config.idle:
        return config
    exempt = config.idle.exempt_partitions
    more = [to.lower() for name, to in config.fraction_partitions.items() if name.lower() in exempt]
    return replace(config, idle=replace(config.idle, exempt_partitions=(*exempt, *more)))


def load_or_default(path: Path) -> Config:
    """Read the settings, or give the defaults if the file is faulty, for code that must run anyway."""
    try:
        return load(path)
    except FractionError:
        return Config()


def states(path: Path, key: str) -> bool:
    """Whether a valid file gives a top-level key a value, rather than leaving it to the default."""
    root = yaml_values.read(path)
    return root is not None and key in root.fields(["version", "auto_size", *_TOP])


def _read(value: Value, keys: _Keys, required: Iterable[str] = ()) -> dict[str, Any]:
    return {keys[key][0]: keys[key][1](item) for key, item in value.fields(keys, required).items()}


def _model_name(value: Value) -> str:
    return value.matching(r"\w[\w.+-]{0,63}", "a GPU type: use letters, digits and _ . + -").lower()


def _models(value: Value) -> dict[str, Model]:
    keys: _Keys = {
        "memory": ("memory_mib", lambda v: v.size(1024, _LARGEST_GPU_MIB)),
        "reserve": ("reserve_mib", lambda v: 0 if v.text() == "0" else v.size(0, _LARGEST_GPU_MIB)),
    }
    return {_model_name(name): Model(**_read(model, keys, ["memory"])) for name, model in value.pairs()}


def _driver(value: Value) -> int:
    text = value.matching(r"[rR]?[3-9]\d\d(\.\d+){0,2}", "a driver version such as 615 or 615.71.09")
    return int(text.lstrip("rR").partition(".")[0])


def _host_list(value: Value) -> str:
    host = r"(?:[\w.-]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"
    parts = [value] if value.is_scalar else value.items()
    if not parts:
        raise value.fault("names no node")
    return ",".join(part.matching(f"{host}(?:,{host})*", "a host list such as gpu[01-08]") for part in parts)


def _sm_gpus(value: Value) -> tuple[int, ...] | Literal["all"]:
    if not value.is_scalar:
        return tuple(sorted({item.integer(0, 255) for item in value.items()}))
    # A bare 2 could be a count or an index.
    value.matching("(?i)all", "'all' or a list of GPU indices such as [2, 3]")
    return "all"


def _nodes(value: Value) -> tuple[NodeGroup, ...]:
    keys: _Keys = {
        "names": ("names", _host_list),
        "model": ("model", _model_name),
        "driver": ("driver", _driver),
        "sm_gpus": ("sm_gpus", _sm_gpus),
        "share": ("share", Value.flag),
    }
    groups, total = [], 0
    for item in value.items():
        groups.append(NodeGroup(**_read(item, keys, ["names"])))
        try:
            total += len(hostlist.expand(groups[-1].names))
        except FractionError as error:
            raise item.fields(keys)["names"].fault(str(error)) from None
        if total > _MOST_NAMES:
            raise item.fault(f"the entries pass the limit of {_MOST_NAMES:,} node names together")
    return tuple(groups)


def _plain_name(value: Value) -> str:
    return value.matching(
        r"[A-Za-z][\w.-]{0,63}", "a name: start with a letter, then letters, digits or _ . -"
    )


def _profiles(value: Value) -> dict[str, str]:
    item = r"\w+(?::[\w.%+-]+)+"
    expected = "a list of --gres items such as gpu_mem:10G,mode:sm"
    return {
        _plain_name(name).lower(): items.matching(f"{item}(?:, ?{item})*", expected).replace(" ", "")
        for name, items in value.pairs()
    }


def _fraction_partitions(value: Value) -> dict[str, str]:
    def name(item: Value) -> str:
        return item.matching(r"[^\s,]{1,256}", "one partition's name")

    return {name(source): name(target) for source, target in value.pairs()}


def _seconds(value: Value) -> float:
    seconds = float(value.matching(r"(\d{1,6}(\.\d*)?|\.\d+) ?s?", "a number of seconds").rstrip("s"))
    if not 0.05 <= seconds <= 60:
        raise value.fault(f"{seconds:g} is out of range: give 0.05 to 60 seconds")
    return seconds


def _auto_size(value: Value) -> dict[str, Any]:
    if value.text().endswith("%"):
        return {"auto_pct": int(value.matching(r"(100|[1-9]\d?) ?%", "a share from 1% to 100%")[:-1])}
    return {"auto_mib": value.size(_CUDA_CONTEXT_MIB, _LARGEST_GPU_MIB)}


def _duration(value: Value) -> int:
    text = value.matching(r"(?i)\d{1,6}(\.\d+)? ?[smh]", "a duration such as 90s, 30m or 2h").lower()
    return round(float(text[:-1]) * {"s": 1, "m": 60, "h": 3600}[text[-1]])


def _names(value: Value) -> tuple[str, ...]:
    parts = [value] if value.is_scalar else value.items()
    return tuple(part.matching(r"[^\s,]+", "one name; write several as [a, b]").lower() for part in parts)


def _idle(value: Value) -> Idle:
    keys: _Keys = {
        **{key: (key, _duration) for key in ("warn_after", "cancel_after", "max_claim")},
        **{key: (key, _names) for key in ("exempt_qos", "exempt_partitions")},
        "trial": ("trial", Value.flag),
    }
    idle = Idle(**_read(value, keys, ["warn_after"]))
    if not idle.warn_after:
        raise value.fault("warn_after must be 1s or more")
    if idle.cancel_after is not None and idle.cancel_after <= idle.warn_after:
        raise value.fault("cancel_after must be longer than warn_after, since both count from the last work")
    return idle


def _listen(value: Value) -> str:
    text = value.matching(r"([\w.-]+|\[[\da-fA-F:.]+\]):\d{1,5}", "HOST:PORT, such as 127.0.0.1:9835")
    if not 0 < int(text.rpartition(":")[2]) < 65536:
        raise value.fault("the port is out of range: give 1 to 65535")
    return text


def _sm_partitions(value: Value) -> tuple[SmPartition, ...]:
    keys: _Keys = {
        "name": ("name", _plain_name),
        "chunks": ("chunks", lambda v: v.integer(1, 1024)),
        "shareable": ("shareable", Value.flag),
        "include_remainder": ("include_remainder", Value.flag),
        "max_chunks": (
            "max_chunks",
            lambda v: "unlimited" if v.text().lower() == "unlimited" else v.integer(1, 1024),
        ),
    }
    partitions: dict[str, SmPartition] = {}
    for item in value.items():
        partition = SmPartition(**_read(item, keys, ["name", "chunks"]))
        if partition.name in partitions:
            raise item.fault(f"the name {partition.name!r} is given twice")
        if isinstance(partition.max_chunks, int) and partition.max_chunks < partition.chunks:
            raise item.fault("max_chunks includes the partition's own chunks, so it cannot be below them")
        if partition.include_remainder and any(other.include_remainder for other in partitions.values()):
            raise item.fault("only one partition can have include_remainder")
        partitions[partition.name] = partition
    return tuple(partitions.values())


def _mps(value: Value) -> Mps:
    keys: _Keys = {
        "timeslice": ("timeslice", lambda v: v.choice(["default", "short", "medium", "long"])),
        "force_polling": ("force_polling", Value.flag),
        "locality_domains": ("locality_domains", Value.flag),
        "sm_partitions": ("sm_partitions", _sm_partitions),
        "node_server": ("node_server", Value.flag),
    }
    mps = Mps(**_read(value, keys))
    if mps.locality_domains and mps.sm_partitions:
        raise value.fault("MPS cannot combine locality_domains with sm_partitions; keep one")
    return mps


def _directory(value: Value) -> str:
    text = value.matching(
        r"(/([\w.+@~-]|%n)+)+/?", "an absolute path made of letters, digits, %n and _ . + @ ~ -"
    ).rstrip("/")
    if text.count("%n") > 1:
        raise value.fault("%n may appear only once")
    if {".", ".."} & set(text.split("/")):
        raise value.fault("write the path without '.' or '..'")
    return text


def _own_directory(value: Value) -> str:
    text = _directory(value)
    if text.count("/") < 2 or text in ("/var/lib", "/var/run", "/var/tmp", "/var/spool", "/dev/shm"):
        raise value.fault(f"the agent needs a directory of its own, such as {text}/slurm-fraction")
    return text


def _shared_path(value: Value) -> str:
    if "%n" in value.text():
        raise value.fault("%n cannot be used here, since this path is the same on every host")
    return _directory(value)


def _paths(value: Value) -> Paths:
    keys: _Keys = {
        "run_dir": ("run_dir", _own_directory),
        "state_dir": ("state_dir", _own_directory),
        "cgroup_root": ("cgroup_root", _directory),
        "mps_bin": ("mps_bin", _shared_path),
        "slurm_bin": ("slurm_bin", _shared_path),
        "enroot_conf": ("enroot_conf", _shared_path),
    }
    return Paths(**_read(value, keys))


def _planner(value: Value) -> PlannerSettings:
    keys: _Keys = {
        "order": ("order", Value.flag),
        "max_boost": ("max_boost", lambda v: v.integer(1, _LARGEST_SITE_FACTOR)),
        "interval": ("interval", _seconds),
        "heartbeat": ("heartbeat", _shared_path),
    }
    return PlannerSettings(**_read(value, keys))


_TOP: _Keys = {
    "shard_size": ("shard_mib", lambda v: v.size(64, 16 << 10)),
    "min_size": (
        "min_size_mib",
        lambda v: v.size(_CUDA_CONTEXT_MIB, _LARGEST_GPU_MIB, ", since a CUDA context needs that much"),
    ),
    "default_unit": ("default_unit", lambda v: v.choice(["M", "G"])),
    "models": ("models", _models),
    "nodes": ("nodes", _nodes),
    "driver": ("driver", _driver),
    "profiles": ("profiles", _profiles),
    "max_gpu_sm": ("max_gpu_sm", lambda v: v.integer(1, 100)),
    "max_gpu_weight": ("max_gpu_weight", lambda v: v.integer(1, 100)),
    "spread": ("spread", Value.flag),
    "fraction_partitions": ("fraction_partitions", _fraction_partitions),
    "several_gpus": ("several_gpus", Value.flag),
    "mix_whole_gpus": ("mix_whole_gpus", Value.flag),
    "enforcement": ("enforcement", lambda v: v.choice(["best", "hard"])),
    "placement": ("placement", lambda v: v.choice(["pools", "planner"])),
    "record_field": ("record_field", lambda v: v.choice(get_args(RecordField))),
    "sample_interval": ("sample_interval", _seconds),
    "nvml_accounting": ("nvml_accounting", Value.flag),
    "lend_idle_memory": ("lend_idle_memory", Value.flag),
    "metrics_listen": ("metrics_listen", _listen),
    "observe_whole_gpus": ("observe_whole_gpus", Value.flag),
    "idle": ("idle", _idle),
    "metrics_labels": ("metrics_labels", lambda v: tuple(i.choice(["user", "account"]) for i in v.items())),
    "node_heartbeat": ("node_heartbeat", Value.flag),
    "mps": ("mps", _mps),
    "planner": ("planner", _planner),
    "paths": ("paths", _paths),
}
