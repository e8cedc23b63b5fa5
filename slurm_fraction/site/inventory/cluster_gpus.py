"""A cluster's GPUs, as Slurm will know them once the generated files are in place."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from slurm_fraction.core.request import Mode


@dataclass(frozen=True)
class Gpu:
    #: Slurm's index on the node.
    index: int
    #: The name that users type, as in `gpu:h100:1`.
    model: str
    #: The type of this GPU and of its shards in gres.conf: the model, perhaps with a suffix. None if untyped.
    gres_type: str | None
    #: 0 for a GPU that is not shared, such as a MIG device.
    shards: int
    #: Its pool. None where the planner lets the first job decide.
    mode: Mode | None


@dataclass(frozen=True)
class Node:
    name: str
    gpus: tuple[Gpu, ...]
    #: The driver branch, such as 615. None if the site has not said.
    driver: int | None
    #: 0 where it is unknown.
    cpus: int = 0


@dataclass(frozen=True)
class Inventory:
    nodes: tuple[Node, ...]
    #: Whether `SelectTypeParameters` has MULTIPLE_SHARING_GRES_PJ.
    multiple_sharing: bool
    #: Such as (24, 11).
    slurm_release: tuple[int, int]
    #: Those of our GRES names that nodes really have. They stay the site's.
    foreign_gres: tuple[str, ...] = ()
    #: The other names in `GresTypes`, which are no misspellings of ours.
    gres_types: tuple[str, ...] = ()
    #: Whether whole-GPU jobs are kept off the nodes that have shards.
    apart: bool = False
    #: `DefCpuPerGPU` and `DefMemPerGPU` as `cpus` and `mib`, by partition. The cluster's own are under "".
    gpu_defaults: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    #: Where slurmctld keeps its state, and job_submit the history of gpu_mem:auto.
    state_save_location: str = "/var/spool"
    #: Slurm's `bf_window`, where Slurm spreads fractions over a node's GPUs.
    backfill_minutes: int | None = None
    #: Slurm's `JobRequeue` and `JobFileAppend`: what a batch job gets unless it says otherwise.
    requeues: bool = True
    appends: bool = False


Release = tuple[int, int]
