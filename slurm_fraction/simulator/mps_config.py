"""MPS v3's configuration file, which is read once, at the daemon's start."""

from __future__ import annotations

import sys
from typing import Any

from slurm_fraction.simulator import mps_settings
from slurm_fraction.simulator.mps import Daemon, Server
from slurm_fraction.simulator.mps_settings import failure, only

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

#: Every other value is a string, numbers such as a percentage included.
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("uid", "chunks", "timeslice_yield_level"), (int,)),
    **dict.fromkeys(("enabled", "audit_log", "force_polling", "locality_domains"), (bool,)),
    **dict.fromkeys(("include_remainder", "shareable"), (bool,)),
    "max_chunks": (int, str),
}


def apply(daemon: Daemon, text: str) -> list[Server]:
    """Apply the file to a new daemon, and return the servers that it has yet to start."""
    try:
        config = tomllib.loads(text)
        only(daemon, config, ("schema_version", "servers", "features"), r620=("compute_policy",))
        if config.get("schema_version", "1.0") != "1.0":
            raise failure(f"unsupported schema_version {config['schema_version']!r}")
        only(daemon, config.get("features", {}), ("memacct", "context-share"))
        for feature, table in config.get("features", {}).items():
            options = _options(table)
            daemon.switches[feature] = options.pop("enabled", "true") == "true"
            mps_settings.set_feature(daemon, feature, options)
        mps_settings.set_policy(daemon, _options(config.get("compute_policy", {})))
        return [_server(daemon, name, table) for name, table in config.get("servers", {}).items()]
    except (tomllib.TOMLDecodeError, AttributeError, KeyError, TypeError) as error:
        raise failure(f"invalid configuration file: {error}") from None


def _options(table: dict[str, Any]) -> dict[str, str]:
    for key, value in table.items():
        if type(value) not in _TYPES.get(key, (str,)):
            raise failure(f"'{key}' has the wrong type")
    return {
        key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in table.items()
    }


def _server(daemon: Daemon, name: str, table: dict[str, Any]) -> Server:
    devices, namespaces = table.pop("devices", []), table.pop("namespaces", {})
    options = _options(table)
    at_creation: dict[str, str] = {
        key: options.pop(key) for key in ("uid", "allowed_devices") if key in options
    }
    server = mps_settings.new_server(daemon, name, daemon.peer.uid, at_creation)
    mps_settings.set_server(server, options)
    for device in devices:
        only(daemon, device, ("uuid", "sm_partitions"))
        for partition in map(_options, device.get("sm_partitions", [])):
            mps_settings.new_partition(server, partition.pop("name"), device["uuid"], partition)
    for label, settings in namespaces.items():
        namespace = (
            server.namespaces[label] if label == "default" else mps_settings.new_namespace(server, label)
        )
        for binding in map(_options, settings.pop("devices", [])):
            mps_settings.set_namespace(server, namespace, {"device": binding.pop("uuid"), **binding})
        mps_settings.set_namespace(server, namespace, _options(settings))
    return server
