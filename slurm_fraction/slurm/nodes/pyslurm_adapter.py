"""Reading partitions through pyslurm, where that optional library is installed.

It cannot serve `report` or the agent, since it keeps only one row of a requeued job and does not show on
which GPUs a job's shards are.
"""

from __future__ import annotations

import importlib.metadata
from functools import cache

from slurm_fraction.core.errors import FractionError
from slurm_fraction.slurm.client import SlurmClient, parse_version


@cache
def _is_usable(slurm: SlurmClient) -> bool:
    """pyslurm reads Slurm's private structures, so it must have been built for this release."""
    try:
        built_for = parse_version(importlib.metadata.version("pyslurm"))
    except importlib.metadata.PackageNotFoundError:
        return False
    # pyslurm can ask only the cluster that this process's own environment names.
    return not slurm.slurm_conf and built_for[:2] == slurm.version()[:2]


def closed_partitions(slurm: SlurmClient) -> frozenset[str] | None:
    """The partitions that are not up. Returns None where pyslurm cannot be used."""
    if not _is_usable(slurm):
        return None
    import pyslurm

    try:
        return frozenset(name for name, found in pyslurm.Partitions.load().items() if found.state != "UP")
    except pyslurm.RPCError as error:
        raise FractionError("pyslurm cannot read the partitions") from error
