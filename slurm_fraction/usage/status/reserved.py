"""Room on the nodes of a reservation that the caller may use."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from slurm_fraction.core.commands import CommandError
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.jobs import submit_check
from slurm_fraction.slurm.nodes.partitions import Partition, reservations
from slurm_fraction.usage.status.gpus import GpuStatus, Site
from slurm_fraction.usage.status.offers import LargestFraction, accepted, rooms


def offers(
    slurm: SlurmClient, gpus: Sequence[GpuStatus], partitions: Mapping[str, Partition], site: Site
) -> list[LargestFraction]:
    """The largest fractions in current reservations.

    A test submission shows whether the caller may use one.
    """
    reserved = [replace(gpu, closed=None) for gpu in gpus if gpu.closed == "reserved"]
    found: list[LargestFraction] = []
    try:
        for window in reservations(slurm) if reserved else ():
            if window.start <= time.time() < window.end:
                inside = rooms([gpu for gpu in reserved if gpu.node in window.nodes], partitions, site)
                inside = [replace(room, reservation=window.name) for room in inside if room.mib]
                found += accepted(inside, partitions, site, partial(submit_check.refusal, slurm))[0]
    except CommandError:
        pass  # PrivateData may hide reservations.
    return found
