"""Telling job_submit what a run has used, so that it can size the next one for `gpu_mem:auto`."""

from __future__ import annotations

import logging
import queue
import threading

from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.node.accounting.part import End, Part
from slurm_fraction.slurm.accounting import JobRow
from slurm_fraction.slurm.jobs import Controller

log = logging.getLogger(__name__)

_ARRAYS_KEPT = 1000
#: Notebooks and servers end by being cancelled. A job that is cancelled sooner was probably a mistake.
_SERVED_SECONDS = 600


def outcome(part: Part, row: JobRow) -> tuple[str, int]:
    """How the run ended and its MiB, as etc/lua/sizing.lua takes them."""
    mib, failed = part.peak_mib or part.seen_mib or 0, row.state == "FAILED"
    refused = part.oom or (failed and mib >= 0.9 * part.limit_mib)
    if part.end is End.OVER_LIMIT or (refused and not part.starved):
        return "oom", max(mib, part.limit_mib)
    if failed:
        return "failed", mib
    served = row.state.startswith("CANCELLED") and (row.end or 0) - part.run.start_time >= _SERVED_SECONDS
    is_whole = part.peak_mib is not None and part.end is End.OK and not part.starved
    return "done" if is_whole and (served or row.state in ("COMPLETED", "TIMEOUT")) else "partial", mib


class History(threading.Thread):
    """A run that is lost leaves a size that rests on fewer runs, and nothing worse, so none is retried."""

    def __init__(self, slurm: Controller) -> None:
        super().__init__(name="history", daemon=True)
        self._slurm = slurm
        self._ended: queue.SimpleQueue[tuple[Part, JobRow]] = queue.SimpleQueue()
        #: The most that was told of each job or array, by outcome. Only an array's largest task counts.
        self._told: dict[tuple[str, str], int] = {}

    def add(self, part: Part, row: JobRow) -> None:
        self._ended.put((part, row))

    def run(self) -> None:
        while True:
            part, row = self._ended.get()
            try:
                self._tell(part, row)
            except (FractionError, ValueError) as error:
                log.info("job %s: gpu_mem:auto will not learn from it: %s", row.address, describe(error))

    def _tell(self, part: Part, row: JobRow) -> None:
        (ending, mib), (array, is_task, _) = outcome(part, row), part.run.address.partition("_")
        job_id = array if is_task else str(part.run.job_id)
        if part.uid is not None and self._told.get((job_id, ending), -1) < mib:
            word = f"sf1_ended_{part.uid}_{job_id}_{ending}_{mib}"
            self._slurm.tell_job_submit(part.job_name, word, "the run is noted")
            self._told[job_id, ending] = mib
            if len(self._told) > _ARRAYS_KEPT:
                del self._told[next(iter(self._told))]
