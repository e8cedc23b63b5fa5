"""A job's directory in `run_dir`. The agent, the hooks and the TaskProlog reach it as job_links.py says.

The TaskProlog and the epilog read these names in shell, so they are fixed:

    env         the limit holds; the lines to give to slurmstepd
    refused     why the job must not start
    undecided   slurmctld could not say whether the job holds a fraction
    released    the epilog has begun, so no task may start
    runN        it is for the run whose restart count is N
    retry       the job may be retried, so its epilog waits for an agent that is restarting
    pipes       a link to the job's MPS pipe directory
    cudaN.log   that run's CUDA_LOG_FILE
    cudaN.steps.log   that of its steps that keep to less memory than the job

The directory itself is locked while the agent waits to cap the job, so that tasks need not poll for `env`.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from slurm_fraction.core import text_file
from slurm_fraction.node.state import job_links
from slurm_fraction.node.state.gate import gate
from slurm_fraction.nvidia.daemon import LONGEST_PIPE_DIR, MpsError
from slurm_fraction.nvidia.mps2 import Mps2

ENV, REFUSED, UNDECIDED, RELEASED = "env", "refused", "undecided", "released"
#: The job has run, and has then had to wait for a new cgroup. Only the agent reads this file.
INTERRUPTED = "interrupted"
#: The largest id that a user or a job can have.
_LARGEST_ID = 2**32 - 1


class JobDir:
    def __init__(self, run_dir: Path, job_id: int) -> None:
        self._run_dir = run_dir
        #: Root's way to the directory.
        self.path = run_dir / "jobs" / str(job_id)

    @property
    def real_path(self) -> Path:
        """The directory itself, which tasks can reach too. Its name may be shown to anyone."""
        try:
            return self._run_dir / "hidden" / Path(os.readlink(self.path)).name
        except OSError:
            return self.path  # It has yet to be made, or version 0.1.0 has made it.

    def for_owner(self, path: Path, uid: int) -> Path:
        """The name that one of its files has on each of the job's nodes."""
        return job_links.link_of(self._run_dir, uid, self.path.name) / path.name

    def open_to(self, uid: int) -> None:
        """Make the directory for this user. The links come first, so that it can always be found."""
        job_links.prepare(self._run_dir)
        with contextlib.suppress(FileExistsError):
            self.path.symlink_to(f"../hidden/{os.urandom(6).hex()}")
        job_links.add(self._run_dir, uid, self.path.name, self.real_path)
        gate(self.real_path, [uid])

    @contextlib.contextmanager
    def keeping_tasks_waiting(self) -> Iterator[None]:
        """Lock the directory if it is free. The job's owner can lock it too, and its tasks then poll."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                handle = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, handle)
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def is_current(self) -> bool:
        """Whether it exists, and is not left from a run that has ended."""
        return self.path.exists() and not self.has(RELEASED)

    def mark_released(self) -> None:
        with contextlib.suppress(OSError):
            (self.path / RELEASED).touch()

    def mark_run(self, restart_count: int) -> None:
        (self.path / f"run{restart_count}").touch()

    def allow_retry(self) -> None:
        (self.path / "retry").touch()

    @property
    def pipes(self) -> Path:
        return self.real_path / "pipes"

    def link_pipes(self, pipe_dir: Path) -> None:
        """Send the job's new CUDA processes there. One that found no link would run outside MPS."""
        if (
            len(bytes(job_links.link_of(self._run_dir, _LARGEST_ID, f"{_LARGEST_ID}/pipes")))
            > LONGEST_PIPE_DIR
        ):
            raise MpsError(f"{self._run_dir} is too long for MPS; choose a shorter paths.run_dir")
        new = self.pipes.with_suffix(".new")
        new.unlink(missing_ok=True)
        new.symlink_to(os.path.relpath(pipe_dir, self.real_path))
        new.replace(self.pipes)

    def cuda_log(self, restart_count: int) -> Path:
        return self.real_path / f"cuda{restart_count}.log"

    def written_at(self, name: str) -> float:
        return (self.path / name).stat().st_mtime

    def write(self, name: str, lines: Iterable[str] = ()) -> None:
        """Write one of the files, and remove those that it outdates."""
        # An epilog may run while the agent puts a limit in place, and its file must last.
        self.forget(*{ENV, REFUSED, UNDECIDED, RELEASED} - {name, RELEASED if name == ENV else name})
        text_file.replace(self.path / name, "".join(f"{line}\n" for line in lines))

    def forget(self, *names: str) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def remove(self) -> None:
        # The job's MPS daemon can be found only through its files here.
        Mps2(self.real_path / "mps").stop()
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.real_path)
        self.path.unlink(missing_ok=True)
        job_links.tidy(self._run_dir)


class JobDirs:
    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir

    def of(self, job_id: int) -> JobDir:
        return JobDir(self.run_dir, job_id)

    def ids(self) -> list[int]:
        return [int(name) for name in os.listdir(self.run_dir / "jobs") if name.isdigit()]

    def tidy(self) -> None:
        job_links.prepare(self.run_dir)
        job_links.tidy(self.run_dir)
