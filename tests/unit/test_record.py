import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.parts import REQUEST

from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.record import Record, record_in, with_record, without_record

DONE = "sf1:mode=timeslice;cap=hard;gpus=1;req_mib=20480;limit_mib=20480;peak_mib=7680;avg_mib=7012;sm_pct=43;end=ok"  # noqa: E501


def test_the_documented_record_reads_and_writes_back():
    record = record_in(DONE)
    assert record == Record("timeslice", "hard", 1, 20480, 20480, 7680, 7012, 43, "ok")
    assert str(record) == DONE


def test_zero_and_not_measured_differ():
    record = record_in(DONE.replace("peak_mib=7680", "peak_mib=0").replace("sm_pct=43", "sm_pct=na"))
    assert (record.peak_mib, record.sm_pct) == (0, None)


@pytest.mark.parametrize(
    ("keys", "slowdown"),
    [
        (";slowdown=2.35", 2.35),
        (";run=5;slowdown=1;oom=1", 1),
        ("", None),
        (";seen_slowdown=2", None),
        *((f";slowdown={text}", None) for text in ("na", "", "0", "0.5", "-2", "nan", "inf", "1e999", "2,5")),
    ],
)
def test_slowdown_is_a_factor_of_at_least_one_or_unknown(keys, slowdown):
    record = record_in(DONE + keys)
    assert record.slowdown == slowdown
    assert str(record) == DONE + keys


def test_unknown_keys_are_skipped_and_kept():
    record = record_in(f"note {DONE};gpu0=a,b:c;run=12 more")
    assert (record.end, record.number("run"), record.number("gpu0"), record.text("un")) == (
        "ok",
        12,
        None,
        None,
    )
    assert str(record) == f"{DONE};gpu0=a,b:c;run=12"


@pytest.mark.parametrize("comment", ["sf1:", REQUEST[:-1], REQUEST.replace("=20480", "=-1")])
def test_a_damaged_record_is_named(comment):
    with pytest.raises(FractionError, match="is damaged"):
        record_in(comment)


@pytest.mark.parametrize(
    ("before", "after", "rest"),
    [
        ("", DONE, ""),
        ("a  b", f"a  b {DONE}", "a  b"),
        (f"a {REQUEST} b", f"a {DONE} b", "a b"),
        (f"{REQUEST} b sf1:x", f"{DONE} b", "b"),
    ],
)
def test_other_text_stays_as_it_is(before, after, rest):
    assert with_record(before, record_in(DONE)) == after
    assert without_record(after) == rest


@settings(derandomize=True, deadline=None)
@given(st.integers(0, len(DONE)), st.integers(0, 5), st.text(max_size=8))
def test_any_damage_is_refused_or_reads_as_written(at, cut, text):
    comment = DONE[:at] + text + DONE[at + cut :]
    words = [word for word in comment.split() if word.startswith("sf1:")]
    try:
        record = record_in(comment)
    except FractionError:
        assert words
        assert DONE not in words
    else:
        # Only leading zeros are not kept.
        written = [re.sub(r"=0+(?=[0-9])", "=", word) for word in words]
        assert re.sub(r"=0+(?=[0-9])", "=", str(record)) in written if words else record is None
