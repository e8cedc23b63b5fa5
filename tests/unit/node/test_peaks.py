"""The bounds that NVML's accounts give for a job's peak."""

import math
import subprocess
import time
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_fraction.core.processes import PidCounter, Process
from slurm_fraction.node.entry import Usage
from slurm_fraction.node.peaks import Holder, Peaks, bounds
from slurm_fraction.nvidia.nvml import Account

JOB, OTHER = SimpleNamespace(admitted_at=0), SimpleNamespace(admitted_at=0)

#: Whether it is the job's, whether a sample met it, its first second, and what it holds in each second.
PROCESSES = st.lists(
    st.tuples(
        st.booleans(),
        st.booleans(),
        st.integers(1, 8),
        st.lists(st.integers(448, 9000), min_size=1, max_size=4),
    ),
    max_size=6,
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(PROCESSES)
def test_a_peak_that_is_given_is_within_5_percent_or_a_context_of_the_true_one(processes):
    true = max(
        sum(held[now - start] for own, _, start, held in processes if own and 0 <= now - start < len(held))
        for now in range(13)
    )
    accounts = [
        (Account(max(held), start, start + len(held) - 1), Holder(JOB if own else OTHER) if met else None)
        for own, met, start, held in processes
    ]
    least, most = bounds(JOB, math.inf, accounts)
    assert least <= true <= most
    if Usage(least, accounted=True, most_mib=most).peak_is_known:
        assert true <= max(least * 1.05, least and least + 576)


def test_a_server_that_is_credited_with_its_clients_counts_once_and_without_itself():
    accounts = [(Account(5030, 1, 9), Holder(JOB, 30)), (Account(3000, 2, 4), Holder(JOB))]
    assert bounds(JOB, math.inf, accounts) == (5000, 5000)


def test_a_process_that_ended_before_the_job_began_is_not_its():
    assert bounds(SimpleNamespace(admitted_at=10), math.inf, [(Account(5000, 1, 9), None)]) == (0, 0)


def test_nor_is_one_that_held_more_than_its_cap():
    assert bounds(JOB, 4096, [(Account(5000, 1, 9), None), (Account(3000, 2, 4), Holder(JOB))]) == (
        3000,
        3000,
    )


def watching(driver):
    """The peaks of a GPU with these accounts, a job that was admitted at 100, and its usage."""
    usage = Usage(accounted=True)
    share = SimpleNamespace(usage=usage, limit_mib=40000)
    job = SimpleNamespace(admitted_at=100, cgroup=None, layout=None, share=lambda uuid: share)
    job.pid_counter = PidCounter.now()
    device = SimpleNamespace(uuid="", keeps_accounts=lambda: True)
    device.accounts = lambda known: {**driver, **{pid: a for pid, a in known.items() if not a.running}}
    return Peaks(device), job, usage


def test_an_unseen_process_that_gets_an_old_pid_is_not_taken_for_the_old_one():
    peaks, job, usage = watching(driver := {})
    with subprocess.Popen(["true"]) as child:
        driver[child.pid] = Account(900, 1, 2)
    peaks.holders[child.pid] = Holder(OTHER, None, 0.5, 1.5)
    peaks.settle([job], [], 300, None, {})
    assert usage.peak_is_known
    driver[child.pid] = Account(39000, 101, 102)
    peaks.settle([job], [], 300, job, {})
    assert (usage.most_mib, usage.peak_is_known) == (39000, False)
    assert not PidCounter.now().issued_since([child.pid - 1])


@pytest.mark.parametrize("replaced_at_once", [True, False])
def test_a_sampled_process_does_not_inherit_the_peak_of_its_pid(replaced_at_once):
    peaks, job, usage = watching(driver := {7: Account(60000, 1, 2)})
    peaks.settle([job], [], 300, None, {})
    peaks.holders[7] = Holder(job, None, 101, 103)
    if replaced_at_once:
        driver[7] = Account(3000, 102, math.inf)
    peaks.settle([job], [7], 300, None, {})
    driver[7] = Account(4000, 102, 104)
    peaks.settle([job], [], 300, job, {})
    assert (usage.peak_mib, usage.peak_is_known) == (4000, True)


def test_a_job_does_not_get_the_peak_of_the_next_process_with_its_pid():
    peaks, job, usage = watching({7: Account(30000, 200, 201)})
    peaks.holders[7] = Holder(job, None, 101, 103)
    peaks.settle([job], [], 300, job, {})
    assert (usage.peak_mib, usage.peak_is_known) == (0, False)


@pytest.mark.parametrize(
    ("start", "holder", "peak"), [(102, None, 0), (200, None, None), (200, (199, 201), 4000)]
)
def test_a_trial_client_explains_only_its_own_account(start, holder, peak):
    peaks, job, usage = watching({7: Account(4000, start, start + 1)})
    if holder:
        peaks.holders[7] = Holder(job, None, *holder)
    peaks.settle([job], [], 300, job, {7: Holder(None, None, 101, 121)})
    assert (usage.peak_mib if usage.peak_is_known else None) == peak


@pytest.mark.parametrize(("holder", "known"), [(Holder(OTHER, None, 200, 202), True), (None, False)])
def test_a_process_that_comes_just_after_a_sample_waits_for_the_next(holder, known):
    peaks, job, usage = watching(driver := {7: Account(9000, 200.01, math.inf)})
    peaks.settle([job], [], 200, None, {})
    assert usage.peak_is_known
    if holder:
        peaks.holders[7] = holder
    driver[7] = Account(9000, 200.01, 203)
    peaks.settle([job], [], 300, job, {})
    assert usage.peak_is_known == known


def test_the_start_of_a_process_is_in_unix_time():
    before = time.time()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert before - 0.02 <= Process.find(child.pid).start_time() <= time.time()


def test_without_accounts_a_context_alone_is_no_peak():
    assert not Usage(448).peak_is_known
    assert Usage(448, accounted=True).peak_is_known
