"""The phases of a job's life on a node, and the transitions between them."""

from __future__ import annotations

from enum import Enum


class Phase(str, Enum):
    #: The job is in the ledger, and its tasks wait while its limits are put in place.
    ADMITTED = "admitted"
    #: The job's limits hold, and its tasks may run.
    LIMITED = "limited"
    #: The job's figures are final. What remains is to report them and to clean up.
    ENDING = "ending"
    #: The job never ran, so it has no figures. What remains is to clean up.
    REFUSED = "refused"
    #: The job has left the ledger.
    RELEASED = "released"


TRANSITIONS = {
    Phase.ADMITTED: {Phase.LIMITED, Phase.ENDING, Phase.REFUSED},
    # A job whose cgroup has gone is admitted again, so that new tasks wait for the cap on its next one.
    Phase.LIMITED: {Phase.ADMITTED, Phase.ENDING},
    Phase.ENDING: {Phase.RELEASED},
    Phase.REFUSED: {Phase.RELEASED},
    Phase.RELEASED: set(),
}


class ForbiddenTransition(RuntimeError):
    """The agent has tried a transition that `TRANSITIONS` lacks, which is a bug."""
