"""What slurm-fraction adds to a job, beside bare Slurm with shards in the same run.

    PYTHONPATH=tests python benchmarks/job_overhead.py [srun] [array] [cpu] [calls] [--jobs 200] ...

Without a name it runs all four measures, in about five minutes. Sandboxes of 2 nodes with 8 GPUs take turns,
so that a change in the machine's load hits all alike:

    bare    plain shards
    floor   bare with our PrologFlags, and /bin/true as Prolog, Epilog and TaskProlog: what any hooks cost
    alloc   bare with PrologFlags=Alloc, as at many sites. Only `srun` uses it
    ours    slurm-fraction at the hard level

Wall-clock times include the simulator, so its CPU time is shown beside them. Use a quiet machine.

CPU time is that of a sandbox's processes and of the commands that submit, until the records are written.
The simulator has two shares in it. One is the driver's process. The other is the stand-ins for NVIDIA's
programs, which report their own time as they exit. The target is judged without the first but with the
second, since a real node runs such programs too. The stand-in libraries and the SPANK plugin cannot be told
apart from the agent and slurmstepd, which load them, and so count as theirs.

Exits 1 if a target is missed.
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

from slurm_fraction.core.proc_files import read_proc
from slurm_fraction.nvidia.daemon import SERVER
from slurm_fraction.sandbox import supervisor
from slurm_fraction.sandbox.members import members

MEASURES = ("srun", "array", "cpu", "calls")
SHARDS, FRACTION = "--gres=shard:80", "--gres=gpu_mem:20G"
GRES = {"bare": SHARDS, "floor": SHARDS, "alloc": SHARDS, "ours": FRACTION}
DRIVER, STAND_INS = "simulator: the driver", "simulator: NVIDIA's programs"
AGENT_PROGRAMS, STEPS = "Slurm's commands of the agent", "slurmstepd, TaskProlog and job"
#: For each kind of daemon, the rows that get its own CPU time and that of the children that it has reaped.
ROWS = {
    "driver": (DRIVER, DRIVER),
    "agent": ("the agent", AGENT_PROGRAMS),
    "slurmd": ("slurmd", "Prolog, Epilog, slurmd's forks"),
    "slurmctld": ("slurmctld", "slurmctld"),
    "slurmdbd": ("slurmdbd and MariaDB",) * 2,
    "mariadb": ("slurmdbd and MariaDB",) * 2,
    "munged": ("munged", "munged"),
}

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


def seconds_of(pid):
    """The CPU time of a process, and that of the children that it has reaped."""
    ticks = [int(n) for n in read_proc(pid, "stat").rpartition(") ")[2].split()[11:15]]
    return [sum(part) / os.sysconf("SC_CLK_TCK") for part in (ticks[:2], ticks[2:])]


def stand_ins_file(cluster):
    return cluster.sandbox.driver_dir / "programs.cpu"


def cpu_seconds(cluster):
    """All the CPU time that has been spent for this sandbox, by row."""
    spent = Counter({"sbatch, and our squeue": sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])})
    kinds = {pid: name.partition("-")[0] for name, pid in supervisor.running(cluster.sandbox).items()}
    for process in members(cluster.sandbox.preload):
        # The supervisor adopts and reaps every slurmstepd.
        rows = ROWS.get(kinds.get(process.pid), (STEPS, STEPS))
        if process.name.startswith("nvidia-"):
            rows = (STAND_INS, STAND_INS)
        for row, seconds in zip(rows, seconds_of(process.pid)):
            spent[row] += seconds
    for line in stand_ins_file(cluster).read_text().splitlines():
        program, seconds = line.split()
        spent[STAND_INS] += float(seconds)
        # The agent reaps all but the servers, whose time the kernel adds to no parent's.
        if program != SERVER:
            spent[AGENT_PROGRAMS] -= float(seconds)
    return spent


def cpu_of_one_job(name, cluster, count):
    """From sbatch to the record in slurmdbd. Asking seldom keeps our own waiting out of the figure."""
    before = cpu_seconds(cluster)
    for _ in range(count):
        timed(cluster, "sbatch", GRES[name], "--wrap", "true")
    while time.sleep(1) or cluster.out("squeue", "--noheader", "--format=%i"):
        pass
    while name == "ours" and any(view(cluster, node)["spool_depth"] for node in cluster.nodes):
        time.sleep(1)
    return {row: (seconds - before[row]) / count for row, seconds in cpu_seconds(cluster).items()}


def settle(cluster):
    """Let the records be written, so that this work does not slow another sandbox's turn."""

    def published():
        rows = cluster.out("sacct", "-anXP", "--format=State,AdminComment", user=cluster.admin).splitlines()
        done = ("COMPLETED\\|$", "COMPLETED\\|sf1:.*;cap=hard;.*;end=ok")
        return all(re.match("|".join(done), row) for row in rows)

    cluster.wait_for(published, "every job to have completed, and every fraction to have its record")


def compare(clusters, rounds, measure, settle_each):
    """Return each sandbox's median seconds, and its simulator's mean CPU seconds in a round."""

    def simulator_seconds(cluster):
        spent = cpu_seconds(cluster)
        return spent[DRIVER] + spent[STAND_INS]

    samples = {name: [] for name in clusters}
    before = {name: simulator_seconds(cluster) for name, cluster in clusters.items()}
    for _ in range(rounds):
        for name, cluster in clusters.items():
            samples[name].append(measure(name, cluster))
            if settle_each:
                settle(cluster)
    return {
        name: (statistics.median(samples[name]), (simulator_seconds(cluster) - before[name]) / rounds)
        for name, cluster in clusters.items()
    }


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


class Report:
    def __init__(self):
        self._out = sys.stdout
        self.has_missed = False

    def say(self, line):
        print(line, file=self._out, flush=True)

    def judge(self, line, value, target):
        self.has_missed |= value > target
        self.say(f"{line}, target {target}{' MISSED' if value > target else ''}")

    def times(self, title, result, target):
        ours, floor = (result[name][0] / result["bare"][0] for name in ("ours", "floor"))
        self.judge(f"{title}: {ours:.2f} times bare (floor {floor:.2f})", ours, target)
        for name, (seconds, simulator) in result.items():
            self.say(f"  {name:6}{seconds * 1e3:9.1f} ms, simulator's CPU {simulator * 1e3:.1f} ms")


def measure_srun(clusters, report, rounds):
    result = compare(clusters, rounds, lambda name, c: one_srun(c, GRES[name]), settle_each=True)
    report.times("srun true, a fraction", result, 1.25)
    result = compare(clusters, rounds, lambda _, c: one_srun(c), settle_each=False)
    report.times("srun true, no GPU", result, 1.1)


def measure_array(clusters, report, rounds, jobs):
    result = compare(clusters, rounds, lambda name, c: an_array(name, c, jobs), settle_each=True)
    report.times(f"An array of {jobs} fractions of `sleep 1`, from sbatch to the last end", result, 1.5)


def measure_cpu(clusters, report, rounds, jobs):
    samples = {name: [] for name in clusters}
    for _ in range(rounds):
        for name, cluster in clusters.items():
            samples[name].append(cpu_of_one_job(name, cluster, jobs))
            settle(cluster)
    # Each sandbox shows its median round, so that the rows add up.
    spent = {
        name: sorted(each, key=lambda rows: sum(rows.values()))[rounds // 2] for name, each in samples.items()
    }

    def totals(*left_out):
        return {
            name: sum(s for row, s in rows.items() if row not in left_out) for name, rows in spent.items()
        }

    def show(title, seconds, note=""):
        report.say(f"  {title:36}{''.join(f'{seconds[name] * 1e3:8.1f}' for name in clusters)}{note}")

    judged = totals(DRIVER)
    ours, floor = (judged[name] / judged["bare"] for name in ("ours", "floor"))
    report.judge(f"CPU for one fraction of `true`: {ours:.2f} times bare (floor {floor:.2f})", ours, 2.3)
    report.say(f"  {'In ms':36}{''.join(f'{name:>8}' for name in clusters)}")
    for row in sorted(spent["ours"], key=str.lower):
        show(row, {name: rows.get(row, 0) for name, rows in spent.items()})
    for title, total in [
        ("All", totals()),
        ("All but the driver", judged),
        ("All but the whole simulator", totals(DRIVER, STAND_INS)),
    ]:
        show(title, total, f"   {total['ours'] / total['bare']:.2f} times bare")


def measure_calls(clusters, report):
    for title, mine, bare, target in [
        ("a fraction", [FRACTION], [SHARDS], 1),
        ("a whole GPU", ["--gres=gpu:1"], ["--gres=gpu:1"], 1),
        ("no GPU", [], [], 0),
    ]:
        extra = controller_calls(clusters["ours"], *mine) - controller_calls(clusters["bare"], *bare)
        # One scontrol is one look-up of the job, but may send further messages. All are listed.
        per_job = sum(count for kind, count in extra.items() if "JOB_INFO" in kind or not target) / 10
        report.judge(f"Look-ups at slurmctld, {title}: {per_job:g} per job beyond bare", per_job, target)
        tables = extra["REQUEST_NODE_INFO"] / 10
        report.judge(f"  Tables of nodes: {tables:g}", tables, 0)
        for kind, count in sorted(extra.items()):
            report.say(f"  {kind} {count / 10:g}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measures", nargs="*", help=f"any of {', '.join(MEASURES)}")
    parser.add_argument("--sruns", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.measures) - set(MEASURES):
        parser.error(f"there is no measure named {', '.join(unknown)}")
    measures, report = args.measures or MEASURES, Report()

    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(stack.enter_context(open(os.devnull, "w"))))

        def start(gres, **options):
            cluster = stack.enter_context(start_cluster(gpus=8, **options))
            stand_ins_file(cluster).touch()
            for _ in range(2):  # Warms it up.
                one_srun(cluster, gres)
            return cluster

        ours = start(FRACTION)
        flags = re.search(r"(?m)^PrologFlags=\S*", ours.sandbox.slurm_conf.read_text())[0]
        hooks = "\n".join([flags, *(f"{hook}=/bin/true" for hook in ("Prolog", "Epilog", "TaskProlog"))])
        bare, floor = start(SHARDS, site="bare"), start(SHARDS, site="bare", slurm_conf=hooks)
        clusters = {"bare": bare, "floor": floor, "ours": ours}
        report.say("Slurm {}.{:02}, {} cores, {}".format(*ours.release, os.cpu_count(), flags))
        memory_before = resident_mb(ours.pid("agent-n1"))
        if "srun" in measures:
            alloc = start(SHARDS, site="bare", slurm_conf="PrologFlags=Alloc")
            measure_srun({**clusters, "alloc": alloc}, report, args.sruns)
        if "array" in measures:
            measure_array(clusters, report, args.repeats, args.jobs)
        if "cpu" in measures:
            measure_cpu(clusters, report, args.repeats, args.jobs)
        if "calls" in measures:
            measure_calls(clusters, report)
        memory_after = resident_mb(ours.pid("agent-n1"))
        report.say(
            f"The agent's memory: {memory_before:.1f} MB before these runs, {memory_after:.1f} MB after"
        )
    return int(report.has_missed)


if __name__ == "__main__":
    sys.exit(main())
