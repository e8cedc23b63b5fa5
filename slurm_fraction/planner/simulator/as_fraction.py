"""A job that held whole GPUs or MIG slices, as the fraction that `report` would advise for it."""

from __future__ import annotations

import math

from slurm_fraction.core import single_run
from slurm_fraction.core.headroom import fitting_mib
from slurm_fraction.core.record import Record
from slurm_fraction.core.request import Mode
from slurm_fraction.core.sm_use import most_sm_pct
from slurm_fraction.planner.simulator import alone
from slurm_fraction.planner.simulator.workload import UNITS, Entry
from slurm_fraction.slurm.gpu_models import mig_slice

# Notes for the user. Each takes a number of jobs.
_SHRUNK = "Taken for timeslice fractions that fit their measured peak: {}, which held whole GPUs."
_ASSUMED = "Taken to have had GPUs of the usual size for their type, which --gpu-memory overrides: {}."
_UNSIZED = "Left whole, because the size of their GPUs is unknown, which --gpu-memory supplies: {}."
_UNMEASURED = "Left whole, because their GPU memory was not measured, or only in part: {}."
_UNFINISHED = "Left whole, because they failed or were cut short, and may need more than their peak: {}."
_SAMPLED = (
    "Taken to be as busy throughout as their highest sample of gres/gpuutil, even one of 100%, for lack of "
    "a mean: {}. That is a worst case for sharing."
)
_SLICED = (
    "Taken for timeslice fractions of their slice's part of a GPU, or less where their peak is known: {}, "
    "which held MIG slices. Count the cards as the cluster's GPUs. A row for whole GPUs gives each slice one."
)


def of(entry: Entry, held: alone.Held, record: Record, state: str, model: str) -> tuple[Entry, list[str]]:
    """The entry to replay, and the notes that apply to it. `model` is the type in its AllocTRES."""
    _, sm_pct = held.alone(most_sm_pct(record))
    needed = single_run.needed_mib(record, state, held.seconds)
    part, notes = 1.0, []
    if needed is not None and single_run.could_be_fraction(record, needed):
        # Its share is the larger of its memory and the time in which it kept the GPU busy.
        part = min(max((needed or fitting_mib(1)) / record.req_mib, (sm_pct or 0) / 100), 1 - 1 / UNITS)
        notes = [_SHRUNK, *alone.assumptions(record)]
        if record.number("size_assumed"):
            notes.append(_ASSUMED)
    elif record.peak_mib is None:
        notes = [_UNMEASURED]
    elif not record.req_mib:
        notes = [_UNSIZED]
    elif needed is None:
        notes = [_UNFINISHED]
    if sm_pct is None and (sm_pct := record.number("sm_peak_pct")) and part < 1:
        notes.append(_SAMPLED)
    slices = [mig_slice(name) for name in model.split("+")]
    if any(slices):
        # Where a job's GPUs differ, each is taken to be like the largest.
        of_card = max(each.part if each else 1 for each in slices)
        notes = [_SLICED, *(notes[1:] if part < 1 else ())]
        part, sm_pct = part * of_card, sm_pct and sm_pct * of_card
    # Rounding down lets the seven slices of a GPU fit it again.
    size = max(math.floor(UNITS * part), 1) if any(slices) else math.ceil(round(UNITS * part, 6))
    shape = entry.shape._replace(size=size, mode=Mode.TIMESLICE) if size < UNITS else entry.shape
    return entry._replace(shape=shape, sm_pct=sm_pct), notes
