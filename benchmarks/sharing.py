"""How long jobs of a fixed amount of work take on whole GPUs, and as packed and as spread fractions.

    PYTHONPATH=tests python benchmarks/sharing.py [SECONDS]

Each job takes SECONDS alone, by default 60, and the whole run takes about twenty times that. It needs Slurm
25.05 or later. Slurm is real, and the eight GPUs on two nodes are simulated. Exits 1 if a target is missed.
"""

from __future__ import annotations

import contextlib
import io
import statistics
import sys
import time
from typing import NamedTuple

from support.cluster import start_cluster

from slurm_fraction.sandbox import host

NODES, GPUS_PER_NODE = 2, 4
GPUS = NODES * GPUS_PER_NODE
FRACTION = "gpu_mem:10G"
#: The number of jobs, and how busy each keeps its GPU.
BUSY, LIGHT = (6, 100), (4 * GPUS, 20)
OWN_PARTITION = {
    "slurm_conf": f"PartitionName=shared Nodes=n[1-{NODES}] MaxTime=INFINITE State=UP",
    "fraction": {"fraction_partitions": {"gpu": "shared"}},
}
#: Each with its request and its cluster. Whole GPUs run on a Slurm without slurm-fraction.
WAYS = {
    "whole GPUs": ("gpu:1", {"site": "stock"}),
    "packed": (FRACTION, {"fraction": {"spread": False}}),
    "spread over GPUs": (FRACTION, {}),
    "spread over GPUs and nodes": (FRACTION, OWN_PARTITION),
}


class Result(NamedTuple):
    #: Seconds from submission to the end of a job's script.
    mean: float
    last: float
    gpus: int


def run(c, gres, jobs, sm_pct, seconds):
    script = (
        f"set -e; slurm-fraction probe work 7G --seconds {seconds} --sm-pct {sm_pct} >&2\n"
        'echo "$EPOCHREALTIME ${SLURM_FRACTION_GPU_UUIDS:-$SLURMD_NODENAME/$SLURM_JOB_GPUS}"'
    )
    submitted = time.time()
    array = c.sbatch(f"--gres={gres}", f"--array=1-{jobs}", "--time=60", "--error=/dev/null", script=script)
    # Asking Slurm often would take CPU time from the jobs.
    while c.out("squeue", "--noheader"):
        time.sleep(2)
    printed = [c.output(f"{array}_{task}").split() for task in range(1, jobs + 1)]
    if not all(printed):
        sys.exit(f"a job with --gres={gres} failed")
    times = [float(end) - submitted for end, _ in printed]
    return Result(statistics.mean(times), max(times), len({gpu for _, gpu in printed}))


def main():
    if host.slurm_release() < (25, 5):
        print("Skipped: this needs Slurm 25.05 or later; try scripts/in-debian 26.05.")
        return 0
    seconds = float(sys.argv[1]) if sys.argv[1:] else 60
    results = {}
    for way, (gres, layout) in WAYS.items():
        with (
            contextlib.redirect_stdout(io.StringIO()),
            start_cluster(nodes=NODES, gpus=GPUS_PER_NODE, driver=615, **layout) as c,
        ):
            results.update({(load, way): run(c, gres, *load, seconds) for load in (BUSY, LIGHT)})
    for load in (BUSY, LIGHT):
        print("\n{} jobs that keep a GPU {}% busy, of {:g} s each".format(*load, seconds))
        whole = results[load, "whole GPUs"]
        for way in WAYS:
            mean, last, gpus = results[load, way]
            print(
                f"  {way:27} {gpus} GPUs   mean {mean:6.1f} s ({mean / whole.mean:.2f} of whole GPUs)   "
                f"last {last:6.1f} s ({last / whole.last:.2f})"
            )
    spread = "spread over GPUs and nodes"
    longer = results[BUSY, spread].mean / results[BUSY, "whole GPUs"].mean
    sooner = results[LIGHT, "whole GPUs"].last / results[LIGHT, spread].last
    print(f"\nBusy jobs take {longer:.2f} times as long when spread; the target is at most 1.05.")
    print(f"Light jobs have all finished {sooner:.2f} times sooner; the target is at least 2.5.")
    return int(longer > 1.05 or sooner < 2.5)


if __name__ == "__main__":
    sys.exit(main())
