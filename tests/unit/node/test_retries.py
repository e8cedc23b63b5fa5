"""Which failures are a job's size, and what a requeue costs in priority."""

from types import SimpleNamespace

import pytest

from slurm_fraction.node.publish.retries import fails_of_its_size
from slurm_fraction.node.state.part import End
from slurm_fraction.node.state.refusals import Refusals
from slurm_fraction.slurm.jobs import standing


@pytest.mark.parametrize(
    ("seconds_ago", "end", "status", "expected"),
    [
        (None, End.OK, 1, False),
        (None, End.IDLE, 143, False),
        (None, End.OVER_LIMIT, 137, True),
        (None, End.EVICTED, 1, True),
        (1, End.OK, 1, True),
        (7200, End.OK, 1, True),
        # srun ends the other tasks, or NCCL aborts the other ranks at its timeout.
        (35, End.OK, 137, True),
        (600, End.OK, 134, True),
        (600, End.OK, 143, False),
        (600, End.OK, 137, False),
        (1, End.OK, -15, False),
        (1, End.OK, -6, True),
        (None, End.OVER_LIMIT, -9, True),
    ],
)
def test_which_failure_is_of_its_size(seconds_ago, end, status, expected):
    refusals = Refusals(seen=1, last_at=10_000 - seconds_ago) if seconds_ago else Refusals()
    assert fails_of_its_size(SimpleNamespace(end=end, refusals=refusals), status, 10_000) == expected


@pytest.mark.parametrize(
    ("text", "status"), [("3:0", 3), ("0:15", -15), ("768", 3), ("9", -9), ("139", -11), ("", 0)]
)
def test_an_exit_code_as_any_release_prints_it(text, status):
    assert standing._exit_status(text) == status


@pytest.mark.parametrize(
    ("nice", "hours", "expected"),
    [(0, 0, -1), (50, 42, -201), (0, 1000, -1001), (-900, 84, -1001), (-5000, 84, -5000)],
)
def test_nice_makes_up_for_lost_age_and_no_more(nice, hours, expected):
    settings = {
        "prioritytype": "priority/multifactor",
        "priorityweightage": "1000",
        "prioritymaxage": "7-00:00:00",
    }
    job = SimpleNamespace(nice=nice, waited_s=hours * 3600)
    assert standing.nice_after_requeue(job, settings) == expected
    assert standing.nice_after_requeue(job, {"prioritytype": "priority/basic"}) == nice
