"""The partitions that a site keeps for fractions, each a copy of the one whose fractions it takes.

Any difference between the two could let a job escape a limit, or leave a fraction waiting that the original
partition would have run.
"""

from __future__ import annotations

from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError
from slurm_fraction.slurm.conf.files import ConfEntry, SlurmConf
from slurm_fraction.slurm.conf.syntax import Pair, is_yes, quote

#: The keys in which a copy may differ.
_OWN_KEYS = ("partitionname", "default", "lln", "hidden")


def _settings(partition: ConfEntry) -> dict[str, Pair]:
    """The settings that a copy of this partition must have too, by key in lower case."""
    pairs = (pair for line in (*partition.defaults, partition.statement) for pair in line.pairs)
    return {pair.key.lower(): pair for pair in pairs if pair.key.lower() not in _OWN_KEYS}


def copy_of(partition: ConfEntry, name: str) -> str:
    """The line of slurm.conf for a partition like this one."""
    settings = (f"{pair.key}={quote(pair.value)}" for pair in _settings(partition).values())
    return " ".join([f"PartitionName={name}", *settings])


def require_copies(conf: SlurmConf, config: Config) -> None:
    """Raise `FractionError` unless each partition in `fraction_partitions` has a true copy."""
    for source, target in config.fraction_partitions.items():
        original, copy = conf.partitions.get(source), conf.partitions.get(target)
        named = "fraction_partitions in fraction.yaml names the partition {}, which slurm.conf lacks"
        if not original:
            raise FractionError(f"{named.format(source)}; it has {', '.join(conf.partitions) or 'none'}")
        line = copy_of(original, target)
        if not copy:
            raise FractionError(f"{named.format(target)}; add the line `{line}`")
        if target in config.fraction_partitions or is_yes(copy.get("Default")):
            raise copy.statement.fault(
                f"{target} takes other jobs, as the default partition or one whose fractions go elsewhere, "
                "so fraction_partitions in fraction.yaml cannot keep it for fractions"
            )
        keys = {name: pair.key for each in (original, copy) for name, pair in _settings(each).items()}
        if differing := [key for key in keys.values() if not _is_same(conf, original, copy, key)]:
            raise copy.statement.fault(
                f"{target} takes the fractions of {source}, but differs from it in {', '.join(differing)}; "
                f"make it `{line}`, under the same PartitionName=DEFAULT lines"
            )


def _is_same(conf: SlurmConf, one: ConfEntry, other: ConfEntry, key: str) -> bool:
    if key.lower() == "nodes":
        return conf.members(one) == conf.members(other)
    return (one.get(key) or "").lower() == (other.get(key) or "").lower()
