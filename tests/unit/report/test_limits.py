"""Input of any size, in the memory that a login node allows."""

import shlex
import subprocess
import sys

import pytest
from support.reports import HEADER, record, row

from slurm_fraction.usage.report import source
from slurm_fraction.usage.report.figures import totals

REPORT = f"(ulimit -v 1000000; {shlex.quote(sys.executable)} -m slurm_fraction report -)"


@pytest.mark.parametrize(
    ("header", "endless"),
    [
        (HEADER, "tr '\\0' '|' </dev/zero"),
        ("", "tr '\\0' '|' </dev/zero"),
        (HEADER.replace("|", ","), "tr '\\0' , </dev/zero"),
        (HEADER.replace("|", ",") + '\n"', """yes '","'"""),
        (f"{HEADER}\n1|name", f"yes {'x' * 5000}"),
    ],
    ids=["row", "header", "spreadsheet", "quoted lines", "name of many lines"],
)
def test_an_endless_row_is_refused_with_the_limit(header, endless):
    command = f"(echo {shlex.quote(header)}; {endless}) | {REPORT}"
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "the row is over the limit of 1,048,576 characters" in done.stderr
    assert "Traceback" not in done.stderr


def test_long_names_and_comments_are_refused_with_the_limit(report):
    assert "limit of 4,096" in report([HEADER, row(1, name="x" * 5000)], exits=1).output
    assert "limit of 65,535" in report([HEADER, row(1, record(key="x" * 70000))], exits=1).output


def test_too_many_users_are_refused_with_the_limit(report, monkeypatch):
    monkeypatch.setattr(totals, "_MOST_GROUPS", 2)
    lines = [HEADER, *(row(job, user=f"u{job}") for job in range(3))]
    assert "limit of 2 users" in report(lines, exits=1).output


def test_rows_that_wait_for_others_are_let_go_before_memory_runs_out(data, monkeypatch):
    def two_hours(run):
        return f"{7200 * run + 1}|{7200 * run + 1}|{7200 * run + 7201}"

    lines = [HEADER, *(row(1, state="NODE_FAIL", times=two_hours(run)) for run in range(50))]
    lines.append(row(1, times=two_hours(50)))
    whole = data(lines)
    monkeypatch.setattr(source, "_MOST_HELD", 10_000)
    in_pieces = data(lines)
    assert in_pieces["total"]["gib_hours"] == whole["total"]["gib_hours"] == 51 * 80
    assert (whole["jobs"][0]["next_gres"], in_pieces["jobs"][0]["next_gres"]) == ("gpu_mem:11G", None)
