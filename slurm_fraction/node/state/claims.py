"""Keeping whole-GPU jobs and fractions off each other's GPUs.

Before 23.11.5, Slurm takes a shared GPU for free as soon as any one of its fractions ends, and the
prologs of the jobs that it then mixes can run in any order. So each side leaves its mark first and looks
for the other's second: a whole-GPU job a claim, and a fraction its entry in the ledger.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from slurm_fraction.core import text_file
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.node.publish.rejection import reject_job
from slurm_fraction.node.state import job_links
from slurm_fraction.node.state.entry import LedgerEntry, Share
from slurm_fraction.node.state.jobdir import JobDir
from slurm_fraction.node.state.part import Run
from slurm_fraction.slurm.jobs.controller import Controller
from slurm_fraction.slurm.jobs.lookup import SlurmJob

#: Slurm sends no new fraction to the GPU meanwhile. A longer wait would eat into the job's time limit.
_TIMEOUT = 20.0


class Claims:
    """`run_dir/whole/JOB` lists a job's whole GPUs, after `runN` once it has been requeued N times.

    The epilog knows that too. The TaskProlog of a requeued job looks for its owner's link to the claim.
    """

    def __init__(self, run_dir: Path, node: str) -> None:
        self._directory = run_dir / "whole"
        self._node = node

    def ids(self) -> list[int]:
        with contextlib.suppress(FileNotFoundError):
            return [int(name) for name in os.listdir(self._directory) if name.isdigit()]
        return []

    def has(self, job_id: int) -> bool:
        return (self._directory / str(job_id)).exists()

    def is_for(self, job_id: int, restart_count: int | str) -> bool:
        """Whether this run has the claim, and not an earlier one whose epilog was missed."""
        words = self._words(job_id)
        return bool(words) and f"run{restart_count}" == ("run0" if words[0].isdigit() else words[0])

    def descriptor(self, run: Run) -> int | None:
        """Open the run's claim, whose times show when it was made and when it is removed."""
        with contextlib.suppress(FileNotFoundError):
            if self.is_for(run.job_id, run.restart_count):
                return os.open(self._directory / str(run.job_id), os.O_RDONLY)
        return None

    def follow(self, job_id: int, found: SlurmJob | None) -> None:
        """Make a job's claim what Slurm says it is. A whole-GPU job must not suffer for a full disk."""
        indices = found.whole_gpus.get(self._node) if found and found.holds_resources else None
        with contextlib.suppress(OSError, FractionError):
            if found and indices:
                run = [f"run{found.restart_count}"] if found.restart_count else []
                run_dir, claim = self._directory.parent, self._directory / str(job_id)
                job_links.prepare(run_dir)
                # To replace a claim would be to end its run.
                if (words := [*run, *map(str, indices)]) != self._words(job_id):
                    text_file.replace(claim, " ".join(words))
                if run:
                    job_links.add(run_dir, found.uid, f"{job_id}.{run[0]}", claim)
            else:
                (self._directory / str(job_id)).unlink(missing_ok=True)

    def _words(self, job_id: int) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return (self._directory / str(job_id)).read_text().split()
        return []

    def on(self, *indices: int) -> set[int]:
        """The whole-GPU jobs that claim any of the GPUs with these indices of Slurm's."""
        return {job_id for job_id in self.ids() if set(map(str, indices)).intersection(self._words(job_id))}

    def keep_off(self, shares: Iterable[Share], slurm: Controller) -> None:
        """Raise if a whole-GPU job has one of a fraction's GPUs."""
        for share in shares:
            for job_id in self.on(share.index):
                # Its epilog may have been missed.
                self.follow(job_id, slurm.job(job_id))
            if self.on(share.index):
                raise FractionError(f"Slurm also gave GPU {share.index} of {self._node} to a whole-GPU job")

    @contextlib.contextmanager
    def on_trial(self, indices: Iterable[int], flags: int = 0) -> Iterator[None]:
        """A trial client's mark: a lock that no user can take, which shows even while the agent stalls."""
        with contextlib.ExitStack() as stack:
            for index in indices:
                handle = os.open(self._directory.with_name(f"gpu{index}.lock"), os.O_RDWR | os.O_CREAT, 0o600)
                stack.callback(os.close, handle)
                fcntl.flock(handle, fcntl.LOCK_EX | flags)
            yield

    def wait_for_trials(self, indices: Collection[int]) -> None:
        def have_left() -> bool:
            with contextlib.suppress(BlockingIOError), self.on_trial(indices, fcntl.LOCK_NB):
                return True
            return False

        with contextlib.suppress(OSError):
            wait_until(have_left, _TIMEOUT)


def in_the_way(fractions: Iterable[LedgerEntry], whole: SlurmJob, node: str) -> list[LedgerEntry]:
    indices = whole.whole_gpus.get(node, ())
    return [job for job in fractions if any(share.index in indices for share in job.shares)]


def wait_or_reject(
    slurm: Controller,
    directory: JobDir,
    whole: SlurmJob,
    node: str,
    blockers: Callable[[], list[LedgerEntry]],
) -> None:
    if not wait_until(lambda: not blockers(), _TIMEOUT):
        reason = f"Slurm gave it a GPU of {node} that still holds fractions, as Slurm before 23.11.5 can"
        advice = f"{reason}; submit it again"
        reject_job(slurm, directory, whole.id, whole.address, whole.uid, advice, retry=True)
        with contextlib.suppress(FractionError):
            slurm.note_refusal(whole, node, reason)
