"""A record for a whole-GPU job that has none, from what was measured of it and what is known of its GPUs."""

from __future__ import annotations

import re
from functools import lru_cache

from slurm_fraction.core.headroom import fitting_mib
from slurm_fraction.core.record import NOT_MEASURED, Record
from slurm_fraction.core.single_run import largest_fraction_mib
from slurm_fraction.slurm.db.gpu_use import SLURM, GpuUse
from slurm_fraction.slurm.gpu_models import usual_mib

#: The largest size of the models that come in several. `usual_mib` gives the smallest.
_LARGEST_GIB = {"p100": 16, "v100": 32, "a100": 80, "h100": 96, "gh200": 144, "b200": 192}
_STATES_A_SIZE = re.compile(r"\dgb?(?![a-z])")


def record_of(use: GpuUse, model: str, stated_mib: int | None, site_mib: int | None = None) -> Record:
    """Its `req_mib` is the size of a GPU, or 0 if that is unknown.

    `model` is the type in AllocTRES, `stated_mib` is from `--gpu-memory`, and `site_mib` from fraction.yaml.
    """
    peak, most = use.peak_mib, use.gpu_mib or (model and site_mib) or _most_mib(model)
    # One size is stated for all jobs, so it cannot make a smaller model any larger.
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


@lru_cache(maxsize=256)
def _most_mib(model: str) -> int | None:
    """The most memory that a GPU of this name can have. Of several models, the smallest counts."""
    sizes = []
    for name in model.lower().split("+"):
        words = [] if _STATES_A_SIZE.search(name) else re.split("[^a-z0-9]", name)
        sizes.append(next((_LARGEST_GIB[w] * 1024 for w in words if w in _LARGEST_GIB), usual_mib(name)))
    return min(filter(None, sizes), default=None)
