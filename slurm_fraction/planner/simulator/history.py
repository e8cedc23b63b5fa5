"""A site's own jobs, from saved `sacct` output."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from pathlib import Path
from typing import BinaryIO

from slurm_fraction.core import record
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.request import Mode
from slurm_fraction.core.sizes import parse_mib
from slurm_fraction.planner.model import NO_LIMIT, WHOLE, Shape, weight_of
from slurm_fraction.planner.simulator import alone, as_fraction, input_file
from slurm_fraction.planner.simulator.csv_table import whole_number
from slurm_fraction.planner.simulator.workload import UNITS, Entry, Timing, Workload
from slurm_fraction.slurm import gpu_models
from slurm_fraction.slurm.db import gpu_use, whole_job
from slurm_fraction.slurm.durations import parse_duration
from slurm_fraction.slurm.gres import parse_tres
from slurm_fraction.text.table import Table
from slurm_fraction.text.terminal import count
from slurm_fraction.text.times import parse_time

_HEADER = re.compile(
    r"job[ _]?id.*(alloc|req)[ _]?tres|(alloc|req)[ _]?tres.*job[ _]?id|^\W*jobid\b", re.I | re.M
)
_NO_LIMIT = ("", "unlimited", "partition_limit", "invalid")
# Notes for the user. Each takes a number of jobs.
_SUSPENDED = "Replayed without the time in which they were suspended: {}."
_CUT_OFF = (
    "Given only the work that they had done when they reached their time limit: {}. They had more, so their "
    "turnaround is too low, and they count as timed out only where sharing slows them to that limit."
)


def is_history(file: BinaryIO) -> bool:
    with input_file.decoded(file) as text:
        start = text.read(4096)
    return _HEADER.search(start) is not None and "gpu_milli" not in start.lower()


def read_jobs(path: Path, file: BinaryIO, shards_per_gpu: int | None, gpu_mib: int | None = None) -> Workload:
    input_file.refuse_excess(path, file, "rows with a GRES", mark="gres/")
    table = Table(file, str(path))
    name, tres = table.require("JobID", "JobIDRaw"), table.require("AllocTRES")
    times = [table.require(column) for column in ("Submit", "Start", "End")]
    limit, priority = table.require("Timelimit", "TimelimitRaw"), table.column("Priority")
    in_minutes = table.column("Timelimit") is None
    suspended, state = table.column("Suspended"), table.column("State")
    usage_columns = [table.column(column) for column in gpu_use.STEP_COLUMNS]
    comments = [at for at in map(table.column, ("AdminComment", "SystemComment")) if at is not None]
    entries: list[Entry] = []
    unfinished = unrecorded = 0
    fates: Counter[str] = Counter()
    # The job that the latest entry came from, while it holds whole GPUs and its steps may follow.
    whole: list[str] | None = None
    held = alone.Held(0, 0)
    steps: list[gpu_use.Step] = []

    def settle() -> None:
        if whole:
            allocated = whole[tres].lower()
            usage = _record_of_whole(allocated, [whole[at] for at in comments], steps, gpu_mib)
            ending = "" if state is None else whole[state].strip().upper().partition(" ")[0]
            model = gpu_models.model_in(allocated)
            entries[-1], notes = as_fraction.of(entries[-1], held, usage, ending, model)
            fates.update(notes)
        steps.clear()

    for values in table.rows():
        try:
            if "." in values[name]:
                if whole and values[name].strip().partition(".")[0] == whole[name].strip():
                    texts = ["" if at is None else values[at] for at in usage_columns]
                    start, end = (parse_time(values[at]) for at in times[1:])
                    if step := gpu_use.step_of(values[name], texts, values[tres], start, end):
                        steps.append(step)
                continue
            settle()
            whole = None
            submit, start, end = (parse_time(values[at]) for at in times)
            if submit is None or start is None or end is None:
                unfinished += 1
                continue
            if end < start:
                raise ValueError("End is before Start")
            held = _held(end - start, "" if suspended is None else values[suspended])
            allocated = parse_tres(values[tres].lower())
            is_fraction = bool(_gres(allocated, "gres/shard"))
            usage = _record([values[at] for at in comments]) if is_fraction else None
            shape = _shape(allocated, usage, shards_per_gpu)
            timing = Timing(submit, held.seconds - held.suspended, _limit(values[limit], in_minutes))
            rank = 0 if priority is None else whole_number("Priority", values[priority])
        except (ValueError, FractionError) as error:
            raise FractionError(f"{path}:{table.line}: {error}") from None
        if shape:
            unrecorded += bool(shape.size) and not any(record.PREFIX in values[at] for at in comments)
            cut_off = _was_cut_off(timing, None if state is None else values[state])
            entry = Entry(values[name].strip()[:40], shape, rank, timing, cut_off=cut_off)
            if usage:
                run, sm_pct = alone.by_record(held, usage)
                entry = entry._replace(timing=timing._replace(run=run), sm_pct=sm_pct)
            entries.append(entry)
            if usage and shape.size:
                fates.update(alone.assumptions(usage))
            if held.suspended:
                fates[_SUSPENDED] += 1
            if cut_off:
                fates[_CUT_OFF] += 1
            whole = None if shape.size or "gres/shard" in values[tres] else values
    settle()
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
    workload.notes += [fate.format(count(number, "job")) for fate, number in fates.items()]
    if suspended is None:
        workload.notes.append(f"{path.name} has no column Suspended, so any suspended time counts as work.")
    if priority is None:
        workload.notes.append(f"{path.name} has no column Priority, so all jobs weigh the same.")
    return workload


def _limit(text: str, in_minutes: bool) -> int:
    if text.strip().lower() in _NO_LIMIT:
        return NO_LIMIT
    return max(1, 60 * whole_number("TimelimitRaw", text) if in_minutes else parse_duration(text))


def _held(seconds: int, suspended_text: str) -> alone.Held:
    try:
        suspended = parse_duration(suspended_text.strip() or "0")
    except ValueError as error:
        raise ValueError(f"Suspended: {error}") from None
    if suspended > seconds:
        raise ValueError("Suspended is longer than the time from Start to End")
    return alone.Held(seconds, suspended)


def _was_cut_off(timing: Timing, state: str | None) -> bool:
    """Whether the job's time limit ended it. Without its state, the run time has to tell."""
    if state is None:
        return timing.run >= (timing.limit or NO_LIMIT)
    return state.strip().upper() in ("TIMEOUT", "TO")


def _record(comments: list[str]) -> record.Record | None:
    return next(filter(None, map(record.record_in, comments)), None)


def _record_of_whole(
    tres: str, comments: list[str], steps: list[gpu_use.Step], gpu_mib: int | None
) -> record.Record:
    """A whole-GPU job's own record, or else one from Jobstats or its steps, as `report` makes it."""
    with contextlib.suppress(FractionError):
        if own := _record(comments):
            return own
    gpus = gpu_models.whole_gpus(tres)
    jobstats = next(filter(None, (gpu_use.from_jobstats(text, gpus) for text in comments)), None)
    return whole_job.record_of(gpu_use.best_of(jobstats, steps, gpus), gpu_models.model_in(tres), gpu_mib)


def _gres(tres: dict[str, str], name: str) -> int:
    """A site may track a GRES as a whole, by type, or both."""
    if name in tres:
        return whole_number(name, tres[name])
    return sum(whole_number(key, value) for key, value in tres.items() if key.startswith(f"{name}:"))


def _shape(tres: dict[str, str], usage: record.Record | None, shards_per_gpu: int | None) -> Shape | None:
    """None for a job without GPUs."""
    gpus, shards = _gres(tres, "gres/gpu"), _gres(tres, "gres/shard")
    size, mode, nodes = WHOLE, None, max(1, whole_number("node", tres.get("node", "1")))
    if shards:
        if not shards_per_gpu:
            raise ValueError("this job used shards: say with --shards-per-gpu how many make one GPU")
        gpus = max(nodes, usage.gpus if usage else 0, -(-shards // shards_per_gpu))
        size = max(1, shards * UNITS // (gpus * shards_per_gpu)) % UNITS
        mode = Mode.SM if usage and usage.mode == Mode.SM else Mode.TIMESLICE
    if not gpus:
        return None
    memory = tres.get("mem", "0")
    ram = parse_mib(f"{memory}m" if memory[-1].isdigit() else memory)
    cpu = 1000 * whole_number("cpu", tres.get("cpu", "0"))
    return Shape(-(-gpus // nodes), size, cpu // nodes, ram // nodes, mode if size else None, nodes)
