"""Slowdown in reports, and the hours that sharing saved in spite of it."""

import csv
import io
import re

import pytest
from support.reports import HEADER, record, row

GIB = 1024
HOUR = "2026-03-02T10:00:00|2026-03-02T10:00:00|2026-03-02T11:00:00"
SIX_HOURS = "2026-03-02T10:00:00|2026-03-02T10:00:00|2026-03-02T16:00:00"


def job(number, sm, slowdown, times=SIX_HOURS, user="alice", state="COMPLETED", gib=10, **keys):
    usage = record(gib * GIB, 2 * GIB, sm, slowdown=slowdown, **keys)
    return row(number, usage, user=user, state=state, times=times)


def page(report, tmp_path, lines, *options):
    report(lines, "--html", str(tmp_path / "page.html"), *options)
    return " ".join(re.sub("<[^>]*>", " ", (tmp_path / "page.html").read_text()).replace("&gt;", ">").split())


def test_six_busy_jobs_save_nothing_and_six_idle_ones_nearly_all(data):
    busy = data([HEADER, *(job(number, 17, 6) for number in range(6))])["total"]
    idle = data([HEADER, *(job(number, 0, 1) for number in range(6))])["total"]
    assert (busy["gpu_hours_saved"], busy["slowdown"], busy["saving_unknown_jobs"]) == (0, 6, 0)
    assert (idle["gpu_hours_saved"], idle["slowdown"]) == (36 * 7 / 8, 1)


@pytest.mark.parametrize(
    ("sm", "slowdown", "keys", "saved"),
    [
        (25, 2, {}, 3 - 1.5),
        (5, 2, {}, 3 - 0.75),
        (25, 2, {"gpus": 4, "nodes": 2}, 4 * 1.5),
        (60, 2, {}, 0),
        (0, 2, {}, 3 - 0.75),
        # Without a slowdown, only a job that ran no kernels is known to have saved anything.
        (0, None, {}, 6 - 0.75),
        (0, "na", {}, 6 - 0.75),
        (1, None, {}, None),
        (17, "na", {}, None),
        (17, "0", {}, None),
        (None, None, {}, None),
        (None, 1, {}, None),
        # No value of the missing figure would leave anything.
        (100, None, {}, 0),
        (None, 8, {}, 0),
        (None, None, {"gib": 80}, 0),
    ],
)
def test_a_saving_is_claimed_only_where_the_record_proves_it(data, sm, slowdown, keys, saved):
    found = data([HEADER, job(1, sm, slowdown, **keys)])
    assert found["jobs"][0]["gpu_hours_saved"] == found["total"]["gpu_hours_saved"] == saved
    assert found["jobs"][0]["slowdown"] == (slowdown if isinstance(slowdown, int) else None)
    assert found["total"]["saving_unknown_jobs"] == (saved is None)


@pytest.mark.parametrize(
    ("keys", "saved"),
    [
        ({"end": "lost"}, None),
        ({"peak": None}, None),
        ({"sm_series": "0,na,na,na"}, None),
        ({"sm_series": "0,na,0,0"}, None),
        ({"sm_series": "0,0,0,na"}, 1),
    ],
)
def test_an_old_record_of_no_sm_use_proves_nothing_if_it_has_gaps(data, keys, saved):
    found = data([HEADER, row(1, record(sm=0, slowdown=None, **keys))])
    assert (found["jobs"][0]["gpu_hours_saved"], found["jobs"][0]["idle"]) == (saved, bool(saved))
    assert found["total"]["saving_unknown_jobs"] == (saved is None)


def test_a_groups_slowdown_is_its_hours_over_its_hours_alone(data):
    lines = [HEADER, job(1, 17, 6), job(2, 50, 1, HOUR), job(3, 50, None), job(4, 50, None, user="bob")]
    found = data(lines, "--by", "user")
    assert [user["slowdown"] for user in found["users"]] == [7 / 2, None]
    assert found["total"]["slowdown"] == 7 / 2


def test_each_run_and_each_size_counts_with_its_own_slowdown(data):
    shrunk = record(10 * GIB, GIB, 25, gpus=2, nodes=2, resized="2,1", run=36000, restarts=1, slowdown=2)
    lines = [
        HEADER,
        job(1, 20, 4, "3600|3600|18000", state="REQUEUED", run=3600),
        row(1, "", state="RESIZING", times="18000|36000|39600"),
        row(1, shrunk, times="39600|36000|46800"),
    ]
    found = data(lines)
    assert [(run["slowdown"], run["gpu_hours_saved"]) for run in found["jobs"]] == [(4, 0.2), (2, 1)]
    assert (found["total"]["gpu_hours_saved"], found["total"]["slowdown"]) == (1.2, 2.67)


MIXED = [HEADER, job(1, 25, 2), job(2, 25, None), job(3, 17, 6, user="bob"), job(4, 25, None, user="bob")]


def test_every_output_says_how_many_savings_are_unknown(report, data, tmp_path):
    users = data(MIXED, "--by", "user")["users"]
    assert [(each["gpu_hours_saved"], each["saving_unknown_jobs"]) for each in users] == [(1.5, 1), (None, 1)]
    rows = csv.DictReader(io.StringIO(report(MIXED, "--by", "user", "--csv").stdout))
    assert [(each["gpu_hours_saved"], each["saving_unknown_jobs"]) for each in rows] == [
        ("1.5", "1"),
        ("", "1"),
    ]
    text = report(MIXED, "--by", "user").stdout
    assert re.search(r"alice .* 2\.0x .* >=1\.5 .*\nbob .* 6\.0x .* - ", text)
    assert "sharing saved at least 1.5 GPU-hours.\nThe saving of 2 jobs is unknown" in text
    assert "the saving against whole GPUs is unknown" in report(MIXED, "-j", "2").stdout
    assert ">=1.5 GPU-hours saved against a whole GPU each; unknown for 2 jobs" in page(
        report, tmp_path, MIXED
    )


@pytest.mark.parametrize(("earlier", "said"), [(1, "before: 9.8 (-85%)"), (None, "before: >=5.2 2.0x")])
def test_the_page_gives_no_trend_from_savings_that_are_partly_unknown(report, tmp_path, earlier, said):
    before = SIX_HOURS.replace("03-02", "02-02")
    lines = [HEADER, job(1, 0, 1, before), job(2, 25, earlier, before), job(3, 25, 2)]
    assert said in page(report, tmp_path, lines, "-S", "2026-03-01", "-E", "2026-04-01")


def test_slowdown_shows_in_the_table_in_full_and_on_the_page(report, tmp_path):
    text = report(MIXED).stdout
    assert re.search(r"SLOWDOWN.*\n1 .* 2\.0x .*\n2 .* 200% +- ", text)
    assert "jobs ran up to 3.00 times as long" in text
    in_full = " ".join(report(MIXED, "-j", "3").stdout.split())
    assert (
        "ran up to about 6.0 times as long as it would have alone, where its SM use would be up to 100%"
        in in_full
    )
    assert "ask for a whole one instead if its speed matters" in in_full
    assert re.search("Slowdown +not measured", report(MIXED, "-j", "2").stdout)
    words = page(report, tmp_path, MIXED)
    assert "3.0x slowdown" in words
    assert words.count(" 6.0x ") == 2


@pytest.mark.parametrize(
    ("by", "last"),
    [
        (
            "job",
            {
                30: "cost",
                31: "slowdown",
                32: "refusals",
                33: "retry_mib",
                34: "no_retry",
                35: "unbilled",
                36: "bound_mib",
            },
        ),
        ("user", {18: "cost", 19: "slowdown", 20: "saving_unknown_jobs", 21: "unbilled"}),
        ("name", {19: "cost", 20: "next_gres", 21: "slowdown", 22: "saving_unknown_jobs", 23: "unbilled"}),
    ],
)
def test_csv_columns_keep_their_places(report, by, last):
    header, first, *_ = csv.reader(io.StringIO(report(MIXED, "--csv", "--by", by).stdout))
    assert dict(list(enumerate(header))[min(last) :]) == last
    assert (len(first), first[header.index("slowdown")]) == (len(header), "2.0")


@pytest.mark.parametrize(("slowdown", "idle"), [(None, True), (1.05, True), (3, False)])
def test_a_job_that_waited_for_the_gpu_is_not_idle(data, slowdown, idle):
    assert data([HEADER, job(1, 0, slowdown)])["jobs"][0]["idle"] == idle


def test_a_busy_job_that_neighbours_made_time_out_is_advised_a_whole_gpu(report, data):
    lines = [HEADER, job(1, 17, 6, state="TIMEOUT"), job(2, 17, 2, state="TIMEOUT"), job(3, 17, 6)]
    assert [each["next_gres"] for each in data(lines)["jobs"]] == ["gpu:1", "gpu_mem:3G", "gpu_mem:3G"]
    assert "reached its time limit. Busy neighbours" in report(lines, "-j", "1").stdout


SUSPENDED = "JobID|State|Start|End|ElapsedRaw|Suspended|SystemComment"


@pytest.mark.parametrize("times", ["3600|03:00:00", "3600|", "|03:00:00"])
@pytest.mark.parametrize("keys", [{}, {"working_slowdown": "2.00"}])
@pytest.mark.parametrize("period", [(), ("-S", "2026-03-02T12:00:00")])
def test_suspension_neither_hides_slowdown_nor_saves_anything(data, times, keys, period):
    """In the one hour of four in which it ran, it waited half of the time."""
    usage = record(10 * GIB, 2 * GIB, 12, slowdown=1.143, **keys)
    line = f"1|TIMEOUT|2026-03-02T10:00:00|2026-03-02T14:00:00|{times}|{usage}"
    found = data([SUSPENDED, line], *period)
    (run,) = found["jobs"]
    assert (run["slowdown"], run["gpu_hours_saved"], run["next_gres"]) == (2, 0, "gpu:1")
    assert run["gpu_hours"] == (0.25 if period else 0.5)


def test_a_long_suspension_does_not_round_slowdown_away_or_weigh_in_a_group(data):
    waited, idle = record(sm=0, slowdown="1.00", working_slowdown=6), record(10 * GIB, sm=0)
    found = data(
        [
            SUSPENDED,
            f"1|COMPLETED|1000|865600|600|10-00:00:00|{waited}",
            f"2|COMPLETED|1000|2200|600|10:00|{idle}",
        ]
    )
    assert [run["slowdown"] for run in found["jobs"]] == [6, 1]
    assert found["total"]["slowdown"] == round(1200 / 700, 2)
    assert found["total"]["gpu_hours_saved"] == (600 - 1200 / 8) / 3600


@pytest.mark.parametrize("peak", [0, GIB])
@pytest.mark.parametrize("state", ["COMPLETED", "FAILED", "CANCELLED", "PREEMPTED"])
@pytest.mark.parametrize("seconds", [3, 60])
def test_a_brief_job_is_idle_only_if_it_completed_without_touching_the_gpu(data, peak, state, seconds):
    line = row(1, record(peak=peak, sm=0), state=state, times=f"1000|1000|{1000 + seconds}")
    assert data([HEADER, line])["jobs"][0]["idle"] == (seconds == 60 or (state, peak) == ("COMPLETED", 0))
