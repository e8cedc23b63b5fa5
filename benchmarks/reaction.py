"""How soon a job over its limit is stopped.

    PYTHONPATH=tests python benchmarks/reaction.py [--jobs 10]

Real Slurm jobs at the watched level wait until the agent samples them at its slower, settled rate, and then
pass their limit outside MPS. The worst time is shown as a ratio to the 2 s promised. Exits 1 past that.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import random
import statistics
import sys

from support.cluster import start_cluster

SCRIPT = """
sleep {settle}
env -u CUDA_MPS_PIPE_DIRECTORY slurm-fraction probe hold 30G --seconds 60 |
    {{ read -r; date +at=%s.%N; cat; }}
date +at=%s.%N
"""
PROMISE = 2.0


def measure(cluster, settle):
    job = cluster.sbatch("--gres=gpu_mem:20G", script=SCRIPT.format(settle=settle))
    record = cluster.record(job)
    assert record["end"] == "over_limit", record
    over, stopped = (float(word[3:]) for word in cluster.output(job).split() if word.startswith("at="))
    return stopped - over


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=10)
    jobs, rng = parser.parse_args().jobs, random.Random(0)
    with (
        open(os.devnull, "w") as quiet,
        contextlib.redirect_stdout(quiet),
        start_cluster(driver=580) as cluster,
    ):
        times = [measure(cluster, round(rng.uniform(3.5, 4.5), 2)) for _ in range(jobs)]
    ratio = max(times) / PROMISE
    print(f"median {statistics.median(times):.2f} s, worst {max(times):.2f} s: {ratio:.2f} of the promise")
    return int(ratio > 1)


if __name__ == "__main__":
    sys.exit(main())
