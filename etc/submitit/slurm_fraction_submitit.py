"""A plugin for submitit, which the TaskProlog puts on the PYTHONPATH of its tasks if they may be retried.

submitit stores a function's exception as the job's result, and its client takes any result for the job's end,
whatever Slurm says. So the agent is asked first, and a job that it requeues stores nothing.
"""

from __future__ import annotations

import os
import subprocess
import traceback
from typing import Any

from submitit.core.utils import DelayedSubmission, JobPaths
from submitit.slurm import slurm


def _is_requeued() -> bool:
    on_exit = os.environ.get("SLURM_FRACTION_ON_EXIT", "")
    return os.access(on_exit, os.X_OK) and subprocess.run([on_exit, "fatal"], check=False).returncode == 0


class SlurmJobEnvironment(slurm.SlurmJobEnvironment):
    """It replaces submitit's own class, since it has the same name."""

    def _handle_signals(self, paths: JobPaths, submission: DelayedSubmission) -> None:
        """submitit calls this once, just before it runs the job's function."""
        super()._handle_signals(paths, submission)
        run = DelayedSubmission.result

        def result(delayed: DelayedSubmission) -> Any:
            try:
                return run(delayed)
            except Exception:
                if delayed is submission and _is_requeued():
                    traceback.print_exc()
                    raise SystemExit(1) from None
                raise

        # On the class, since submitit pickles the instance again when a job is preempted.
        DelayedSubmission.result = result
