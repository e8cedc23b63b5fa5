"""A cluster's GPUs, as Slurm will know them once the generated files are in place."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from slurm_fraction.core.request import Mode


@dataclass(frozen=True)
class SlurmGpu:
    #: Slurm's index of the GPU on its node.
    index: int
    #: The name that users type, as in `gpu:h100:1`.
    model: str
    #: The type of the GPU and of its shards in gres.conf, which is the model, perhaps with a suffix. It is
    #: None for an untyped GPU.
    gres_type: str | None
    #: This is 0 for a GPU that is not shared, such as a MIG device.
    shards: int
    #: The mode that the GPU is kept for. It is None where the planner lets the GPU's first job decide.
    mode: Mode | None


@dataclass(frozen=True)
class SlurmNode:
    name: str
    gpus: tuple[SlurmGpu, ...]
    #: The driver branch, such as 615. None if the site has not said.
    driver: int | None
    #: The number of CPUs, or 0 if it is unknown.
    cpus: int = 0


@dataclass(frozen=True)
class Inventory:
    """All that the Lua plugins and the manifest need to know about a cluster."""

    nodes: tuple[SlurmNode, ...]
    #: Whether `SelectTypeParameters` has MULTIPLE_SHARING_GRES_PJ.
    multiple_sharing: bool
    #: Slurm's release, such as (24, 11).
    slurm_release: tuple[int, int]
    #: The names in `GRES_NAMES` that the site already uses for a GRES of its own. We leave those to it.
    foreign_gres: tuple[str, ...] = ()
    #: The site's other names in `GresTypes`, which submission must not take for misspellings of ours.
    gres_types: tuple[str, ...] = ()
    #: Whether whole-GPU jobs are kept off the nodes that have shards.
    separate_nodes: bool = False
    #: `DefCpuPerGPU` and `DefMemPerGPU` as `cpus` and `mib`, by partition. The cluster's own are under "".
    gpu_defaults: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    #: Where slurmctld keeps its state, and job_submit the history of gpu_mem:auto.
    state_save_location: str = "/var/spool"
    #: Slurm's `bf_window`. It is None unless Slurm spreads fractions over a node's GPUs.
    backfill_minutes: int | None = None
    #: Slurm's `JobRequeue` and `JobFileAppend`, which apply to a batch job unless it says otherwise.
    requeues: bool = True
    appends: bool = False


Release = tuple[int, int]
