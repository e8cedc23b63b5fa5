"""The bounds that NVML's accounts give for a job's peak."""

import math
import subprocess
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_fraction.core.processes import PidCounter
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


def test_a_process_that_gets_an_old_pid_is_not_taken_for_the_old_one():
    usage = Usage(accounted=True)
    share = SimpleNamespace(usage=usage, limit_mib=40000)
    job = SimpleNamespace(admitted_at=100, cgroup=None, layout=None, share=lambda uuid: share)
    job.pid_counter = PidCounter.now()
    with subprocess.Popen(["true"]) as child:
        driver = {child.pid: Account(900, 1, 2)}
    device = SimpleNamespace(uuid="", keeps_accounts=lambda: True, accounts=lambda known: {**driver, **known})
    peaks = Peaks(device)
    peaks.holders[child.pid] = Holder(OTHER, None, 1.5)
    peaks.settle([job], [], None)
    assert usage.peak_is_known
    driver[child.pid] = Account(39000, 101, 102)
    peaks.settle([job], [], job)
    assert (usage.most_mib, usage.peak_is_known) == (39000, False)
    assert not PidCounter.now().issued_since([child.pid - 1])


def test_without_accounts_a_context_alone_is_no_peak():
    assert not Usage(448).peak_is_known
    assert Usage(448, accounted=True).peak_is_known
