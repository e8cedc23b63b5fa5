"""Asking slurmctld whether it would accept a job, through a test submission (`sbatch --test-only`)."""

from __future__ import annotations

import pwd
import re
from collections.abc import Sequence
from dataclasses import dataclass

from slurm_fraction.core import commands
from slurm_fraction.core.commands import CommandError
from slurm_fraction.slurm.client import SlurmClient

_PREFIXES = re.compile(r"^(?:(?:sbatch|error|allocation failure|slurm-fraction): )+")


@dataclass(frozen=True)
class Refusal:
    cause: str
    #: Whether a limit of a QOS or an association is the cause, so that a smaller job may pass.
    is_limit: bool


def refusal(slurm: SlurmClient, options: Sequence[str]) -> Refusal | None:
    """Why sbatch would refuse the caller a job with these options. Raises `CommandError` if it cannot run."""
    argv = [slurm.program("sbatch"), "--test-only", *options, "--wrap=true"]
    done = commands.run(argv, timeout=20, env=slurm.environment(), check=False)
    if not done.returncode:
        return None
    lines = [_PREFIXES.sub("", line).strip() for line in done.stderr.splitlines()]
    # The first line is the most exact: a plugin's message, or the name of the limit.
    return Refusal(next(filter(None, lines), "it gives no cause"), "accounting/QOS policy" in done.stderr)


def other_accounts(slurm: SlurmClient, uid: int) -> dict[str, str | None]:
    """The partitions that bar a user's default account, each with an account of theirs that it takes, if any.

    Without `EnforcePartLimits`, sbatch accepts a job that its partition bars, and the job waits for ever.
    """
    try:
        listing = slurm.run("scontrol", "--oneliner", "show", "partition")
        rules = re.findall(r"(?m)^PartitionName=(\S+) .* (Allow|Deny)Accounts=(?!ALL )(\S+)", listing)
        own = _accounts(slurm, uid) if rules else {}
    except (CommandError, KeyError):
        return {}  # PrivateData, no slurmdbd, or a user without a name.
    found = {}
    for partition, kind, listed in rules if own else ():
        taken = [name for name, line in own.items() if line.isdisjoint(listed.split(",")) == (kind == "Deny")]
        if next(iter(own)) not in taken:
            found[partition] = next(iter(taken), None)
    return found


def _accounts(slurm: SlurmClient, uid: int) -> dict[str, set[str]]:
    """The user's accounts, the default first. Each maps to itself and, from Slurm 23.11, its parents."""
    listing = slurm.run(
        "scontrol", "--oneliner", "show", "assoc_mgr", "flags=assoc", f"users={pwd.getpwuid(uid).pw_name}"
    )
    rows = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in listing.splitlines()]
    own = sorted(
        (row for row in rows if row.get("UserName", "").endswith(f"({uid})")),
        key=lambda row: row.get("DefAssoc") != "Yes",
    )
    return {row["Account"]: {row["Account"], *row.get("Lineage", "").split("/")} for row in own}
