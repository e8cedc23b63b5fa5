import csv
import html.parser
import io
import json
import re

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from support.parts import REQUEST
from support.reports import HEADER, TIMES, record, row, safely

from slurm_fraction.cli import main
from slurm_fraction.text import terminal

LINES = [
    HEADER,
    row(1),
    row("1.batch", ""),
    row(
        "2_3",
        record(20480, 2048, 0),
        "idle",
        times="2026-03-04T10:00:00|2026-03-04T10:00:00|2026-03-04T11:00:00",
    ),
    row(4, record(10240, 10000, 50, gpus=2, nodes=2), user="bob", state="CANCELLED by 0"),
    row(5, REQUEST, user="bob", state="NODE_FAIL"),
]


def test_a_jobs_figures(data):
    job = data(LINES)["jobs"][0]
    assert job.pop("start") % 900 == 0
    assert job == {
        "job_id": "1",
        "name": "train",
        "user": "alice",
        "account": "lab",
        "state": "COMPLETED",
        "elapsed_s": 7200,
        "wait_s": 600,
        "mode": "timeslice",
        "cap": "hard",
        "gpus": 1,
        "end": "ok",
        "req_mib": 40960,
        "limit_mib": 40960,
        "peak_mib": 9216,
        "avg_mib": 4608,
        "peak_pct": 22,
        "sm_pct": 20,
        "sm_of_share_pct": 40,
        "refusals": None,
        "retry_mib": None,
        "no_retry": None,
        "gib_hours": 80,
        "gpu_hours_saved": 1,
        "idle": False,
        "next_gres": "gpu_mem:11G",
        "seen_mib": None,
        "oom": False,
        "gpu_hours": 1,
        "slowdown": 1,
        **dict.fromkeys(("qos", "partition", "gpu_model", "idle_s", "cost", "unbilled")),
        "bound_mib": None,
    }


def test_means_are_weighted_by_time_and_leave_out_what_was_not_measured(data):
    alice, bob = data(LINES, "--by", "user")["users"]
    assert alice == {
        "user": "alice",
        "jobs": 2,
        "req_mib": 34133,
        "peak_mib": 6827,
        "peak_pct": 20,
        "sm_pct": 13,
        "sm_of_share_pct": 32,
        "gib_hours": 100,
        "spare_gib_hours": 29 * 2 + 17,
        "gpu_hours_saved": 1.75,
        "mean_wait_s": 300,
        "max_wait_s": 600,
        "idle_jobs": 1,
        "idle_gib_hours": 20,
        "stopped_jobs": 0,
        "unmeasured_jobs": 0,
        "oom_jobs": 0,
        "gpu_hours": 1.25,
        "cost": None,
        "slowdown": 1,
        "saving_unknown_jobs": 0,
        "unbilled": None,
    }
    assert (bob["gib_hours"], bob["peak_mib"], bob["gpu_hours_saved"], bob["unmeasured_jobs"]) == (
        80,
        10000,
        2,
        1,
    )
    assert data(LINES, "--by", "account")["accounts"] == [{"account": "lab", **data(LINES)["total"]}]
    unsized = [HEADER, row(1, record(gpu_mib=None))]
    assert data(unsized)["total"]["gpu_hours_saved"] is None
    assert data(unsized, "--gpu-memory", "80G")["total"]["gpu_hours_saved"] == 1


@pytest.mark.parametrize("by", ["job", "user"])
def test_csv_and_json_say_the_same(report, data, by):
    def cell(value):
        return "" if value is None else json.dumps(value).strip('"')

    rows = list(csv.DictReader(io.StringIO(report(LINES[:-1], "--csv", "--by", by).stdout)))
    numbers = [
        {k: cell(float(v)) if re.search("hours|slowdown", k) else v for k, v in row.items()} for row in rows
    ]
    assert numbers == [{k: cell(v) for k, v in job.items()} for job in data(LINES[:-1], "--by", by)[f"{by}s"]]


def test_one_job_in_full(report):
    assert "You asked for 40G and peaked at 9G." in report(LINES, "-j", "1").stdout
    assert re.search(r"Peak memory +not measured", report(LINES, "-j", "5").stdout)


@pytest.mark.parametrize(
    ("options", "jobs"),
    [
        (["-j", "2,4"], ["2_3", "4"]),
        (["-u", "bob"], ["4", "5"]),
        (["-s", "CA,node_fail"], ["4", "5"]),
        (["--name", "idle", "-A", "lab"], ["2_3"]),
        (["-S", "2026-03-03"], ["2_3"]),
        (["-E", "2026-03-03T00:00", "-u", "alice"], ["1"]),
        (["-S", "03/04/26-10:30"], ["2_3"]),
        (["-S", "now+9000weeks"], []),
    ],
)
def test_filters_work_on_a_saved_file(data, options, jobs):
    assert [job["job_id"] for job in data(LINES, *options)["jobs"]] == jobs


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", [], "has no header with a JobID column"),
        (LINES[1:], [], "without --noheader"),
        (["JobID|User", "1|alice"], [], "has no column AdminComment or SystemComment or Comment"),
        (LINES, ["-r", "gpu"], "has no column Partition"),
        (LINES, ["--by", "qos"], "has no column QOS"),
        (LINES, ["-s", "faild"], "did you mean 'failed'?"),
        (LINES, ["-S", "2026-03-02", "-E", "2026-03-01"], "ends (2026-03-01) before it starts"),
        (LINES, ["-S", "13/45"], "'13/45' is not a time"),
        (LINES, ["-S", "0302"], "'0302' is not a time"),
        ([HEADER, row(times="a|02/03/2026 10:00|b")], [], "jobs.txt:2: '02/03/2026 10:00' is not a time"),
        (LINES, ["-j", "99"], "No finished fractional job"),
    ],
)
def test_bad_input_is_named(report, content, options, message):
    assert message in report(content, *options, exits=1).output


def test_a_jobs_id_in_place_of_a_file_suggests_the_flag():
    assert "slurm-fraction report -j 38_2" in CliRunner().invoke(main, ["report", "38_2"]).output


def test_one_job_is_drawn_over_time(report, data):
    over_time = {"every_s": 30, "mem_series": "25,100,na,50", "sm_series": "0,50,na,100"}
    lines = [HEADER, row(1, record(**over_time)), row(2, record(every_s=30, mem_series="1,x"))]
    drawn, damaged = data(lines, "-j", "1,2")["jobs"]
    assert [drawn[key] for key in over_time] == [30, [25, 100, None, 50], [0, 50, None, 100]]
    assert damaged["mem_series"] is None
    text = report(lines, "-j", "1").stdout
    charts = [line[::12].replace("\u2588", "#") for line in re.findall("\u2502(.*)", text)]
    assert charts == [" #", " #", " # #", "##?#", "   #", "   #", " # #", " #?#"]
    assert re.search(r"Memory +40G.*start +2m00s", text, re.DOTALL)


def test_a_job_that_the_idle_guard_cancelled_says_so(report, data):
    lines = [HEADER, row(1, record(end="idle", idle_s=7200), state="CANCELLED"), row(2, record(idle_s=1900))]
    assert "cancelled because it left its GPU idle for 2h00m" in report(lines, "-j", "1").stdout
    assert re.search("Idle +for 31m40s", report(lines, "-j", "2").stdout)
    found = data(lines)
    assert [(job["idle"], job["idle_s"]) for job in found["jobs"]] == [(True, 7200), (False, 1900)]
    assert (found["total"]["idle_jobs"], found["total"]["stopped_jobs"]) == (1, 1)


def test_what_cannot_be_used_is_counted_and_skipped(report, data):
    lines = [
        *(HEADER, row(1), row(2, ""), row(3, "JS1:H4sI"), row(4, str(record())[:50]), "5|cut|short", row(6)),
        row(7, REQUEST, state="CANCELLED by 1", times="2026-03-02T09:50:00|None|2026-03-02T09:55:00"),
        row(8, REQUEST, state="RUNNING"),
    ]
    found = data(lines)
    assert [job["job_id"] for job in found["jobs"]] == ["1", "6"]
    assert found["skipped"] == {**dict.fromkeys(found["skipped"], 1), "untrusted": 0}
    assert "jobs.txt:5: the record" in report(lines).output


def test_the_record_is_found_in_any_field_but_a_users_own_is_not_believed(data):
    lines = [
        "JobID|AdminComment|SystemComment|Comment",
        f"1|{REQUEST}|{record()}|{record(peak=1)}",
        f"2|JS1:Short|note {record()}|",
        f"3|||{record()}",
    ]
    assert [job["peak_mib"] for job in data(lines)["jobs"]] == [9216, 9216]
    assert data(lines)["skipped"]["untrusted"] == 1
    assert [job["peak_mib"] for job in data(lines, "--trust-comment")["jobs"]] == [9216] * 3


@pytest.mark.parametrize("others", ["", "|AdminComment", "|SystemComment"])
def test_a_record_in_comment_is_believed_only_on_request(data, others):
    lines = [f"JobID|Comment{others}", f"3|mine {record()}{others[:1]}"]
    assert (data(lines)["total"]["jobs"], data(lines)["skipped"]["untrusted"]) == (0, 1)
    assert data(lines, "--trust-comment")["total"]["jobs"] == 1


def respelt(delimiter, **how):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, **how).writerows(line.split("|") for line in LINES)
    return out.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        "\r\n".join(LINES),
        "\ufeff" + "\n".join(LINES),
        "\n \n".join(["", *LINES, ""]),
        ["|".join(reversed(line.split("|"))) for line in LINES],
        [f"{line}|" for line in LINES],
        [*LINES[:2], *LINES[:1], *LINES[2:]],
        ["$ sacct -P -o JobID,JobName,AdminComment", HEADER.lower(), *LINES[1:]],
        "\r\n".join(LINES).encode("utf-16"),
        respelt(","),
        respelt(";"),
        respelt("\t"),
        respelt("|", quoting=csv.QUOTE_ALL),
    ],
    ids=lambda content: "saved",
)
def test_a_file_saved_another_way_gives_the_same_report(report, content):
    assert report(content, "--json").output == report(LINES, "--json").output


@pytest.mark.parametrize(
    "name", ["a|b", "a\nb", "|root|x|\n\n|", f"x|root|lab|COMPLETED|{TIMES}|{record(peak=1)}|y"]
)
def test_a_name_with_the_delimiter_or_a_line_break_stays_in_its_row(data, name):
    jobs = data([HEADER, row(1, name=name), row(2)])["jobs"]
    assert [(job["name"], job["user"], job["peak_mib"]) for job in jobs] == [
        (name, "alice", 9216),
        ("train", "alice", 9216),
    ]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.sampled_from(["|", "\n", "\r", '"', ",", "x", row(9), HEADER]), max_size=6).map("".join))
def test_no_name_forges_a_row_between_unguessable_delimiters(name):
    lines = [
        line.replace("|", "|0123abcd|").replace("NAME", name)
        for line in (HEADER, row(1, name="NAME"), row(2))
    ]
    result = CliRunner().invoke(
        main, ["report", "-", "--json"], input="\n".join(lines), catch_exceptions=False
    )
    assert [(job["job_id"], job["user"]) for job in json.loads(result.output)["jobs"]] == [
        ("1", "alice"),
        ("2", "alice"),
    ]


NAMES = [
    "=1+1",
    "-2",
    "@a",
    "x;+3",
    "\x1b]0;t\x07",
    "\u202eabc",
    "[red]x[/]",
    '"><script>x</script>',
    "{{7*7}}",
]
ODD = [HEADER, *(row(number, name=name, user=name) for number, name in enumerate(NAMES))]


@pytest.mark.parametrize(("by", "key"), [("job", "user"), ("user", "user"), ("name", "name")])
def test_names_stay_text_in_csv(report, by, key):
    names = {row[key] for row in csv.DictReader(io.StringIO(report(ODD, "--csv", "--by", by).stdout))}
    assert names == {"'=1+1", "'-2", "'@a", "x;'+3", r"\x1b]0;t\x07", r"\u202eabc", *NAMES[6:]}


@pytest.mark.parametrize("options", [[], ["--by", "user"], ["--by", "name"], ["-j", "4,5,6"]])
def test_names_stay_text_in_a_terminal(report, options):
    text = report(ODD, *options).stdout
    assert text.replace("\n", "").isprintable()
    assert "[red]x[/]" in text
    assert r"\x1b]0;t\x07" in text


@pytest.mark.parametrize("options", [[], ["--csv"]])
def test_output_that_cannot_carry_a_name_spells_it_out(options):
    saved = f"{HEADER}\n{row(name='Zo' + chr(0xEB))}\n".encode()
    result = CliRunner(charset="ascii").invoke(
        main, ["report", "-", *options], input=saved, catch_exceptions=False
    )
    assert r"Zo\xeb" in result.output


@pytest.mark.parametrize("by", ["job", "name"])
def test_the_page_is_self_contained_and_names_stay_text(report, tmp_path, by):
    tags, texts = [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    report(
        safely(ODD),
        "--by",
        by,
        "--title",
        NAMES[7],
        "--currency",
        NAMES[7],
        "--price=1",
        "--html",
        str(tmp_path / "page.html"),
    )
    parser.feed((tmp_path / "page.html").read_text())
    assert not {"script", "src", "href", "link"} & set(tags)
    assert {*NAMES[6:], "720", "--gres=gpu_mem:11G"} <= set(texts)


@pytest.mark.parametrize("lines", [[HEADER], ["JobID|AdminComment", f"1|{REQUEST}"], LINES])
def test_the_page_copes_with_missing_figures(report, tmp_path, lines):
    report(lines, "--html", str(tmp_path / "page.html"))
    assert not re.search(r"\bNone\b|\bnan\b", (tmp_path / "page.html").read_text())


def test_a_table_aligns_wide_characters_and_sheds_columns_to_fit():
    columns = [terminal.Column("A"), terminal.Column("B", expendable=1), terminal.Column("C", right=True)]
    rows = [("\u8a13\u7df4", "long text", "1"), ("x", "", "22")]
    assert list(terminal.table(columns, rows))[1:] == ["\u8a13\u7df4  long text   1", "x                22"]
    assert list(terminal.table(columns, rows, 12))[1:] == ["\u8a13\u7df4   1", "x     22"]
    assert len(list(terminal.table(columns, rows * 1500))) == 3001
