"""The size that holds a peak, with room for what sampling missed."""

from __future__ import annotations

from slurm_fraction.core.record import UNSEEN_MIB

HEADROOM_PCT = 15


def fitting_mib(peak_mib: int) -> int:
    """In whole GiB."""
    return (
        -(-max(peak_mib * (100 + HEADROOM_PCT), peak_mib and (peak_mib + UNSEEN_MIB) * 100) // 102400) * 1024
    )
