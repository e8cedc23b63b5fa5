"""A limit of a QOS or an association that holds a fraction back, in gigabytes."""

from __future__ import annotations

import re
from functools import cached_property

from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.slurm import limits, partitions
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.queue import QueuedJob

#: By the end of Slurm's reason, the limit's field and whom it covers.
_KINDS = {
    "GrpGRES": ("GrpTRES", "all its jobs together"),
    "MaxGRESPerJob": ("MaxTRESPerJob", "a job"),
    "MaxGRESPerNode": ("MaxTRESPerNode", "a job on each node"),
    "MaxGRESPerUser": ("MaxTRESPerUser", "a user's jobs together"),
    "MaxGRESPerAccount": ("MaxTRESPerAccount", "an account's jobs together"),
}


class Quotas:
    """slurmdbd is asked once, and only if a job waits for such a limit."""

    def __init__(self, slurm: SlurmClient, shard_mib: int) -> None:
        self._slurm, self._shard_mib = slurm, shard_mib

    @cached_property
    def _known(self) -> tuple[list[limits.Limit], dict[str, str]]:
        try:
            return limits.read(self._slurm, self._slurm.settings()["clustername"]), partitions.qos(
                self._slurm
            )
        except CommandError:
            return [], {}

    def explain(self, job: QueuedJob, req_mib: int) -> str | None:
        """None if the reason is another, or the caller may not see the limit."""
        field, whom = _KINDS.get(re.sub("^(QOS|Assoc)", "", job.reason), ("", ""))
        if not field:
            return None
        known, partition_qos = self._known
        if job.reason.startswith("Assoc"):
            own = {f"name={job.account}"}, {f"name={job.user}", f"account={job.account}"}
            owners = [limit for limit in known if not limit.qos and any(o <= set(limit.owner) for o in own)]
        else:
            names = {job.qos, *map(partition_qos.get, job.partitions)} - {None}
            owners = [limit for limit in known if limit.qos in names and not limit.is_relative]
        allowed = [
            (count * self._shard_mib, f"QOS {limit.qos}" if limit.qos else f"account {job.account}")
            for limit in owners
            for tres, count in limit.counts.items()
            if limit.field == field and tres.startswith("gres/shard")
        ]
        if not allowed:
            return None
        mib, owner = min(allowed)
        remedy = "It starts when other jobs have ended."
        if req_mib > mib or field in ("MaxTRESPerJob", "MaxTRESPerNode"):
            remedy = (
                f"It can never start; ask for less with `scontrol update JobId={job.id} Gres=gpu_mem:SIZE`."
            )
        return f"It asks for {format_mib(req_mib)}, and {owner} allows {whom} {format_mib(mib)}. {remedy}"
