"""A limit of a QOS or an association that holds a fraction back, in gigabytes."""

from __future__ import annotations

import re
from functools import cached_property

from slurm_fraction.core.commands import CommandError
from slurm_fraction.core.request import SubmittedFraction
from slurm_fraction.core.sizes import format_mib
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.db import limits
from slurm_fraction.slurm.jobs.queue import QueuedJob
from slurm_fraction.slurm.nodes import partitions
from slurm_fraction.usage.status.reasons import Explanation, address

#: For each ending of Slurm's reason, the limit's field and the words for whom the limit covers.
_KINDS = {
    "GrpGRES": ("GrpTRES", "all its jobs together"),
    "MaxGRESPerJob": ("MaxTRESPerJob", "a job"),
    "MaxGRESPerNode": ("MaxTRESPerNode", "a job on each node"),
    "MaxGRESPerUser": ("MaxTRESPerUser", "a user's jobs together"),
    "MaxGRESPerAccount": ("MaxTRESPerAccount", "an account's jobs together"),
}


class Quotas:
    """Explains waits for a limit on shards. slurmdbd is asked once, and only if a job waits for one."""

    def __init__(self, slurm: SlurmClient, shard_mib: int, memory_name: str) -> None:
        self._slurm, self._shard_mib, self._memory_name = slurm, shard_mib, memory_name

    @cached_property
    def _known(self) -> tuple[list[limits.TresLimit], dict[str, str]]:
        try:
            cluster = self._slurm.settings()["clustername"]
            return limits.read(self._slurm, cluster), partitions.qos(self._slurm)
        except CommandError:
            return [], {}

    def explain(self, job: QueuedJob, asked: SubmittedFraction) -> Explanation | None:
        """Returns None if the job waits for something else, or if the caller may not see the limit."""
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
        each = f" on each of {asked.gpus} GPUs" if asked.gpus > 1 else ""
        why = f"It asks for {format_mib(asked.req_mib)}{each}, and {owner} allows {whom} {format_mib(mib)}."
        if asked.req_mib * asked.gpus > mib or field in ("MaxTRESPerJob", "MaxTRESPerNode"):
            resize = f"scontrol update JobId={address(job)} Gres={self._memory_name}:SIZE"
            return Explanation("limit", why, f"Ask for less with `{resize}`.", needs_action=True)
        return Explanation("limit", why, "It starts when other jobs under that limit have ended.")
