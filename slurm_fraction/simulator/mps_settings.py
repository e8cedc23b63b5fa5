"""MPS v3's settings and their rules, whether they come from a command or from the configuration file."""

from __future__ import annotations

import re
from collections.abc import Mapping

from slurm_fraction.simulator import hardware
from slurm_fraction.simulator.hardware import Gpu
from slurm_fraction.simulator.mps import SLICE_MS, Daemon, Namespace, Partition, Server
from slurm_fraction.simulator.wire import Refusal, fields

Options = Mapping[str, str]

_LIMITS = ("pinned_memory_limit", "active_thread_percentage", "client_priority")
#: The shortest slice is not published; this is our guess.
_SHORTEST_SLICE_MS = 0.1
_LONGEST_SOCKET_PATH = 107


def failure(text: str) -> Refusal:
    return Refusal(1, fields("", f"Error: {text}\n"))


def only(
    daemon: Daemon, options: Mapping[str, object], known: tuple[str, ...], r620: tuple[str, ...] = ()
) -> None:
    for name in options:
        if name not in known and not (name in r620 and daemon.world.settings.has_weights):
            raise failure(f"unknown option '{name}'")


def _valid(name: str, value: str, pattern: str) -> str:
    if not re.fullmatch(pattern, value):
        raise failure(f"invalid {name} '{value}'")
    return value


def _flag(options: Options, name: str) -> bool:
    return _valid(name, options.get(name, "false"), "true|false") == "true"


def _name(name: str) -> str:
    return _valid("name", name, "[a-z0-9_]{1,64}")


def _check_path(directory: str) -> None:
    if len(f"{directory}/control") > _LONGEST_SOCKET_PATH:
        raise failure(f"cannot create a socket in {directory}: the path is too long")


def new_server(daemon: Daemon, name: str, caller: int, options: Options) -> Server:
    only(daemon, options, ("uid", "allowed_devices", "locality_domains"))
    uid = int(_valid("uid", options.get("uid", str(caller)), "[0-9]{1,10}"))
    # Without root, whoever runs the daemon plays uid 0.
    if (daemon.multiuser or daemon.peer.uid) and uid not in (0, daemon.peer.uid):
        raise failure(f"uid {uid} is not allowed")
    gpus = daemon.gpus
    if "allowed_devices" in options:
        found = [hardware.find(device.strip(), gpus) for device in options["allowed_devices"].split(",")]
        gpus = [] if None in found else [gpu for gpu in found if gpu]
    server = Server(daemon, _name(name), daemon.peer.uid or uid, gpus)
    server.locality_domains = _flag(options, "locality_domains")
    _check_path(server.directory("default"))
    return server


def set_server(server: Server, options: Options) -> None:
    only(server.daemon, options, (*_LIMITS, "locality_domains"), r620=("timeslice_pct",))
    if "timeslice_pct" in options:
        pct = int(_valid("timeslice-pct", options["timeslice_pct"], "100|[1-9][0-9]?"))
        if SLICE_MS[server.daemon.policy["timeslice"]] * pct / 100 < _SHORTEST_SLICE_MS:
            raise failure(f"a timeslice of {pct}% is too short")
        server.timeslice_pct = pct
    if "locality_domains" in options:
        if _flag(options, "locality_domains") and server.partitions:
            raise failure("locality domains exclude SM partitions")
        server.locality_domains = _flag(options, "locality_domains")
    # These bind only the default namespace: a named one neither inherits them nor is bounded by them.
    set_namespace(server, server.namespaces["default"], {k: v for k, v in options.items() if k in _LIMITS})


def new_namespace(server: Server, name: str) -> Namespace:
    if name in server.namespaces:
        raise failure(f"namespace '{name}' already exists")
    _check_path(server.directory(_name(name)))
    return server.namespaces.setdefault(name, Namespace(name))


def set_namespace(server: Server, namespace: Namespace, options: Options) -> None:
    only(server.daemon, options, _LIMITS, r620=("device", "sm_partition"))
    if "pinned_memory_limit" in options:
        text = _valid("size", options["pinned_memory_limit"], "[0-9]+[GMKgmk]")
        size = int(text[:-1]) << 10 * " KMG".index(text[-1].upper())
        namespace.pinned = dict.fromkeys(server.gpus, size) if size else {}
    if "active_thread_percentage" in options:
        pattern = r"100(\.0*)?|[1-9][0-9]?(\.[0-9]*)?"
        namespace.thread_pct = float(_valid("percentage", options["active_thread_percentage"], pattern))
    if "client_priority" in options:
        namespace.priority = _valid("priority", options["client_priority"], "[01]")
    if "device" in options or "sm_partition" in options:
        partition = find_partition(server, options.get("sm_partition", ""), options.get("device", ""))
        namespace.partitions[partition.gpu] = partition


def find_device(server: Server, device: str) -> Gpu:
    gpu = hardware.find(device, server.gpus)
    if gpu is None:
        raise failure(f"device '{device}' not found on server '{server.name}'")
    return gpu


def find_partition(server: Server, name: str, device: str) -> Partition:
    for partition in server.partitions:
        if partition.name == name and partition.gpu is find_device(server, device):
            return partition
    raise failure(f"SM partition '{name}' not found")


def new_partition(server: Server, name: str, device: str, options: Options) -> Partition:
    only(server.daemon, options, ("chunks", "include_remainder"), r620=("shareable", "max_chunks"))
    gpu = find_device(server, device)
    chunks = int(_valid("chunks", options.get("chunks", ""), "[1-9][0-9]{0,3}"))
    partition = Partition(
        _name(name), gpu, chunks, _flag(options, "include_remainder"), _flag(options, "shareable")
    )
    if "max_chunks" in options:
        partition.max_chunks = _valid("max-chunks", options["max_chunks"], "unlimited|[1-9][0-9]{0,3}")
        if partition.max_chunks != "unlimited" and int(partition.max_chunks) < chunks:
            raise failure("max-chunks includes the partition's own chunks")
    siblings = [other for other in server.partitions if other.gpu is gpu]
    if any(other.name == name for other in siblings):
        raise failure(f"SM partition '{name}' already exists")
    if server.locality_domains:
        raise failure("locality domains exclude SM partitions")
    if not server.daemon.world.settings.has_weights and any(
        context.client.server for context in gpu.contexts
    ):
        raise failure("the device has active clients")
    if partition.sm_count + sum(other.sm_count for other in siblings) > hardware.SM_COUNT:
        raise failure("the device does not have enough free chunks")
    server.partitions.append(partition)
    return partition


def set_feature(daemon: Daemon, feature: str, options: Options) -> None:
    if feature == "memacct":
        only(daemon, options, ("audit_log",), r620=("force_polling",))
        daemon.switches.update((name, _flag(options, name)) for name in options)
    else:
        only(daemon, options, ("default_socket",))
        daemon.switches.update(
            (name, _valid(name, value, "on|off") == "on") for name, value in options.items()
        )


def set_policy(daemon: Daemon, options: Options) -> None:
    patterns = {"timeslice": "|".join(SLICE_MS), "timeslice_yield_level": "[12]"}
    only(daemon, options, tuple(patterns))
    for name, value in options.items():
        daemon.policy[name.replace("_", "-")] = _valid(name, value, patterns[name])
