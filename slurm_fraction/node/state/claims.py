"""The marks on a GPU that other processes can see: whole-GPU jobs' claims, and the trial client's lock."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from slurm_fraction.core import text_file
from slurm_fraction.core.errors import FractionError
from slurm_fraction.node.state import job_links
from slurm_fraction.node.state.part import Run
from slurm_fraction.slurm.jobs.lookup import SlurmJob


class Claims:
    """`run_dir/whole/JOB` lists a job's whole GPUs, after `runN` once it has been requeued N times.

    The epilog removes this file by its path. A requeued job's TaskProlog looks for its owner's link to it.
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

    def run_of(self, job_id: int) -> int | None:
        """Return the restart count of the run that has the job's claim, which may be an earlier run."""
        if not (words := self._words(job_id)):
            return None
        return 0 if words[0].isdigit() else int(words[0].removeprefix("run"))

    def descriptor(self, run: Run) -> int | None:
        """Open the run's claim, whose times show when it was made and when it is removed."""
        with contextlib.suppress(FileNotFoundError):
            if self.run_of(run.job_id) == run.restart_count:
                return os.open(self._directory / str(run.job_id), os.O_RDONLY)
        return None

    def follow(self, job_id: int, found: SlurmJob | None) -> None:
        """Make a job's claim what Slurm says it is. A whole-GPU job must not suffer for a full disk."""
        indices = found.whole_gpus.get(self._node) if found and found.holds_resources else None
        with contextlib.suppress(OSError, FractionError):
            if found and indices:
                run = [f"run{found.restart_count}"] if found.restart_count else []
                job_links.prepare(self._directory.parent)
                # To replace a claim would be to end its run.
                if (words := [*run, *map(str, indices)]) != self._words(job_id):
                    text_file.replace(self._directory / str(job_id), " ".join(words))
            else:
                (self._directory / str(job_id)).unlink(missing_ok=True)

    def note_arrival(self, found: SlurmJob) -> None:
        """Spare a requeued job's tasks their check-in, once its prolog or one of them has been heard.

        A claim alone must not do that, since a look-up for another job's sake can have made it.
        """
        with contextlib.suppress(OSError, FractionError):
            if found.restart_count and self.has(found.id):
                name, claim = f"{found.id}.run{found.restart_count}", self._directory / str(found.id)
                job_links.add(self._directory.parent, found.uid, name, claim)

    def has_arrived(self, job_id: int, uid: int, restart_count: int) -> bool:
        return job_links.link_of(self._directory.parent, uid, f"{job_id}.run{restart_count}").is_symlink()

    def _words(self, job_id: int) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return (self._directory / str(job_id)).read_text().split()
        return []

    def on(self, *indices: int) -> set[int]:
        """The whole-GPU jobs that claim any of the GPUs with these indices of Slurm's."""
        return {job_id for job_id in self.ids() if set(map(str, indices)).intersection(self._words(job_id))}

    @contextlib.contextmanager
    def marking_trial(self, indices: Iterable[int], flags: int = 0) -> Iterator[None]:
        """Hold a trial client's lock. No user can take it, and it shows even while the agent stalls."""
        with contextlib.ExitStack() as stack:
            for index in indices:
                handle = os.open(self._directory.with_name(f"gpu{index}.lock"), os.O_RDWR | os.O_CREAT, 0o600)
                stack.callback(os.close, handle)
                fcntl.flock(handle, fcntl.LOCK_EX | flags)
            yield

    def has_trial(self, indices: Iterable[int]) -> bool:
        with contextlib.suppress(BlockingIOError), self.marking_trial(indices, fcntl.LOCK_NB):
            return False
        return True
