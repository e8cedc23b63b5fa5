"""By what factor a job's shards can grow before a limit of its QOS or associations keeps it from starting.

The limits come from slurmctld, which knows them even while slurmdbd is down.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction

from slurm_fraction.slurm.client import SlurmClient, pairs
from slurm_fraction.slurm.gres import parse_count, parse_tres
from slurm_fraction.slurm.jobs.standing import Standing

#: The limits as `scontrol show assoc_mgr` names them, first on counts of TRES and then on TRES-minutes.
_COUNT_LIMITS = ("GrpTRES", "MaxTRESPJ", "MaxTRESPN", "MaxTRESPU", "MaxTRESPA")
_MINUTE_LIMITS = ("GrpTRESRunMins", "MaxTRESMinsPJ", "MaxTRESRunMinsPU", "MaxTRESRunMinsPA")
_LIMIT = re.compile(rf"(?<!\S)({'|'.join(_COUNT_LIMITS + _MINUTE_LIMITS)})=(\S*)")
_DEEPEST_ACCOUNT = 32

#: The limits that are set, by the limit's name and the TRES.
_Limits = dict[tuple[str, str], int]


def _limits_in(text: str) -> _Limits:
    """Read the limits in a line. Slurm prints `N` for no limit, and may add the use in brackets."""
    counts = (
        (field, tres, count.partition("(")[0])
        for field, items in _LIMIT.findall(text)
        for tres, count in parse_tres(items).items()
    )
    return {(field, tres): int(count) for field, tres, count in counts if count.isdecimal()}


def _show(slurm: SlurmClient, *query: str) -> str:
    return slurm.run("scontrol", "--oneliner", "show", "assoc_mgr", *query)


def _associations(slurm: SlurmClient, job: Standing) -> Iterator[_Limits]:
    """The limits of the job's own association, and then the Grp limits of each account above it.

    The job's own association has already inherited every Max limit.
    """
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
    """Every limit that may apply to the job, as its name, TRES and count.

    A limit of a QOS replaces the same limit of the associations. Where the job and its partition each have a
    QOS, both count, since the stricter limit is safe whichever Slurm applies.
    """
    of_qos = [
        _limits_in(_show(slurm, "flags=qos", f"qos={name}"))
        for name in {job.qos, partition_qos} - {"", "N/A"}
    ]
    for limits in of_qos:
        yield from ((*key, count) for key, count in limits.items())
    for limits in _associations(slurm, job):
        yield from ((*key, count) for key, count in limits.items() if not any(key in qos for qos in of_qos))


def _charges(job: Standing, weights: str) -> dict[str, Fraction]:
    """What each TRES adds to the job's `billing`.

    Slurm's own figure cannot serve, since it stays that of the job's first run.
    """
    charges = {}
    for tres, weight in parse_tres(weights.lower()).items():
        number = weight.rstrip("kmgtp")
        # A weight of memory without a suffix is per MiB.
        suffix = weight[len(number) :] or ("m" if tres == "mem" else "")
        unit = parse_count(f"1{suffix}") or 1
        charges[tres] = Fraction(number) * job.tres.get(tres, 0) / unit
    return charges


def most_growth(slurm: SlurmClient, settings: Mapping[str, str], job: Standing) -> Fraction | float:
    """The largest factor that all limits allow, or infinity if none applies. `settings` are slurmctld's."""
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
        if growing.get(tres) and (job.minutes or field in _COUNT_LIMITS):
            nodes = job.tres.get("node", 1) if field == "MaxTRESPN" else 1
            allowed = Fraction(count * nodes, job.minutes if field in _MINUTE_LIMITS else 1)
            factors.append(1 + (allowed - held[tres]) / growing[tres])
    return min(factors, default=math.inf)
