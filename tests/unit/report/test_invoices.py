"""Invoices: no job drops out, none counts twice, and no user's text can add one."""

import csv
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.reports import jobstats, record, safely

from slurm_fraction.text.table import FREE_TEXT

ROOT = Path(__file__).parents[3]
MAY = ("--by=account", "-S2026-05-01", "-E2026-06-01", "--whole-gpus")
COLUMNS = "JobID|Account|Partition|NodeList|State|Submit|Start|End|ElapsedRaw|AllocTRES|SystemComment"
HALF = record(39680, gpu_mib=79360)


def job(
    number=1,
    tres="gres/shard=155",
    comment="",
    start="05-10T00",
    hours=10,
    state="COMPLETED",
    node="h1",
    account="lab",
):
    day, hour = divmod(int(start[-2:]) + hours, 24)
    end = f"2026-{start[:3]}{int(start[3:5]) + day:02}T{hour:02}:00:00" if state != "RUNNING" else "Unknown"
    times = f"2026-{start}:00:00|2026-{start}:00:00|{end}|{hours * 3600}"
    return f"{number}|{account}|gpu|{node}|{state}|{times}|{tres},node=1|{comment}"


def without(lines, *columns):
    kept = [at for at, column in enumerate(lines[0].split("|")) if column not in columns]
    return ["|".join(line.split("|")[at] for at in kept) for line in lines]


@pytest.fixture
def site(tmp_path):
    """Gives the option for a fraction.yaml with an 80G model, and these others and further lines."""

    def write(others="a100: {memory: 40G}", more=""):
        path = tmp_path / "fraction.yaml"
        path.write_text(f"models: {{h100: {{memory: 80G}}, {others}}}\n{more}")
        return f"--config={path}"

    return write


@pytest.fixture
def bill(data):
    """May's cost, and the reason for each job that it leaves out."""

    def run(lines, *options, price=("2.50",), exits=0):
        found = data(lines, *MAY, *options, *(f"--price={each}" for each in price), exits=exits)
        reasons = {each["job_id"]: each["reason"] for each in found["unbilled"]}
        return (found["total"]["cost"], reasons) if exits else found["total"]["cost"]

    return run


def running_and_ended(tres="gres/shard=155", ended_on="h1", state="RUNNING", hours=300):
    return [COLUMNS, job(1, tres, HALF, hours=2, node=ended_on), job(2, tres, "", "05-22T00", hours, state)]


@pytest.mark.parametrize(
    ("lines", "others", "more"),
    [
        (running_and_ended("gres/shard:h100=155", "h2"), "a100: {memory: 40G}", ""),
        (running_and_ended("gres/shard=155,gres/shard:h100_sm=155", "h2"), "a100: {memory: 40G}", ""),
        (running_and_ended(ended_on="h2"), "a100: {memory: 40G}", "nodes: [{names: 'h[1-2]', model: h100}]"),
        (running_and_ended(), "a100: {memory: 40G}", ""),
        (without(running_and_ended(), "NodeList"), "a100: {memory: 40G}", ""),
        (without(running_and_ended(), "NodeList", "Partition"), "t4: {memory: 16G}", ""),
    ],
    ids=["type", "pool's type", "node's model", "node's records", "partition's records", "fits one model"],
)
def test_a_running_job_is_billed_by_whatever_tells_its_gpu(bill, site, lines, others, more):
    assert bill(lines, site(others, more)) == 302.5


@pytest.mark.parametrize("state", ["NODE_FAIL", "COMPLETED", "REQUEUED"])
def test_any_run_without_a_record_is_billed_alike(bill, site, state):
    assert bill(running_and_ended(state=state, hours=200), site()) == 252.5


def test_other_accounts_records_count_when_one_account_is_asked_for(bill, site):
    lines = running_and_ended()
    lines[1] = lines[1].replace("lab", "other")
    assert bill(lines, site(), "-Alab") == 300


def test_a_running_fraction_on_two_gpus_costs_what_it_will_once_it_has_ended(bill, site):
    ended = job(1, "gres/shard=480", record(61440, gpus=2, gpu_mib=79360), hours=24)
    running = job(1, "gres/shard=480", hours=24, state="RUNNING")
    assert bill([COLUMNS, running], site("")) == bill([COLUMNS, ended], site("")) == 92.9032


UNKNOWN = [
    (running_and_ended(ended_on="h2"), "unknown_gpu"),
    (
        without([*running_and_ended(), job(3, comment=record(39680, gpu_mib=39680), hours=0)], "NodeList"),
        "unknown_gpu",
    ),
    (without(running_and_ended(), "ElapsedRaw"), "unknown_length"),
    (without(running_and_ended(), "AllocTRES"), "unknown_size"),
    ([*running_and_ended()[:2], job(2).replace("2026-05-10T10", "10.05.2026 10")], "unknown_length"),
    ([COLUMNS, job(2, "gres/shard=2", start="05-02T00"), running_and_ended()[1]], "unknown_shards"),
]


@pytest.mark.parametrize(("lines", "reason"), UNKNOWN)
def test_a_job_that_cannot_be_billed_is_named_in_every_output(bill, report, site, tmp_path, lines, reason):
    assert bill(lines, site(), exits=1) == (2.5, {"2": reason})
    options = (*MAY, site(), "--price=2.5")
    text = report(lines, *options, exits=1).stdout
    assert ">=2.50" in text
    assert re.search(r"cost leave out 1 job .*: 2 \(lab\)", text.replace("\n", " "))
    (account,) = csv.DictReader(io.StringIO(report(lines, *options, "--csv", exits=1).stdout))
    assert account["unbilled"] == "2"
    jobs = csv.DictReader(io.StringIO(report(lines, *options, "--by=job", "--csv", exits=1).stdout))
    assert {each["job_id"]: each["unbilled"] for each in jobs if each["unbilled"]} == {"2": reason}
    report(lines, *options, f"--html={tmp_path}/page.html", exits=1)
    assert "2 (lab)" in (tmp_path / "page.html").read_text()
    assert "2 (lab)" in report(lines, *options, "--by=job", "-j2", exits=1).stdout.replace("\n", " ")


def test_without_a_price_such_a_job_is_named_but_is_no_failure(report, site):
    assert (
        "GPU-hours leave out 1 job on GPUs of unknown size: 2 (lab)"
        in report(UNKNOWN[0][0], *MAY, site()).stdout
    )


def test_a_stated_size_does_not_apply_to_a_job_that_it_could_not_have_held(bill, site):
    lines = [COLUMNS, job(1, "gres/shard=31", state="RUNNING"), job(2, state="RUNNING", node="h2")]
    assert bill(lines, site("t4: {memory: 16G}"), "--gpu-memory=15.5G") == 12.5 + 12.5


@pytest.mark.parametrize("keys", [{"restarts": 1}, {"nodes": 2, "resized": "2,1"}])
def test_a_file_that_was_saved_without_a_jobs_earlier_rows_is_noticed(bill, keys):
    last = HALF._replace(gpus=keys.get("nodes", 1)).plus(**keys)
    assert bill([COLUMNS, job(comment=last)], exits=1) == (12.5, {"1": "missing_rows"})
    assert bill([COLUMNS, job(comment=last)], "-S2026-05-10T02:00") == 10


def test_a_job_of_unknown_length_that_began_before_the_period_is_named(bill):
    lines = without([COLUMNS, job(comment=HALF, start="04-20T00", state="RUNNING")], "ElapsedRaw")
    assert bill([line.replace("RUNNING", "COMPLETED") for line in lines], exits=1)[1] == {
        "1": "unknown_length"
    }


def test_an_invoice_needs_the_column_that_it_goes_by(report):
    lines = without([COLUMNS, job(comment=HALF)], "Account")
    assert "has no column Account" in report(lines, *MAY, "--price=1", exits=1).output


def test_filters_on_a_file_match_as_sacct_does(bill):
    assert bill([f"{COLUMNS}|Cluster", job(comment=HALF) + "|one"], "-ALab", "-Mall") == 12.5


def test_a_row_that_cannot_be_read_fails_an_invoice(report):
    said = report([COLUMNS, job(comment=HALF), job(2)[:40]], "--price=1", exits=1).output
    assert "leaves out 1 row that could not be read" in said
    assert "jobs.txt:3" in said


def test_later_rows_show_that_a_running_job_outlasted_the_period(bill, site):
    lines = [*running_and_ended(), job(3, comment=HALF, start="06-02T00")]
    assert bill(without(lines, "ElapsedRaw"), site()) == 302.5


@pytest.mark.parametrize("options", [("--by=month", "-S2026-05-01"), ("--by=month",), ("--price=1",)])
def test_running_jobs_count_up_to_now_without_an_end(data, options):
    assert data(running_and_ended(), *options)["total"]["gpu_hours"] == 151


@pytest.mark.parametrize(
    "comment",
    [
        str(HALF)[:50],
        "sf1:",
        str(HALF).replace("39680", "x"),
        str(HALF).replace("39680", "256"),
        *(str(HALF).partition(";slowdown")[0][:-cut] for cut in (1, 3)),
    ],
)
def test_a_damaged_record_is_billed_from_its_shards(bill, site, comment):
    assert bill([COLUMNS, job(comment=comment)], site("")) == 12.5


@pytest.mark.parametrize(("shards", "of"), [(2, 4), (4, 8), (40, 80), (40960, 81920)])
@pytest.mark.parametrize("later", [[], [job(2, comment=HALF, start="05-20T00", hours=0)]])
def test_shards_from_before_the_first_record_are_not_taken_for_ours(bill, site, shards, of, later):
    lines = [COLUMNS, job(1, f"gres/shard={shards}"), *later]
    assert bill(lines, site(""), exits=1)[1] == {"1": "unknown_shards"}
    assert bill(lines, site(""), f"--shards-per-gpu={of}") == 12.5


@pytest.mark.parametrize(
    ("old", "cost"),
    [
        ([job(1, "gres/shard=4"), job(2, "gres/shard=4", hours=200)], 25 + 500),
        ([job(1, "gres/shard=2", hours=200)], 250),
        ([job(1, "gres/shard=4", state="NODE_FAIL")], 25),
    ],
)
def test_old_shards_that_outlast_the_first_record_or_lose_their_node(bill, site, old, cost):
    lines = [COLUMNS, *old, job(3, comment=HALF, start="05-14T00", hours=0, node="h2")]
    assert bill(lines, site(""), "--shards-per-gpu=4") == cost


def test_a_shard_has_the_size_that_records_of_its_time_show(bill, site):
    earlier = job(1, "gres/shard=31", record(15872, gpu_mib=79360), "05-09T00", 48)
    lines = [COLUMNS, earlier, job(2, "gres/shard=31"), job(3, comment=HALF, start="05-20T00", hours=0)]
    assert bill(lines, site("")) == 2.5 * (48 + 10) / 5


def test_a_retrys_lost_run_is_billed_at_its_own_size(bill, site):
    second = job(1, "gres/shard=124", record(31744, gpu_mib=79360, restarts=1), "05-11T00")
    assert bill([COLUMNS, job(1, "gres/shard=62", state="REQUEUED"), second], site("")) == 5 + 10


@pytest.mark.parametrize("typed", [True, False])
def test_each_model_has_its_price(bill, data, site, typed):
    small, large = (f"gres/shard{f':{name}' * typed}=31" for name in ("t4", "h100"))
    lines = [COLUMNS, job(1, small, record(7936, gpu_mib=15872), node="t1")]
    lines.append(job(2, large, record(7936, gpu_mib=79360)))
    config = site("t4: {memory: 16G}")
    for prices in (("T4=0.4", "h100=2.5"), ("t4=0.4", "2.5"), ("0.4", " h100 = 2.5")):
        assert bill(lines, config, price=prices) == 2 + 2.5
    assert bill(lines, config, price=["h100=2.5"], exits=1) == (2.5, {"1": "no_price"})
    jobs = data(lines, config, "--price=t4=0.4", "--price=2.5")["jobs"]
    assert [(each["gpu_model"], each["cost"]) for each in jobs] == [("t4", 2), ("h100", 2.5)]


def test_a_bare_price_does_not_serve_a_gpu_that_may_be_a_named_model(bill, site):
    lines, config = [COLUMNS, job(1, "gres/gpu=1")], site()
    assert bill(lines, config, price=["h100=2.5", "1"], exits=1) == (None, {"1": "unknown_model"})
    assert bill(lines, config, price=["h100=2.5", "a100=2.5"]) == 25
    assert bill([*lines, job(2, comment=HALF, hours=0)], config, price=["h100=2.5", "1"]) == 25


def test_a_whole_gpu_need_not_be_the_only_model_that_is_shared(bill, site):
    lines, unknown = [COLUMNS, job(1, "gres/gpu=1", node="v1")], {"1": "unknown_model"}
    assert bill(lines, site(""), price=["h100=2.5"]) == 25
    assert bill(lines, site(""), price=["h100=2.5", "0.5"], exits=1) == (None, unknown)
    lines.append(job(2, "gres/gpu=1,gres/gpu:h100=1"))
    assert bill(lines, site(""), price=["h100=2.5"], exits=1) == (25, unknown)


def test_a_job_on_a_tracked_type_and_another_is_told_apart_by_its_nodes(bill, site):
    both = job(3, "gres/shard=62,gres/shard:h100=31", node="h1,t1").replace("node=1", "node=2")
    small = job(2, "gres/shard=31", record(7936, gpu_mib=15872), hours=0, node="t1")
    lines = [COLUMNS, job(1, "gres/gpu=1,gres/gpu:h100=1", hours=0), small, both]
    assert bill(lines, site("t4: {memory: 16G}"), price=["h100=2.5", "t4=0.4"]) == 2.5 + 2


@pytest.mark.parametrize("tres", ["gres/gpu=1", "gres/gpu=1,gres/gpu:h100=1"])
@pytest.mark.parametrize(("used_gib", "sizes"), [(38, []), (10, ["gpu_mem:12G"])])
def test_a_suggestion_fits_the_model_of_the_jobs_node(data, site, tres, used_gib, sizes):
    lines = [COLUMNS, job(1, tres, jobstats(used_gib, total_gib=0), node="old1")]
    config = site(more="nodes: [{names: old1, model: a100}]")
    suggestions = data(lines, config, "--gpu-memory=80G")["whole_gpus"]["suggestions"]
    assert [each["next_gres"] for each in suggestions] == sizes


def test_a_misspelt_model_and_two_prices_for_one_are_pointed_out(report):
    lines = [COLUMNS, job(1, "gres/gpu:h100=1")]
    said = report(lines, "--whole-gpus", "--price=h10=2.5", "--price=1").output
    assert "No job ran on h10, which --price names. The bare price served h100." in said
    assert "two prices for h100" in report(lines, "--price=h100=1", "--price=H100=2", exits=1).output


def test_a_job_on_two_models_pays_for_each(bill):
    lines = [COLUMNS, job(1, "gres/gpu=3,gres/gpu:h100=1,gres/gpu:t4=2", node="h1,t1")]
    assert bill(lines, price=["h100=2.5", "t4=0.4"]) == 25 + 8


@pytest.mark.parametrize(
    ("kind", "prices", "cost"),
    [
        ("1g.10gb", ["2.50"], 25 / 7),
        ("1g.10gb", ["h100=2.50", "t4=9"], 25 / 7),
        ("1g.10gb", ["1g.10gb=0.50", "h100=2.50"], 5),
        ("a100_3g.20gb", ["a100=1.40", "9"], 6),
        ("nvidia_h100_80gb_hbm3_7g.80gb", ["2.50"], 25),
        ("a100_1g.10gb", ["1g.10gb=0.40", "a100=2"], 4),
        ("a100-1g-10gb", ["a100=1.40"], 2),
        ("1g10gb", ["1.40"], 2),
        ("2g.12gb", ["1"], 5),
        ("1g.10gb+me", ["7"], 10),
    ],
)
def test_a_mig_slice_counts_as_its_part_of_a_gpu(bill, site, kind, prices, cost):
    lines = [COLUMNS, job(1, f"gres/gpu=1,gres/gpu:{kind}=1")]
    assert bill(lines, site("t4: {memory: 16G}"), price=prices) == round(cost, 4)


@pytest.mark.parametrize(
    ("start", "end", "suspended"),
    [
        ("03-29T01:00", "03-29T05:00", None),
        ("03-29T01:00", "03-29T05:00", "00:00:00"),
        ("10-25T01:00", "10-25T03:00", None),
        ("10-25T01:00", "10-25T03:00", "01:00:00"),
    ],
)
def test_a_file_from_berlin_that_is_read_in_utc_has_its_true_hours(start, end, suspended):
    elapsed = 7200 if suspended == "01:00:00" else 10800
    saved = "JobID|Start|End|ElapsedRaw|AdminComment" + "|Suspended" * bool(suspended)
    saved += f"\n1|2026-{start}:00|2026-{end}:00|{elapsed}|{HALF}" + f"|{suspended}" * bool(suspended)
    argv = [sys.executable, "-m", "slurm_fraction", "report", "-", "--csv"]
    done = subprocess.run(argv, input=saved, env={**os.environ, "TZ": "UTC"}, capture_output=True, text=True)
    assert next(csv.DictReader(io.StringIO(done.stdout)))["elapsed_s"] == "10800"


EARLY = [
    job(1, comment=HALF),
    job(2, "gres/gpu=1", start="05-11T00"),
    job(3, start="05-12T00", state="RUNNING"),
]
EARLY.append(job(4, "gres/gpu=1", start="05-12T00", state="RUNNING"))
LATE = [EARLY[1], job(3, comment=HALF, start="05-12T00", hours=20), job(4, "gres/gpu=1", "", "05-12T00", 20)]


@pytest.mark.parametrize("missing", [(), ("Submit",), ("ElapsedRaw",)])
@pytest.mark.parametrize(
    "rows",
    [EARLY + LATE, LATE + EARLY, [*EARLY, COLUMNS, *LATE], sorted(EARLY + LATE), 3 * (EARLY + LATE)],
    ids=["in order", "reversed", "with both headers", "sorted", "three times"],
)
def test_a_job_that_appears_twice_counts_once(bill, data, rows, missing):
    lines = without([COLUMNS, *rows], *missing)
    assert bill(lines) == 12.5 + 25 + 25 + 50
    assert [each["state"] for each in data(lines, "--whole-gpus")["jobs"]] == ["COMPLETED"] * 4


def test_exports_that_sacct_has_truncated_count_each_hour_once(bill):
    first = job(1, comment=HALF, hours=6)
    second = job(1, comment=HALF, start="05-10T04", hours=6).replace("05-10T04", "05-10T00", 1)
    assert bill([COLUMNS, first, second]) == 12.5


def test_an_id_that_has_wrapped_round_or_is_another_clusters_is_another_job(bill):
    rows = [
        job(comment=HALF) + "|one",
        job(comment=HALF, start="05-01T00") + "|one",
        job(comment=HALF) + "|two",
    ]
    assert bill([f"{COLUMNS}|Cluster", *rows]) == 37.5


def test_joined_exports_with_other_columns_are_refused(report):
    lines = [COLUMNS, job(comment=HALF), *without([COLUMNS, job(2, comment=HALF)], "NodeList")]
    assert "jobs.txt:3: this header differs from the first" in report(lines, exits=1).output


def forged(column, at):
    """A file in which one job's text adds a row for another account."""
    header, true, false = (line.split("|") for line in (COLUMNS, job(1, comment=HALF), job(9, "gres/gpu=8")))
    false[1] = "victim"
    for values, text in ((header, column), (false, "x"), (true, "TEXT")):
        values.insert(at, text)
    text = "|".join(["x", *true[at + 1 :]]) + "\n" + "|".join(false) + "\n" + "|".join([*true[:at], "x"])
    return ["|".join(header), "|".join(true)], text


@pytest.mark.parametrize("column", ["JobName", "comment", "Work Dir", "SubmitLine", "StdOut"])
@pytest.mark.parametrize("at", [1, 11])
def test_a_file_that_a_user_could_have_forged_is_refused_for_an_invoice(report, data, column, at):
    lines, text = forged(column, at)
    plain = [line.replace("TEXT", text) for line in lines]
    said = report(plain, *MAY, "--price=2.5", exits=1)
    assert f"users write its {column}" in said.output
    assert 'sacct -aXDP --delimiter="|$(openssl rand -hex 8)|" --starttime=2026-04-30T23' in said.output
    assert "victim" not in said.output
    assert len(data(plain, *MAY)["accounts"]) == 2
    report([line.replace("|", ",") for line in lines], "--price=2.5", exits=1)


@pytest.mark.parametrize("at", [0, 1, 10])
def test_between_unguessable_delimiters_no_text_adds_a_row_or_a_header(data, at):
    lines, text = forged("JobName", at)
    own_header = "\n".join(line.replace("|", "|deadbeef|") for line in ("", lines[0], text))
    for name in (text, own_header, own_header.lstrip(), "\n" * 1024):
        saved = [line.replace("TEXT", name) for line in safely(lines)]
        (account,) = data(saved, *MAY, "--price=2.5")["accounts"]
        assert (account["account"], account["cost"]) == ("lab", 12.5)


def test_the_command_that_replaces_a_file_covers_its_period(report):
    lines, _ = forged("JobName", 1)
    assert "--starttime=2026-05-10T09" in report(lines, "--price=1", exits=1).output


def test_a_users_own_record_never_sets_a_bill(bill, site):
    lines = safely([f"{COLUMNS}|Comment", f"{job()}|{record(1, gpu_mib=79360)}"])
    assert bill(lines, site(""), "--trust-comment") == 12.5


def test_every_sacct_command_in_the_docs_and_the_help_is_safe():
    sources = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")]
    commands = []
    for path in (*sources, *ROOT.glob("slurm_fraction/**/*.py")):
        text = path.read_text().replace("\\\n", " ")
        columns = "".join(re.findall(r"columns=(JobID\S*)", text)[:1])
        commands += [found.replace("$columns", columns) for found in re.findall(r"sacct +-[^\n`]*", text)]
    assert sum("JobName" in command for command in commands) >= 2
    for command in commands:
        if FREE_TEXT.intersection(re.findall("[a-z]+", command.lower())):
            assert '--delimiter="|$(openssl rand -hex 8)|"' in command, command
