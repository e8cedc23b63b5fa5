"""The values of `fraction.yaml`, with their defaults. Sizes are in MiB."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

DEFAULT_CONFIG_PATH = Path("/etc/slurm/fraction/fraction.yaml")
CONFIG_VARIABLE = "SLURM_FRACTION_CONF"

RecordField = Literal["AdminComment", "SystemComment", "Comment"]


@dataclass(frozen=True)
class Model:
    """A kind of GPU. `reserve_mib` is what the driver keeps for itself; None takes the default."""

    memory_mib: int
    reserve_mib: int | None = None

    @property
    def usable_mib(self) -> int:
        default = max(256, self.memory_mib * 3 // 100)
        return self.memory_mib - (default if self.reserve_mib is None else self.reserve_mib)


@dataclass(frozen=True)
class NodeGroup:
    """An entry under `nodes`, for the nodes in the host list `names`. None means that it omits a key."""

    names: str
    model: str | None = None
    driver: int | None = None
    sm_gpus: tuple[int, ...] | Literal["all"] | None = None
    #: False keeps these nodes' GPUs for whole-GPU jobs.
    share: bool | None = None


@dataclass(frozen=True)
class SmPartition:
    """A fixed set of SMs on each GPU that runs `mode:sm` jobs."""

    name: str
    chunks: int
    shareable: bool = False
    max_chunks: int | Literal["unlimited"] | None = None
    #: Whether it also gets the SMs that no partition has.
    include_remainder: bool = False


@dataclass(frozen=True)
class Mps:
    """How the site runs MPS."""

    timeslice: Literal["default", "short", "medium", "long"] = "default"
    force_polling: bool = False
    locality_domains: bool = False
    sm_partitions: tuple[SmPartition, ...] = ()
    #: Whether one server spans all of a node's `sm` GPUs. None follows `several_gpus`.
    node_server: bool | None = None


@dataclass(frozen=True)
class PlannerSettings:
    #: Whether the planner reorders the queue. `placement` decides whether it picks GPUs.
    order: bool = False
    #: The largest SiteFactor that it sets.
    max_boost: int = 1000
    #: Seconds between passes.
    interval: float = 2.0
    #: The file that shows that the planner is alive. None puts it in the state directory.
    heartbeat: str | None = None


@dataclass(frozen=True)
class Idle:
    """The idle guard. Times are in seconds."""

    warn_after: int
    #: With None, the guard only warns.
    cancel_after: int | None = None
    #: Whether the agent only logs what it would do.
    trial: bool = False
    exempt_qos: tuple[str, ...] = ()
    exempt_partitions: tuple[str, ...] = ()
    #: The most that a job may add to both times with `gpu_idle`.
    max_claim: int = 8 * 3600


@dataclass(frozen=True)
class Paths:
    """Places on a node. `%n` stands for the node's name."""

    run_dir: str = "/run/slurm-fraction"
    state_dir: str = "/var/lib/slurm-fraction"
    cgroup_root: str = "/sys/fs/cgroup"
    slurm_bin: str | None = None
    #: The directory of nvidia-cuda-mps-control, if it is not on a service's PATH.
    mps_bin: str | None = None
    #: The directory of enroot.conf, if it is not in one of enroot's usual places.
    enroot_conf: str | None = None

    def on_node(self, node: str) -> NodePaths:
        run, state, cgroup = (
            Path(text.replace("%n", node)) for text in (self.run_dir, self.state_dir, self.cgroup_root)
        )
        return NodePaths(run, state, cgroup)

    @property
    def slurm_bin_dir(self) -> Path | None:
        return Path(self.slurm_bin) if self.slurm_bin else None


@dataclass(frozen=True)
class NodePaths:
    run_dir: Path
    state_dir: Path
    cgroup_root: Path

    @property
    def socket(self) -> Path:
        return self.run_dir / "agent.sock"

    def withdrawal(self, index: int) -> Path:
        """The file that, while it exists, keeps a GPU out of sharing and says why."""
        return self.state_dir / f"withdrawn-{index}"


@dataclass(frozen=True)
class Config:
    shard_mib: int = 256
    min_size_mib: int = 1024
    default_unit: Literal["M", "G"] | None = None
    models: Mapping[str, Model] = field(default_factory=dict)
    nodes: tuple[NodeGroup, ...] = ()
    #: The driver branch that submission assumes where `nodes` names none. The agent probes instead.
    driver: int | None = None
    #: Profile name to `--gres` items, such as {"small": "gpu_mem:10G,mode:sm"}.
    profiles: Mapping[str, str] = field(default_factory=dict)
    #: What `gpu_mem:auto` gives a job with no history: this size, or else this percentage of a GPU.
    auto_mib: int | None = None
    auto_pct: int = 50
    max_gpu_sm: int = 100
    max_gpu_weight: int = 4
    #: Whether a fraction goes to the least loaded GPU. False packs fractions onto as few GPUs as possible.
    spread: bool = True
    #: For a partition, the copy of it that takes its fractions and no other jobs.
    fraction_partitions: Mapping[str, str] = field(default_factory=dict)
    #: Whether to let one job hold fractions of several GPUs on a node, where Slurm can.
    several_gpus: bool = False
    #: Whether a node may take both fractions and whole-GPU jobs. None leaves that to Slurm's release.
    mix_whole_gpus: bool | None = None
    enforcement: Literal["best", "hard"] = "best"
    placement: Literal["pools", "planner"] = "pools"
    record_field: RecordField = "AdminComment"
    #: Seconds between the watchdog's looks at each GPU, which are also the usage samples.
    sample_interval: float = 0.5
    #: Whether the agent turns on NVML's accounting mode, which shows peaks that fall between samples.
    nvml_accounting: bool = True
    #: Whether a bursting job may borrow what a neighbour has been given but does not use.
    lend_idle_memory: bool = True
    #: `HOST:PORT` of the agent's Prometheus endpoint; None keeps it off.
    metrics_listen: str | None = None
    #: Whether whole-GPU jobs get a record too.
    observe_whole_gpus: bool = False
    idle: Idle | None = None
    #: Which of `user` and `account` the metrics of a job carry.
    metrics_labels: tuple[str, ...] = ()
    #: Whether the agent shows in its node's `Extra` that it runs.
    node_heartbeat: bool = True
    mps: Mps = Mps()
    planner: PlannerSettings = PlannerSettings()
    paths: Paths = Paths()
