"""What the watchdog reports to the agent. It never calls the agent, and so never waits for it."""

from __future__ import annotations

from typing import NamedTuple, Union

from slurm_fraction.node.measure.sample import Sample
from slurm_fraction.node.state.entry import LedgerEntry


class ProcessesChanged(NamedTuple):
    """Processes have come to a GPU or left it."""

    sample: Sample


class StoppedAgain(NamedTuple):
    """A job's GPU processes have had to be stopped a second time, so the job must end."""

    job: LedgerEntry


Event = Union[ProcessesChanged, StoppedAgain]
