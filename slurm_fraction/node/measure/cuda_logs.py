"""Reading the running jobs' `CUDA_LOG_FILE`s, and keeping them short.

Steps that keep to less memory than their job have a second log. A refusal there may be at the step's limit,
which a larger job would not move, or at the job's. It therefore leaves the job's count unknown.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from slurm_fraction.core.proc_files import read_proc
from slurm_fraction.node.publish.notices import Notices
from slurm_fraction.node.runtime import inotify
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.state import refusals
from slurm_fraction.node.state.entry import LedgerEntry
from slurm_fraction.node.state.job_links import in_container
from slurm_fraction.node.state.jobdir import JobDirs
from slurm_fraction.node.state.ledger import Ledger
from slurm_fraction.node.state.phase import Phase

log = logging.getLogger(__name__)

#: A log is read as it is written, but at most this often.
_INTERVAL = 0.02


@dataclass
class CudaLogs:
    ledger: Ledger
    directories: JobDirs
    notices: Notices
    background: Background
    clock: Clock

    def __post_init__(self) -> None:
        #: The jobs, by the number of the inotify watch on each of their logs.
        self._jobs: dict[int, LedgerEntry] = {}
        self._of_steps: WeakKeyDictionary[LedgerEntry, refusals.Refusals] = WeakKeyDictionary()
        self._events: inotify.Inotify | None = None

    def follow_writes(self) -> None:
        """From now on, read each log as it is written."""
        try:
            self._events = inotify.Inotify()
        except OSError as error:
            log.warning(
                "the jobs' CUDA logs are read only now and then, since inotify fails: %s", error.strerror
            )
        else:
            self.background.spawn("CUDA logs", functools.partial(self._follow, self._events))

    def path(self, job: LedgerEntry) -> Path:
        return self.directories.of(job.id).cuda_log(job.run.restart_count)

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
            self.clock.sleep(_INTERVAL)

    def read(self, job: LedgerEntry) -> None:
        before = job.refusals.count
        if job.active and job.refusals.has_log:
            job.refusals.read(self.path(job), self.clock.now())
            # A job that an earlier release has started has no such log.
            if (path := self._steps_path(job)).exists():
                of_steps = self._of_steps.setdefault(job, refusals.Refusals(are_logged=True))
                was_refused = of_steps.seen
                of_steps.read(path, self.clock.now())
                if of_steps.seen and not was_refused:
                    self._tell_of_step(job)
                job.refusals.incomplete |= of_steps.count != 0
        if job.refusals.count != before:
            self.ledger.save_soon(job)

    def _tell_of_step(self, job: LedgerEntry) -> None:
        message = (
            f"a step of job {job.id} was refused GPU memory. It keeps to the size in its own --gres, which "
            "is below the job's, and to what the job's other processes leave"
        )
        self.notices.send(job.id, "a step's limit", message)

    def read_unwatched(self) -> None:
        """Read the logs of an earlier agent's jobs, or all where inotify fails."""
        for number, job in self._jobs.copy().items():
            if not job.active:
                del self._jobs[number]
        for job in set(self.ledger.running()) - set(self._jobs.copy().values()):
            if job.phase is Phase.LIMITED and job.refusals.has_log:
                self._watch(job)
                self.read(job)

    def check_processes(self, arrived: Iterable[tuple[LedgerEntry, int]]) -> None:
        """A script can set the variable itself or drop it, and a container may lack the file."""
        for job, pid in arrived:
            if job.refusals.count == 0:
                check = functools.partial(self._check_process, job, pid)
                self.background.start(f"job {job.id}: find the CUDA log of process {pid}", check)

    def _check_process(self, job: LedgerEntry, pid: int) -> None:
        is_of_step = f"/{self._steps_path(job).name}" in read_proc(pid, "environ")
        path = self._steps_path(job) if is_of_step else self.path(job)
        names = {path, self.directories.of(job.id).for_owner(path, job.uid)}
        names |= {in_container(name, self.directories.run_dir) for name in names}
        job.refusals.check_process(pid, path, names)
        if job.refusals.incomplete:
            self.ledger.save_soon(job)
