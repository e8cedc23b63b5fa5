"""The planner's mean turnaround beside that of whole GPUs, packing and spreading, with slowdown.

    python benchmarks/planner_turnaround.py                            the workloads that it was tuned on
    python benchmarks/planner_turnaround.py --ablate                   the same, with each part left out
    python benchmarks/planner_turnaround.py JOBS.csv single_data.csv   Alibaba's trace with Lucid's jobs

docs/benchmarks.md says whose files these are. Load is as for `simulate replay --load`, unless a table counts
it in whole GPUs. Exits 1 if the planner is more than 2% above the best of the three at any load, or less
than 20% below it where jobs ask for 1.2 times the GPUs' memory.
"""

from __future__ import annotations

import csv
import math
import random
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from slurm_fraction.planner import policies
from slurm_fraction.planner.model import WHOLE, Shape
from slurm_fraction.planner.rules import LeastLoaded
from slurm_fraction.planner.simulator import trace, workload
from slurm_fraction.planner.simulator.replay import replay, timeline
from slurm_fraction.planner.simulator.scenario import Scenario
from slurm_fraction.planner.simulator.workload import HOUR, UNITS

LOADS = (0.3, 0.45, 0.6, 0.9, 1.2)
SEEDS = range(3)
MOST_ABOVE, LEAST_BELOW = 0.02, 0.2
BASELINES = {
    "whole GPUs": Scenario("backfill", "whole"),
    "packing": Scenario("backfill"),
    "spreading": Scenario("spread"),
}
#: The trace is nearly empty before this second.
TRACE_BEGINS = 9_936_000
#: Lucid's jobs are given their measured memory on a GPU of this size.
GPU_MIB = 24 * 1024


def generated(seed):
    """The simulator's own jobs, with SM use that is uniform from 0 to 100%."""
    draw = random.Random(f"sm_pct {seed}")
    jobs = [job._replace(sm_pct=draw.randint(0, 100)) for job in workload.generated_jobs(1500, seed).entries]
    return workload.with_generated_times(jobs, 32, seed)


def generated_small(seed):
    """Every job for one GPU is a small fraction."""
    draw = random.Random(seed)
    return [
        entry._replace(shape=Shape(1, draw.choice((60, 125, 125, 250, 400))))
        if entry.shape.gpus == 1
        else entry
        for entry in generated(seed)
    ]


def trace_jobs(path):
    """The jobs of the published replay: without CPUs and RAM, and cut to a day."""
    return [
        entry._replace(
            shape=Shape(entry.shape.gpus, entry.shape.size),
            timing=entry.timing._replace(run=min(entry.timing.run, 24 * HOUR)),
        )
        for entry in trace.read_jobs(path).entries
        if entry.shape.gpus and entry.timing and entry.timing.submit >= TRACE_BEGINS
    ]


def with_lucids_jobs(entries, measured, seed, *, resized):
    """Give each job the SM use of one of Lucid's. If `resized`, a job for one GPU also takes its memory."""
    draws = random.Random(seed).choices(measured, k=len(entries))
    jobs = []
    for entry, row in zip(entries, draws):
        size = math.ceil(UNITS * float(row["gmem"]) / GPU_MIB)
        shape = Shape(1, size) if resized and entry.shape.gpus == 1 else entry.shape
        jobs.append(entry._replace(shape=shape, sm_pct=float(row["gpu_util"])))
    return jobs


def tasks_at(entries, gpus, load, *, in_whole_gpus):
    if in_whole_gpus:
        asked = sum(entry.shape.demand(UNITS) * entry.timing.run for entry in entries)
        whole = sum(entry.shape._replace(size=WHOLE).demand(UNITS) * entry.timing.run for entry in entries)
        load *= asked / whole
    return timeline(entries, gpus, load)[0]


def ablations():
    """Each is the planner with one part left out."""
    whole = policies.planner

    def changed(change):
        return patch.object(policies, "planner", lambda cluster, spread: change(whole(cluster)))

    return {
        "never spreads": changed(lambda policy: replace(policy, rule=policy.packing_rule, packing_rule=None)),
        "never packs": changed(lambda policy: replace(policy, packing_rule=None)),
        "by memory, not jobs": changed(lambda policy: replace(policy, rule=LeastLoaded())),
        "in arrival order": changed(lambda policy: replace(policy, merit=lambda job: 1, pace=None)),
    }


def compare(title, nodes, workloads, variants, loads=LOADS, *, in_whole_gpus=False):
    """Print the mean turnaround in hours, and return whether the planner meets its targets."""
    gpus = sum(len(node.units) for node in nodes)
    lists = [
        [tasks_at(jobs, gpus, load, in_whole_gpus=in_whole_gpus) for jobs in workloads] for load in loads
    ]

    def row(name, scenario):
        hours = [
            fmean(run.end - run.task.job.submit for tasks in each for run in replay(nodes, tasks, scenario))
            / HOUR
            for each in lists
        ]
        print(f"  {name:22}", *(f"{value:8.3f}" for value in hours), flush=True)
        return hours

    print(f"\n{title}, on {gpus} GPUs\n  {'load':22}", *(f"{load:8}" for load in loads))
    best = [min(hours) for hours in zip(*(row(name, scenario) for name, scenario in BASELINES.items()))]
    excess = [hours / least - 1 for hours, least in zip(row("planner", Scenario("planner")), best)]
    print(f"  {'against the best':22}", *(f"{value:+8.1%}" for value in excess))
    for name, variant in variants.items():
        with variant:
            row(name, Scenario("planner"))
    return max(excess) <= MOST_ABOVE and (in_whole_gpus or excess[-1] <= -LEAST_BELOW)


def on_generated(variants):
    nodes = workload.generated_nodes(4)
    return [
        compare("Generated", nodes, [generated(seed) for seed in SEEDS], variants),
        compare("Generated, small fractions", nodes, [generated_small(seed) for seed in SEEDS], variants),
    ]


def on_trace(job_list, singles):
    entries, nodes = trace_jobs(job_list), [workload.node(8)] * 8
    with singles.open(newline="") as file:
        measured = list(csv.DictReader(file))
    as_asked = [with_lucids_jobs(entries, measured, seed, resized=False) for seed in SEEDS]
    resized = [with_lucids_jobs(entries, measured, seed, resized=True) for seed in SEEDS]
    small = "The trace with Lucid's SM use and memory"
    return [
        compare("The trace with Lucid's SM use", nodes, as_asked, {}),
        compare(f"{small}, by load in whole GPUs", nodes, resized, {}, (*LOADS, 2.4), in_whole_gpus=True),
        compare(small, nodes, resized, {}, (1.2,)),
    ]


def main(arguments):
    if len(arguments) == 2:
        met = on_trace(*map(Path, arguments))
    elif arguments in ([], ["--ablate"]):
        met = on_generated(ablations() if arguments else {})
    else:
        sys.exit(__doc__)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
