"""Reading the running jobs' `CUDA_LOG_FILE`s, and keeping them short.

Steps that keep to less memory than their job have a second log. A refusal there may be at the step's limit,
which a larger job would not move, or at the job's. It therefore leaves the job's count unknown.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from weakref import WeakKeyDictionary

from slurm_fraction.core.processes import read_proc
from slurm_fraction.node.context import Node
from slurm_fraction.node.limit import environment
from slurm_fraction.node.runtime import inotify
from slurm_fraction.node.state import refusals
from slurm_fraction.node.state.entry import LedgerEntry, Phase

log = logging.getLogger(__name__)

#: A log is read as it is written, but at most this often.
_INTERVAL = 0.02


class CudaLogs:
    def __init__(self, node: Node) -> None:
        self._node = node
        #: By the number of their log's watch.
        self._jobs: dict[int, LedgerEntry] = {}
        self._of_steps: WeakKeyDictionary[LedgerEntry, refusals.Refusals] = WeakKeyDictionary()
        self._events: inotify.Inotify | None = None
        try:
            self._events = inotify.Inotify()
        except OSError as error:
            log.warning(
                "the jobs' CUDA logs are read only now and then, since inotify fails: %s", error.strerror
            )
        else:
            threading.Thread(target=self._follow, args=(self._events,), name="CUDA logs", daemon=True).start()

    def path(self, job: LedgerEntry) -> Path:
        return self._node.directory(job.id).cuda_log(job.run.restart_count)

    def _steps_path(self, job: LedgerEntry) -> Path:
        return self.path(job).with_suffix(".steps.log")

    def create(self, job: LedgerEntry) -> None:
        if job.refusals.has_log:
            refusals.create_log(self.path(job))
            refusals.create_log(self._steps_path(job))
            self._watch(job)

    def _watch(self, job: LedgerEntry) -> None:
        with contextlib.suppress(OSError):
            if self._events:
                for path in (self.path(job), self._steps_path(job)):
                    self._jobs[self._events.watch(path, inotify.MODIFY)] = job

    def _follow(self, events: inotify.Inotify) -> None:
        while True:
            for number, _ in set(events.read()):
                if job := self._jobs.get(number):
                    self.read(job)
            time.sleep(_INTERVAL)

    def read(self, job: LedgerEntry) -> None:
        before = job.refusals.count
        if job.active and job.refusals.has_log:
            job.refusals.read(self.path(job))
            # A job that an earlier release has started has no such log.
            if (path := self._steps_path(job)).exists():
                of_steps = self._of_steps.setdefault(job, refusals.Refusals(are_logged=True))
                was_refused = of_steps.seen
                of_steps.read(path)
                if of_steps.seen and not was_refused:
                    self._tell_of_step(job)
                job.refusals.incomplete |= of_steps.count != 0
        if job.refusals.count != before:
            self._node.ledger.save_soon(job)

    def _tell_of_step(self, job: LedgerEntry) -> None:
        text = (
            f"slurm-fraction: a step of job {job.id} was refused GPU memory. It keeps to the size in its own "
            "--gres, which is below the job's, and to what the job's other processes leave"
        )
        notify = functools.partial(self._node.slurm.notify, job.id, text)
        self._node.background.start(f"job {job.id}: tell it of a step's limit", notify)

    def read_unwatched(self) -> None:
        """These are the logs of an earlier agent's jobs, or all where inotify fails."""
        for number, job in self._jobs.copy().items():
            if not job.active:
                del self._jobs[number]
        for job in set(self._node.ledger.running()) - set(self._jobs.copy().values()):
            if job.phase is Phase.LIMITED and job.refusals.has_log:
                self._watch(job)
                self.read(job)

    def check_processes(self, arrived: Iterable[tuple[LedgerEntry, int]]) -> None:
        """A script can set the variable itself or drop it, and a container may lack the file."""
        for job, pid in arrived:
            if job.refusals.count == 0:
                check = functools.partial(self._check_process, job, pid)
                self._node.background.start(f"job {job.id}: find the CUDA log of process {pid}", check)

    def _check_process(self, job: LedgerEntry, pid: int) -> None:
        is_of_step = f"/{self._steps_path(job).name}" in read_proc(pid, "environ")
        path = self._steps_path(job) if is_of_step else self.path(job)
        names = {path, self._node.directory(job.id).for_owner(path, job.uid)}
        names |= {environment.in_container(name, self._node.paths.run_dir) for name in names}
        job.refusals.check_process(pid, path, names)
        if job.refusals.incomplete:
            self._node.ledger.save_soon(job)
