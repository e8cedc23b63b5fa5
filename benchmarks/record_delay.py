"""How long after a job's end sacct shows its record, on real Slurm with simulated GPUs.

    PYTHONPATH=tests python benchmarks/record_delay.py

The clock starts just before scancel, so it includes Slurm's own time to end the jobs. Exits 1 past 10 s.
"""

from __future__ import annotations

import contextlib
import io
import statistics
import sys
import time

from support.cluster import start_cluster, wait_for

TARGET_SECONDS = 10
SCRIPT = "echo up; exec sleep 600"
#: Name, sbatch's options, how many records that makes, and how often to try.
CASES = (
    ("one job", (), 1, 9),
    ("one job on four nodes", ("--nodes=4",), 1, 5),
    ("20 jobs at once on a node", ("--array=1-20", "--nodelist=n1"), 20, 3),
)


def delay(cluster, options: tuple[str, ...], records: int) -> float:
    job = cluster.sbatch(
        "--gres=gpu_mem:2G", "--output=%A.out", "--open-mode=append", *options, script=SCRIPT
    )
    output = cluster.work / f"{job}.out"
    wait_for(lambda: output.exists() and output.read_text().count("up") == records, "the jobs to start")
    began = time.monotonic()
    cluster.run("scancel", job)
    wait_for(lambda: cluster.sacct(job, "AdminComment").count(";end=ok") == records, "the records")
    return time.monotonic() - began


def main() -> int:
    with contextlib.redirect_stdout(io.StringIO()), start_cluster(nodes=4) as cluster:
        delays = {
            name: [delay(cluster, options, records) for _ in range(repeats)]
            for name, options, records, repeats in CASES
        }
    for name, seconds in delays.items():
        print(f"{name:26} median {statistics.median(seconds):4.1f} s, longest {max(seconds):4.1f} s")
    return int(max(map(max, delays.values())) > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
