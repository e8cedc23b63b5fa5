"""What one look at a GPU has shown of the fractions on it."""

from __future__ import annotations

from dataclasses import dataclass, field

from slurm_fraction.core.processes import Process
from slurm_fraction.node.state.entry import LedgerEntry


@dataclass
class Holding:
    """What one job has on the GPU."""

    job: LedgerEntry
    processes: list[Process] = field(default_factory=list)
    mib: int = 0
    #: The job holds more than in the sample before.
    grew: bool = False


@dataclass
class Sample:
    #: The fractions, by job id. A fraction that is on this GPU without a share of it is among them.
    holdings: dict[int, Holding] = field(default_factory=dict)
    used_mib: int = 0
    #: The job and the pid of each fraction's process that has come, or gone, since the last sample.
    arrived: list[tuple[LedgerEntry, int]] = field(default_factory=list)
    left: list[tuple[LedgerEntry, int]] = field(default_factory=list)
    #: The pids that have come and are in no job that the agent knows.
    unknown_pids: list[int] = field(default_factory=list)
