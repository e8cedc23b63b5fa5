"""A job's view of itself: its limit, and its use as the node's agent measures it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from slurm_fraction.core import agent_client
from slurm_fraction.core.stored import rebuild
from slurm_fraction.core.view import FractionView

SOCKET_VARIABLE = "SLURM_FRACTION_SOCKET"

_TIMEOUT = 5


@dataclass(frozen=True)
class OwnJob:
    job_id: int
    node: str
    #: The job's fraction of each of its GPUs on this node.
    fractions: list[FractionView]
    #: Why the live figures are missing, if they are.
    problem: str | None


def look(environ: Mapping[str, str]) -> OwnJob:
    """Ask the agent. Without it, fall back on what the job was told when it started."""

    def number(name: str) -> int:
        return int(environ[name]) if environ.get(name, "").isdecimal() else 0

    job_id, node = number("SLURM_JOB_ID"), environ.get("SLURMD_NODENAME", "")
    uuids = environ.get("SLURM_FRACTION_GPU_UUIDS", "").split(",")
    sizes = (number("SLURM_FRACTION_REQUEST_MIB"), number("SLURM_FRACTION_LIMIT_MIB"))
    # In a step with a size of its own, those two variables hold the step's size, and this one holds the
    # job's.
    request, _, limit = environ.get("SLURM_FRACTION_JOB_SIZE", "").partition(":")
    if request.isdecimal() and limit.isdecimal():
        sizes = (int(request), int(limit))
    components = {number(name) for name in environ if name.startswith("SLURM_JOB_ID_HET_GROUP_")}

    def is_own(fraction: FractionView) -> bool:
        if job_id not in components:
            return fraction.job_id == job_id
        # Every component of a heterogeneous job is given the first one's id.
        return fraction.job_id in components and fraction.gpu_uuid in uuids and fraction.req_mib == sizes[0]

    try:
        view = agent_client.ask(environ[SOCKET_VARIABLE], "view", _TIMEOUT)["view"]
        fractions = [rebuild(FractionView, fraction) for fraction in view["fractions"]]
        own = [fraction for fraction in fractions if is_own(fraction)]
        if own:
            return OwnJob(own[0].job_id, view["node"], own, None)
        problem = f"The node's agent knows no fraction of job {job_id}, so its use is unknown."
    except (OSError, KeyError, ValueError):
        problem = (
            "The node's agent does not answer, so the job's use is unknown. Tell your admin if it lasts."
        )
    mode, level = environ.get("SLURM_FRACTION_MODE", ""), environ.get("SLURM_FRACTION_LEVEL", "")
    told = [
        FractionView(job_id, number("SLURM_JOB_UID"), uuid, mode, level, *sizes, None, None, None, 0)
        for uuid in uuids
    ]
    return OwnJob(job_id, node, told, problem)
