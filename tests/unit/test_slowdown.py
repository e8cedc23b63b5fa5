"""The model of how fast jobs run on a shared GPU."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_fraction.planner.slowdown import speeds

uses = st.floats(0, 100)
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("sm_pcts", "expected"),
    [
        ([], []),
        ([100], [1]),
        ([250], [1]),
        ([30, 30, 40], [1] * 3),
        ([0] * 6 + [100], [1] * 7),
        ([100] * 2, [0.66] * 2),
        ([100, 100, 0], [0.66, 0.66, 1]),
        ([100] * 3, [1 / 3] * 3),
        ([100] * 6, [1 / 6] * 6),
        ([10] * 20, [0.5] * 20),
    ],
)
def test_known_speeds(sm_pcts, expected):
    assert speeds(sm_pcts) == pytest.approx(expected)


def test_a_light_job_loses_less_than_its_busy_neighbours():
    light, busy, *_ = speeds([10, 100, 100, 100])
    assert busy < 1 / 3 < light < 1


@seeded
@given(st.lists(uses, min_size=1, max_size=8), uses)
def test_a_newcomer_speeds_nobody_up(sm_pcts, newcomer):
    for before, after in zip(speeds(sm_pcts), speeds([*sm_pcts, newcomer])):
        assert 0 < after <= before + 1e-6 <= 1 + 1e-6


@seeded
@given(st.lists(st.floats(32, 100), min_size=3, max_size=30))
def test_three_or_more_working_jobs_get_no_more_done_than_one_busy_gpu(sm_pcts):
    assert sum(sm_pct * speed for sm_pct, speed in zip(sm_pcts, speeds(sm_pcts))) <= 100 + 1e-6
