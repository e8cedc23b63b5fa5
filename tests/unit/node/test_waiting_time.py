"""The agent's estimate of slowdown, against what jobs really take on the simulator's GPU."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.shared_gpu import Work, part_of, slowdowns

from slurm_fraction.core.request import Level, Mode, Request
from slurm_fraction.core.stored import flatten
from slurm_fraction.node.measure.waiting_time import Contender, waiting_shares
from slurm_fraction.node.state.entry import Layout, LedgerEntry, Share
from slurm_fraction.node.state.part import Run
from slurm_fraction.node.state.usage import Usage, Waits

BUSY, LIGHT = Work(100, 12), Work(20)


@pytest.mark.parametrize(
    ("works", "about"),
    [
        pytest.param([BUSY], 1, id="alone"),
        pytest.param([BUSY] * 2, 2, id="two busy"),
        pytest.param([BUSY] * 6, 6, id="six busy"),
        pytest.param([LIGHT] * 2, 1.04, id="two light"),
        pytest.param([LIGHT] * 4, 1.16, id="four light"),
        pytest.param([LIGHT, Work(100, 40)], 1.2, id="light beside busy"),
        pytest.param([Work(0, 12), BUSY, BUSY], 1, id="idle beside busy"),
        pytest.param([Work(100), Work(100, 5, start=3.3), Work(100, 5, start=21)], 1.33, id="come and go"),
        pytest.param([Work(100, 8, weight=1), Work(100, 40, weight=4)], 5, id="a low weight"),
        pytest.param([Work(20, weight=1), Work(100, 60, weight=4)], 1.8, id="light, with a low weight"),
        pytest.param([Work(100, 12, processes=2), Work(100, 20)], 1.5, id="two processes"),
        pytest.param([Work(100, 12, processes=3)], 1, id="its own processes are no neighbours"),
        pytest.param([BUSY, Work(100, 12, in_a_job=False)], 2, id="a process of no job"),
        pytest.param([Work(100, 12, mode=Mode.SM)], 1, id="alone in mode:sm"),
        pytest.param([Work(100, 0.8)], 1, id="short and alone"),
    ],
)
def test_the_record_is_close_to_the_truth(works, about):
    true, recorded = slowdowns(works)
    assert true == pytest.approx(about, rel=0.05)
    assert recorded == pytest.approx(true, rel=0.05)


@pytest.mark.parametrize(
    ("works", "how"),
    [
        pytest.param([Work(100, 12, mode=Mode.SM)] * 2, {}, id="company in mode:sm"),
        pytest.param([Work(100, 0.8, start=3), BUSY], {}, id="shorter than one look"),
        pytest.param([BUSY] * 2, {"failing": (5, 15)}, id="NVML fails"),
    ],
)
def test_what_was_not_seen_is_unknown(works, how):
    assert slowdowns(works, **how)[1] is None


def test_a_little_unseen_time_is_like_the_rest_and_not_like_time_alone():
    assert slowdowns([Work(100, 60)] * 2, failing=(9, 13))[1] == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize(("failing", "sm_pct"), [((5, 99), None), ((5, 25), None), ((21, 23), 45)])
def test_sm_use_is_unknown_if_much_of_the_job_was_not_seen(failing, sm_pct):
    part = part_of([Work(100, 30, set_up=6)] * 2, failing=failing)
    assert part.sm_pct == (sm_pct and pytest.approx(sm_pct, abs=1))


def test_the_time_before_an_upgrade_is_unseen_and_the_totals_outlast_a_restart():
    stored = flatten(Usage(peak_mib=900))
    del stored["waits"]
    usage = Usage.from_stored(stored)
    for age in range(100, 1000, 2):
        usage.waits.add(age, 2, 0.5)
    assert usage.slowdown is None
    usage = Usage.from_stored(json.loads(json.dumps(flatten(usage))))
    usage.waits.add(3000, 2002, 0.5)
    assert usage.slowdown == 2


@pytest.mark.parametrize(
    ("level", "waits", "slowdown"),
    [
        (Level.HARD, [Waits(9, 9, 0, 6), Waits(9, 9)], 3),
        (Level.HARD, [Waits(9, 9, 0, 6), Waits()], None),
        (Level.NONE, [Waits()], 1),
    ],
)
def test_the_slowest_gpu_counts_and_a_whole_one_has_no_neighbours(level, waits, slowdown):
    shares = [Share(0, "", "", 1, 1, 1, Usage(900, waits=each)) for each in waits]
    job = LedgerEntry(Run(1, "1", 0, 0, ()), 0, Request(), level, Layout.NONE, shares, "", 0)
    assert job.part("n1").slowdown == slowdown


CONTENDERS = st.builds(Contender, st.none() | st.integers(1, 4), st.integers(0, 100), st.integers(1, 100))


@settings(derandomize=True, deadline=None)
@given(st.lists(CONTENDERS, max_size=12), st.sampled_from([None, 0, 99, 100]))
def test_whatever_nvml_says_no_job_waits_all_the_time(contenders, gpu_pct):
    assert all(0 <= share < 1 for share in waiting_shares(contenders, lambda: gpu_pct).values())
