"""What slurm-fraction adds to a job, beside bare Slurm with shards in the same run.

    PYTHONPATH=tests python benchmarks/job_overhead.py [--sruns 40] [--jobs 200] [--repeats 3]

Three sandboxes of 2 nodes with 8 GPUs take turns, so that a change in the machine's load hits all alike:
`bare`; `alloc`, which is bare with PrologFlags=Alloc, as at many sites; and `ours`, at the hard level.
Times are medians of wall-clock time, so use a quiet machine. They include the simulated driver, whose own
CPU time is shown apart. Exits 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import resource
import statistics
import subprocess
import sys
import time
from collections import Counter

from support.cluster import start_cluster
from support.node import resident_mb, view

from slurm_fraction.core.processes import read_proc
from slurm_fraction.sandbox.members import members

GRES = {"bare": "--gres=shard:80", "alloc": "--gres=shard:80", "ours": "--gres=gpu_mem:20G"}
#: What Slurm's own daemons and this benchmark send. The agent and the hooks send none of these.
NOT_OURS = re.compile(r".*(COMPLETE|ALLOCATION|SUBMIT|STEP_CREATE|JOB_READY|STATS_INFO|PERSIST_INIT)")


def timed(cluster, *argv):
    began = time.perf_counter()
    with cluster.popen(*argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as child:
        complaint = child.stderr.read()
    if child.returncode:
        sys.exit(f"{' '.join(argv)} failed: {complaint}")
    return time.perf_counter() - began


def wait_idle(cluster):
    while cluster.out("squeue", "--noheader", "--format=%i"):
        time.sleep(0.05)


def one_srun(cluster, *options):
    seconds = timed(cluster, "srun", *options, "true")
    wait_idle(cluster)
    return seconds


def an_array(name, cluster, count):
    began = time.perf_counter()
    timed(cluster, "sbatch", GRES[name], f"--array=1-{count}", "--output=/dev/null", "--wrap", "sleep 1")
    wait_idle(cluster)
    return time.perf_counter() - began


def seconds_of(pids):
    """The CPU time of these processes, and of all that they have reaped."""
    ticks = sum(int(n) for pid in pids for n in read_proc(pid, "stat").rpartition(") ")[2].split()[11:15])
    return ticks / os.sysconf("SC_CLK_TCK")


def cpu_seconds(cluster):
    """Of our own commands, and of the sandbox's processes but the simulator."""
    pids = {process.pid for process in members(cluster.sandbox.preload)} - {cluster.pid("driver")}
    return seconds_of(pids) + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def cpu_of_one_job(name, cluster, count):
    """From sbatch to the record in slurmdbd. Asking seldom keeps our own waiting out of the figure."""
    before = cpu_seconds(cluster)
    for _ in range(count):
        timed(cluster, "sbatch", GRES[name], "--wrap", "true")
    while time.sleep(1) or cluster.out("squeue", "--noheader", "--format=%i"):
        pass
    while name == "ours" and any(view(cluster, node)["spool_depth"] for node in cluster.nodes):
        time.sleep(0.2)
    return (cpu_seconds(cluster) - before) / count


def settle(cluster):
    """Let the records be written, so that this work does not slow another sandbox's turn."""

    def published():
        rows = cluster.out("sacct", "-anXP", "--format=State,AdminComment", user=cluster.admin).splitlines()
        done = ("COMPLETED\\|$", "COMPLETED\\|sf1:.*;cap=hard;.*;end=ok")
        return all(re.match("|".join(done), row) for row in rows)

    cluster.wait_for(published, "every job to have completed, and every fraction to have its record")


def compare(clusters, rounds, measure, settle_each):
    """Return each sandbox's median, and its simulator's mean CPU seconds in a round."""
    samples, simulator = {name: [] for name in clusters}, Counter()
    for _ in range(rounds):
        for name, cluster in clusters.items():
            simulator[name] -= seconds_of([cluster.pid("driver")])
            samples[name].append(measure(name, cluster))
            simulator[name] += seconds_of([cluster.pid("driver")])
            if settle_each:
                settle(cluster)
    return {name: (statistics.median(samples[name]), simulator[name] / rounds) for name in clusters}


def controller_calls(cluster, *options, jobs=10):
    """Count, by slurmctld's own statistics, the calls for `jobs` jobs that are not Slurm's own."""

    def counts():
        lines = re.findall(
            r"(?m)^\s+(REQUEST_\w+)\s+\(\s*\d+\) count:(\d+)", cluster.out("sdiag", user=cluster.admin)
        )
        return Counter({kind: int(count) for kind, count in lines if not NOT_OURS.match(kind)})

    before = counts()
    for _ in range(jobs):
        timed(cluster, "srun", *options, "true")
    time.sleep(5)  # Asking squeue whether the epilogs have run would be a call too.
    return counts() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sruns", type=int, default=40)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    report, missed = sys.stdout, []

    def show(title, result, target):
        ratio = result["ours"][0] / result["bare"][0]
        missed.append(ratio > target)
        verdict = f"{ratio:.2f} times bare, target {target}{' MISSED' * missed[-1]}"
        print(f"{title}: {verdict}", file=report)
        for name, (seconds, simulator) in result.items():
            print(f"  {name:6}{seconds * 1e3:9.1f} ms, simulator's CPU {simulator * 1e3:.1f} ms", file=report)

    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
        ours = stack.enter_context(start_cluster(gpus=8))
        flags = re.search(r"(?m)^PrologFlags=\S*", ours.sandbox.slurm_conf.read_text())[0]
        clusters = {
            "bare": stack.enter_context(start_cluster(gpus=8, site="bare")),
            "alloc": stack.enter_context(start_cluster(gpus=8, site="bare", slurm_conf="PrologFlags=Alloc")),
            "ours": ours,
        }
        print("Slurm {}.{:02}, {} cores, {}".format(*ours.release, os.cpu_count(), flags), file=report)
        compare(clusters, 2, lambda name, c: one_srun(c, GRES[name]), settle_each=False)  # Warms up.

        result = compare(clusters, args.sruns, lambda name, c: one_srun(c, GRES[name]), settle_each=True)
        show("srun true, a fraction", result, 1.25)
        show("srun true, no GPU", compare(clusters, args.sruns, lambda _, c: one_srun(c), False), 1.1)
        memory_before = resident_mb(ours.pid("agent-n1"))
        result = compare(clusters, args.repeats, lambda name, c: an_array(name, c, args.jobs), True)
        show(f"an array of {args.jobs} fractions of `sleep 1`, from sbatch to the last end", result, 1.5)
        result = compare(clusters, args.repeats, lambda name, c: cpu_of_one_job(name, c, args.jobs), True)
        show("CPU for one fraction of `true`, the simulator apart", result, 2.5)
        growth = f"{memory_before:.1f} MB before those runs, {resident_mb(ours.pid('agent-n1')):.1f} MB after"
        print(f"The agent's memory: {growth}", file=report)

        for title, mine, bare, target in [
            ("a fraction", [GRES["ours"]], [GRES["bare"]], 1),
            ("a whole GPU", ["--gres=gpu:1"], ["--gres=gpu:1"], 1),
            ("no GPU", [], [], 0),
        ]:
            extra = controller_calls(ours, *mine) - controller_calls(clusters["bare"], *bare)
            # One scontrol is one look-up of the job, but may send further messages. All are listed.
            per_job = sum(count for kind, count in extra.items() if "JOB_INFO" in kind or not target) / 10
            missed.append(per_job > target)
            verdict = f"target {target}{' MISSED' * missed[-1]}"
            print(f"Look-ups at slurmctld, {title}: {per_job:g} per job beyond bare, {verdict}", file=report)
            tables = extra["REQUEST_NODE_INFO"] / 10
            missed.append(tables > 0)
            print(f"  Tables of nodes: {tables:g}, target 0{' MISSED' * missed[-1]}", file=report)
            for kind, count in sorted(extra.items()):
                print(f"  {kind} {count / 10:g}", file=report)
    return int(any(missed))


if __name__ == "__main__":
    sys.exit(main())
