"""The TRES limits of a cluster's QOS and associations, through sacctmgr."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.gres import parse_count, parse_tres

_TIMEOUT = 60
_ASSOCIATION_FIELDS = (
    "GrpTRES",
    "GrpTRESMins",
    "GrpTRESRunMins",
    "MaxTRESPerJob",
    "MaxTRESPerNode",
    "MaxTRESMinsPerJob",
)
_QOS_FIELDS = (
    *_ASSOCIATION_FIELDS,
    *("MaxTRESPerUser", "MaxTRESPerAccount", "MaxTRESRunMinsPerUser", "MaxTRESRunMinsPerAccount"),
    "MinTRESPerJob",
)


@dataclass(frozen=True)
class TresLimit:
    """One field, such as `GrpTRES`, of one QOS or association."""

    #: The words that name the QOS or association after `sacctmgr modify`.
    owner: tuple[str, ...]
    field: str
    #: The limit for each TRES, by the TRES's name in lower case.
    counts: Mapping[str, int]
    qos: str | None = None
    partition: str | None = None
    #: Whether the counts are percentages, as in a QOS with the flag Relative.
    is_relative: bool = False


@dataclass(frozen=True)
class Setting:
    """New counts for some of a limit's TRES. The limit's other TRES keep theirs."""

    limit: TresLimit
    counts: Mapping[str, int]

    @property
    def arguments(self) -> list[str]:
        counts = ",".join(f"{tres}={count}" for tres, count in self.counts.items())
        return ["-i", "modify", *self.limit.owner, "set", f"{self.limit.field}={counts}"]

    @property
    def command(self) -> str:
        return shlex.join(["sacctmgr", *self.arguments])

    def reverse(self) -> Setting:
        """The setting that undoes this one. To sacctmgr, -1 means no limit."""
        return Setting(self.limit, {tres: self.limit.counts.get(tres, -1) for tres in self.counts})

    def run(self, slurm: SlurmClient) -> None:
        slurm.run("sacctmgr", *self.arguments, timeout=_TIMEOUT)


def _rows(slurm: SlurmClient, *query: str, fields: tuple[str, ...]) -> Iterator[dict[str, str]]:
    output = slurm.run("sacctmgr", "-nP", "show", *query, f"format={','.join(fields)}", timeout=_TIMEOUT)
    return (dict(zip(fields, line.split("|"))) for line in output.splitlines())


def _counts(text: str) -> dict[str, int]:
    return {
        tres: n for tres, value in parse_tres(text.lower()).items() if (n := parse_count(value)) is not None
    }


def read(slurm: SlurmClient, cluster: str) -> list[TresLimit]:
    """The limits that are set, without those that an association only inherits."""
    found: list[TresLimit] = []
    for row in _rows(slurm, "qos", fields=("Name", "Flags", *_QOS_FIELDS)):
        name, relative = row["Name"], "relative" in row["Flags"].lower()
        owner: tuple[str, ...] = ("qos", "where", f"name={name}")
        found += (
            TresLimit(owner, f, _counts(row[f]), qos=name, is_relative=relative)
            for f in _QOS_FIELDS
            if row[f]
        )
    where = f"cluster={cluster.lower()}"
    for row in _rows(
        slurm, "assoc", where, "WOPLimits", fields=("Account", "User", "Partition", *_ASSOCIATION_FIELDS)
    ):
        owner = ("account", "where", f"name={row['Account']}", where)
        if row["User"]:
            # Without the empty name, the user's associations in every partition would change.
            partition = "partition=" + (row["Partition"] or '""')
            owner = ("user", "where", f"name={row['User']}", f"account={row['Account']}", where, partition)
        found += (
            TresLimit(owner, f, _counts(row[f]), partition=row["Partition"] or None)
            for f in _ASSOCIATION_FIELDS
            if row[f]
        )
    return found


def partition_associations(slurm: SlurmClient, cluster: str) -> set[tuple[str, str, str]]:
    """The user, account and partition of each association that names a partition."""
    rows = _rows(slurm, "assoc", f"cluster={cluster.lower()}", fields=("User", "Account", "Partition"))
    return {(row["User"], row["Account"], row["Partition"].lower()) for row in rows if row["Partition"]}


def known_tres(slurm: SlurmClient) -> set[str]:
    """The TRES that can have a limit. slurmdbd learns of one only when a slurmctld that tracks it starts."""
    rows = _rows(slurm, "tres", fields=("Type", "Name"))
    return {f"{row['Type']}/{row['Name']}".lower().rstrip("/") for row in rows}
