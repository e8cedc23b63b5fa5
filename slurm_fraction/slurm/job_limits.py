"""How many times its present shards a job could have under the limits of its QOS and association."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction

from slurm_fraction.slurm.client import SlurmClient, pairs
from slurm_fraction.slurm.gres import parse_count, parse_tres
from slurm_fraction.slurm.standing import Standing

_TIMEOUT = 5
_OF_ANY = ("MaxTRESPerJob", "MaxTRESPerNode", "GrpTRES")
_OF_QOS = (*_OF_ANY, "MaxTRESPerUser", "MaxTRESPerAccount")

_Row = Mapping[str, str]


def _rows(slurm: SlurmClient, fields: tuple[str, ...], *query: str) -> list[_Row]:
    output = slurm.run("sacctmgr", "-nP", "show", *query, f"format={','.join(fields)}", timeout=_TIMEOUT)
    return [dict(zip(fields, line.split("|"))) for line in output.splitlines()]


def _owners(slurm: SlurmClient, cluster: str, job: Standing) -> Iterator[_Row]:
    """In Slurm's order, in which the first that sets a limit decides it."""
    names = [pairs(slurm.run("scontrol", "show", "partition", job.partition)).get("QoS", ""), job.qos]
    qos = {row["Name"]: row for row in _rows(slurm, ("Name", "Flags", *_OF_QOS), "qos")}
    if "OverPartQOS" in qos.get(job.qos, {}).get("Flags", ""):
        names.reverse()
    # The counts of a relative QOS are percentages of the cluster.
    yield from (qos[name] for name in names if name in qos and "Relative" not in qos[name]["Flags"])
    where = (f"cluster={cluster}", f"account={job.account}")
    rows = _rows(slurm, ("User", "Partition", *_OF_ANY), "assoc", *where)
    own = {row["Partition"]: row for row in rows if row["User"] == job.user}
    yield own.get(job.partition) or own.get("", {})
    yield from ({"GrpTRES": row["GrpTRES"]} for row in rows if not row["User"])


def most_growth(slurm: SlurmClient, settings: Mapping[str, str], job: Standing) -> Fraction | float:
    """`settings` are slurmctld's. Infinity if no limit on shards applies."""
    if "limits" not in settings.get("accountingstorageenforce", ""):
        return math.inf
    factors: dict[tuple[str, str], Fraction] = {}
    for owner in _owners(slurm, settings["clustername"], job):
        for field in _OF_QOS:
            for tres, text in parse_tres(owner.get(field, "")).items():
                limit, held = parse_count(text), job.tres.get(tres)
                if tres.startswith("gres/shard") and held and limit is not None:
                    nodes = job.tres.get("node", 1) if field == "MaxTRESPerNode" else 1
                    factors.setdefault((field, tres), Fraction(limit * nodes, held))
    return min(factors.values(), default=math.inf)
