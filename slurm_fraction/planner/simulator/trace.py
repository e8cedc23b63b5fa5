"""Node and job lists in the CSV format of Alibaba's GPU-sharing trace."""

from __future__ import annotations

from pathlib import Path

from slurm_fraction.errors import FractionError, suggest
from slurm_fraction.planner.model import TOP_WEIGHT, Hardware, Shape
from slurm_fraction.planner.simulator.csv_table import CsvTable, Row, read_text
from slurm_fraction.planner.simulator.workload import UNITS, Entry, Timing, Workload, node
from slurm_fraction.request import Mode

MOST_GPUS_PER_NODE = 256
_WEIGHTS = {"ls": TOP_WEIGHT, "guaranteed": TOP_WEIGHT, "burstable": 2, "be": 1, "": 1}
_MODES = {mode.value: mode for mode in Mode}


def read_nodes(path: Path) -> list[Hardware]:
    nodes = []
    for row in CsvTable(path, read_text(path), ["gpu", "cpu_milli", "memory_mib"]).rows():
        gpus = row.number("gpu")
        if gpus > MOST_GPUS_PER_NODE:
            raise row.fault(f"gpu is {gpus}, but a node can have at most {MOST_GPUS_PER_NODE}")
        nodes.append(node(gpus, row.number("cpu_milli"), row.number("memory_mib"), row.text("model").lower()))
    if not any(hardware.units for hardware in nodes):
        raise FractionError(f"{path} lists no node with a GPU")
    return nodes


def read_jobs(path: Path, text: str) -> Workload:
    table = CsvTable(path, text, ["num_gpu", "gpu_milli"])
    entries = [_entry(row) for row in table.rows()]
    workload = Workload(entries, modes_known="mode" in table.columns)
    for column, assumed in (("cpu_milli", "CPUs"), ("memory_mib", "RAM")):
        if column not in table.columns:
            workload.notes.append(f"{path.name} has no column {column}, so jobs need no {assumed}.")
    if "qos" not in table.columns:
        modes = "" if workload.modes_known else " and every fraction is timeslice"
        workload.notes.append(f"{path.name} has no column qos, so all jobs weigh the same{modes}.")
    return workload


def _entry(row: Row) -> Entry:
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
    models = frozenset(filter(None, map(str.strip, row.text("gpu_spec").lower().split("|"))))
    shape = Shape(
        gpus,
        size,
        row.number("cpu_milli"),
        row.number("memory_mib"),
        _MODES.get(mode, Mode.SM if qos == "ls" else Mode.TIMESLICE) if size else None,
        models=models if models and gpus else None,
    )
    return Entry(row.text("name"), shape, _WEIGHTS[qos], _timing(row))


def _timing(row: Row) -> Timing | None:
    submit, start, end = map(row.optional, ("creation_time", "scheduled_time", "deletion_time"))
    limit = row.optional("time_limit")
    if submit is None or start is None or end is None:
        return None
    if end < start:
        raise row.fault(f"deletion_time {end} is before scheduled_time {start}")
    return Timing(submit, end - start, limit or None)
