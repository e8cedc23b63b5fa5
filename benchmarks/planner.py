"""The planner's speed, and the simulated figures in docs/benchmarks.md.

    python benchmarks/planner.py                         one planning pass, and generated workloads
    python benchmarks/planner.py NODES.csv JOBS.csv      the same, then the trace and resampled forms of it

Times are CPU times. Exits 1 if a pass is over its budget.
"""

from __future__ import annotations

import random
import statistics
import sys
import time
from pathlib import Path

from slurm_fraction.core.request import Request, SubmittedFraction
from slurm_fraction.planner import policies
from slurm_fraction.planner.cluster import Cluster
from slurm_fraction.planner.hold import HOLD_SECONDS
from slurm_fraction.planner.live.decide import Switches, decide
from slurm_fraction.planner.live.setbacks import Setbacks
from slurm_fraction.planner.live.snapshot import GresPerNode, NodeSnapshot, QueueEntry, Snapshot
from slurm_fraction.planner.model import PlannedJob, Slot
from slurm_fraction.planner.scheduler import Scheduler
from slurm_fraction.planner.simulator import trace, views, workload
from slurm_fraction.planner.simulator.pack import pack
from slurm_fraction.planner.simulator.scenario import Scenario
from slurm_fraction.planner.simulator.study import Setup, study_packing, study_replay
from slurm_fraction.planner.simulator.workload import UNITS
from slurm_fraction.slurm.jobs.lookup import SlurmJob as Allocation
from slurm_fraction.slurm.nodes.node_gpus import NodeGpu

LOADS = [1.18 + 0.005 * step for step in range(9)]
#: The trace is nearly empty before this second.
TRACE_BEGINS = 9_936_000
ORDERS = ("fifo", "backfill", "priority", "planner")
RULES = ("first-fit", "best-fit", "fgd", "planner")


def jobs(count, seed):
    entries = workload.with_generated_times(workload.generated_jobs(count, seed).entries, count, seed)
    return [
        PlannedJob(e.name, e.shape, at, workload.usual_limit(e.timing.run), e.weight)
        for at, e in enumerate(entries)
    ]


def policy_pass(nodes, running, waiting):
    """From nothing: build the cluster, learn the mix, queue the jobs, and plan. Returns the starts."""
    cluster = Cluster(nodes)
    scheduler = Scheduler(cluster, policies.planner(cluster))
    for job, placement in running:
        cluster.start(job, placement, 0)
        scheduler.policy.observe(job.shape)
    for job in waiting:
        scheduler.submit(job)
    return scheduler.plan(len(waiting)).starts


def as_snapshot(nodes, running, waiting):
    """The same state as the service would have read it from Slurm, with a shard for each unit."""

    def entry(number, job, **fields):
        shape = job.shape
        gres = GresPerNode("shard", None, shape.size) if shape.size else GresPerNode("gpu", None, shape.gpus)
        asked = SubmittedFraction(shape.size, Request(shape.mode)) if shape.size else None
        needs = {"cpus": shape.cpu, "ram_mib": shape.ram, "gres": (gres,), "submitted": asked}
        times = {"submit": job.submit, "limit": job.limit, "end": job.limit}
        rank = {"priority": job.weight, "partitions": frozenset("p"), "reason": "Priority"}
        return QueueEntry(number, str(number), **needs, **times, **rank, **fields)

    cluster, entries, allocations = Cluster(nodes), [], {}
    for number, (job, ((node, gpus),)) in enumerate(running):
        cluster.start(job, (Slot(node, gpus),), 0)
        entries.append(entry(number, job, pending=False, node_list=f"n{node}"))
        held = (
            ({f"n{node}": dict.fromkeys(gpus, job.shape.size)}, {})
            if job.shape.size
            else ({}, {f"n{node}": gpus})
        )
        allocations[number] = Allocation(number, str(number), 0, "RUNNING", 0, 0, 0, "", *held)
    entries += [
        entry(number, job, begin=HOLD_SECONDS if job.shape.size else 0)
        for number, job in enumerate(waiting, len(running))
    ]
    live = []
    for at, room in enumerate(cluster.rooms):
        gpus = tuple(
            NodeGpu(gpu, f"a_g{gpu}", UNITS, UNITS - free, False) for gpu, free in enumerate(room.free)
        )
        host = (room.hardware.cpu, room.cpu, 1, room.hardware.ram, room.ram)
        live.append(NodeSnapshot(f"n{at}", gpus, True, frozenset("p"), frozenset(), *host))
    return Snapshot(len(waiting), tuple(live), tuple(entries), allocations)


def service_pass(snapshot):
    """A policy pass, with the translation from and to Slurm's terms and a reason for every job."""
    decisions = decide(snapshot, Switches(True, True, True, max_boost=1000, shard_mib=1), Setbacks())
    return [decision for decision in decisions if decision.action == "start"]


def timed(function, *arguments):
    seconds = []
    for _ in range(5):
        began = time.process_time()
        starts = function(*arguments)
        seconds.append(time.process_time() - began)
    return statistics.median(seconds), len(starts)


def speed():
    within = True
    print("One pass (median of 5)")
    for gpus, count, budget in ((64, 30, 0.015), (6212, 10_000, 1.0)):
        nodes = workload.generated_nodes(gpus // 8) + [workload.node(4, 48_000, 384 * 1024)] * (gpus % 8 // 4)
        full, waiting = policy_pass(nodes, [], jobs(2 * gpus, seed=1)), jobs(count, seed=2)
        busy = random.Random(1).sample(full, len(full) * 9 // 10)
        for state, running in (("a tenth of the jobs just ended", busy), ("empty", [])):
            seconds, started = timed(policy_pass, nodes, running, waiting)
            in_service, _ = timed(service_pass, as_snapshot(nodes, running, waiting))
            within &= seconds <= budget
            print(
                f"  {gpus:,} GPUs, {state}, {started:,} of {count:,} start: {seconds * 1000:.1f} ms, "
                f"{seconds / budget:.2f} of the budget; in the service {in_service * 1000:.1f} ms"
            )
    return within


def show(title, study):
    print(f"\n{title}", *list(views.as_text(study, None))[: len(study.results) + 2], sep="\n", flush=True)


def generated():
    print("\nGenerated workloads on 32 GPUs without slowdown, the mean of 8 seeds")
    studies = [study_replay(Setup(ORDERS, seed=seed)) for seed in range(8)]
    for rows in zip(*(study.results[: len(ORDERS)] for study in studies)):
        keys = [key for key, value in rows[0][1].items() if isinstance(value, float)]
        means = (f"{key}={statistics.fmean(figures[key] for _, figures in rows):.1f}" for key in keys)
        print(f"  {rows[0][0].label}:", *means, flush=True)
    show("Generated packing", study_packing(Setup(RULES), runs=30))


def resampled(nodes, shapes):
    draw = random.Random(1)
    models = sorted({node.models[0] for node in nodes if node.models})

    def favouring(wanted, factor):
        return draw.choices(shapes, [factor if wanted(shape) else 1 for shape in shapes], k=len(shapes))

    def with_models(shape):
        return shape._replace(models=frozenset(draw.sample(models, 2))) if draw.random() < 1 / 3 else shape

    forms = {
        "multi-GPU jobs x8": favouring(lambda shape: shape.gpus > 1, 8),
        "fractions x8": favouring(lambda shape: shape.size, 8),
        "jobs without GPUs x2": favouring(lambda shape: not shape.gpus, 2),
        "uniform fractions": [s._replace(size=draw.randrange(50, 950, 50)) if s.size else s for s in shapes],
        "a third name two models": [with_models(s) if s.gpus == 1 else s for s in shapes],
    }
    print("\nResampled packing, allocated % (the mean of 3)")
    for name, form in forms.items():
        runs = {rule: [pack(nodes, form, Scenario(rule), seed) for seed in range(3)] for rule in RULES}
        means = (f"{rule}={statistics.fmean(run.allocated_pct for run in runs[rule]):.2f}" for rule in RULES)
        print(f"  {name}:", *means, flush=True)


def on_trace(nodes, job_list):
    for count in (8, 1):
        setup = Setup(ORDERS, cluster=(count, 8), jobs=job_list)
        show("Replay", study_replay(setup, LOADS, TRACE_BEGINS, 24 * workload.HOUR))
    for mixing in (True, False):
        show("Packing", study_packing(Setup(RULES, nodes=nodes, jobs=job_list, mixing=mixing), runs=10))
    entries = trace.read_jobs(job_list).entries
    resampled(trace.read_nodes(nodes), [entry.shape for entry in entries])


def main(paths):
    if len(paths) not in (0, 2):
        sys.exit(__doc__)
    within = speed()
    generated()
    if paths:
        on_trace(*map(Path, paths))
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
