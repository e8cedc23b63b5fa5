"""Telling job_submit what runs have used, so that it can size the next ones for `gpu_mem:auto`."""

from __future__ import annotations

import logging
import queue
import threading
import time

from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.headroom import did_its_work, failed_near_limit
from slurm_fraction.node.accounting.part import End, Part
from slurm_fraction.slurm.accounting import JobRow
from slurm_fraction.slurm.jobs import Controller

log = logging.getLogger(__name__)

#: Runs that end within so many seconds share a trial submission. slurmctld rewrites a file for each.
_INTERVAL, _MOST_RUNS = 2.0, 32
#: What etc/lua/history.lua reads of a name.
_NAME_BYTES = 200


def outcome(part: Part, row: JobRow) -> tuple[str, int]:
    """How the run ended and its MiB, as etc/lua/sizing.lua takes them."""
    mib = part.peak_mib or part.seen_mib or 0
    refused = part.oom or failed_near_limit(row.state, mib, part.limit_mib)
    if part.end is End.OVER_LIMIT or (refused and not part.starved):
        return "oom", max(mib, part.limit_mib)
    if row.state == "FAILED":
        return "failed", mib
    is_whole = part.peak_mib is not None and part.end is End.OK and not part.starved
    worked = did_its_work(row.state, (row.end or 0) - part.run.start_time)
    return "done" if is_whole and worked else "partial", mib


def word_for(part: Part, row: JobRow) -> str:
    """The tasks of an array go by one id. The name is in hexadecimal, so that it stays text."""
    (ending, mib), (array, is_task, _) = outcome(part, row), part.run.address.partition("_")
    name = part.job_name.encode(errors="replace")[:_NAME_BYTES].hex()
    return f"sf1_ended_{part.uid}_{array if is_task else part.run.job_id}_{ending}_{mib}_{name}"


class History(threading.Thread):
    """A run that is lost leaves a size that rests on fewer runs, and nothing worse, so none is retried."""

    def __init__(self, slurm: Controller) -> None:
        super().__init__(name="history", daemon=True)
        self._slurm = slurm
        self._words: queue.SimpleQueue[str] = queue.SimpleQueue()

    def add(self, part: Part, row: JobRow) -> None:
        if part.uid is not None:
            self._words.put(word_for(part, row))

    def run(self) -> None:
        while True:
            words = dict.fromkeys([self._words.get()])
            while len(words) < _MOST_RUNS and not self._words.empty():
                words[self._words.get()] = None
            try:
                self._slurm.tell_job_submit(" ".join(words), "the runs are noted")
            except FractionError as error:
                log.info("gpu_mem:auto will not learn from %d runs: %s", len(words), describe(error)[-200:])
            time.sleep(_INTERVAL if self._words.qsize() < _MOST_RUNS else 0)
