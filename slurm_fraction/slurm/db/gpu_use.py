"""What a whole-GPU job used, as Jobstats measured it or as Slurm's accounting of its steps shows."""

from __future__ import annotations

import base64
import json
import math
import re
import zlib
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from slurm_fraction.core.sizes import MIB
from slurm_fraction.slurm.gpu_models import nodes_in

JOBSTATS_PREFIX = "JS1:"
JOBSTATS, SLURM = "jobstats", "slurm"
#: sacct's columns for `step_of`.
STEP_COLUMNS = ("TRESUsageInMax", "TRESUsageInTot", "NTasks")

_JOBSTATS = re.compile(r"(?<!\S)JS1:([A-Za-z0-9+/]{20,}=*)")
_JOBSTATS_KEYS = ("gpu_used_memory", "gpu_total_memory", "gpu_utilization")
_MOST_UNPACKED = 4 << 20
#: No GPU has this much. NVML's "not available" is 2**64 - 1, and Slurm adds that up like any other size.
_MOST_BYTES = 1 << 40
# Slurm prints INFINITE64 as NONE and leaves NO_VAL64 out. It prints other huge values in full, or in P.
_MEMORY = re.compile(r"gres/gpumem=(\d{1,15})(\.\d{1,9})?([KMGT]?)(?![^,\s])")
_BUSY = re.compile(r"gres/gpuutil=(\d{1,6})(?![^,\s])")
_SCRIPTS = ("batch", "interactive")


class GpuUse(NamedTuple):
    """Sizes are per GPU. None means not measured."""

    source: str
    #: The most memory in use on any one GPU. From Slurm's figures this is an upper bound.
    peak_mib: int | None
    gpus: int
    gpu_mib: int | None = None
    #: The mean SM use, and the highest sample of it.
    sm_pct: int | None = None
    sm_peak_pct: int | None = None
    #: The most that Jobstats saw, even if it missed some of the GPUs.
    seen_mib: int = 0
    #: Whether the peak is unknown because sacct's output lacks a step's number of tasks.
    tasks_unknown: bool = False


class Step(NamedTuple):
    #: The step's number. None for a step with a name such as `batch`, and in a heterogeneous job, whose
    #: components share the numbers.
    number: int | None
    start: float = -math.inf
    end: float = math.inf
    #: The most memory that the step can have had on one GPU, or None if that is unknown.
    mib: int | None = None
    busy_pct: int | None = None
    tasks_unknown: bool = False


def from_jobstats(comment: str, gpus: int) -> GpuUse | None:
    """Read Jobstats' summary in a job's comment. `gpus` is the job's number of GPUs, or 0 if unknown.

    Returns None for `JS1:Short`, `JS1:None`, a job without GPUs and a damaged value.
    """
    match = _JOBSTATS.search(comment)
    if match is None:
        return None
    try:
        text = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(base64.b64decode(match[1]), _MOST_UNPACKED)
        listed = [gpu for node in json.loads(text)["nodes"].values() for gpu in _gpus_of(node)]
    except (ValueError, zlib.error, LookupError, TypeError, AttributeError, RecursionError):
        return None
    gpus = gpus or len(listed)
    if not gpus:
        return None
    used = [size for size, _, _ in listed if _is_within(size, 1, _MOST_BYTES)]
    totals = [size for _, size, _ in listed if _is_within(size, MIB, _MOST_BYTES)]
    busy = [pct for _, _, pct in listed if _is_within(pct, 0, 100)]
    every = max(gpus, len(listed))
    seen_mib = math.ceil(max(used, default=0) / MIB)
    return GpuUse(
        JOBSTATS,
        seen_mib if len(used) == every else None,
        gpus,
        int(min(totals) // MIB) if len(totals) == every else None,
        round(fmean(busy)) if len(busy) == every else None,
        seen_mib=seen_mib,
    )


def _gpus_of(node: Any) -> list[tuple[Any, ...]]:
    """The values of `_JOBSTATS_KEYS` for each GPU that any of them names."""
    tables = [node.get(key, {}) for key in _JOBSTATS_KEYS]
    return [tuple(table.get(gpu) for table in tables) for gpu in set().union(*tables)]


def _is_within(value: Any, least: int, most: int) -> bool:
    return type(value) in (int, float) and least <= value <= most


def _mib(usage: str) -> float | None:
    match = _MEMORY.search(usage)
    if match is None:
        return None
    whole, decimals, unit = match.groups("")
    # By default sacct prints only halves, which are exact. With --units it rounds to two decimals.
    rounding = 0 if decimals.rstrip("0") in ("", ".5") else 0.005
    return float((float(whole + decimals) + rounding) * 1024 ** " KMGT".index(unit or " ") / MIB)


def step_of(step_id: str, texts: Sequence[str], tres: str, start: int | None, end: int | None) -> Step | None:
    """Read a step's `STEP_COLUMNS`. Returns None for a step that only started the others.

    Slurm writes 0 both for no use and for use that it could not see. A 0 is taken for no use only in the
    batch, interactive and extern steps, since a step that was started with srun is there to do the work.
    """
    largest, total, tasks = texts
    job, _, name = step_id.strip().partition(".")
    task_mib = _mib(largest)
    if name in (*_SCRIPTS, "extern") and task_mib == 0:
        return None
    if name == "extern" and "gres/gpumem" not in largest:
        return None
    number = _count(name) if "+" not in job else None
    if not task_mib or task_mib * MIB > _MOST_BYTES:
        return Step(number)
    # A task's figure is the sum over its GPUs, and Slurm does not say which GPUs those were.
    # So all the tasks of a node may have had all their memory on one GPU.
    on_a_node = 1 if name in _SCRIPTS else _most_on_a_node(_count(tasks.strip()), tres)
    bounds = [task_mib * on_a_node] if on_a_node else []
    if (total_mib := _mib(total)) and total_mib >= task_mib:
        bounds.append(total_mib)
    if not bounds:
        return Step(number, tasks_unknown=True)
    busy = _busy_pct(total) or _busy_pct(largest) * (on_a_node or 0)
    times: tuple[float, float] = (start, max(end, start + 1)) if start and end else (-math.inf, math.inf)
    return Step(number, *times, math.ceil(min(bounds)), busy or None)


def _count(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 10 else None


def _most_on_a_node(tasks: int | None, tres: str) -> int | None:
    """The most tasks that a step can have had on one node, since each of its other nodes had at least one."""
    nodes = nodes_in(tres)
    return max(tasks - nodes + 1, 1) if tasks and nodes else tasks


def _busy_pct(usage: str) -> int:
    match = _BUSY.search(usage)
    return int(match[1]) if match else 0


def from_steps(steps: Sequence[Step], gpus: int) -> GpuUse | None:
    """A job's use, from its steps.

    Steps that overlap in time are taken to share a GPU. A step that is missing or was not measured leaves the
    peak unknown.
    """
    if not steps or not gpus:
        return None
    numbers = {step.number for step in steps if step.number is not None}
    # Slurm counts a job's steps from 0. A period given to sacct hides those that lie outside it.
    if len(numbers) <= max(numbers, default=-1) or any(step.mib is None for step in steps):
        return GpuUse("", None, gpus, tasks_unknown=any(step.tasks_unknown for step in steps))
    busy = [step.busy_pct or 0 for step in steps]
    return GpuUse(
        SLURM,
        _most_at_once(steps, [step.mib or 0 for step in steps]),
        gpus,
        sm_peak_pct=min(_most_at_once(steps, busy), 100) if all(busy) else None,
    )


def _most_at_once(steps: Sequence[Step], amounts: Sequence[int]) -> int:
    changes = [(step.start, amount) for step, amount in zip(steps, amounts)]
    changes += [(step.end, -amount) for step, amount in zip(steps, amounts)]
    held = most = 0
    for _, change in sorted(changes):
        held += change
        most = max(most, held)
    return most


def best_of(jobstats: GpuUse | None, steps: Sequence[Step], gpus: int) -> GpuUse:
    """Combine the two sources.

    Jobstats measures each GPU, so its peak is preferred. Where it has no peak, it may still know the GPU's
    size and SM use.
    """
    slurms = None if jobstats and jobstats.peak_mib else from_steps(steps, gpus)
    if slurms and jobstats:
        peak_mib = slurms.peak_mib and max(slurms.peak_mib, jobstats.seen_mib)
        return slurms._replace(peak_mib=peak_mib, gpu_mib=jobstats.gpu_mib, sm_pct=jobstats.sm_pct)
    return slurms or jobstats or GpuUse("", None, gpus)
