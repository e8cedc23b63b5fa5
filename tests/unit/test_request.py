"""Reading the request that job_submit.lua has stored in a job."""

import pytest
from support.parts import REQUEST as IN_ADMIN_COMMENT

from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.request import Mode, Request, SubmittedFraction, read_submitted

PLAIN = "mode/timeslice;gpus/1;req_mib/20480;limit_mib/20480"


def both_forms(text):
    """The job's two fields as job_submit.lua fills them now, and as it did before an upgrade."""
    earlier = text.replace("/", "=").replace(";gpus", ";cap=na;gpus")
    return [(f"gres/nic:1,sf1/{text}:0", "site note"), ("N/A", f"site note sf1:{earlier};peak_mib=na more")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (PLAIN, SubmittedFraction(20480)),
        (
            f"{PLAIN};weight/2;idle_h/4;key/0",
            SubmittedFraction(20480, Request(weight=2, idle_hours=4, history_key=0)),
        ),
        (
            "mode/sm;gpus/4;req_mib/1024;limit_mib/1024;sm_max/25;after/7;per_node/2;model/H100",
            SubmittedFraction(1024, Request(Mode.SM, sm_max_pct=25), 4, 2, "H100", 7),
        ),
        (
            PLAIN.replace("limit_mib/20480", "limit_mib/40960"),
            SubmittedFraction(20480, Request(burst_mib=40960)),
        ),
        (
            f"{PLAIN};retry/1;most_mib/79360;was_mib/10240;first_mib/5120",
            SubmittedFraction(20480, Request(retries=1, most_mib=79360, was_mib=10240, first_mib=5120)),
        ),
    ],
)
def test_a_request_is_read_from_either_field(text, expected):
    assert [read_submitted(*fields) for fields in both_forms(text)] == [expected, expected]


def test_admin_comment_counts_only_for_a_job_that_was_submitted_before_an_upgrade():
    assert read_submitted("", IN_ADMIN_COMMENT) == SubmittedFraction(20480)
    assert read_submitted(f"sf1/{PLAIN}:0", "sf1:mode=sm") == SubmittedFraction(20480)


@pytest.mark.parametrize(
    "fields",
    [("", ""), ("gres/gpu:1", "JS1:H4sIAAAA"), ("sf1/x:0", f"x{IN_ADMIN_COMMENT}"), (f"sf1/{PLAIN}:0,x", "")],
)
def test_other_text_is_no_request(fields):
    assert read_submitted(*fields) is None


@pytest.mark.parametrize(
    "fields",
    [
        ("", "sf1:"),
        ("", IN_ADMIN_COMMENT.replace("=20480", "=-1")),
        *both_forms(PLAIN.replace("timeslice", "x")),
        *both_forms(f"{PLAIN};weight/x"),
        *both_forms(f"{PLAIN};sm_max/0"),
    ],
)
def test_a_damaged_request_is_named(fields):
    with pytest.raises(FractionError, match="is damaged"):
        read_submitted(*fields)
