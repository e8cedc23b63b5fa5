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


@pytest.mark.parametrize(("experiment", "lines"), [("pack", 5), ("replay", 8)])
def test_the_table_and_the_chart(simulate, tmp_path, experiment, lines):
    assert "planner" in simulate(f"{experiment} --chart out.svg")
    assert len(ElementTree.parse(tmp_path / "out.svg").findall(".//{*}polyline")) == lines


@pytest.mark.parametrize(
    "arguments",
    ["pack --cluster 8", "pack --policy best", "replay --load nan", "replay --load 0", "pack --chart a.png"],
)
def test_wrong_usage(simulate, arguments):
    assert "Error" in simulate(arguments, status=2)
