"""Whether one agent grows while thousands of jobs come and go.

    PYTHONPATH=tests python benchmarks/agent_growth.py [--rounds 20] [--jobs 300] [--driver 615]

The soak kills its agents too often to show this. Here one agent serves 8 GPUs throughout: fractions of
both modes and whole-GPU jobs, each with a process that holds memory. After every round its resident memory,
threads and open files are read. The first half of the rounds is the warm-up. Exits 1 if it grows later.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from typing import NamedTuple

from support.cluster import start_cluster
from support.node import hold, paths, resident_mb, wait_until_clean

#: Of every 20 jobs, how many ask for this. Whole GPUs come apart, as Slurm before 23.11.5 would mix them in.
WAVES = ({"gpu_mem:9G": 10, "gpu_mem:9G,mode:sm": 9}, {"gpu:1": 1})
#: Room for the allocator's own drift, and for a chore or a write that is under way at the reading.
SPARE_MEMORY, SPARE_THREADS, SPARE_FILES = 1.05, 8, 24


class Size(NamedTuple):
    megabytes: float
    threads: int
    files: int
    records: int


def size_of(cluster, pid):
    listed = (f"/proc/{pid}/task", f"/proc/{pid}/fd", paths(cluster).state_dir / "spool")
    return Size(resident_mb(pid), *(len(os.listdir(directory)) for directory in listed))


def run_round(cluster, jobs):
    for wave in WAVES:
        for gres, share in wave.items():
            tasks = f"--array=1-{jobs * share // 20}"
            cluster.sbatch(f"--gres={gres}", tasks, "--output=/dev/null", script=hold("2G", 1))
        cluster.wait_for(lambda: not cluster.out("squeue", "--noheader"), "the jobs to end", 300 + 5 * jobs)
    wait_until_clean(cluster)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=300, help="in each round; a multiple of 20")
    parser.add_argument("--driver", type=int, default=615)
    args = parser.parse_args()
    if args.rounds < 2 or args.jobs < 20 or args.jobs % 20:
        parser.error("it needs two rounds or more, each of a multiple of 20 jobs")
    report, sizes = sys.stdout, []

    sandbox = start_cluster(nodes=1, gpus=8, sm_gpus=4, driver=args.driver)
    with open(os.devnull, "w") as quiet, contextlib.redirect_stdout(quiet), sandbox as cluster:
        agent = cluster.pid("agent-n1")
        for done in range(args.jobs, args.rounds * args.jobs + 1, args.jobs):
            run_round(cluster, args.jobs)
            assert cluster.pid("agent-n1") == agent, "the agent ended meanwhile"
            sizes.append(size_of(cluster, agent))
            line = "{:6} jobs: {:.1f} MB, {} threads, {} open files, {} records in the spool"
            print(line.format(done, *sizes[-1]), file=report)
        states = cluster.out("sacct", "-anXP", "--format=State", user=cluster.admin).split()
        print(f"{states.count('COMPLETED')} jobs completed", file=report)

    warm, last = sizes[args.rounds // 2 - 1], sizes[-1]
    ratio = last.megabytes / warm.megabytes
    verdicts = {
        f"flat memory ({ratio:.3f} times that at half-way)": ratio <= SPARE_MEMORY,
        "at most 60 MB": max(size.megabytes for size in sizes) <= 60,
        "no thread left": last.threads <= warm.threads + SPARE_THREADS,
        "no file left open": last.files <= warm.files + SPARE_FILES,
    }
    for target, met in verdicts.items():
        print(f"{target}: {'met' if met else 'MISSED'}")
    return int(not all(verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
