"""Whether, and how, a job that Slurm has placed here can run. These functions have no effects."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.request import Level, Mode, Request
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.node.state.entry import Layout, LedgerEntry, Share
from slurm_fraction.nvidia.mps_features import MpsFeatures
from slurm_fraction.nvidia.trial import Trial
from slurm_fraction.slurm.local.slurmd import GpuFile


class Gpu(NamedTuple):
    #: Slurm's index on the node.
    slurm_index: int
    file: GpuFile
    uuid: str
    usable_mib: int


def share_of(gpu: Gpu, shards: int, shard_mib: int, request: Request) -> Share:
    """The size comes from the allocated shards, which the user cannot forge."""
    mib = shards * shard_mib
    gpu_mib = min(max(gpu.file.shards, shards) * shard_mib, gpu.usable_mib)
    limit_mib = max(mib, min(request.burst_mib or 0, gpu_mib))
    spare_mib = (gpu.usable_mib - gpu_mib) * mib // gpu_mib
    return Share(gpu.slurm_index, gpu.uuid, gpu.file.path, mib, limit_mib, gpu_mib, spare_mib=spare_mib)


def conflict(shares: Iterable[Share], mode: Mode, running: list[LedgerEntry], node: str) -> str | None:
    """Say why the job cannot join the running ones. Slurm's placement should never let that happen."""
    for share in shares:
        neighbours = [job for job in running if share.uuid in job.uuids]
        where = f"GPU {share.index} of {node}"
        for neighbour in neighbours:
            if neighbour.request.mode is not mode:
                return f"{where} is running mode:{neighbour.request.mode.value} jobs"
        free = share.gpu_mib - sum(neighbour.share(share.uuid).mib for neighbour in neighbours)
        if share.mib > free:
            return f"{where} has only {format_mib(max(free, 0))} left; its shard count may be too high"
    return None


def needs_mps(request: Request, level: Level) -> bool:
    return level is Level.WATCHED or request.mode is Mode.SM or bool(request.weight)


def layout(request: Request, level: Level, features: MpsFeatures, config: Config) -> Layout:
    """Raise if this node cannot honour the request.

    A GPU gives a turn to each process outside MPS and to each server, so a `timeslice` job needs its own.
    """
    if request.mode is Mode.SM:
        return _shared_layout(features, config)
    if (request.weight or 1) > 1 and not (features.weights and config.max_gpu_weight > 1):
        raise FractionError("gpu_weight needs driver r620 and a max_gpu_weight above 1")
    if features.weights or (features.v3 and level is Level.HARD):
        return Layout.OWN_SERVER
    return Layout.OWN_DAEMON


def _shared_layout(features: MpsFeatures, config: Config) -> Layout:
    if config.mps.sm_partitions and not features.weights:
        raise FractionError("the site's mps.sm_partitions need driver r620")
    if features.v3:
        return Layout.GPU_SERVER
    if config.mps.locality_domains:
        raise FractionError("the site's mps.locality_domains need driver r615")
    if not features.multiuser:
        raise FractionError("mode:sm needs driver r555 or later, or a second user would wait for ever")
    return Layout.GPU_DAEMON


def overhead_mib(trial: Trial, level: Level, layout: Layout) -> int:
    """What a job will take that its limit does not count."""
    if level is Level.WATCHED:
        return trial.server_mib + trial.excess_mib
    return trial.server_mib if layout in (Layout.OWN_DAEMON, Layout.OWN_SERVER) else 0


def accounts_cover(trial: Trial, layout: Layout) -> bool:
    """Whether NVML's accounts, if they are on, will hold a job's memory, as its own or as its server's."""
    return layout is Layout.NONE or trial.credited is not None
