"""One size for a name, and the month's end."""

import re

import pytest
from support.reports import HEADER, record, row, safely

GIB = 1024
WIDE = f"{HEADER}|QOS|Partition|AllocTRES"


@pytest.mark.parametrize(
    ("other", "state", "gres"),
    [
        (record(peak=20 * GIB), "COMPLETED", "gpu_mem:23G"),
        (record(peak=20 * GIB, refusals=0), "FAILED", "gpu_mem:23G"),
        (record(peak=GIB, refusals=0), "FAILED", "gpu_mem:11G"),
        (record(peak=GIB), "FAILED", None),
        (record(peak=0), "COMPLETED", "gpu_mem:11G"),
        (record(peak=None, seen_mib=GIB), "COMPLETED", "gpu_mem:11G"),
        (record(peak=GIB, starved=1), "COMPLETED", "gpu_mem:11G"),
        (record(req=20 * GIB, peak=None, oom=1), "FAILED", "gpu_mem:40G"),
        (record(req=60 * GIB, end="over_limit"), "CANCELLED", "gpu_mem:80G"),
    ],
)
def test_a_names_size_fits_its_largest_member(data, other, state, gres):
    members = [row("7_1"), row("7_2", other, state=state)]
    for rows in (members, members[::-1]):
        (name,) = data([HEADER, *rows], "--by", "name")["names"]
        assert (name["name"], name["jobs"], name["next_gres"]) == ("train", 2, gres)


def test_a_name_whose_jobs_all_failed_has_no_size(data):
    assert data([HEADER, row(state="FAILED")], "--by", "name")["names"][0]["next_gres"] is None


def test_users_of_one_name_are_kept_apart_and_spare_hours_are_at_the_one_size(data, report):
    lines = [HEADER, row(1), row(2, record(peak=20 * GIB)), row(3, record(peak=GIB), user="bob")]
    assert [
        (n["user"], n["next_gres"], n["spare_gib_hours"]) for n in data(lines, "--by", "name")["names"]
    ] == [
        ("alice", "gpu_mem:23G", 4 * 17),
        ("bob", "gpu_mem:2G", 2 * 38),
    ]
    assert re.search(r"train +bob .* gpu_mem:2G", report(lines, "--by", "name").stdout)


def test_gpu_hours_and_cost_by_qos_and_partition(data, report):
    lines = [
        WIDE,
        f"{row(1)}|high|a|gres/shard:h100=160,gres/shard=160",
        f"{row(2, record(req=20 * GIB, gpus=3))}|low|a|gres/shard=240",
        f"{row(3, record(gpu_mib=None))}|low|b|gres/shard=160",
    ]
    keys, lines = ("qos", "partition", "gpu_model", "gpu_hours", "cost"), safely(lines)
    assert [tuple(map(job.get, keys)) for job in data(lines, "--price", "2", exits=1)["jobs"]] == [
        ("high", "a", "h100", 1, 2),
        ("low", "a", None, 1.5, 3),
        ("low", "b", None, None, None),
    ]
    by_qos = data(lines, "--by=qos", "--price=2", exits=1)["qos"]
    assert {q["qos"]: (q["cost"], q["unbilled"]) for q in by_qos} == {"high": (2, None), "low": (3, "3")}
    assert [p["gpu_hours"] for p in data(lines, "--by=partition")["partitions"]] == [2.5, None]
    text = report(lines, "--by=qos", "--price=2", "--currency=EUR", exits=1).stdout
    assert "2.5 GPU-hours, which cost at least 5.00 EUR" in text
    assert "cost leave out 1 job" in text


@pytest.mark.parametrize("price", ["-1", "nan", "inf", "two", "2,50", "h100=", "=2", "h100=2,t4=1", "t4=-1"])
def test_a_bad_price_is_refused(report, price):
    assert "--price" in report([HEADER], f"--price={price}", exits=2).output


def test_the_sites_models_name_a_gpu_and_size_a_run_without_a_record(data, tmp_path):
    config = tmp_path / "fraction.yaml"
    config.write_text("models:\n  big: {memory: 80G, reserve: 0M}\n  small: {memory: 40G, reserve: 0M}\n")
    lines = [WIDE, f"{row(1)}|||gres/shard=160", f"{row(2, '')}|||gres/shard:small=40"]
    jobs = data(lines, "--config", str(config))["jobs"]
    assert [(job["gpu_model"], job["gpu_hours"]) for job in jobs] == [("big", 1), ("small", 0.5)]


def test_months_clip_so_that_they_add_up(data):
    lines = [
        HEADER,
        row(1, times="2025-11-30T12:00:00|2025-11-30T12:00:00|2026-01-02T00:00:00"),
        row(2, times="2026-01-31T22:00:00|2026-01-31T22:00:00|2026-02-01T00:00:00"),
    ]
    found = data(lines, "--by", "month")
    assert [(m["month"], m["jobs"], m["gpu_hours"]) for m in found["months"]] == [
        ("2025-11", 1, 6),
        ("2025-12", 1, 31 * 12),
        ("2026-01", 2, 13),
    ]
    assert found["total"] == data(lines)["total"]
    assert found["months"][1] == {"month": "2025-12", **data(lines, "-S2025-12-01", "-E2026-01-01")["total"]}
    clipped = data(lines, "--by", "month", "-S", "2025-12-31", "-E", "2026-01-01T06:00")["months"]
    assert [month["gpu_hours"] for month in clipped] == [12, 3]


def test_a_job_that_shrank_counts_in_each_month_at_its_size_then(data):
    start, shrunk, end = "2026-01-31T20:00:00", "2026-02-01T02:00:00", "2026-02-01T04:00:00"
    lines = [
        WIDE,
        row(1, "", state="RESIZING", times=f"{start}|{start}|{shrunk}") + "|||gres/shard=320,node=2",
        row(1, record(gpus=2, nodes=2), times=f"{shrunk}|{start}|{end}") + "|||gres/shard=160,node=1",
    ]
    assert [month["gpu_hours"] for month in data(lines, "--by", "month")["months"]] == [4, 3]
