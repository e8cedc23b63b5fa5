"""Emptying a batch job's output files as its first run starts. The TaskProlog runs this as the job's owner.

A job that may be retried appends to them, so that a requeue loses nothing. Its owner has not asked for that,
and expects no earlier job's output there.

    python -m slurm_fraction.usage.empty_output CONFIG JOB_ID
"""

from __future__ import annotations

import os
import re
import socket
import sys
from collections.abc import Mapping
from pathlib import Path

from slurm_fraction.core import config_file
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.rows import squeue

_FIELDS = ("JobID", "ArrayJobID", "ArrayTaskID", "Name", "UserName", "WorkDir", "StdOut", "StdErr")
#: What Slurm fills in for the task id of a job that is no array.
_NO_TASK = 4294967294


def file_name(pattern: str, job: Mapping[str, str]) -> str:
    """Fill in sbatch's filename pattern, of which some releases have done a part."""
    if "\\" in pattern:
        return pattern.replace("\\", "")
    task = int(job["ArrayTaskID"] or _NO_TASK)
    numbers = {"j": job["JobID"], "J": job["JobID"], "A": job["ArrayJobID"], "a": task, "b": task % 10}
    numbers.update(n=0, t=0)
    host = socket.gethostname().partition(".")[0]
    words = {"%": "%", "s": "batch", "N": host, "x": job["Name"], "u": job["UserName"]}

    def fill(match: re.Match[str]) -> str:
        width, key = match.groups()
        if key in numbers:
            return str(numbers[key]).zfill(min(int(width or 0), 10))
        return words.get(key, match[0])

    return re.sub(r"%(\d{0,2})(.)", fill, pattern)


def main(config: str, job_id: str) -> None:
    slurm = SlurmClient(config_file.load_or_default(Path(config)).paths.slurm_bin_dir)
    # Not from the job's variables, since its owner may have named other files while it waited.
    for job in squeue(slurm, _FIELDS, f"--jobs={job_id}"):
        for pattern in filter(None, (job["StdOut"], job["StdErr"]) if job["JobID"] == job_id else ()):
            path = Path(job["WorkDir"], file_name(pattern, job))
            if path.is_file():
                os.truncate(path, 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
