"""When the idle guard takes a job for idle, and the series that a record carries."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.parts import run

from slurm_fraction.core import config_file
from slurm_fraction.core.config import Idle
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.request import Request
from slurm_fraction.node.entry import Usage
from slurm_fraction.node.idle import Look, Step, step_due
from slurm_fraction.node.series import MOST_POINTS, Point, Series


@pytest.mark.parametrize(
    ("look", "is_idle"),
    [
        (Look({1}, set(), False, True), True),
        (Look({1, 2}, {2}, False, False), True),
        (Look({1}, {1}, False, True), False),
        (Look({1, 2}, {2, None}, False, False), False),
        # The GPU works, and NVML does not say for whom.
        (Look({1}, set(), False, False), False),
        (Look({1, 2}, None, False, False), False),
        (Look({2}, None, True, False), False),
        (Look({2}, None, False, False), True),
        (Look({1}, None, False, True), True),
    ],
)
def test_only_a_measurement_shows_idleness(look, is_idle):
    assert look.shows_idle(1) is is_idle


@pytest.mark.parametrize(
    ("seconds", "job", "step"),
    [
        ([99], {}, Step.NOTHING),
        ([100], {}, Step.WARN),
        ([200], {}, Step.CANCEL),
        ([200, 0], {}, Step.NOTHING),
        ([200], {"qos": "Course"}, Step.NOTHING),
        ([200], {"partition": "serve"}, Step.NOTHING),
        ([200], {"run": run(nodes=("n1", "n2"))}, Step.NOTHING),
        ([3699], {"request": Request(idle_hours=1)}, Step.NOTHING),
        ([7400], {"request": Request(idle_hours=9)}, Step.CANCEL),
    ],
)
def test_steps_and_exemptions(seconds, job, step):
    shares = [SimpleNamespace(usage=Usage(idle_seconds=each)) for each in seconds]
    job = {"qos": "normal", "partition": "gpu", "run": run(), "request": Request(), **job}
    idle = Idle(100, 200, exempt_qos=("course",), exempt_partitions=("serve",), max_claim=7200)
    assert step_due(SimpleNamespace(shares=shares, **job), idle) is step


def test_its_settings(tmp_path):
    def load(text):
        (tmp_path / "f.yaml").write_text(text)
        return config_file.load(tmp_path / "f.yaml")

    assert load("idle: {warn_after: 30m, cancel_after: 2 H, exempt_qos: A}").idle == Idle(
        1800, 7200, False, ("a",)
    )
    assert (load("auto_size: 25%").auto_pct, load("auto_size: 8G").auto_mib) == (25, 8192)
    for text, cause in [
        ("{warn_after: 30}", "a duration such as"),
        ("{warn_after: 2h, cancel_after: 1h}", "longer"),
    ]:
        with pytest.raises(FractionError, match=cause):
            load(f"idle: {text}")


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.floats(0, 1e6), st.integers(1, 80000)), min_size=1).map(sorted))
def test_each_point_is_the_highest_sample_of_its_time(samples):
    series = Series()
    for at, mib in samples:
        series.add(at, Point(mib))
    assert len(series.points) <= MOST_POINTS
    assert [point.mib for point in series.points] == [
        max((mib for at, mib in samples if at // series.every_s == index), default=None)
        for index in range(len(series.points))
    ]


def test_a_gap_is_not_drawn_as_zero():
    series = Series()
    series.add(1, Point(501))
    series.add(5, Point(0))
    series.add_sm(2, 2, 40)
    assert series.keys(1000) == ";every_s=2;mem_series=51,na,0;sm_series=40,na,na"
