"""How many times its present shards a job could have, and still start under its QOS and associations.

The limits come from slurmctld, which knows them also while slurmdbd is down.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction

from slurm_fraction.slurm.client import SlurmClient, pairs
from slurm_fraction.slurm.gres import parse_count, parse_tres
from slurm_fraction.slurm.jobs.standing import Standing

#: As `scontrol show assoc_mgr` names them. Those of the second kind are in TRES-minutes.
_COUNTS = ("GrpTRES", "MaxTRESPJ", "MaxTRESPN", "MaxTRESPU", "MaxTRESPA")
_MINUTES = ("GrpTRESRunMins", "MaxTRESMinsPJ", "MaxTRESRunMinsPU", "MaxTRESRunMinsPA")
_LIMIT = re.compile(rf"(?<!\S)({'|'.join(_COUNTS + _MINUTES)})=(\S*)")
_DEEPEST_ACCOUNT = 32

#: By field and TRES.
_Limits = dict[tuple[str, str], int]


def _limits_in(text: str) -> _Limits:
    """A count is `N` if it has no limit, and may be followed by its use in brackets."""
    counts = (
        (field, tres, count.partition("(")[0])
        for field, items in _LIMIT.findall(text)
        for tres, count in parse_tres(items).items()
    )
    return {(field, tres): int(count) for field, tres, count in counts if count.isdecimal()}


def _show(slurm: SlurmClient, *query: str) -> str:
    return slurm.run("scontrol", "--oneliner", "show", "assoc_mgr", *query)


def _associations(slurm: SlurmClient, job: Standing) -> Iterator[_Limits]:
    """The job's own, which has inherited each Max limit, and then the Grp limits of the accounts above it."""
    account = job.account
    for depth in range(_DEEPEST_ACCOUNT):
        lines = _show(slurm, "flags=assoc", f"accounts={account}").splitlines()
        found = {
            (p.get("UserName", "?").partition("(")[0], p.get("Partition")): line
            for line in lines
            if (p := pairs(line)).get("Account") == account
        }
        if not depth:
            yield _limits_in(found.get((job.user, job.partition)) or found.get((job.user, ""), ""))
        line = found.get(("", ""), "")
        yield {key: count for key, count in _limits_in(line).items() if key[0].startswith("Grp")}
        if not (account := pairs(line).get("ParentAccount", "").partition("(")[0]):
            return


def _limits(slurm: SlurmClient, job: Standing, partition_qos: str) -> Iterator[tuple[str, str, int]]:
    """A limit of a QOS replaces that of the associations. Of two QOS, the stricter is sure to hold."""
    of_qos = [
        _limits_in(_show(slurm, "flags=qos", f"qos={name}"))
        for name in {job.qos, partition_qos} - {"", "N/A"}
    ]
    for limits in of_qos:
        yield from ((*key, count) for key, count in limits.items())
    for limits in _associations(slurm, job):
        yield from ((*key, count) for key, count in limits.items() if not any(key in qos for qos in of_qos))


def _charges(job: Standing, weights: str) -> dict[str, Fraction]:
    """What each TRES adds to the job's `billing`. Slurm's own figure stays that of the job's first run."""
    charges = {}
    for tres, weight in parse_tres(weights.lower()).items():
        number = weight.rstrip("kmgtp")
        unit = parse_count("1" + (weight[len(number) :] or "m" * (tres == "mem"))) or 1
        charges[tres] = Fraction(number) * job.tres.get(tres, 0) / unit
    return charges


def most_growth(slurm: SlurmClient, settings: Mapping[str, str], job: Standing) -> Fraction | float:
    """`settings` are slurmctld's. Infinity if no limit applies."""
    if "limits" not in settings.get("accountingstorageenforce", ""):
        return math.inf
    partition = pairs(slurm.run("scontrol", "--all", "show", "partition", job.partition))
    held = {tres: Fraction(count) for tres, count in job.tres.items() if tres.startswith("gres/shard")}
    charges = _charges(job, partition.get("TRESBillingWeights", ""))
    growing = {**held, "billing": sum((charges.get(tres, Fraction()) for tres in held), Fraction())}
    takes_largest = "MAX_TRES" in settings.get("priorityflags", "").split(",")
    held["billing"] = growing["billing"] if takes_largest else sum(charges.values(), Fraction())
    factors = []
    for field, tres, count in _limits(slurm, job, partition.get("QoS", "")):
        if growing.get(tres) and (job.minutes or field in _COUNTS):
            nodes = job.tres.get("node", 1) if field == "MaxTRESPN" else 1
            allowed = Fraction(count * nodes, job.minutes if field in _MINUTES else 1)
            factors.append(1 + (allowed - held[tres]) / growing[tres])
    return min(factors, default=math.inf)
