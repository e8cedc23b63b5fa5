"""How soon a job over its limit is stopped, and how soon its record is in sacct.

    PYTHONPATH=tests python benchmarks/reaction.py [--jobs 10]

Real Slurm jobs at the watched level wait until the agent samples them at its slower, settled rate, and then
pass their limit outside MPS. Each worst time is shown as a ratio to what is promised. Exits 1 if one is over.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import random
import statistics
import sys
import time

from support.cluster import start_cluster

SCRIPT = """
sleep {settle}
env -u CUDA_MPS_PIPE_DIRECTORY slurm-fraction probe hold 30G --seconds 60 |
    {{ read -r; date +at=%s.%N; cat; }}
date +at=%s.%N
"""
PROMISES = {"over the limit to stopped": 2.0, "job's end to record in sacct": 10.0}


def measure(cluster, settle):
    job = cluster.sbatch("--gres=gpu_mem:20G", script=SCRIPT.format(settle=settle))
    record = cluster.record(job)
    recorded = time.time()
    assert record["end"] == "over_limit", record
    over, stopped = (float(word[3:]) for word in cluster.output(job).split() if word.startswith("at="))
    return stopped - over, recorded - stopped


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
    ratios = []
    for (title, promise), seconds in zip(PROMISES.items(), zip(*times)):
        ratios.append(max(seconds) / promise)
        figures = f"median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s"
        print(f"{title}: {figures}, {ratios[-1]:.2f} of the {promise:g} s promised")
    return int(max(ratios) > 1)


if __name__ == "__main__":
    sys.exit(main())
