"""Telling job_submit what runs have used, so that it can size the next ones for `gpu_mem:auto`."""

from __future__ import annotations

import logging
import queue
import threading
import time

from slurm_fraction.core import outcome
from slurm_fraction.core.errors import FractionError, describe
from slurm_fraction.core.record import Record
from slurm_fraction.core.request import Level
from slurm_fraction.node.state.part import Part
from slurm_fraction.slurm.db.accounting import JobRow
from slurm_fraction.slurm.jobs.controller import Controller

log = logging.getLogger(__name__)

#: slurmctld rewrites a file for each test submission, so a node pauses this many seconds between two.
_INTERVAL = 2.0
#: The publisher adds the runs of one read within this many seconds, and they share a test submission.
_GATHERING = 0.05
_MOST_RUNS = 32
#: What etc/lua/history/history_key.lua reads of a name.
_NAME_BYTES = 200


def _own_record(part: Part) -> Record:
    """The record of this node's part alone. job_submit combines what the nodes of a run report."""
    sizes = (part.gpus, part.req_mib, part.limit_mib, part.peak_mib, part.avg_mib, part.sm_pct)
    record = Record(part.request.mode.value, part.level.value, *sizes, part.end.value, part.series)
    return record.plus(
        seen_mib=part.seen_mib,
        bound_mib=part.bound_mib,
        oom=1 if part.oom else None,
        starved=1 if part.starved else None,
        refusals=part.refusals,
        after_refusal_s=part.after_refusal_s,
        retry_mib=part.retry_mib,
        restarts=part.run.restart_count,
    )


def _key(part: Part) -> str | None:
    """A whole-GPU job has no request to carry a key, so its name is sent, in hexadecimal to stay text."""
    if part.level is Level.NONE and part.job_name:
        return "x" + part.job_name.encode(errors="replace")[:_NAME_BYTES].hex()
    return None if part.request.history_key is None else str(part.request.history_key)


def word_for(part: Part, row: JobRow) -> str | None:
    """The run as etc/lua/history/past_runs.lua reads it. None if it teaches nothing."""
    key, start = _key(part), part.run.start_time
    if key is None or part.uid is None:
        return None
    seconds = max((row.end or start) - start, 0)
    submit = part.run.submit_time or row.submit or 0
    run = outcome.run_of(str(part.run.job_id), _own_record(part), row.state, submit, start, seconds)
    if run is None:
        return None
    stored = f"{run.id}:{run.mib}:{run.outcome}:{run.had_mib}:{run.seconds}:{run.ended}"
    if run.bound_mib:
        stored += f":{run.bound_mib}"
    return f"sf1_ended_{part.uid}_{key}_{run.submitted}_{stored}"


class EndedRuns(threading.Thread):
    """Reports ended runs to job_submit. It never retries, since a size can rest on fewer runs."""

    def __init__(self, slurm: Controller) -> None:
        super().__init__(name="ended runs", daemon=True)
        self._slurm = slurm
        self._words: queue.SimpleQueue[str] = queue.SimpleQueue()

    def add(self, part: Part, row: JobRow) -> None:
        if word := word_for(part, row):
            self._words.put(word)

    def run(self) -> None:
        while True:
            words = dict.fromkeys([self._words.get()])
            time.sleep(_GATHERING)
            while len(words) < _MOST_RUNS and not self._words.empty():
                words[self._words.get()] = None
            try:
                self._slurm.tell_job_submit(" ".join(words), "the runs are noted")
            except FractionError as error:
                log.info("gpu_mem:auto will not learn from %d runs: %s", len(words), describe(error)[-200:])
            time.sleep(_INTERVAL if self._words.qsize() < _MOST_RUNS else 0)
