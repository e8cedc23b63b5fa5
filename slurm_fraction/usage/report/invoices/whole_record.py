"""The record of a whole-GPU job that has none, with what the site's settings say of its GPUs."""

from __future__ import annotations

from collections.abc import Sequence

from slurm_fraction.core.record import Record
from slurm_fraction.slurm.db import gpu_use, whole_job
from slurm_fraction.slurm.gpu_models import model_in
from slurm_fraction.usage.report.invoices.hardware import SiteHardware
from slurm_fraction.usage.report.sacct.rows import Row, WholeGpuJob


def record_of(
    row: Row, whole: WholeGpuJob, names: Sequence[str], hardware: SiteHardware, stated_mib: int | None
) -> Record:
    """`names` are the models of the job's GPUs, if known, and `stated_mib` comes from `--gpu-memory`."""
    use = gpu_use.best_of(whole.jobstats, whole.steps, whole.gpus)
    site_mib = hardware.whole_mib(names)
    model = "+".join(names) or model_in(row.tres or "")
    record = whole_job.record_of(use, model, None if names and site_mib else stated_mib, site_mib)
    return record.plus(
        nodes=row.nodes if whole.gpus > 1 else None,
        offered_mib=hardware.offered_by(names) if record.req_mib == site_mib else None,
    )
