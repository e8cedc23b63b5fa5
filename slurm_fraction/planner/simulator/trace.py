"""Node and job lists in the CSV format of Alibaba's GPU-sharing trace."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from slurm_fraction.core.errors import FractionError, suggest
from slurm_fraction.core.request import Mode
from slurm_fraction.planner.model import TOP_WEIGHT, Hardware, Shape
from slurm_fraction.planner.simulator import input_file
from slurm_fraction.planner.simulator.csv_table import TraceRow, rows
from slurm_fraction.planner.simulator.workload import UNITS, Entry, Timing, Workload, node
from slurm_fraction.text.table import Table

MOST_GPUS_PER_NODE = 256
MOST_GPUS = 100_000
_LONGEST_SPEC = 500
_WEIGHTS = {"ls": TOP_WEIGHT, "guaranteed": TOP_WEIGHT, "burstable": 2, "be": 1, "": 1}
_JOB_COLUMNS = (
    *("name", "num_gpu", "gpu_milli", "cpu_milli", "memory_mib", "gpu_spec", "qos", "mode"),
    *("creation_time", "scheduled_time", "deletion_time", "time_limit", "sm_pct"),
)
_MODES = {mode.value: mode for mode in Mode}


@contextlib.contextmanager
def _table(path: Path, required: list[str]) -> Iterator[Table]:
    with input_file.opened(path) as file:
        input_file.refuse_excess(path, file, "rows")
        yield Table(file, str(path), required)


def read_nodes(path: Path) -> list[Hardware]:
    nodes, total = [], 0
    with _table(path, ["gpu", "cpu_milli", "memory_mib"]) as table:
        for row in rows(table, ["gpu", "cpu_milli", "memory_mib", "model"]):
            gpus = row.number("gpu")
            total += gpus
            if gpus > MOST_GPUS_PER_NODE:
                raise row.fault(f"gpu is {gpus}, but a node can have at most {MOST_GPUS_PER_NODE}")
            if total > MOST_GPUS:
                raise row.fault(f"the nodes have more than the limit of {MOST_GPUS:,} GPUs")
            model = row.text("model").lower()
            nodes.append(node(gpus, row.number("cpu_milli"), row.number("memory_mib"), model))
    if not total:
        raise FractionError(f"{path} lists no node with a GPU")
    return nodes


def read_jobs(path: Path) -> Workload:
    with _table(path, ["num_gpu", "gpu_milli"]) as table:
        entries, says_percent = [], False
        for row in rows(table, _JOB_COLUMNS):
            entries.append(_entry(row))
            says_percent = says_percent or row.text("sm_pct").endswith("%")
    workload = Workload(entries, modes_known=table.column("mode") is not None)
    for column, assumed in (("cpu_milli", "CPUs"), ("memory_mib", "RAM")):
        if table.column(column) is None:
            workload.notes.append(f"{path.name} has no column {column}, so jobs need no {assumed}.")
    if table.column("qos") is None:
        modes = "" if workload.modes_known else " and every fraction is timeslice"
        workload.notes.append(f"{path.name} has no column qos, so all jobs weigh the same{modes}.")
    if not says_percent:
        workload.notes += _check_scale(path, [entry.sm_pct for entry in entries if entry.sm_pct])
    return workload


def _check_scale(path: Path, sm_pcts: list[float]) -> list[str]:
    """Refuse what looks like shares of one, which a measurement can push a little past 1. Returns notes."""
    if not sm_pcts or max(sm_pcts) >= 2:
        return []
    if share := next((value for value in sm_pcts if value != 1), None):
        raise FractionError(
            f"{path}: sm_pct looks like shares of one, since it has {share:g} and nothing above "
            f"{max(sm_pcts):g}, but it counts percent. Multiply the column by 100, or if the jobs really are "
            f"that idle, write a percent sign, as in {share:g}%"
        )
    return [f"No sm_pct in {path.name} is above 1. It is read as percent, so 1 means 1%."]


def _entry(row: TraceRow) -> Entry:
    gpus, milli = row.number("num_gpu"), row.number("gpu_milli")
    if milli > UNITS:
        raise row.fault(f"gpu_milli is {milli}, but it counts thousandths of each GPU: at most {UNITS}")
    if bool(gpus) != bool(milli):
        raise row.fault(f"num_gpu is {gpus} and gpu_milli is {milli}: both must be 0, or neither")
    qos, mode = row.text("qos").lower(), row.text("mode").lower()
    if qos not in _WEIGHTS:
        raise row.fault(f"unknown qos {row.text('qos')[:40]!r}; choose from LS, Guaranteed, Burstable, BE")
    if mode and mode not in _MODES:
        raise row.fault(f"unknown mode {mode[:40]!r}; {suggest(mode, _MODES)}")
    size = milli % UNITS
    if len(row.text("gpu_spec")) > _LONGEST_SPEC:
        raise row.fault(f"gpu_spec is longer than the limit of {_LONGEST_SPEC} characters")
    models = _models(row.text("gpu_spec"))
    shape = Shape(
        gpus,
        size,
        row.number("cpu_milli"),
        row.number("memory_mib"),
        _MODES.get(mode, Mode.SM if qos == "ls" else Mode.TIMESLICE) if size else None,
        models=models if models and gpus else None,
    )
    return Entry(row.text("name")[:40], shape, _WEIGHTS[qos], _timing(row), row.percent("sm_pct"))


@lru_cache(maxsize=1024)
def _models(spec: str) -> frozenset[str]:
    return frozenset(filter(None, map(str.strip, spec.lower().split("|"))))


def _timing(row: TraceRow) -> Timing | None:
    submit, start, end = map(row.optional, ("creation_time", "scheduled_time", "deletion_time"))
    limit = row.optional("time_limit")
    if submit is None or start is None or end is None:
        return None
    if end < start:
        raise row.fault(f"deletion_time {end} is before scheduled_time {start}")
    return Timing(submit, end - start, limit or None)
