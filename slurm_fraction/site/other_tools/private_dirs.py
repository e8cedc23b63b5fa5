"""The directories of which Slurm gives each job a private copy, and what those hide from a fraction."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from slurm_fraction.core import hostlist
from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError
from slurm_fraction.nvidia.mps_features import FIRST_DRIVER_WITHOUT_SHM
from slurm_fraction.site.inventory import declared_gpus
from slurm_fraction.slurm.conf.files import SlurmConf, read_text
from slurm_fraction.slurm.conf.syntax import items

RUN_DIR_REMEDY = "set paths.run_dir in fraction.yaml to a directory that jobs can see, such as one under /run"
SHM_REMEDY = (
    "leave /dev/shm out of `Dirs=` in job_container.conf (`dirs` in namespace.yaml), as in `Dirs=/tmp`, or "
    "use driver 575 or later and state it with `driver` in fraction.yaml"
)


def _dirs(options: dict[str, Any]) -> str | None:
    return ",".join(entry["path"] for entry in options.get("dir_confs", ())) or options.get("dirs")


def _stated(conf: SlurmConf, plugin: str) -> list[tuple[list[str], str | None]]:
    """Each setting of the private directories, with its nodes. No nodes means that it applies to all."""
    path = conf.directory / "namespace.yaml"
    if "linux" not in plugin:
        lines = [*conf.beside("job_container.conf"), *conf.beside("namespace.conf")]
        return [(list(line.names("NodeName")), line.get("Dirs")) for line in lines]
    try:
        settings = yaml.safe_load(read_text(path)) if path.exists() else {}
        entries: list[Any] = [{"nodes": [], "options": settings.get("defaults")}]
        entries += settings.get("node_confs", ())
        return [
            ([name for names in entry["nodes"] for name in hostlist.expand(names)], _dirs(entry["options"]))
            for entry in entries
            if entry.get("options")
        ]
    except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise FractionError(f"{path} is not as `man namespace.yaml` describes") from error


def _private(conf: SlurmConf, nodes: Iterable[str]) -> dict[str, list[str]]:
    """For each of these nodes, the directories that are private to a job."""
    plugin = (conf.get("NamespaceType") or conf.get("JobContainerType") or "").lower()
    if not re.search("tmpfs|linux", plugin):
        return {}
    stated = [(names, dirs) for names, dirs in _stated(conf, plugin) if dirs]
    general = next((dirs for names, dirs in reversed(stated) if not names), "/tmp,/dev/shm")
    own = {name: dirs for names, dirs in stated for name in names}
    return {node: items(own.get(node, general)) for node in nodes}


def hidden_run_dir(conf: SlurmConf, config: Config) -> str | None:
    """Describe the problem if a private directory hides the agent's sockets and pipes from jobs."""
    private = (path for paths in _private(conf, conf.nodes).values() for path in paths)
    hiding = next((path for path in private if Path(config.paths.run_dir).is_relative_to(path)), None)
    return hiding and f"each job gets its own {hiding}, so it cannot reach {config.paths.run_dir}"


def hidden_shm(
    conf: SlurmConf, config: Config, nodes: Iterable[str], loaded: int | None = None
) -> str | None:
    """Describe the problem if a private /dev/shm keeps jobs on these nodes from their MPS server.

    `loaded` is the branch of the driver that really runs. Without it, the one in fraction.yaml counts.
    """
    groups = declared_gpus.node_settings(config, conf)
    cut_off = [
        node
        for node, paths in _private(conf, nodes).items()
        if any(map(Path("/dev/shm").is_relative_to, paths))
        and (loaded or groups[node].driver or 0) < FIRST_DRIVER_WITHOUT_SHM
    ]
    if not cut_off:
        return None
    return (
        f"on {hostlist.fold(cut_off)} each job gets its own /dev/shm, where a driver before "
        f"{FIRST_DRIVER_WITHOUT_SHM} cannot reach the job's MPS server"
    )
