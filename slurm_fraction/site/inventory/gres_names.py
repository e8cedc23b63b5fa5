"""The names of ours that users may put in `--gres`. Slurm's clients refuse any that `GresTypes` lacks."""

from __future__ import annotations

from slurm_fraction.core.config import Config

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
#: `GresTypes` needs this name only where the idle guard is on.
IDLE_GRES = "gpu_idle"


def required_types(config: Config) -> list[str]:
    """The names that `GresTypes` must have for this site's fractions."""
    names = ["gpu", "shard", *GRES_NAMES]
    if config.idle:
        names.append(IDLE_GRES)
    return names
