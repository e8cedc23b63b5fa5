"""Building one of the agent's parts by itself."""

import contextlib
import dataclasses
from unittest.mock import MagicMock

from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.state.ledger import Ledger


def part(kind, **given):
    """The part, with the real clock and with a mock for all else that it uses and is not given."""
    missing = {field.name for field in dataclasses.fields(kind)} - given.keys()
    return kind(**given, **{name: Clock() if name == "clock" else MagicMock() for name in missing})


@contextlib.contextmanager
def open_ledger(directory):
    ledger = Ledger(directory, Background(Clock()))
    with contextlib.closing(ledger._db):
        yield ledger
        ledger.flush()
