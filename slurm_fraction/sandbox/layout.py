"""What a sandbox was asked to be, and where its files are."""

from __future__ import annotations

import json
import os
import stat
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from slurm_fraction.core import text_file
from slurm_fraction.core.errors import FractionError

SOCKETS_PREFIX = "sf-sandbox-"
_FORMAT = 1
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD")


@dataclass(frozen=True)
class Options:
    nodes: int = 2
    gpus: int = 2
    gpu_memory_mib: int = 80 * 1024
    driver: int = 615
    sm_gpus: int = 0
    placement: str = "pools"
    #: `bare` is stock Slurm with shards, and `stock` is a site that has not adopted fractions yet.
    site: Literal["fraction", "bare", "stock"] = "fraction"
    #: The cgroup controller through which the simulated driver caps memory.
    backend: str = "misc"
    #: Let Slurm use the host's cgroup v2, which takes root and systemd.
    real_cgroups: bool = False
    #: Use the host's own GPUs and driver. `RealGpus.options` then fills in what they are.
    real_gpus: bool = False
    model: str = "h100"
    device_dir: str = "/dev"

    @property
    def node_names(self) -> list[str]:
        return [f"n{number}" for number in range(1, self.nodes + 1)]


@dataclass
class Sandbox:
    root: Path
    #: A short directory for sockets, whose paths the kernel limits to 107 characters.
    sockets: Path
    options: Options
    #: The TCP ports of slurmdbd, slurmctld and each node.
    ports: dict[str, int] = field(default_factory=dict)
    #: An interpreter with this package, which every user of the sandbox can run.
    python: str = ""
    #: What the driver adds to the environment, by node. The key "" is for users and jobs.
    driver_environment: dict[str, dict[str, str]] = field(default_factory=dict)

    @classmethod
    def open(cls, directory: Path) -> Sandbox:
        root = directory.resolve()
        try:
            saved = json.loads((root / "sandbox.json").read_text())
            if saved.pop("format") != _FORMAT:
                raise FractionError(f"{directory} was made by another version of slurm-fraction")
            saved.update(root=root, sockets=Path(saved["sockets"]), options=Options(**saved["options"]))
            if not saved["sockets"].name.startswith(SOCKETS_PREFIX):
                raise ValueError(f"{saved['sockets']} is not a sandbox's directory")
            return cls(**saved)
        except (FileNotFoundError, NotADirectoryError):
            raise FractionError(f"{directory} is not a sandbox; make one with `sandbox up`") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise FractionError(f"{root / 'sandbox.json'} is damaged") from error

    def save(self) -> None:
        text = json.dumps({"format": _FORMAT, **asdict(self)}, default=str, indent=2)
        text_file.replace(self.root / "sandbox.json", text + "\n")

    @property
    def etc(self) -> Path:
        return self.root / "etc"

    @property
    def slurm_conf(self) -> Path:
        return self.etc / "slurm.conf"

    @property
    def fraction_yaml(self) -> Path:
        """The file that `configure` is given."""
        return self.etc / "fraction.yaml"

    @property
    def installed_yaml(self) -> Path:
        """The copy that `configure --apply` installs, which the services read."""
        return self.etc / "fraction" / "fraction.yaml"

    @property
    def driver_dir(self) -> Path:
        return self.root / "driver"

    @property
    def work(self) -> Path:
        """A directory that every user can write."""
        return self.root / "work"

    @property
    def preload(self) -> Path:
        """Its name is unique, so it marks this sandbox's processes even once `root` is moved or reused."""
        return self.root / "lib" / f"{self.sockets.name}.so"

    @property
    def owner(self) -> int:
        return (self.root / "sandbox.json").stat().st_uid

    @property
    def private(self) -> Path:
        """Where the sockets lie that only the sandbox's owner may reach."""
        return self.sockets / "private"

    def run_dir(self, node: str) -> Path:
        return self.sockets / "run" / node

    def state_dir(self, node: str) -> Path:
        """Not under `root`: the agent refuses a place below a directory that another user can write."""
        return self.sockets / "state" / node

    def log(self, service: str) -> Path:
        return self.root / "log" / f"{service}.log"

    def output(self, service: str) -> Path:
        """Where a service's own streams go. Slurm's daemons write their logs themselves."""
        log = self.log(service)
        return log.with_suffix(".stderr") if service.startswith("slurm") else log

    def pid_file(self, service: str) -> Path:
        return self.root / "run" / f"{service}.pid"

    def variables(self, node: str | None = None) -> dict[str, str]:
        """What puts a process into this sandbox: a node's daemon, or with None a user's command."""
        own = {"SLURM_CONF": str(self.slurm_conf), "PATH": str(self.root / "bin")}
        own["LD_PRELOAD"] = str(self.preload)
        own["MYSQL_UNIX_PORT"] = str(self.private / "mariadb.sock")
        if self.options.site != "bare":
            own["SLURM_FRACTION_CONF"] = str(self.installed_yaml)
        return extend(self.driver_environment.get(node or "", {}), own)


def is_search_path(variable: str) -> bool:
    return variable in _SEARCH_PATHS


def extend(environment: dict[str, str], added: dict[str, str]) -> dict[str, str]:
    """Return `environment` with `added`, whose entries go first in a search path."""
    result = {**environment, **added}
    for name in filter(is_search_path, added):
        entries = f"{added[name]}:{environment.get(name, '')}".split(":")
        result[name] = ":".join(dict.fromkeys(filter(None, entries)))
    return result


def closed_to_others(path: Path) -> Path | None:
    """Return what keeps other users from reading `path`: itself, a directory above it, or nothing."""
    for variant in (Path(os.path.abspath(path)), path.resolve()):
        for parent in reversed(variant.parents):
            if not parent.stat().st_mode & stat.S_IXOTH:
                return parent
    return None if path.stat().st_mode & stat.S_IROTH else path
