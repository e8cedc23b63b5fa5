"""What `why` makes of figures and records. tests/slurm/test_why.py shows it on a real cluster."""

import json
import re
from dataclasses import asdict, replace

import pytest
from click.testing import CliRunner
from support.reports import jobstats, record, source_of
from support.shared_gpu import Work, part_of

from slurm_fraction.cli import main
from slurm_fraction.core.record import with_earlier_run
from slurm_fraction.core.request import SubmittedFraction
from slurm_fraction.node.publish.tally import Tally
from slurm_fraction.slurm.db.past_runs import PastRun
from slurm_fraction.slurm.durations import parse_duration
from slurm_fraction.slurm.gres import Gres
from slurm_fraction.slurm.jobs.queue import QueuedJob
from slurm_fraction.usage.status import live
from slurm_fraction.usage.status.live import LiveUse
from slurm_fraction.usage.status.waiting import explain
from slurm_fraction.usage.why import ended, find, running, text, waiting

JOB = QueuedJob(
    *(9, "9", "RUNNING", "None", 1000, "alice", "a", ("gpu",), "small", "", ""),
    *((("node", Gres.parse("shard:80")),), "", SubmittedFraction(20480), None, None),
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
        (
            {"sm_pct": 25, "neighbours_sm_pct": 75, "slowdown": 4},
            "busy_neighbours",
            4,
            "up to about 4.0 times",
        ),
        ({"sm_pct": 30, "neighbours_sm_pct": 10, "slowdown": 1.03}, "running", 1.03, "hardly slow it"),
        ({"sm_pct": 0, "neighbours_sm_pct": 100, "slowdown": 1}, "running", 1, "not waiting for the GPU"),
        ({"slowdown": 1, "slowdown_so_far": 3}, "running", 1, "has taken up to about 3.0 times"),
        ({"sm_pct": None, "mode": "sm", "slowdown": 1}, "running", 1, "No neighbour has competed"),
        ({"sm_pct": None, "neighbours_sm_pct": None, "mode": "sm"}, "running", None, "is unknown"),
        ({"neighbours_sm_pct": None}, "running", None, "too old"),
        ({}, "running", None, "too old"),
        ({"used_mib": None, "peak_mib": None, "sm_pct": None}, "running", None, "n1 is not measured"),
        ({"req_mib": 4096, "slowdown": 1}, "running", 1, "Only 4G is guaranteed"),
        ({"peak_mib": 20000, "slowdown": 1}, "running", 1, "close to its limit"),
    ],
)
def test_a_running_job(change, cause, slowdown, said):
    answer = running.of_use(JOB, [replace(USE, **change)], 0)
    assert (answer.cause, answer.slowdown) == (cause, slowdown)
    assert said in words(answer)


@pytest.mark.parametrize(
    ("left", "said"), [(5400, "cancelled in about 1h30m, at 1970-"), (None, "not due to")]
)
def test_a_job_that_the_idle_guard_has_warned(left, said):
    answer = running.of_use(JOB, [replace(USE, sm_pct=0, idle_s=1800, cancel_in_s=left)], 86400)
    assert (answer.cause, "for 30m00s" in answer.why[0], said in answer.why[0]) == ("idle", True, True)


def test_a_slowed_job_is_told_how_much_work_its_time_limit_has_room_for():
    job = replace(JOB, time_limit="2:00:00", end_time=7200)
    answer = running.of_use(job, [replace(USE, sm_pct=25, slowdown=4, slowdown_so_far=2)], 3600)
    assert "limit of 2h00m may have room for the work of only about 45m00s alone" in words(answer)
    assert "JobId=9 TimeLimit=8:00:00" in answer.advice
    assert "--time=8:00:00" in answer.advice


@pytest.mark.parametrize(
    ("change", "advised"),
    [({}, ["whole GPU"]), ({"sm_pct": 12}, []), ({"sm_pct": 12, "higher_weight": 4}, ["gpu_weight:4"])],
)
def test_a_slowed_job_is_advised_only_what_would_help_it(change, advised):
    job = replace(JOB, time_limit="UNLIMITED", end_time=10**9)
    advice = running.of_use(job, [replace(USE, slowdown=2, **change)], 0).advice or ""
    assert [each for each in ("whole GPU", "gpu_weight:4", "--time", "larger") if each in advice] == advised


@pytest.mark.parametrize(
    ("factors", "told"), [((1, 3), 3), ((None, 3), 3), ((1, None), None), ((1.1, 1), 1.1)]
)
def test_a_job_is_as_slow_as_its_slowest_gpu_and_an_unknown_one_may_be_slow(factors, told):
    assert running.of_use(JOB, [replace(USE, slowdown=factor) for factor in factors], 0).slowdown == told


@pytest.mark.parametrize(
    ("days", "spent", "warned"),
    [(365, 0, False), (365, 300, False), (90, 1, False), (90, 60, True), (7, 0, True)],
)
def test_a_very_long_time_limit_is_no_cause_for_alarm(days, spent, warned):
    job = replace(JOB, time_limit=f"{days}-00:00:00", end_time=days * 86400)
    said = words(running.of_use(job, [replace(USE, slowdown=6)], spent * 86400))
    assert ("may time out" in said, "TimeLimit=" in said) == (warned, warned)
    assert not re.search(r"=\d{3}-", said)


def test_suspension_does_not_dilute_the_slowdown_of_a_running_job():
    job = replace(JOB, start_time=1000, time_used="1:40")
    answer = running.of_use(job, [replace(USE, slowdown=2, slowdown_so_far=1.1429)], 1400)
    assert answer.live[0].slowdown_so_far == 2


def test_only_well_formed_lines_of_the_step_count():
    odd = [{"used_mib": "9"}, {"limit_mib": 0}, {"node": 1}, {"sm_pct": -1}, {"req_mib": None}]
    odd += [{"slowdown": "2"}, {"slowdown": 0}, {"slowdown_so_far": float("nan")}, {"higher_weight": "x"}]
    lines = ["Welcome", "[]", "{}", *(json.dumps({**asdict(USE), **change}) for change in [*odd, {}])]
    assert live.uses_in("\n".join(lines)) == [USE]


@pytest.mark.parametrize(
    ("state", "cap", "peak", "end", "cause", "said"),
    [
        ("CANCELLED", "hard", 4096, "idle", "idle", "gpu_idle:4"),
        ("CANCELLED", "none", 4096, "idle", "idle", "of a whole GPU"),
        ("CANCELLED", "watched", 11000, "over_limit", "over_limit", "--gres=gpu_mem:20G"),
        ("FAILED", "watched", 4096, "ok;oom=1;starved=1", "starved", "not at fault"),
        ("FAILED", "hard", 10000, "ok", "out_of_memory", "probably"),
        ("FAILED", "none", 4096, "ok;oom=1", "out_of_memory", "on a whole GPU"),
        ("OUT_OF_MEMORY", "hard", 4096, "ok", "host_memory", "--mem"),
        ("PREEMPTED", "hard", 4096, "evicted", "preempted", "It was evicted"),
        ("COMPLETED", "hard", 0, "ok", "completed", "leave out --gres"),
    ],
)
def test_an_ended_job(state, cap, peak, end, cause, said):
    keys = f"sf1:mode=timeslice;cap={cap};gpus=1;req_mib=10240;limit_mib=10240;peak_mib={peak};avg_mib=0"
    saved = f"JobID|State|Start|End|SystemComment\n9|{state}|100|4000|{keys};sm_pct=0;end={end}\n"
    (usage,) = source_of(saved)
    answer = ended.explain(replace(RUN, state=state), usage)
    assert answer.cause == cause
    assert said in words(answer)


def hour_long(state, comment):
    """A run of an hour, and its usage."""
    saved = f"JobID|State|Start|End|SystemComment\n9|{state}|100|3700|{comment}\n"
    (usage,) = source_of(saved)
    return replace(RUN, state=state, end=3700, ran_s=3600), usage


@pytest.mark.parametrize(
    ("state", "sm", "slowdown", "cause", "gres", "said"),
    [
        (
            "TIMEOUT",
            17,
            6,
            "busy_neighbours",
            "gpu:1",
            ["about 10m00s alone", "--time=6:00:00", "100% alone"],
        ),
        ("TIMEOUT", 20, 2.1, "busy_neighbours", "gpu_mem:3G", ["about 28m34s alone", "--time=2:15:00"]),
        ("TIMEOUT", 0, 30, "busy_neighbours", "gpu_mem:3G", ["--time=1-06:00:00"]),
        ("TIMEOUT", 100, 1, "time_limit", "gpu_mem:3G", ["did not slow it", "more with --time"]),
        ("TIMEOUT", 90, 1.1, "time_limit", "gpu_mem:3G", ["hardly slowed it"]),
        ("TIMEOUT", 17, None, "time_limit", "gpu_mem:3G", ["Whether neighbours slowed it is unknown"]),
        (
            "COMPLETED",
            17,
            6,
            "completed",
            "gpu_mem:3G",
            ["up to about 6.0 times as long", "whole GPU instead"],
        ),
        ("COMPLETED", 20, 2, "completed", "gpu_mem:3G", ["2.0 times as long", "neighbours in --time"]),
    ],
)
def test_what_neighbours_did_to_an_ended_job(state, sm, slowdown, cause, gres, said):
    answer = ended.explain(*hour_long(state, record(10240, 2048, sm, slowdown=slowdown)))
    assert (answer.cause, answer.slowdown, answer.next_gres) == (cause, slowdown, gres)
    assert [each for each in said if each not in words(answer)] == []
    assert words(answer).count("--gres=") == 1
    assert "larger" not in words(answer)


@pytest.mark.parametrize(("suspended", "said"), [("30:00", ", suspension included."), ("00:00", ".")])
@pytest.mark.parametrize("has_record", [True, False])
def test_a_whole_gpus_sm_use_is_said_to_include_suspension(has_record, suspended, said):
    whole = record(81920, sm=40, slowdown=None)._replace(cap="none")
    comment = whole if has_record else jobstats(9, busy=40)
    (usage,) = source_of(
        "JobID|State|Start|End|Suspended|AllocTRES|AdminComment\n"
        f"9|COMPLETED|100|3700|{suspended}|gres/gpu=1,node=1|{comment}\n",
        list_whole_gpus=True,
    )
    answer = ended.explain(replace(RUN, has_shards=False), usage)
    assert f"of a whole GPU, and its kernels ran 40% of the time{said}" in words(answer)


def test_neighbours_are_not_mentioned_where_they_did_nothing_or_cannot_be():
    whole = record(81920, sm=99, slowdown=None)._replace(cap="none")
    for run, usage in (
        hour_long("COMPLETED", record(slowdown=1.1)),
        hour_long("TIMEOUT", whole),
        (replace(RUN, state="TIMEOUT", has_shards=False), None),
    ):
        assert "eighbours" not in words(ended.explain(run, usage))
    assert "slowed it is unknown" in words(ended.explain(replace(RUN, state="TIMEOUT"), None))


@pytest.mark.parametrize("set_up", [12, 200])
def test_set_up_time_does_not_dilute_the_advice_after_a_timeout(set_up):
    """The agent saw 2 s of its work, at a sixth of its speed."""
    part = part_of([Work(100, 2, set_up=set_up), *[Work(100, 4, start=set_up - 1)] * 5])
    part = replace(part, req_mib=10240, limit_mib=10240, gpu_mib=81920)
    answer = ended.explain(*hour_long("TIMEOUT", Tally.of_part(part).record(part)))
    assert answer.slowdown < 4
    assert ("more while it works" in words(answer)) == (answer.slowdown >= 1.2)
    assert (answer.cause, answer.next_gres) == ("busy_neighbours", "gpu:1")
    assert 5.5 <= parse_duration(re.search(r"--time=([-\d:]+)", answer.advice)[1]) / 3600 <= 6.5


def test_neighbours_are_not_blamed_for_the_timeout_of_a_notebook_that_was_once_slowed():
    series = {"every_s": 900, "mem_series": "5,5,5,5", "sm_series": "0,9,0,0"}
    answer = ended.explain(*hour_long("TIMEOUT", record(sm=2, slowdown=1.02, working_slowdown=2, **series)))
    assert answer.cause == "time_limit"


@pytest.mark.parametrize(("weight", "gres"), [(1, "gpu_mem:3G"), (3, "gpu_mem:3G,gpu_weight:3")])
def test_a_slowed_job_gets_one_choice_and_keeps_no_weight_that_slowed_it(weight, gres):
    advice = ended.explain(*hour_long("COMPLETED", record(10240, 2048, 20, slowdown=5, weight=weight))).advice
    assert advice.startswith(f"Next time, ask for --gres={gres}. From driver 620 its turns")
    assert "Allow for busy neighbours" in advice
    assert advice.endswith("ask for a whole GPU instead, since it may keep one busy by itself.")
    assert ("gpu_weight above 1" in advice) == (weight == 1)


def test_the_advice_keeps_the_idle_time_that_the_job_claimed():
    answer = ended.explain(*hour_long("COMPLETED", record(10240, 2048, idle_h=4)))
    assert answer.next_gres == "gpu_mem:3G,gpu_idle:4"


def test_suspended_time_is_no_part_of_the_time_limit_that_is_advised():
    run, usage = hour_long("TIMEOUT", record(slowdown=2))
    assert "--time=0:20:00" in ended.explain(replace(run, ran_s=600), usage).advice


@pytest.mark.parametrize(("first", "last", "cause"), [(6, 1, "time_limit"), (1, 6, "busy_neighbours")])
def test_a_requeued_job_is_judged_by_the_run_that_timed_out(first, last, cause):
    own = record(sm=17, slowdown=last, run=100, restarts=1)
    comment = with_earlier_run(str(own), record(sm=17, slowdown=first, run=50))
    answer = ended.explain(*hour_long("TIMEOUT", comment))
    assert (answer.cause, answer.slowdown) == (cause, last)
    assert answer.next_gres == ("gpu:1" if last == 6 else "gpu_mem:11G")


@pytest.mark.parametrize(
    ("tasks", "meant"),
    [
        ([("COMPLETED", 9), ("TIMEOUT", 2), ("FAILED", 8), ("TIMEOUT", 4), ("TIMEOUT", None)], "3"),
        ([("FAILED", 1), ("TIMEOUT", 4)], "0"),
        ([("COMPLETED", 1), ("CANCELLED", 9), ("COMPLETED", 3)], "2"),
        ([("COMPLETED", 1), ("COMPLETED", 1.1)], "0"),
    ],
)
def test_an_array_is_explained_by_its_most_slowed_task(tasks, meant):
    runs = (hour_long(state, record(slowdown=slowdown)) for state, slowdown in tasks)
    assert (
        find._most_likely_meant([find._Job(str(at), None, *run) for at, run in enumerate(runs)]).address
        == meant
    )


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


def test_a_gpu_that_is_not_measured_is_not_taken_for_the_emptier_one():
    seen, unseen = replace(USE, used_mib=1024, peak_mib=1024), replace(USE, used_mib=None, peak_mib=15360)
    said = " ".join(running.of_use(JOB, [unseen, seen], 0).why)
    assert "fullest" not in said
    assert "Its peak is 15G. Its use of 1 of its 2 GPUs is not measured" in said
