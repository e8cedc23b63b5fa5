"""A record for a whole-GPU job that has none, from what was measured of it and what is known of its GPUs."""

from __future__ import annotations

from slurm_fraction.core.headroom import fitting_mib
from slurm_fraction.core.record import NOT_MEASURED, Record
from slurm_fraction.core.single_run import largest_fraction_mib
from slurm_fraction.slurm.db.gpu_use import SLURM, GpuUse
from slurm_fraction.slurm.gpu_models import most_mib, usual_mib


def record_of(use: GpuUse, model: str, stated_mib: int | None, site_mib: int | None = None) -> Record:
    """Make the record. Its `req_mib` is the size of one GPU, or 0 if that is unknown.

    `model` is the type in AllocTRES, `stated_mib` comes from `--gpu-memory`, and `site_mib` from
    fraction.yaml.
    """
    peak, most = use.peak_mib, use.gpu_mib or (model and site_mib) or most_mib(model)
    # `--gpu-memory` gives one size for all jobs, so it must not make a smaller model any larger.
    size = use.gpu_mib or (stated_mib and min(stated_mib, most or stated_mib)) or site_mib
    assumed = None if size else usual_mib(model)
    if peak and peak > (size or most or peak):
        peak = None
    if assumed and (peak or 0) > assumed:
        assumed = None
    size = size or assumed or 0
    record = Record(NOT_MEASURED, "none", use.gpus, size, size, None, None, use.sm_pct)
    is_sum = use.source == SLURM and use.gpus > 1
    # A sum over several GPUs can show that a fraction would do, but never that it would not.
    if peak and not (is_sum and size and fitting_mib(peak) > largest_fraction_mib(record)):
        record = record._replace(peak_mib=peak, end="ok")
    return record.plus(
        gpu_mib=size or None,
        source=use.source or None,
        sm_peak_pct=use.sm_peak_pct,
        size_assumed=1 if assumed else None,
        tasks_unknown=1 if use.tasks_unknown else None,
    )
