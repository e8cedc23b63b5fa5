"""A compressed replay on real Slurm, under its own backfill and under the planner, beside the simulator.

    PYTHONPATH=tests python benchmarks/planner_slurm.py [backfill] [planner] [priority]

`backfill` is Slurm on pools, in order of arrival, and `priority` is the same with the jobs' weights as their
priorities. Each takes about five minutes, and needs Slurm 24.11 or later. GPUs are simulated, and jobs sleep.
Exits 1 if modes met on a GPU, a job failed, or the planner finished no more weight than backfill.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import os
import random
import sys
import time
from collections import defaultdict

from support.cluster import start_cluster

from slurm_fraction.core.request import Mode
from slurm_fraction.planner.model import PlannedJob
from slurm_fraction.planner.simulator import workload
from slurm_fraction.planner.simulator.replay import ReplayedRun, Task, measure, replay
from slurm_fraction.planner.simulator.scenario import Scenario
from slurm_fraction.sandbox import host

# So short a run needs a high load to form a queue, and without a queue there is no order to choose.
NODES, GPUS_PER_NODE, JOBS, HORIZON, LOAD = 4, 4, 300, 130, 1.5
GPUS = NODES * GPUS_PER_NODE
#: The longest run, in seconds, for each time limit in minutes. Slurm has no limit below a minute.
LIMITS = {1: 4, 4: 16, 16: math.inf}
SLURM_CONF = (
    "SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,"
    "bf_interval=1,bf_resolution=1,bf_continue,bf_max_job_test=500"
)
POLICIES = ("backfill", "planner", "priority")
SCRIPT = 'echo "${{SLURM_FRACTION_GPU_UUIDS:-none}} $EPOCHREALTIME"; sleep {run:.2f}; echo "$EPOCHREALTIME"'


def make_tasks(seed):
    """The simulator's default mix, up to four GPUs a job, with a tenth of timeslice fractions on two."""
    draw = random.Random(seed)
    entries = workload.generated_jobs(JOBS, seed).entries
    shapes = []
    for entry in entries:
        doubled = entry.shape.mode is Mode.TIMESLICE and draw.random() < 0.1
        gpus = 2 if doubled else min(entry.shape.gpus, GPUS_PER_NODE)
        shapes.append(entry.shape._replace(gpus=gpus, size=entry.shape.size // 10 * 10, cpu=0, ram=0))
    lengths = [min(20, max(0.4, draw.lognormvariate(0, 1.3))) for _ in shapes]
    scale = LOAD * GPUS * HORIZON / sum(s.demand(workload.UNITS) * n for s, n in zip(shapes, lengths))
    submits = sorted(draw.uniform(0, HORIZON) for _ in shapes)
    tasks = []
    for entry, shape, length, submit in zip(entries, shapes, lengths, submits):
        minutes = next(limit for limit, longest in LIMITS.items() if length * scale <= longest)
        tasks.append(Task(PlannedJob(entry.name, shape, submit, 60 * minutes, entry.weight), length * scale))
    return tasks


def options(job):
    shape = job.shape
    gres = f"gpu:{shape.gpus}" + (
        f",gpu_frac:{shape.size // 10},mode:{shape.mode.value}" if shape.size else ""
    )
    return [f"--gres={gres}", "--nodes=1", f"--time={job.limit // 60}", f"--qos=w{job.weight}"]


def on_slurm(tasks, priority_weight, **layout):
    """Return each job's run, by the job's own clock, and its GPUs."""
    conf = f"{SLURM_CONF}\nAccountingStorageEnforce=associations,qos\nPriorityWeightQOS={priority_weight}"
    with start_cluster(nodes=NODES, gpus=GPUS_PER_NODE, driver=580, slurm_conf=conf, **layout) as c:
        additions = [["qos", f"w{weight}", f"Priority={weight}"] for weight in (1, 2, 4)]
        for words in [
            *additions,
            ["account", "lab"],
            ["user", c.alice, "account=lab", "qos=normal,w1,w2,w4"],
        ]:
            c.run("sacctmgr", "-i", "add", *words, user=c.admin)
        c.wait_for(lambda: not c.run("sbatch", "--test-only", "--qos=w4", "--wrap=:", check=False).returncode)
        zero, ids = time.time(), []
        for job, run, *_ in tasks:
            time.sleep(max(0, zero + job.submit - time.time()))
            ids.append(c.sbatch(*options(job), script=SCRIPT.format(run=run)))
        deadline = time.time() + 5 * HORIZON
        while c.out("squeue", "--noheader") and time.time() < deadline:
            time.sleep(2)
        ran = []
        for (job, *_), words in zip(tasks, (c.output(number).split() for number in ids)):
            if len(words) == 3:
                start, end = float(words[1]) - zero, float(words[2]) - zero
                ran.append((ReplayedRun(Task(job, end - start), start, end), words[0].split(",")))
        return ran


def audit(ran):
    """Count overlaps of the modes on a GPU, changes of mode, and fractions that got several GPUs."""
    by_gpu, several = defaultdict(list), 0
    for ((job, *_), start, end, _), gpus in ran:
        if job.shape.size:
            several += len(set(gpus)) == job.shape.gpus > 1
            for gpu in gpus:
                by_gpu[gpu].append((start, end, job.shape.mode))
    mixed = changes = 0
    for spans in map(sorted, by_gpu.values()):
        mixed += sum(a[2] is not b[2] and b[0] < a[1] for a, b in itertools.combinations(spans, 2))
        changes += sum(a[2] is not b[2] for a, b in zip(spans, spans[1:]))
    return mixed, changes, several


def report(label, runs):
    outcome = measure(runs, GPUS, HORIZON)
    print(
        f"{label:20} weighted completions {outcome.weighted_completions:.0f}, done {outcome.jobs_completed}, "
        f"utilisation {outcome.utilization_pct:.1f}%, wait {outcome.mean_wait_hours * 3600:.1f} s "
        f"(at most {outcome.max_wait_hours * 3600:.0f})",
        flush=True,
    )
    return outcome.weighted_completions


def main(names):
    if not set(names) <= set(POLICIES):
        sys.exit(__doc__)
    release = host.slurm_release()
    if release < (24, 11):
        print("Skipped: Place needs Slurm 24.11 or later; try scripts/in-debian 24.11.")
        return 0
    tasks = make_tasks(seed=1)
    wide = sum(job.shape.size > 0 and job.shape.gpus > 1 for job, *_ in tasks)
    print(f"Slurm {release[0]}.{release[1]:02}, {os.cpu_count()} cores, {JOBS} jobs on {GPUS} GPUs")
    node = workload.node(GPUS_PER_NODE)
    pooled = node._replace(pools=(Mode.TIMESLICE,) * (GPUS_PER_NODE - 1) + (Mode.SM,))
    # The jobs only sleep, so spreading has nothing to gain, and both sides pack.
    planner = {"order": True, "max_boost": 100_000}
    planned = {"placement": "planner", "fraction": {"spread": False, "planner": planner}}
    on_pools = {"sm_gpus": 1, "fraction": {"spread": False}}
    sound, weights = True, {}
    for policy in names or POLICIES:
        hardware, layout = (node, planned) if policy == "planner" else (pooled, on_pools)
        scenario = Scenario(policy, "dynamic", spread=False)
        report(f"{policy}, simulated", replay([hardware] * NODES, tasks, scenario))
        with contextlib.redirect_stdout(io.StringIO()):
            ran = on_slurm(tasks, 0 if policy == "backfill" else 1000, **layout)
        weights[policy] = report(f"{policy}, Slurm", [run for run, _ in ran])
        mixed, changes, several = audit(ran)
        print(
            f"  {len(ran)} of {JOBS} ended well; modes met {mixed} times and changed {changes} times; "
            f"{several} of {wide} fractions got two GPUs; load average {os.getloadavg()[1]:.1f}",
            flush=True,
        )
        sound &= len(ran) == JOBS and not mixed and several == wide
    return 0 if sound and weights.get("planner", math.inf) > weights.get("backfill", 0) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
