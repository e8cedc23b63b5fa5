"""The names of ours that users may put in `--gres`. Slurm's clients refuse any that `GresTypes` lacks."""

from __future__ import annotations

from slurm_fraction.core.config import Config

#: The names that users may put in `--gres`. Slurm's clients refuse any that `GresTypes` lacks.
GRES_NAMES = (
    "gpu_mem",
    "vram",
    "gpu_frac",
    "gpu_mem_limit",
    "gpu_frac_limit",
    "mode",
    "gpu_sm",
    "gpu_weight",
    "gpu_retry",
)
#: Only a site with the idle guard needs this one.
IDLE_GRES = "gpu_idle"


def gres_names(config: Config) -> tuple[str, ...]:
    """What `GresTypes` must have for this site's fractions."""
    return (*GRES_NAMES, IDLE_GRES) if config.idle else GRES_NAMES
