import io
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from support.reports import jobstats, record

from slurm_fraction.cli import main
from slurm_fraction.planner.simulator import history

NODES = "sn,cpu_milli,memory_mib,gpu,model\nn1,64000,262144,2,T4\n"
HEADER = (
    "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,qos,creation_time,deletion_time,scheduled_time\n"
)
JOBS = HEADER + (
    "a,1000,1024,1,500,,LS,0,7200,0\n"
    "b,1000,1024,2,1000,T4|V100,BE,0,3600,0\n"
    "c,1000,1024,1,500,,BE,3600,7300,3700\n"
    "cpu,1000,1024,0,0,,BE,0,10,0\n"
    "pending,1000,1024,1,1000,,BE,5,10,\n"
)
RECORD = "sf1:mode=sm;cap=hard;gpus=1;req_mib=9;limit_mib=9;peak_mib=na;avg_mib=na;sm_pct=na"
SACCT = (
    "JobID|Submit|Start|End|Timelimit|Priority|AllocTRES|AdminComment\n"
    f"1|2026-01-05T00:00:00|2026-01-05T00:00:00|2026-01-05T02:00:00|02:00:00|800|cpu=2,gres/shard=50,mem=4G,node=1|{RECORD}\n"
    "1.batch|2026-01-05T00:00:00|2026-01-05T00:00:00|2026-01-05T02:00:00|||cpu=2,gres/shard=50,node=1|\n"
    "2|2026-01-05T01:00:00|2026-01-05T02:00:00|2026-01-05T03:00:00|UNLIMITED|200|gres/gpu:t4=4,gres/gpu=4,node=2|\n"
    "3|2026-01-05T04:00:00|2026-01-05T04:00:00|2026-01-05T05:00:00|1-00:00:00|200|cpu=1,gres/gpu=1,node=1|\n"
    "4|2026-01-05T04:00:00|Unknown|Unknown|10:00|200||\n"
)


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(arguments, jobs=JOBS, nodes=NODES, status=0):
        for name, text in (("jobs.csv", jobs), ("nodes.csv", nodes)):
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        where = [] if "--cluster" in arguments else ["--nodes=nodes.csv"]
        result = CliRunner().invoke(main, ["simulate", *arguments.split(), "--jobs=jobs.csv", *where])
        assert result.exit_code == status, result.output
        return json.loads(result.output) if "--json" in arguments else result.output

    return run


def test_a_replay_of_a_trace(simulate):
    study = simulate("replay --policy fifo --json")
    assert (study["jobs"], study["gpus"], study["utilization_pct"]) == (3, 2, 25)
    assert (study["max_wait_hours"], study["multi_gpu_wait_hours"]) == (2, 2)
    assert study["notes"] == [
        "Left out, because they use no GPU: 1 job.",
        "Left out, because they never ran: 1 job.",
        "No job has an sm_pct, so no slowdown was assumed for 2 fractions, and the figures are a best case. "
        "--sm-pct 100 gives the worst.",
    ]
    assert [row["sharing"] for row in study["results"]] == ["mixed", "whole"]


@pytest.mark.parametrize(
    "form",
    [
        "\ufeff" + JOBS.replace("\n", "\r\n"),
        JOBS.replace(",", ";").replace("7200", "7.2e+03").upper(),
        JOBS.replace(",", "\t").encode("utf-16"),
        "Our jobs\n\n" + JOBS.replace(",1024,", ', "1024.0",') + ",,,\n" + HEADER,
    ],
)
def test_other_spellings_of_a_trace_give_the_same_result(simulate, form):
    assert simulate("replay --json", form) == simulate("replay --json")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("x,lots,1,1,500,,LS,0,9,0", "cpu_milli is 'lots'"),
        ("x,-1,1,1,500,,LS,0,9,0", "cpu_milli is '-1'"),
        ("x,1.000,1,1,500,,LS,0,9,0", "cpu_milli is '1.000'"),
        ("x,1,1,,500,,LS,0,9,0", "num_gpu is empty"),
        ("x,1,1,1,1500,,LS,0,9,0", "gpu_milli is 1500"),
        ("x,1,1,1,0,,LS,0,9,0", "num_gpu is 1 and gpu_milli is 0"),
        ("x,1,1,1,500,,gold,0,9,0", "unknown qos 'gold'"),
        ("x,1,1,1,500,,LS,0,3,7", "deletion_time 3 is before scheduled_time 7"),
        ("Total,1,1,1,500,,,0,9,0", "this looks like a row of totals"),
        ("x,1,1", "has 3 values, but the header has 10 columns"),
        ("x,1,000,1,1,500,,LS,0,9,0", "has 11 values"),
        ('"x,1,1,1,500,,LS,0,9,0', "unexpected end of data"),
    ],
)
def test_a_malformed_row_gets_its_line_and_cause(simulate, row, cause):
    assert f"jobs.csv:7: {cause}" in simulate("pack", JOBS + row + "\n", status=1)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"jobs": JOBS.replace("num_gpu", "gpus")}, "jobs.csv:1: found no header with the column num_gpu"),
        ({"jobs": b"\x00\xff" * 9}, "jobs.csv:1: found no header"),
        ({"jobs": HEADER}, "jobs.csv lists no job with a GPU"),
        ({"nodes": NODES.replace(",2,", ",two,")}, "nodes.csv:2: gpu is 'two'"),
        ({"nodes": NODES.replace(",2,", ",0,")}, "nodes.csv lists no node with a GPU"),
        ({"nodes": NODES.replace("64000", "1")}, "all that remain fit none of these nodes"),
        ({"jobs": SACCT}, "jobs.csv:2: this job used shards: say with --shards-per-gpu"),
        ({"jobs": SACCT.replace("Timelimit", "Other")}, "has no column Timelimit"),
        (
            {"jobs": SACCT.replace("2026-01-05T00", "5 Jan T00")},
            "jobs.csv:2: '5 Jan T00:00:00' is not a time",
        ),
    ],
)
def test_unusable_files_are_refused(simulate, files, message):
    assert message in simulate("replay", **files, status=1)


def test_whole_gpu_jobs_are_replayed_at_the_size_that_was_measured(simulate):
    times = "2026-01-05T00:00:00|2026-01-05T00:00:00|2026-01-05T01:00:00"
    observed = record(81920, 9216)._replace(cap="none")
    jobs = (
        "JobID|Submit|Start|End|TimelimitRaw|AllocTRES|AdminComment|TRESUsageInMax\n"
        f"1|{times}|90|gres/gpu=1|{jobstats(9)}|\n"
        f"2|{times}|90|gres/gpu=1|{observed}|\n"
        f"3|{times}|UNLIMITED|gres/gpu=1||\n"
        f"3.batch|{times}||gres/gpu=1||gres/gpumem=36266M,gres/gpuutil=100\n"
    )
    shared = simulate("replay --cluster 1x1 --policy backfill --gpu-memory 80G --json", jobs)
    assert [result["max_wait_hours"] for result in shared["results"]] == [0, 2]
    assert any("measured peak: 3 jobs" in note for note in shared["notes"])
    unsized = simulate("replay --cluster 1x1 --json", jobs)
    assert unsized["max_wait_hours"] == 1
    assert any("--gpu-memory supplies: 1 job" in note for note in unsized["notes"])
    with io.BufferedReader(io.BytesIO(jobs.encode())) as file:
        assert history.read_jobs(Path("jobs"), file, None).entries[0].timing.limit == 90 * 60


def test_a_trace_without_times_and_qos(simulate):
    jobs = "name,cpu_milli,memory_mib,num_gpu,gpu_milli\n" + "a,1,1,1,400\n" * 9
    packed = simulate("pack --policy planner --no-mixing --json", jobs)
    assert (packed["allocated_pct"], packed["fragmented_pct"], packed["jobs_dropped"]) == (80, 20, 2)
    assert packed["results"][-1]["allocated_pct"] == 40
    assert "Arrivals and run times are generated" in simulate("replay", jobs)


def test_the_mode_rule_and_pools(simulate):
    jobs = HEADER + "a,1,1,1,500,,LS,0,3600,0\nb,1,1,1,500,,BE,0,3600,0\n"
    assert simulate("replay --cluster 1x1 --json", jobs)["max_wait_hours"] == 0
    assert simulate("replay --cluster 1x1 --no-mixing --json", jobs)["max_wait_hours"] == 1
    assert simulate("replay --cluster 1x4 --json", jobs)["suggested_pools"] == {"sm": 2, "timeslice": 2}
    assert "No row for backfill, pools: 1 job could never" in simulate(
        "replay --cluster 1x4 --sm-gpus 4", jobs
    )


def test_a_replay_of_saved_sacct_output(simulate):
    study = simulate("replay --cluster 2x2 --shards-per-gpu 200 --policy backfill --json", SACCT)
    assert (study["jobs"], study["sharing"], study["multi_gpu_wait_hours"]) == (3, "dynamic", 1)
    assert study["weighted_gpu_hours"] == 4 * 0.25 * 2 + 4
    assert study["suggested_pools"] == {"sm": 4, "timeslice": 0}


def small_jobs(*sm_pcts, limit="", delimiter=","):
    """Jobs of an hour that arrive together, each on an eighth of a GPU."""
    header = "num_gpu,gpu_milli,creation_time,scheduled_time,deletion_time,time_limit,SM_Pct\n"
    rows = [f"1,125,0,0,3600,{limit},".replace(",", delimiter) + f"{sm_pct}\n" for sm_pct in sm_pcts]
    return header.replace(",", delimiter) + "".join(rows)


def figure(study, key):
    return {f"{row['policy']} {row['sharing']}": row[key] for row in study["results"]}


def test_six_busy_jobs_take_six_times_as_long_when_packed(simulate):
    jobs = small_jobs(*[100] * 6)
    study = simulate("replay --cluster 2x4 --json", jobs)
    packed = dict.fromkeys(["fifo mixed", "backfill mixed"], 6)
    apart = dict.fromkeys(["spread mixed", "planner mixed", "backfill whole"], 1)
    # On the first node, two jobs have a GPU each and the others share in pairs.
    apart["spread-in-node mixed"] = pytest.approx((2 + 4 / 0.66) / 6, abs=0.01)
    assert figure(study, "mean_turnaround_hours") == figure(study, "slowdown") == packed | apart
    assert set(figure(study, "jobs_timed_out").values()) == {None}
    assert not any("sm_pct" in note for note in study["notes"])
    assert simulate("replay --cluster 2x4 --no-spread --json", jobs)["mean_turnaround_hours"] == 6
    table = simulate("replay --cluster 2x4 --policy backfill", jobs).splitlines()
    assert dict(zip(table[2].split(), table[3].split()))["TURNAROUND"] == "6.00"


def test_a_job_that_is_slowed_past_its_limit_counts_as_timed_out(simulate):
    jobs = small_jobs(*[100] * 6, limit=7200) + "1,125,36000,0,9000,60,100\n"
    study = simulate("replay --cluster 1x8 --policy backfill --policy spread --json", jobs)
    assert list(figure(study, "jobs_timed_out").values()) == [6, 0, 0]
    assert list(figure(study, "jobs_completed").values()) == [0, 6, 6]
    assert any("Slurm would kill" in note for note in study["notes"])
    assert "TIMEOUTS" in simulate("replay --cluster 1x8", jobs)


@pytest.mark.parametrize(
    ("cell", "delimiter"),
    [("62.5", ","), ("62.5%", ","), (" 62.50 % ", ","), ('"62,5"', ","), ("62,5%", ";"), ("6.25E+01", "\t")],
)
def test_spellings_of_sm_pct(simulate, cell, delimiter):
    study = simulate("replay --cluster 1x1 --json", small_jobs(*[cell] * 4, delimiter=delimiter))
    assert study["mean_turnaround_hours"] == 2.5


@pytest.mark.parametrize("cell", ["busy", "101", "-5", "40-60", "inf", "%", "1.2.3", "4 5"])
def test_a_bad_sm_pct_gets_its_line_and_cause(simulate, cell):
    said = simulate("replay", small_jobs(50, cell), status=1)
    assert f"jobs.csv:3: sm_pct is '{cell}': give a percentage from 0 to 100" in said


def test_an_unknown_sm_use_beside_known_ones_is_taken_as_busy(simulate):
    jobs = small_jobs(0, "", "N/A", "-")
    study = simulate("replay --cluster 1x1 --json", jobs)
    assert study["mean_turnaround_hours"] == (1 + 3 * 3) / 4
    note = "Taken to keep their GPUs 100% busy, because they have no sm_pct: 3 fractions."
    assert note in study["notes"]
    assert note in simulate("replay --cluster 1x1", jobs)


def test_with_no_sm_use_nothing_is_slowed_unless_one_is_given(simulate):
    jobs = small_jobs("", "", "", "")
    study = simulate("replay --cluster 1x1 --json", jobs)
    assert study["mean_turnaround_hours"] == 1
    assert "no slowdown was assumed for 4 fractions" in str(study["notes"])
    assert "the planner packs" in str(study["notes"])
    assert simulate("replay --cluster 1x1 --sm-pct 100 --json", jobs)["mean_turnaround_hours"] == 4


@pytest.mark.parametrize("cells", [(0.95, 0.95, 0.9, 1.02, 0.99, 0.9), (0.45, 1), (0, "", 0.5)])
def test_sm_use_that_looks_like_shares_of_one_is_refused(simulate, cells):
    said = " ".join(simulate("replay", small_jobs(*cells), status=1).split())
    assert "looks like shares of one" in said
    assert "Multiply the column by 100" in said


@pytest.mark.parametrize("cells", [(0, 1, 1), (0, 0), ("0.5%", 0.9), (0.5, 0.9, 40)])
def test_jobs_may_be_nearly_idle(simulate, cells):
    study = simulate("replay --cluster 1x1 --json", small_jobs(*cells))
    assert study["slowdown"] == 1
    assert ("It is read as percent" in str(study["notes"])) == (cells == (0, 1, 1))


def saved_jobs(tres, comment, count, limit="UNLIMITED", **columns):
    """Jobs that ran side by side for six hours."""
    times = "2026-01-05T00:00:00|2026-01-05T00:00:00|2026-01-05T06:00:00"
    header = "|".join(["JobID|Submit|Start|End|Timelimit|AllocTRES|AdminComment", *columns])
    rows = ["|".join([f"{job}|{times}|{limit}|{tres}|{comment}", *columns.values()]) for job in range(count)]
    return "\n".join([header, *rows, ""])


def entry_of(jobs):
    with io.BufferedReader(io.BytesIO(jobs.encode())) as file:
        return history.read_jobs(Path("jobs"), file, 100).entries[0]


#: All the jobs of `saved_jobs` share one GPU here, or else have one each.
PACKED = "replay --cluster 1x6 --shards-per-gpu 100 --policy backfill --json"


@pytest.mark.parametrize("highest", [99, 100])
def test_jobs_are_as_busy_as_their_highest_sample(simulate, highest):
    header, *rows = saved_jobs("gres/gpu:h100=1", "", 6, TRESUsageInMax="").splitlines()
    steps = [f"{row.replace('|', '.batch|', 1)}gres/gpumem=5G,gres/gpuutil={highest}" for row in rows]
    study = simulate(PACKED, "\n".join([header, *(line for pair in zip(rows, steps) for line in pair)]))
    assert study["slowdown"] == pytest.approx(6, rel=0.02)
    assert "even one of 100%, for lack of a mean: 6 jobs" in str(study["notes"])


@pytest.mark.parametrize(
    ("tres", "comment", "hours", "sm_pct"),
    [
        ("gres/gpu=1", "", 2, None),
        ("gres/gpu=1", jobstats(5, busy=10), 2, 30),
        ("gres/shard=10", record(sm=10, slowdown="1.00"), 2, 30),
        # Of the two hours in which it was not suspended, it waited one for its neighbours.
        ("gres/shard=10", record(sm=10, slowdown="1.20"), 1, 60),
    ],
    ids=("unmeasured", "jobstats", "fraction", "slowed"),
)
def test_suspended_time_is_no_work(tres, comment, hours, sm_pct):
    entry = entry_of(saved_jobs(tres, comment, 1, Suspended="04:00:00"))
    assert (entry.timing.run / 3600, entry.sm_pct) == pytest.approx((hours, sm_pct))


@pytest.mark.parametrize(("cell", "cause"), [("07:00:00", " is longer than"), ("soon", ": 'soon' is not")])
def test_a_bad_suspended_time_gets_its_line_and_cause(simulate, cell, cause):
    jobs = saved_jobs("gres/gpu=1", "", 1, Suspended=cell)
    assert f"jobs.csv:2: Suspended{cause}" in simulate("replay", jobs, status=1)


@pytest.mark.parametrize("tres", ["gres/shard=10", "gres/gpu=1"])
@pytest.mark.parametrize(
    ("keys", "sm_pct"),
    [
        ({"end": "lost"}, 100),
        ({"sm_series": "0,na,na,na"}, 75),
        ({"sm_series": "0,na,0,0"}, 25),
        ({"sm_series": "0,0,0,na"}, 0),
    ],
)
def test_a_job_is_taken_as_busy_while_it_was_not_seen(tres, keys, sm_pct):
    assert entry_of(saved_jobs(tres, record(sm=0, **keys), 1)).sm_pct == sm_pct


def test_jobs_that_were_hardly_seen_slow_each_other(simulate):
    study = simulate(PACKED, saved_jobs("gres/shard=10", record(sm=0, sm_series="0,na,na"), 6))
    assert study["slowdown"] == pytest.approx(4, rel=0.01)
    assert "did not see them: 6 jobs" in str(study["notes"])


@pytest.mark.parametrize(
    ("columns", "timeouts"), [({"State": "TIMEOUT"}, 6), ({}, 6), ({"State": "COMPLETED"}, 0)]
)
def test_a_job_that_timed_out_does_so_again_at_the_same_speed(simulate, columns, timeouts):
    jobs = saved_jobs("gres/shard=10", record(sm=17, slowdown="6.00"), 6, "06:00:00", **columns)
    study = simulate(PACKED, jobs)
    assert [row["jobs_timed_out"] for row in study["results"]] == [timeouts, 0]
    assert ("when they reached their time limit: 6 jobs" in str(study["notes"])) == bool(timeouts)


def test_the_chart_says_what_was_assumed(simulate, tmp_path):
    notes = simulate("replay --chart out.svg --json")["notes"]
    chart = ElementTree.parse(tmp_path / "out.svg").getroot()
    texts = chart.findall("{*}text")
    assert "best case" in " ".join(notes)
    assert " ".join(notes) in " ".join(text.text for text in texts)
    assert max(float(text.get("y")) for text in texts) < float(chart.get("height"))


@pytest.mark.parametrize(
    ("usage", "packed", "alone", "note"),
    [
        (record(sm=25, slowdown="4.00"), 6, 1.5, "their records show a slowdown: 4 jobs"),
        (record(sm=25, slowdown="4.00"), 6, 1.5, "makes whole GPUs look better than they are"),
        (record(sm=75, slowdown=None), 18, 6, "no slowdown: 4 jobs. That is a best case for sharing"),
        (record(sm=75, slowdown="na"), 18, 6, "give SM use but no slowdown: 4 jobs"),
        (record(sm=None), 6, 6, "no slowdown was assumed for 4 fractions"),
    ],
)
def test_a_record_gives_the_run_time_and_sm_use_alone(simulate, usage, packed, alone, note):
    arguments = "replay --cluster 1x4 --shards-per-gpu 100 --policy backfill --json"
    study = simulate(arguments, saved_jobs("gres/shard=10", usage, 4))
    assert list(figure(study, "mean_turnaround_hours").values()) == [packed, alone]
    assert note in str(study["notes"])


@pytest.mark.parametrize(
    ("comment", "state", "note"),
    [
        (jobstats(9), "FAILED", "they failed or were cut short, and may need more than their peak: 6 jobs"),
        (jobstats(9), "NODE_FAIL", "they failed or were cut short"),
        ("JS1:Short", "COMPLETED", "was not measured, or only in part: 6 jobs"),
        (jobstats(9, total_gib=0), "COMPLETED", "the size of their GPUs is unknown"),
    ],
    ids=range(4),
)
def test_a_job_whose_need_is_unknown_stays_whole(simulate, comment, state, note):
    study = simulate("replay --cluster 1x1 --json", saved_jobs("gres/gpu=1", comment, 6, State=state))
    assert study["max_wait_hours"] == 30
    assert note in str(study["notes"])


@pytest.mark.parametrize(
    ("model", "comment", "size"),
    [("1g.10gb", "", 142), ("a100_3g.40gb", "", 428), ("a100_3g.40gb", jobstats(8, total_gib=40), 107)],
    ids=range(3),
)
def test_a_mig_slice_is_replayed_as_its_part_of_a_gpu(simulate, model, comment, size):
    jobs = saved_jobs(f"gres/gpu:{model}=1,gres/gpu=1", comment, 1000 // size)
    assert entry_of(jobs).shape.size == size
    study = simulate("replay --cluster 1x1 --json", jobs)
    assert study["max_wait_hours"] == 0
    assert f"{1000 // size} jobs, which held MIG slices" in str(study["notes"])


def test_jobstats_gives_the_sm_use_of_a_whole_gpu_job():
    jobs = saved_jobs("gres/gpu=2", jobstats(9, 9, busy=35), 1)
    assert entry_of(jobs).sm_pct == 35


@pytest.mark.parametrize(("experiment", "lines"), [("pack", 5), ("replay", 12)])
def test_the_table_and_the_chart(simulate, tmp_path, experiment, lines):
    assert "planner" in simulate(f"{experiment} --chart out.svg")
    assert len(ElementTree.parse(tmp_path / "out.svg").findall(".//{*}polyline")) == lines


@pytest.mark.parametrize(
    "arguments",
    [
        *("pack --cluster 8", "pack --policy best", "pack --chart a.png"),
        *("replay --load nan", "replay --load 0", "replay --sm-pct 101", "replay --sm-pct nan"),
        *("replay --gpu-memory 0G", "pack --gpu-memory 0M"),
    ],
)
def test_wrong_usage(simulate, arguments):
    assert "Error" in simulate(arguments, status=2)
