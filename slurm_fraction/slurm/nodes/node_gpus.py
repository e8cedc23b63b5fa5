"""A node's GPUs with shards, from the lists of GRES that Slurm prints for the node."""

from __future__ import annotations

from dataclasses import dataclass

from slurm_fraction.slurm import gres


@dataclass(frozen=True)
class NodeGpu:
    index: int
    gres_type: str | None
    shards: int
    #: None where Slurm does not count the shards in use on each GPU, as up to 23.02.
    shards_taken: int | None
    #: Whether a job has the whole GPU.
    whole: bool
    #: Why the GPU takes no fractions, or None if it does.
    unfit: str | None = None


def parse_node_gpus(configured: str, used: str = "") -> tuple[NodeGpu, ...]:
    """Read a node's `Gres=` and `GresUsed=`.

    Shards in use are `shard:h100:60(20/80,40/80)`, with `-/80` in 26.05 for a GPU that a job has whole. Up to
    23.02 they are `shard:h100:2(IDX:0-1)`, which tells nothing: a GPU leaves that list when any one of its
    jobs ends.
    """
    types = [item.type for item in gres.named(configured, "gpu") for _ in range(item.count)]
    if not types:
        return ()
    whole = {index for item in gres.named(used, "gpu") for index in item.indices}

    def of_type(kind: str | None) -> list[int]:
        return [i for i, own in enumerate(types) if own == kind] or list(range(len(types)))

    offered: dict[int, int] = {}
    for item in gres.named(configured, "shard"):
        offered.update(dict.fromkeys(of_type(item.type), item.count // len(of_type(item.type))))
    taken: dict[int, int | None] = {}
    unfit: dict[int, str] = {}
    for item in gres.named(used, "shard"):
        kind, detail = item.type, item.detail
        if "/" in detail and not detail.startswith("IDX:"):
            for index, pair in zip(of_type(kind), detail.split(",")):
                held, _, shards = pair.partition("/")
                # From 26.11, a drained GPU is `d3/80`, or `d/80` once its jobs have ended.
                if held.startswith("d"):
                    held, unfit[index] = held[1:], "it is drained"
                taken[index], offered[index] = int(held) if held.isdigit() else 0, int(shards)
        elif item.count or detail:
            taken.update(dict.fromkeys(of_type(kind)))
    return tuple(
        NodeGpu(index, types[index], shards, taken.get(index, 0), index in whole, unfit.get(index))
        for index, shards in sorted(offered.items())
        if shards
    )
