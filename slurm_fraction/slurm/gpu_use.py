"""What a whole-GPU job used, by others' measurements: Jobstats' comment, or the figures of Slurm's steps."""

from __future__ import annotations

import base64
import json
import math
import re
import zlib
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from slurm_fraction.core.sizes import MIB
from slurm_fraction.slurm.gpu_models import whole_gpus

JOBSTATS_PREFIX = "JS1:"
JOBSTATS, SLURM = "jobstats", "slurm"
#: sacct's columns for `step_of`.
STEP_COLUMNS = ("TRESUsageInMax", "TRESUsageInTot", "NTasks")

_JOBSTATS = re.compile(r"(?<!\S)JS1:([A-Za-z0-9+/]{20,}=*)")
_MOST_UNPACKED = 4 << 20
_MOST_BYTES = 1 << 50
_MEMORY = re.compile(r"gres/gpumem=(\d{1,15}(?:\.\d{1,9})?)([KMGT]?)")
_BUSY = re.compile(r"gres/gpuutil=(\d{1,9})")


class GpuUse(NamedTuple):
    """Sizes are per GPU. None means not measured."""

    source: str
    #: The most on any one GPU. Slurm's figures give an upper bound.
    peak_mib: int | None
    gpus: int
    gpu_mib: int | None = None
    #: The mean SM use, and the highest sample of it.
    sm_pct: int | None = None
    sm_peak_pct: int | None = None
    #: Whether it had to be assumed that each GPU ran one task.
    tasks_assumed: bool = False


class Step(NamedTuple):
    start: float
    end: float
    #: Of its largest task, over all the GPUs of that task.
    task_mib: float
    task_busy_pct: int | None
    total_mib: float | None
    tasks: int | None
    gpus: int


def from_jobstats(comment: str, gpus: int) -> GpuUse | None:
    """None for `JS1:Short`, `JS1:None`, a job without GPUs and a damaged value. `gpus` is 0 if unknown."""
    match = _JOBSTATS.search(comment)
    if match is None:
        return None
    try:
        text = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(base64.b64decode(match[1]), _MOST_UNPACKED)
        nodes = list(json.loads(text)["nodes"].values())
        used, totals, busy = (
            [value for node in nodes for value in node.get(key, {}).values() if _is_figure(value)]
            for key in ("gpu_used_memory", "gpu_total_memory", "gpu_utilization")
        )
    except (ValueError, zlib.error, LookupError, TypeError, AttributeError, RecursionError):
        return None
    gpus = gpus or max(len(used), len(totals))
    if not gpus:
        return None
    return GpuUse(
        JOBSTATS,
        (math.ceil(max(used) / MIB) or None) if len(used) >= gpus else None,
        gpus,
        int(min(totals, default=0) // MIB) or None,
        min(round(fmean(busy)), 100) if len(busy) >= gpus else None,
    )


def _is_figure(value: object) -> bool:
    return isinstance(value, (int, float)) and 0 <= value < _MOST_BYTES


def _mib(usage: str) -> float | None:
    match = _MEMORY.search(usage)
    return float(match[1]) * 1024 ** " KMGT".index(match[2] or " ") / MIB if match else None


def step_of(job_id: str, texts: Sequence[str], tres: str, start: int | None, end: int | None) -> Step | None:
    """Read `STEP_COLUMNS`. Slurm writes 0 where it cannot measure, so such a step gives None."""
    largest, total, tasks = texts
    task_mib, busy = _mib(largest), _BUSY.search(largest)
    if not task_mib:
        return None
    total_mib, tasks = _mib(total), tasks.strip()
    if tasks.isdecimal() and len(tasks) < 10:
        number = int(tasks)
    elif job_id.strip().endswith((".batch", ".interactive")):
        number = 1
    else:
        number = math.ceil((total_mib or 0) / task_mib)
    times: tuple[float, float] = (start, max(end, start + 1)) if start and end else (-math.inf, math.inf)
    return Step(*times, task_mib, int(busy[1]) if busy else None, total_mib, number or None, whole_gpus(tres))


def from_steps(steps: Sequence[Step], gpus: int) -> GpuUse | None:
    """Tasks are taken to be spread evenly over their step's GPUs, and steps that overlap to share a GPU."""
    if not steps or not gpus:
        return None
    memory, busy = [], []
    for step in steps:
        each = math.ceil((step.tasks or 1) / (step.gpus or gpus))
        mib = min(step.task_mib * each, max(step.total_mib or math.inf, step.task_mib))
        memory.append(math.ceil(mib))
        busy.append((step.task_busy_pct or 0) * each)
    return GpuUse(
        SLURM,
        _most_at_once(steps, memory),
        gpus,
        sm_peak_pct=min(_most_at_once(steps, busy), 100) or None,
        tasks_assumed=any(step.tasks is None for step in steps),
    )


def _most_at_once(steps: Sequence[Step], amounts: Sequence[int]) -> int:
    changes = [(step.start, amount) for step, amount in zip(steps, amounts)]
    changes += [(step.end, -amount) for step, amount in zip(steps, amounts)]
    held = most = 0
    for _, change in sorted(changes):
        held += change
        most = max(most, held)
    return most


def best_of(jobstats: GpuUse | None, steps: Sequence[Step], gpus: int) -> GpuUse | None:
    """Jobstats measures each GPU, so its peak comes first. Without one, it may still know the GPU's size."""
    slurms = None if jobstats and jobstats.peak_mib else from_steps(steps, gpus)
    if slurms and jobstats:
        return slurms._replace(gpu_mib=jobstats.gpu_mib, sm_pct=jobstats.sm_pct)
    return slurms or jobstats
