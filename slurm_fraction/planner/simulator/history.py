"""A site's own jobs, from saved `sacct` output."""

from __future__ import annotations

import re
from pathlib import Path
from typing import BinaryIO

from slurm_fraction.core import record
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.request import Mode
from slurm_fraction.core.sizes import parse_mib
from slurm_fraction.planner.model import NO_LIMIT, WHOLE, Shape, weight_of
from slurm_fraction.planner.simulator import input_file
from slurm_fraction.planner.simulator.csv_table import whole_number
from slurm_fraction.planner.simulator.workload import UNITS, Entry, Timing, Workload
from slurm_fraction.slurm.gres import parse_tres
from slurm_fraction.text.table import Table
from slurm_fraction.text.terminal import count
from slurm_fraction.text.times import parse_duration, parse_time

_HEADER = re.compile(
    r"job[ _]?id.*(alloc|req)[ _]?tres|(alloc|req)[ _]?tres.*job[ _]?id|^\W*jobid\b", re.I | re.M
)
_NO_LIMIT = ("", "unlimited", "partition_limit", "invalid")


def is_history(file: BinaryIO) -> bool:
    with input_file.decoded(file) as text:
        start = text.read(4096)
    return _HEADER.search(start) is not None and "gpu_milli" not in start.lower()


def read_jobs(path: Path, file: BinaryIO, shards_per_gpu: int | None) -> Workload:
    input_file.refuse_excess(path, file, "rows with a GRES", mark="gres/")
    table = Table(file, str(path))
    name, tres = table.require("JobID", "JobIDRaw"), table.require("AllocTRES")
    times = [table.require(column) for column in ("Submit", "Start", "End")]
    limit, priority = table.require("Timelimit"), table.column("Priority")
    comments = [at for at in map(table.column, ("AdminComment", "SystemComment")) if at is not None]
    entries, unfinished, unrecorded = [], 0, 0
    for values in table.rows():
        if "." in values[name]:
            continue
        try:
            submit, start, end = (parse_time(values[at]) for at in times)
            if submit is None or start is None or end is None:
                unfinished += 1
                continue
            if end < start:
                raise ValueError("End is before Start")
            shape = _shape(parse_tres(values[tres].lower()), [values[at] for at in comments], shards_per_gpu)
            timing = Timing(submit, end - start, _limit(values[limit]))
            rank = 0 if priority is None else whole_number("Priority", values[priority])
        except (ValueError, FractionError) as error:
            raise FractionError(f"{path}:{table.line}: {error}") from None
        if shape:
            unrecorded += bool(shape.size) and not any(record.PREFIX in values[at] for at in comments)
            entries.append(Entry(values[name].strip()[:40], shape, rank, timing))
    if table.broken:
        raise FractionError(f"{path}:{table.first_broken_line}: the row does not have the header's columns")
    highest = max((entry.weight for entry in entries), default=0)
    workload = Workload([e._replace(weight=weight_of(e.weight, highest)) for e in entries], modes_known=True)
    if unfinished:
        workload.notes.append(
            f"Left out, because they never started or had not ended: {count(unfinished, 'job')}."
        )
    if unrecorded:
        workload.notes.append(
            f"Taken for timeslice, because they have no record: {count(unrecorded, 'fraction')}."
        )
    if priority is None:
        workload.notes.append(f"{path.name} has no column Priority, so all jobs weigh the same.")
    return workload


def _limit(text: str) -> int:
    return NO_LIMIT if text.strip().lower() in _NO_LIMIT else max(1, parse_duration(text))


def _gres(tres: dict[str, str], name: str) -> int:
    """A site may track a GRES as a whole, by type, or both."""
    if name in tres:
        return whole_number(name, tres[name])
    return sum(whole_number(key, value) for key, value in tres.items() if key.startswith(f"{name}:"))


def _shape(tres: dict[str, str], comments: list[str], shards_per_gpu: int | None) -> Shape | None:
    """None for a job without GPUs."""
    gpus, shards = _gres(tres, "gres/gpu"), _gres(tres, "gres/shard")
    size, mode, nodes = WHOLE, None, max(1, whole_number("node", tres.get("node", "1")))
    if shards:
        if not shards_per_gpu:
            raise ValueError("this job used shards: say with --shards-per-gpu how many make one GPU")
        usage = next(filter(None, map(record.record_in, comments)), None)
        gpus = max(nodes, usage.gpus if usage else 0, -(-shards // shards_per_gpu))
        size = max(1, shards * UNITS // (gpus * shards_per_gpu)) % UNITS
        mode = Mode(usage.mode) if usage else Mode.TIMESLICE
    if not gpus:
        return None
    memory = tres.get("mem", "0")
    ram = parse_mib(f"{memory}m" if memory[-1].isdigit() else memory)
    cpu = 1000 * whole_number("cpu", tres.get("cpu", "0"))
    return Shape(-(-gpus // nodes), size, cpu // nodes, ram // nodes, mode if size else None, nodes)
