"""What a run says of the size that it needs. `report` and `gpu_mem:auto` go by the same rules."""

from __future__ import annotations

from slurm_fraction.core.record import UNSEEN_MIB

HEADROOM_PCT = 15
#: Notebooks and servers end by being cancelled. A job that is cancelled sooner was probably a mistake.
_SERVED_SECONDS = 600


def did_its_work(state: str, elapsed_s: int) -> bool:
    return state in ("COMPLETED", "TIMEOUT") or (
        state.startswith("CANCELLED") and elapsed_s >= _SERVED_SECONDS
    )


def failed_near_limit(state: str, used_mib: int, limit_mib: int) -> bool:
    return state == "FAILED" and used_mib * 10 >= limit_mib * 9


def fitting_mib(peak_mib: int) -> int:
    """With room for what sampling missed, in whole GiB."""
    return (
        -(-max(peak_mib * (100 + HEADROOM_PCT), peak_mib and (peak_mib + UNSEEN_MIB) * 100) // 102400) * 1024
    )
