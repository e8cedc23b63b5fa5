"""What `why` makes of figures and records. tests/slurm/test_why.py shows it on a real cluster."""

import io
import json
from dataclasses import asdict, replace

import pytest
from click.testing import CliRunner
from support.parts import REQUEST

from slurm_fraction.cli import main
from slurm_fraction.slurm.gres import Gres
from slurm_fraction.slurm.past_runs import PastRun
from slurm_fraction.slurm.queue import QueuedJob
from slurm_fraction.usage.report.selection import Selection
from slurm_fraction.usage.report.source import Assumptions, Source
from slurm_fraction.usage.status.waiting import explain
from slurm_fraction.usage.why import ended, live, running, text, waiting
from slurm_fraction.usage.why.answer import LiveUse

JOB = QueuedJob(
    *(9, "9", "RUNNING", "None", 1000, "alice", "a", ("gpu",), "small", "", ""),
    *((("node", Gres.parse("shard:80")),), "", REQUEST, None, None),
)
USE = LiveUse("n1", "GPU-a", "timeslice", 20480, 20480, 7168, 7168, 49, 49)
RUN = PastRun("9", 9, "1000", "COMPLETED", "", "0:0", 90, 100, 4000, has_shards=True)


def words(answer):
    return "\n".join(text.lines(answer, None))


@pytest.mark.parametrize(
    "wanted", ["", "0", "x", "12.0", "12_", "1,2", "12_[1-3]", "--all", "٣", "9" * 10, "1\n"]
)
def test_what_is_no_id_is_refused(wanted):
    result = CliRunner().invoke(main, ["why", "--", wanted])
    assert result.exit_code == 1
    assert "is not a job's id" in result.output


@pytest.mark.parametrize(
    ("change", "cause", "slowdown", "said"),
    [
        ({"sm_pct": 25, "neighbours_sm_pct": 75}, "busy_neighbours", 4, "up to about 4 times"),
        ({"sm_pct": 90, "neighbours_sm_pct": 90}, "busy_neighbours", 2, "up to about 2 times"),
        ({"sm_pct": 30, "neighbours_sm_pct": 10}, "running", 1.1, "hardly slow it"),
        ({"sm_pct": 0, "neighbours_sm_pct": 100}, "running", None, "not waiting for the GPU"),
        ({"sm_pct": None, "neighbours_sm_pct": None, "mode": "sm"}, "running", None, "is unknown"),
        ({"neighbours_sm_pct": None}, "running", None, "too old"),
        ({"used_mib": None, "peak_mib": None, "sm_pct": None}, "running", None, "n1 is not measured"),
        ({"req_mib": 4096, "neighbours_sm_pct": 0}, "running", 1, "Only 4G is guaranteed"),
        ({"peak_mib": 20000, "neighbours_sm_pct": 0}, "running", 1, "close to its limit"),
    ],
)
def test_a_running_job(change, cause, slowdown, said):
    answer = running.of_use(JOB, [replace(USE, **change)])
    assert (answer.cause, answer.slowdown) == (cause, slowdown)
    assert said in words(answer)


def test_only_well_formed_lines_of_the_step_count():
    odd = [{"used_mib": "9"}, {"limit_mib": 0}, {"node": 1}, {"sm_pct": -1}, {"req_mib": None}]
    lines = ["Welcome", "[]", "{}", *(json.dumps({**asdict(USE), **change}) for change in [*odd, {}])]
    assert live.uses_in("\n".join(lines)) == [USE]


@pytest.mark.parametrize(
    ("state", "cap", "peak", "end", "cause", "said"),
    [
        ("CANCELLED", "hard", 4096, "idle", "idle", "gpu_idle:4"),
        ("CANCELLED", "none", 4096, "idle", "idle", "of a whole GPU"),
        ("CANCELLED", "watched", 11000, "over_limit", "over_limit", "--gres=gpu_mem:15G"),
        ("FAILED", "watched", 4096, "ok;oom=1;starved=1", "starved", "not at fault"),
        ("FAILED", "hard", 10000, "ok", "out_of_memory", "probably"),
        ("FAILED", "none", 4096, "ok;oom=1", "out_of_memory", "on a whole GPU"),
        ("OUT_OF_MEMORY", "hard", 4096, "ok", "host_memory", "--mem"),
        ("PREEMPTED", "hard", 4096, "evicted", "preempted", "It was evicted"),
        ("COMPLETED", "hard", 0, "ok", "completed", "leave out --gres"),
    ],
)
def test_an_ended_job(state, cap, peak, end, cause, said):
    record = f"sf1:mode=timeslice;cap={cap};gpus=1;req_mib=10240;limit_mib=10240;peak_mib={peak};avg_mib=0"
    saved = f"JobID|State|Start|End|SystemComment\n9|{state}|100|4000|{record};sm_pct=0;end={end}\n"
    (usage,) = Source(io.BytesIO(saved.encode()), "jobs", Selection(), Assumptions(1024, 256))
    answer = ended.explain(replace(RUN, state=state), usage)
    assert answer.cause == cause
    assert said in words(answer)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, "refused"),
        ({"cancelled_by": "1000"}, "cancelled"),
        ({"end": 4000}, "cancelled"),
        ({"state": "FAILED", "exit_code": "1:0"}, "refused"),
        ({"state": "FAILED", "exit_code": "3:0"}, "failed"),
    ],
)
def test_only_a_fraction_that_ended_at_once_without_a_record_was_refused(change, cause):
    run = replace(RUN, state="CANCELLED", cancelled_by="0", end=101)
    assert ended.explain(replace(run, **change), None).cause == cause


@pytest.mark.parametrize(
    ("change", "last_ran", "cause"),
    [({}, False, "refused"), ({}, True, "begin_time"), ({"reason": "JobHeldUser"}, False, "held")],
)
def test_a_refusal_is_the_cause_only_while_it_is_the_latest_news(change, last_ran, cause):
    note = "[slurm-fraction: not started on n1: \x1bc]"
    job = replace(
        JOB, **{"state": "PENDING", "reason": "BeginTime", "restarts": 1, "comment": note, **change}
    )
    answer = waiting.explain(job, explain([job], [], 0)[0], None, "gpu_mem", last_ran=last_ran)
    assert answer.cause == cause
    assert r"\x1bc" in words(answer)
