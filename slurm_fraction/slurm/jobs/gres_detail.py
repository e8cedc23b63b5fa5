"""Which GPUs a job holds on each of its nodes, as Slurm prints it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.hostlist import expand
from slurm_fraction.slurm import gres
from slurm_fraction.slurm.client import SlurmClient


class Allocation(NamedTuple):
    #: The job's shards by node name and GPU index.
    shards: Mapping[str, Mapping[int, int]]
    #: The indices of the job's whole GPUs, by node name.
    whole_gpus: Mapping[str, tuple[int, ...]]


def parse_gres_detail(detail: str) -> tuple[dict[int, int], tuple[int, ...]]:
    """Read one node's allocation as shards by GPU index, and the indices of whole GPUs.

    Slurm writes `shard:h100:20(IDX:0)` up to 23.02, and `shard:h100:20(20/80,0/80)` later.
    """
    shards: dict[int, int] = {}
    whole: list[int] = []
    for item in gres.named(detail, "gpu"):
        whole += item.indices
    for item in gres.named(detail, "shard"):
        if not item.count:
            continue
        placed, where = {}, item.detail
        if indices := item.indices:
            # Only a job that has every shard of the node (--exclusive) has several indices here.
            placed = {index: item.count // len(indices) for index in indices}
        elif re.fullmatch(r"\d+/\d+(,\d+/\d+)*", where):
            placed = {index: int(pair.partition("/")[0]) for index, pair in enumerate(where.split(","))}
        if not any(placed.values()):
            # A restarted slurmctld can allocate shards in this way before the node has registered.
            raise FractionError(f"Slurm does not say which GPU the shards in {detail!r} are on")
        for index, held in placed.items():
            if held:
                shards[index] = shards.get(index, 0) + held
    return shards, tuple(whole)


def allocation(details: Iterable[tuple[str, str]]) -> Allocation:
    """Read a job's allocation from pairs of a node's name and its line of GRES."""
    parsed = {node: parse_gres_detail(detail) for node, detail in details}
    return Allocation(
        {node: shards for node, (shards, _) in parsed.items() if shards},
        {node: whole for node, (_, whole) in parsed.items() if whole},
    )


def listed(
    client: SlurmClient, *address: str, timeout: float = 20
) -> Iterator[tuple[set[int], list[tuple[str, str]]]]:
    """For each job in `scontrol -d show job`, the ids that it may have and the input for `allocation`.

    scontrol prints a job's name, comment and paths unescaped, so they can imitate any line. We therefore have
    it put a random mark before every time, and split the output at the marked SubmitTime. No free text stands
    between that and the job's lines of GRES. The job's id comes before its name, so the id is certain only if
    no text nearby imitates another.
    """
    mark = os.urandom(8).hex()
    text = client.run("scontrol", "--local", "-a", "-d", "show", "job", *address, timeout=timeout, mark=mark)
    before, *jobs = text.split(f"   SubmitTime={mark}")
    for job in jobs:
        found = re.search(r"\n   Socks/Node=.*(?:\n   JOB_GRES=.*((?:\n     Nodes=.*)*))?", job)
        lines = re.findall(r"(?m)^ +Nodes=(\S+) .* GRES=(.*)", (found and found[1]) or "")
        ids = set(map(int, re.findall(r"(?m)^JobId=([0-9]{1,10}) ", before)))
        yield ids, [(node, detail) for nodes, detail in lines for node in expand(nodes)]
        before = job
