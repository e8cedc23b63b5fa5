"""Telling job_submit what a run has used, so that it can size the next one for `gpu_mem:auto`."""

from __future__ import annotations

import functools
import logging

from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.node.accounting.part import End, Part
from slurm_fraction.node.context import Node

log = logging.getLogger(__name__)

_ARRAYS_KEPT = 1000


def evidence(part: Part) -> tuple[str, int]:
    """`oom`, `peak` or `least`, and the MiB that the run used."""
    mib = part.peak_mib or part.seen_mib or 0
    if part.end is End.OVER_LIMIT or (part.oom and not part.starved):
        return "oom", mib
    return "peak" if part.peak_mib is not None and part.end is End.OK and not part.starved else "least", mib


class History:
    """A word that is lost costs nothing but a size that rests on fewer runs, so none is retried."""

    def __init__(self, node: Node) -> None:
        self._node = node
        #: The most that was told of each array and kind of evidence. Only its largest task counts.
        self._told: dict[tuple[str, str], int] = {}

    def tell(self, part: Part) -> None:
        kind, mib = evidence(part)
        array, is_task, _ = part.run.address.partition("_")
        if is_task:
            if self._told.get((array, kind), -1) >= mib:
                return
            self._told = {**dict(list(self._told.items())[-_ARRAYS_KEPT:]), (array, kind): mib}
        word = f"sf1_ended_{part.run.job_id}_{kind}_{mib}_{part.limit_mib}"
        send = functools.partial(self._send, part.run.address, word)
        self._node.background.start(f"job {part.run.job_id}: add it to its owner's history", send)

    def _send(self, address: str, word: str) -> None:
        try:
            self._node.slurm.tell_job_submit(word, "the run is noted")
        except FractionError as error:
            log.info("job %s: gpu_mem:auto will not learn from it: %s", address, describe(error))
