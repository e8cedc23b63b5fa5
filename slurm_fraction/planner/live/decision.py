"""What the planner wants done with one job, and why."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from slurm_fraction.core import hostlist
from slurm_fraction.planner.live.picture import Pending, Picture
from slurm_fraction.planner.model import Placement

#: With `start` the job fits now. With `queue` it waits in Slurm's queue for the chosen GPUs. With `hold` the
#: planner takes it back, and with `wait` it stays where it is.
Action = Literal["start", "queue", "hold", "wait"]


@dataclass(frozen=True)
class Decision:
    job: str
    action: Action
    reason: str
    nodes: tuple[str, ...] = ()
    #: GRES types, one for each GPU, the same on every node.
    gpus: tuple[str, ...] = ()
    site_factor: int | None = None
    #: The settings of each `scontrol update`, in order. Empty if Slurm has it so already.
    updates: tuple[tuple[str, ...], ...] = ()

    def __str__(self) -> str:
        place = f" on {hostlist.fold(self.nodes)} {','.join(self.gpus)}" if self.nodes else ""
        boost = "" if self.site_factor is None else f" (site factor {self.site_factor})"
        return f"job {self.job}: {self.action}{place}{boost}: {self.reason}"

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "updates"}


def send(picture: Picture, job: Pending, placement: Placement, begin: str) -> tuple[str, ...]:
    """The one update that names a fraction's GPUs and ends its hold, so that no crash can part the two."""
    gres = ",".join(f"shard:{kind}:{job.shape.size}" for kind in picture.types(placement[0]))
    nodes = picture.node_names(slot.node for slot in placement)
    settings = [f"Gres={gres}", f"StartTime={begin}"]
    kept = set(nodes)
    if job.entry.takes_node_list:
        settings.insert(1, f"ReqNodeList={hostlist.fold(nodes)}")
        if not job.owner_nodes:
            return tuple(settings)
        # The owner's node list is overwritten, so it is kept by excluding every node that it left out.
        kept.update(hostlist.expand(job.owner_nodes))
    others = (node.name for node in picture.snapshot.nodes if node.name not in kept)
    excluded = dict.fromkeys([*hostlist.expand(job.entry.excluded_nodes), *others])
    return (*settings, f"ExcNodeList={hostlist.fold(excluded)}") if excluded else tuple(settings)
