"""Hours that add up: periods, resizes, requeues, suspension and changes of the clocks."""

import json
import os
import random
import subprocess
import sys
from datetime import datetime

import pytest
from support.reports import HEADER, record, row

from slurm_fraction.core.record import with_earlier_run


def hours(found):
    return found["total"]["gib_hours"]


def test_a_job_that_crosses_the_end_of_a_month_is_shared_out(data):
    times = "2026-11-30T00:00:00|2026-11-30T00:00:00|2026-12-02T00:00:00"
    lines = [HEADER, row(1, record(5120, 1024), times=times)]
    months = [("2026-11-01", "2026-12-01"), ("2026-12-01", "2027-01-01")]
    for since, until in months:
        (job,) = data(lines, "-S", since, "-E", until)["jobs"]
        assert (job["gib_hours"], job["elapsed_s"], job["next_gres"]) == (120, 86400, "gpu_mem:2G")
    assert data(lines, "-S", "2026-12-02")["jobs"] == data(lines, "-E", "2026-11-30")["jobs"] == []


def test_twelve_months_sum_to_the_year(data):
    rng, lines = random.Random(1), [HEADER]
    for job in range(200):
        start = int(datetime(2025, 11, 1).timestamp()) + rng.randrange(16 * 30 * 86400)
        middle = start + rng.randrange(40 * 86400)
        end = middle + rng.randrange(40 * 86400)
        keys = {"run": start, "slowdown": rng.choice((None, 1, 1.25, 3))}
        usage = record(rng.randrange(1, 70) * 1024, rng.randrange(900), rng.randrange(100), **keys)
        if job % 3:
            lines.append(row(job, usage, times=f"{start - 99999}|{start}|{end}"))
        else:
            usage = usage._replace(gpus=4).plus(nodes=4, resized="4,1")
            lines.append(row(job, "", state="RESIZING", times=f"{start}|{start}|{middle}"))
            lines.append(row(job, usage, times=f"{middle}|{start}|{end}"))
    firsts = [*(f"2026-{month:02}-01" for month in range(1, 13)), "2027-01-01"]
    months = [data(lines, "-S", since, "-E", until)["total"] for since, until in zip(firsts, firsts[1:])]
    year = data(lines, "-S", firsts[0], "-E", firsts[-1])["total"]
    assert 0 < year["gib_hours"] < hours(data(lines))
    by_month = data(lines, "-S", firsts[0], "-E", firsts[-1], "--by", "month")["months"]
    for key in ("gib_hours", "spare_gib_hours", "idle_gib_hours", "gpu_hours_saved"):
        assert sum(month[key] for month in months) == pytest.approx(year[key], abs=0.001)
    for key in ("gpu_hours_saved", "slowdown", "saving_unknown_jobs"):
        assert [month[key] for month in by_month] == pytest.approx([month[key] for month in months])


def test_a_period_that_is_over_counts_the_jobs_that_still_run(data):
    lines = [
        "JobID|State|Start|End|Elapsed|AllocTRES|SystemComment",
        "1|RUNNING|2026-11-30T00:00:00|Unknown|3-00:00:00|gres/shard=20,node=1|",
    ]
    assert hours(data(lines, "-S", "2026-11-01", "-E", "2026-12-01")) == 120
    assert (data(lines)["jobs"], data(lines)["skipped"]["running"]) == ([], 1)


@pytest.mark.parametrize(("sm", "saved"), [(100, 0), (50, 24), (2, 45), (None, None)])
def test_the_saving_is_what_was_neither_held_nor_kept_busy(report, data, sm, saved):
    lines = [HEADER, row(1, record(5120, 1024, sm), times="1000|1000|173800")]
    found = data(lines)
    assert found["jobs"][0]["gpu_hours_saved"] == found["total"]["gpu_hours_saved"] == saved
    assert ("sharing saved" in report(lines).stdout) == (saved is not None)


@pytest.mark.parametrize(
    ("columns", "values"), [("Start|End|Elapsed", "1000|1025|00:00:07"), ("Elapsed|Suspended", "7|00:00:18")]
)
def test_a_suspended_job_keeps_its_memory(data, columns, values):
    assert hours(data([f"JobID|{columns}|AdminComment", f"1|{values}|{record(61440)}"])) == 0.4167


@pytest.mark.parametrize(
    ("resized", "tres", "expected"),
    [("2,1", False, 0.0917), (None, True, 0.0917), (None, False, None)],
)
def test_a_job_that_shrank_is_one_job_at_each_size_in_turn(data, resized, tres, expected):
    usage = record(10240, gpus=2, nodes=2, run=1000, resized=resized)
    lines = [
        f"{HEADER}|AllocTRES",
        row(1, "", state="RESIZING", times="990|1000|1011") + "|gres/shard=80,node=2",
        row(1, usage, times="1011|1000|1022") + "|gres/shard=40,node=1",
    ]
    (job,) = data(lines if tres else [line.rpartition("|")[0] for line in lines])["jobs"]
    assert (job["gib_hours"], job["elapsed_s"], job["wait_s"], job["state"]) == (
        expected,
        22,
        10,
        "COMPLETED",
    )


@pytest.mark.parametrize("between", [0, 2500])
def test_an_earlier_run_gets_its_figures_from_a_later_row(data, between):
    first, second = record(peak=1, run=1000), record(peak=2, run=3000, restarts=1)
    lines = [HEADER, row(1, "", state="REQUEUED", times="900|1000|2000")]
    lines += [row(job) for job in range(2, 2 + between)]
    lines.append(row(1, "", state="REQUEUED", times="2000|3000|4000"))
    carried = with_earlier_run(with_earlier_run("", second), first)
    lines.append(row(1, carried, state="CANCELLED by 0", times="4000|None|4100"))
    jobs = data(lines)["jobs"]
    assert [(job["start"], job["peak_mib"]) for job in jobs if job["job_id"] == "1"] == [(1000, 1), (3000, 2)]
    assert len(jobs) == 2 + between


def test_a_record_on_the_next_runs_row_still_counts_for_its_own_run(data):
    lines = [HEADER, row(1, "", state="REQUEUED", times="900|1000|2000")]
    lines.append(row(1, record(run=1000), state="NODE_FAIL", times="2000|3000|4000"))
    assert [(job["start"], job["peak_mib"]) for job in data(lines)["jobs"]] == [(1000, 9216), (3000, None)]


@pytest.mark.parametrize("tres", ["gres/shard=80", "gres/shard=80,gres/shard:h100=80", "gres/shard:h100=80"])
def test_a_run_without_a_record_is_counted_by_its_shards(report, data, tres):
    lines = [f"{HEADER}|AllocTRES", row(1, "", state="NODE_FAIL") + f"|{tres},node=2", row(2, "") + "|cpu=1"]
    (job,) = data(lines)["jobs"]
    assert (job["gpus"], job["req_mib"], job["gib_hours"], job["peak_mib"]) == (2, 10240, 40, None)
    assert "1 job counted at 256M for each shard" in report(lines).output


@pytest.mark.parametrize("options", [[], ["--by", "user"], ["-j", "1"]])
def test_without_times_there_are_no_hours(report, data, options):
    lines = ["JobID|AdminComment", f"1|{record()}"]
    found = data(lines)
    for figures in (found["jobs"][0], found["total"]):
        assert {value for key, value in figures.items() if "hours" in key} == {None}
    assert not {"GiB-hours", "GiB-hours.", "GPU-hours."} & set(report(lines, *options).stdout.split())


#: 01:10 on the day that New York's clocks go back, for the first time.
EARLY = 1793509800


@pytest.mark.parametrize(
    ("start", "end", "elapsed", "run", "seconds"),
    [
        ("01:50", "01:30", "", None, 2400),
        ("00:50", "02:30", "", None, 9600),
        ("01:10", "01:30", "", None, None),
        ("01:10", "01:30", "", EARLY, None),
        ("00:50", "01:30", "", None, None),
        ("01:10", "01:30", "", EARLY + 3600, 1200),
        ("01:10", "02:30", "", EARLY, 8400),
        ("01:10", "01:30", "01:20:00", None, 4800),
    ],
)
def test_an_hour_that_the_clocks_repeat(start, end, elapsed, run, seconds):
    saved = "JobID|Start|End|Elapsed|AdminComment\n"
    saved += f"1|2026-11-01T{start}:00|2026-11-01T{end}:00|{elapsed}|{record(run=run)}\n"
    argv = [sys.executable, "-m", "slurm_fraction", "report", "-", "--json"]
    env = {**os.environ, "TZ": "EST5EDT,M3.2.0,M11.1.0"}
    done = subprocess.run(argv, input=saved, env=env, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["jobs"][0]["elapsed_s"] == seconds
    assert ("ambiguous" in done.stderr) == (seconds is None)


def test_a_run_whose_start_slurm_has_erased_is_counted_from_its_record(data):
    keys = "mode=timeslice;cap=hard;gpus=1;req_mib=1024;limit_mib=1024;peak_mib=900;avg_mib=9;sm_pct=9;end=ok"
    rows = (
        "JobID|State|Submit|Start|End|AllocTRES|SystemComment\n"
        "6|REQUEUED|1767225600|None|1767225605|gres/shard=4|\n"
        f"6|COMPLETED|1767225606|1767225800|1767225900|gres/shard=4|sf1-earlier:{keys};run=1767225601 "
        f"sf1:{keys};run=1767225800;restarts=1\n"
    )
    assert [(job["state"], job["elapsed_s"]) for job in data(rows)["jobs"]] == [
        ("REQUEUED", 4),
        ("COMPLETED", 100),
    ]
