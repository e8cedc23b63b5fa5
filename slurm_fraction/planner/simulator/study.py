"""A whole comparison: reading the input, running each scenario several times, and averaging."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from slurm_fraction.core.errors import FractionError
from slurm_fraction.planner.chooser import possible
from slurm_fraction.planner.model import Hardware
from slurm_fraction.planner.simulator import history, input_file, trace
from slurm_fraction.planner.simulator.pack import pack
from slurm_fraction.planner.simulator.replay import measure, replay, timeline
from slurm_fraction.planner.simulator.scenario import Scenario, Sharing, suggest_sm_gpus
from slurm_fraction.planner.simulator.workload import (
    Entry,
    Workload,
    generated_jobs,
    generated_nodes,
    node,
    with_generated_times,
)
from slurm_fraction.text.terminal import count

#: A function that is called with the part of the work that is done, from 0 to 1.
Progress = Callable[[float], None]
Figures = dict[str, Any]

_GENERATED_JOBS = 2000


@dataclass(frozen=True)
class Setup:
    """The options of `simulate`. Nodes and jobs that are not given are generated."""

    policies: tuple[str, ...]
    nodes: Path | None = None
    #: The number of nodes, and of GPUs on each. Such nodes have CPUs and RAM for any job, and GPUs of any
    #: model.
    cluster: tuple[int, int] | None = None
    jobs: Path | None = None
    shards_per_gpu: int | None = None
    #: The memory of a GPU, for whole-GPU jobs whose peak sacct's output has.
    gpu_memory: int | None = None
    #: Whether both modes may share a GPU. With None they may only if the input does not state each job's
    #: mode.
    mixing: bool | None = None
    sm_gpus: int | None = None
    #: The SM use to give every job of a replay, in place of the input's.
    sm_pct: float | None = None
    #: Whether the planner and the pools spread. None has them spread unless no job can be slowed.
    spread: bool | None = None
    seed: int = 42


@dataclass(frozen=True)
class Study:
    experiment: str
    gpus: int
    jobs: int
    #: The chosen policies, then the same workload on pools and on whole GPUs.
    results: list[tuple[Scenario, Figures]]
    suggested_sm_gpus: int | None
    notes: list[str]


def study_packing(setup: Setup, runs: int, progress: Progress = lambda done: None) -> Study:
    nodes, workload = _read(setup, default_nodes=32)
    shapes, gpus = [entry.shape for entry in workload.entries], _gpus(nodes)
    suggested = suggest_sm_gpus(((shape, 1) for shape in shapes), gpus)
    scenarios = _scenarios(setup, workload, "first-fit", suggested, gpus, spread=False)
    results = []
    for done, scenario in enumerate(scenarios):
        packings = []
        for run in range(runs):
            packings.append(pack(nodes, shapes, scenario, setup.seed + run))
            progress((done + (run + 1) / runs) / len(scenarios))
        spread = stdev(packing.allocated_pct for packing in packings) if runs > 1 else None
        results.append((scenario, {**_mean(packings), "allocated_sd": spread}))
    if unfit := len(shapes) - len(_fitting(workload.entries, nodes, Scenario("first-fit"))):
        workload.notes.append(f"Always dropped, because they fit none of these nodes: {count(unfit, 'job')}.")
    return Study("pack", gpus, len(shapes), results, suggested, workload.notes)


def study_replay(
    setup: Setup,
    loads: Sequence[float] = (),
    since: float = 0,
    longest_run: float | None = None,
    progress: Progress = lambda done: None,
) -> Study:
    nodes, workload = _read(setup, default_nodes=4)
    gpus = _gpus(nodes)
    entries = _replayable(workload, nodes, setup.seed, since, longest_run)
    entries = _with_sm_use(entries, setup.sm_pct, workload.notes)
    spread = _spreads(setup, entries, workload.notes)
    suggested = suggest_sm_gpus(((e.shape, e.timing.run) for e in entries if e.timing), gpus)
    scenarios = []
    for scenario in _scenarios(setup, workload, "backfill", suggested, gpus, spread=spread):
        if unfit := len(entries) - len(_fitting(entries, nodes, scenario)):
            workload.notes.append(f"No row for {scenario.label}: {count(unfit, 'job')} could never start.")
        else:
            scenarios.append(scenario)
    timelines = [timeline(entries, gpus, load) for load in loads] or [timeline(entries, gpus, None)]
    results = []
    for done, scenario in enumerate(scenarios):
        outcomes = []
        for tasks, horizon in timelines:
            outcomes.append(measure(replay(nodes, tasks, scenario), gpus, horizon))
            progress((done + len(outcomes) / len(timelines)) / len(scenarios))
        results.append((scenario, _mean(outcomes)))
    if any(figures["jobs_timed_out"] for _, figures in results):
        workload.notes.append(
            "Slurm would kill a job that is slowed past its time limit. Here it runs to its end, "
            "and counts as timed out, not as completed."
        )
    if not any(figures["max_wait_hours"] for _, figures in results):
        workload.notes.append("No job ever waited. To form a queue, try a smaller --cluster with --load 1.2.")
    return Study("replay", gpus, len(entries), results, suggested, workload.notes)


def _gpus(nodes: Sequence[Hardware]) -> int:
    return sum(len(hardware.units) for hardware in nodes)


def _read_jobs(path: Path, setup: Setup) -> Workload:
    with input_file.opened(path) as file:
        if history.is_history(file):
            return history.read_jobs(path, file, setup.shards_per_gpu, setup.gpu_memory)
    return trace.read_jobs(path)


def _read(setup: Setup, default_nodes: int) -> tuple[list[Hardware], Workload]:
    if setup.jobs is None:
        workload = generated_jobs(_GENERATED_JOBS, setup.seed)
    else:
        workload = _read_jobs(setup.jobs, setup)
    if not any(entry.shape.gpus for entry in workload.entries):
        raise FractionError(f"{setup.jobs} lists no job with a GPU")
    if setup.nodes:
        return trace.read_nodes(setup.nodes), workload
    if setup.cluster is None:
        workload.notes.append(
            f"The {default_nodes} nodes are generated; give yours with --nodes or --cluster."
        )
        return generated_nodes(default_nodes), workload
    workload.entries = [
        e._replace(shape=e.shape._replace(cpu=0, ram=0, models=None)) for e in workload.entries
    ]
    return [node(setup.cluster[1])] * setup.cluster[0], workload


def _scenarios(
    setup: Setup, workload: Workload, stock: str, suggested: int | None, gpus: int, *, spread: bool
) -> list[Scenario]:
    """`stock` is the policy that stands for Slurm when it does not spread."""
    if setup.sm_gpus is not None and setup.sm_gpus > gpus:
        raise FractionError(f"--sm-gpus is {setup.sm_gpus}, but the cluster has {count(gpus, 'GPU')}")
    mixing = not workload.modes_known if setup.mixing is None else setup.mixing
    sharing: Sharing = "mixed" if mixing else "dynamic"
    scenarios = [Scenario(name, sharing, spread=spread) for name in dict.fromkeys(setup.policies)]
    on_pools = "spread" if spread else stock
    if suggested is not None:
        if setup.sm_gpus is not None:
            scenarios.append(Scenario(on_pools, "pools", setup.sm_gpus))
        elif not mixing and 0 < suggested < gpus:
            scenarios.append(Scenario(on_pools, "pools", suggested))
        scenarios.append(Scenario(stock, "whole"))
    return scenarios


def _fitting(entries: Sequence[Entry], nodes: Sequence[Hardware], scenario: Scenario) -> list[Entry]:
    """The jobs that fit the empty cluster."""
    fitting = possible(scenario.hardware(nodes), (scenario.shape(entry.shape) for entry in entries))
    return [entry for entry in entries if scenario.shape(entry.shape) in fitting]


def _replayable(
    workload: Workload, nodes: Sequence[Hardware], seed: int, since: float, longest_run: float | None
) -> list[Entry]:
    entries = workload.entries

    def keep(kept: list[Entry], reason: str) -> list[Entry]:
        if not kept:
            raise FractionError(f"no job is left to replay: all that remain {reason}")
        if len(kept) < len(entries):
            workload.notes.append(
                f"Left out, because they {reason}: {count(len(entries) - len(kept), 'job')}."
            )
        return kept

    entries = keep([entry for entry in entries if entry.shape.gpus], "use no GPU")
    entries = keep(_fitting(entries, nodes, Scenario("first-fit")), "fit none of these nodes")
    if not any(entry.timing for entry in entries):
        workload.notes.append("Arrivals and run times are generated, because the jobs come without them.")
        entries = with_generated_times(entries, _gpus(nodes), seed)
    entries = keep([entry for entry in entries if entry.timing], "never ran")
    entries = keep([e for e in entries if e.timing and e.timing.submit >= since], "came before --since")
    if longest_run is None:
        return entries
    return [e._replace(timing=t._replace(run=min(t.run, longest_run))) for e in entries if (t := e.timing)]


def _with_sm_use(entries: list[Entry], sm_pct: float | None, notes: list[str]) -> list[Entry]:
    """Settle each job's SM use, and note what was assumed. It matters only for fractions."""
    if sm_pct is not None:
        notes.append(
            f"Taken to keep their GPUs {sm_pct:g}% busy, as --sm-pct says: {count(len(entries), 'job')}."
        )
        return [entry._replace(sm_pct=sm_pct) for entry in entries]
    unknown = sum(1 for entry in entries if entry.shape.size and entry.sm_pct is None)
    if not unknown:
        return entries
    if all(entry.sm_pct is None for entry in entries):
        notes.append(
            f"No job has an sm_pct, so no slowdown was assumed for {count(unknown, 'fraction')}, "
            "and the figures are a best case. --sm-pct 100 gives the worst."
        )
        return entries
    notes.append(
        f"Taken to keep their GPUs 100% busy, because they have no sm_pct: {count(unknown, 'fraction')}."
    )
    return [entry._replace(sm_pct=100) if entry.sm_pct is None else entry for entry in entries]


def _spreads(setup: Setup, entries: Sequence[Entry], notes: list[str]) -> bool:
    if setup.spread is not None:
        return setup.spread
    if any(entry.sm_pct for entry in entries):
        return True
    if "planner" in setup.policies and any(entry.shape.size for entry in entries):
        notes.append("With no slowdown the planner packs, as with `spread: false`. --spread has it spread.")
    return False


def _mean(results: Sequence[Any]) -> Figures:
    """Average dataclasses field by field."""
    figures: Figures = {}
    for field in dataclasses.fields(results[0]):
        values = [getattr(result, field.name) for result in results]
        if isinstance(values[0], tuple):
            figures[field.name] = [fmean(point) for point in zip(*values)]
        else:
            figures[field.name] = None if values[0] is None else fmean(values)
    return figures
