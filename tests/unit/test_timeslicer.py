"""The simulated GPU's scheduler, on a clock of the test's own."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_fraction.simulator.timeslicer import Timeslicer


def launched(*kernels):
    """Each kernel is a context, its owner's pid, that owner's slice, and its work."""
    gpu = Timeslicer()
    for kernel in kernels:
        gpu.launch(0, *kernel)
    return gpu


def test_a_short_kernel_waits_for_one_turn_of_each_neighbour():
    gpu = launched(("a", 1, 20, 1000), ("b", 2, 20, 1000), ("short", 3, 20, 5))
    assert [gpu.queued(now, "short") for now in (40, 44, 45)] == [5, 1, 0]


def test_turns_are_as_long_as_the_slices():
    gpu = launched(("a", 1, 30, 1000), ("b", 2, 10, 1000))
    assert gpu.had(0, 400) == pytest.approx({1: 0.75, 2: 0.25})


def test_the_clients_of_one_server_overlap_in_its_turn():
    gpu = launched(("a", 1, 10, 100), ("b", 1, 10, 100), ("c", 2, 10, 500))
    assert [gpu.queued(200, context) for context in "abc"] == [0, 0, 400]


def test_idle_time_is_nobodys_and_a_cancelled_context_keeps_what_it_had():
    gpu = launched(("a", 1, 10, 1000))
    gpu.cancel(100, "a")
    gpu.launch(300, "b", 2, 10, 50)
    assert gpu.had(50, 550) == pytest.approx({1: 0.1, 2: 0.1})
    assert gpu.had(350, 550) == {}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 4), st.integers(1, 60)), min_size=1, max_size=6))
def test_a_kernel_ends_exactly_when_it_was_said_to(kernels):
    gpu, now = Timeslicer(), 0
    for context, (pause, pid, work) in enumerate(kernels):
        now += pause
        gpu.launch(now, context, pid, 3 * pid, work)
    end = now + gpu.time_for(context, work)
    assert [gpu.queued(end - 1, context), gpu.queued(end, context)] == [1, 0]
