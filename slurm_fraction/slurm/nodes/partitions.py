"""The cluster's partitions and reservations."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from slurm_fraction.core import hostlist
from slurm_fraction.slurm.client import SlurmClient, pairs
from slurm_fraction.slurm.nodes import pyslurm_adapter


@dataclass(frozen=True)
class Partition:
    default: bool
    up: bool


def usable(slurm: SlurmClient, *options: str) -> Mapping[str, Partition] | None:
    """The partitions that the caller may use. None if `PrivateData` hides them."""
    text = slurm.run_unless_private(
        "sinfo", "--local", "--noheader", "--summarize", *options, "--format=%P %a"
    )
    if text is None:
        return None
    rows = (line.split() for line in text.splitlines())
    return {name.rstrip("*"): Partition(name.endswith("*"), state == "up") for name, state in rows}


def qos(slurm: SlurmClient) -> dict[str, str]:
    """The QOS of each partition, by the partition's name."""
    found = map(pairs, slurm.run("scontrol", "--oneliner", "show", "partition").splitlines())
    return {values["PartitionName"]: values["QoS"] for values in found if "QoS" in values}


def closed(slurm: SlurmClient) -> frozenset[str]:
    """The partitions that start no jobs, including hidden ones."""
    found = pyslurm_adapter.closed_partitions(slurm)
    if found is None:
        return frozenset(name for name, state in (usable(slurm, "--all") or {}).items() if not state.up)
    return found


@dataclass(frozen=True)
class Reservation:
    """A reservation of whole nodes, or of some of their cores."""

    name: str
    start: float
    end: float
    nodes: frozenset[str]
    partial: bool = False
    #: Whether the reservation has GPUs but only some of their nodes' cores. Slurm would still put other jobs'
    #: shards on those GPUs.
    some_gpus: bool = False


def reservations(slurm: SlurmClient) -> tuple[Reservation, ...]:
    found = []
    for line in slurm.run("scontrol", "--oneliner", "show", "reservation", timeout=60).splitlines():
        values = pairs(line)
        if "ReservationName" in values:
            nodes = frozenset(hostlist.expand(values.get("Nodes", "").replace("(null)", "")))
            start = int(values["StartTime"])
            end = int(values["EndTime"]) if values["EndTime"].isdigit() else math.inf
            partial = "CoreIDs" in values
            some_gpus = partial and "gres/gpu" in values.get("TRES", "")
            found.append(Reservation(values["ReservationName"], start, end, nodes, partial, some_gpus))
    return tuple(found)
