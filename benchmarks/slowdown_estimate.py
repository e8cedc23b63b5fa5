"""How far the record's slowdown is from the truth, on the simulator's GPU and a clock of its own.

    PYTHONPATH=tests python benchmarks/slowdown_estimate.py

The figures are the first job's. Exits 1 if one that NVML's figures can settle is off by more than 20%.
"""

from __future__ import annotations

import sys

from support.shared_gpu import Work, slowdowns

BUDGET = 0.2
SECONDS = 120


def job(sm_pct, seconds=SECONDS, **how):
    return Work(sm_pct, seconds, **how)


def lasting(sm_pct, **how):
    """A neighbour that outlasts the job."""
    return Work(sm_pct, 2 * SECONDS, **how)


MIXES = {
    "alone": [job(100)],
    "2 busy": [job(100)] * 2,
    "6 busy": [job(100)] * 6,
    "2 at 20%": [job(20)] * 2,
    "4 at 20%": [job(20)] * 4,
    "8 at 20%": [job(20)] * 8,
    "3 at 50%": [job(50)] * 3,
    "20% beside 1 busy": [job(20), lasting(100)],
    "busy beside 1 at 20%": [job(100), lasting(20)],
    "2% beside 3 busy": [job(2), *[lasting(100)] * 3],
    "idle beside 1 busy": [job(0), lasting(100)],
    "busy, as 5 busy come and go": [job(100), *(job(100, 15, start=25.3 * at) for at in range(5))],
    "busy at weight 1 beside 4": [job(100, weight=1), job(100, 5 * SECONDS, weight=4)],
    "busy at weight 4 beside 1": [job(100, weight=4), lasting(100, weight=1)],
    "2 busy processes beside 1": [job(100, processes=2), lasting(100)],
    "the same under MPS servers": [job(100, processes=2, weight=1), lasting(100, weight=1)],
    "busy beside a process of no job": [job(100), lasting(100, in_a_job=False)],
}
#: NVML shows the same for these as for other jobs, with another slowdown.
BLIND_SPOTS = {
    "6 at 50%": [job(50)] * 6,
    "20% in kernels of 0.2 ms beside 1 busy": [job(20, 20, grain=0.005), lasting(100)],
}


def error_of(name, works):
    true, recorded = slowdowns(works)
    print(f"{name:40} {true:5.2f} {recorded:9.2f} {recorded / true - 1:+6.0%}")
    return abs(recorded / true - 1)


def main():
    print(f"{'':40}  true  recorded  error")
    worst = max(error_of(*mix) for mix in MIXES.items())
    print("Where NVML's figures cannot tell:")
    for mix in BLIND_SPOTS.items():
        error_of(*mix)
    return int(worst > BUDGET)


if __name__ == "__main__":
    sys.exit(main())
