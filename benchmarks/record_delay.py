"""How long after a job's end sacct shows its record, on real Slurm with simulated GPUs.

    PYTHONPATH=tests python benchmarks/record_delay.py

The clock starts just before scancel, so it includes Slurm's own time to end the jobs. Exits 1 past 10 s.
For 100 nodes it runs each node's publisher as a thread, with real sacct and sacctmgr calls, and allows 20 s.
"""

from __future__ import annotations

import contextlib
import io
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

from support import parts
from support.cluster import start_cluster, wait_for

from slurm_fraction.node.publish.publisher import Publisher
from slurm_fraction.node.state.spool import Spool
from slurm_fraction.slurm.client import SlurmClient

TARGET_SECONDS = 10
MANY_NODES, MANY_NODES_SECONDS = 100, 20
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


def delay_of_many_nodes(cluster) -> float:
    job = cluster.sbatch()
    cluster.wait_state(job, "RUNNING")
    start = int(cluster.out("squeue", "-hj", job, "-o%S", env={"SLURM_TIME_FORMAT": "%s"}))
    run = parts.run(job, start, [f"n{number}" for number in range(MANY_NODES)])
    stop, threads = threading.Event(), []
    with tempfile.TemporaryDirectory() as scratch:
        for node in run.nodes:
            spool = Spool(Path(scratch, node))
            spool.add(parts.part(run, node))
            publisher = Publisher(spool, SlurmClient(slurm_conf=cluster.sandbox.slurm_conf), "AdminComment")
            threads.append(threading.Thread(target=publisher.run, args=[stop]))
        began = time.monotonic()
        cluster.run("scancel", job)
        for thread in threads:
            thread.start()
        try:
            wait_for(lambda: ";end=ok" in cluster.sacct(job, "AdminComment"), "the record")
            return time.monotonic() - began
        finally:
            stop.set()
            for thread in threads:
                thread.join()


def main() -> int:
    with contextlib.redirect_stdout(io.StringIO()), start_cluster(nodes=4) as cluster:
        delays = {
            name: [delay(cluster, options, records) for _ in range(repeats)]
            for name, options, records, repeats in CASES
        }
        many = [delay_of_many_nodes(cluster) for _ in range(5)]
    for name, seconds in {**delays, f"one job on {MANY_NODES} nodes": many}.items():
        print(f"{name:26} median {statistics.median(seconds):4.1f} s, longest {max(seconds):4.1f} s")
    return int(max(map(max, delays.values())) > TARGET_SECONDS or max(many) > MANY_NODES_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
