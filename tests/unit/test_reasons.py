"""What `why` and `status` make of each of Slurm's reasons. tests/slurm/test_why.py provokes real ones."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from slurm_fraction.core.request import SubmittedFraction
from slurm_fraction.slurm.db.past_runs import PastRun
from slurm_fraction.slurm.gres import Gres
from slurm_fraction.slurm.jobs.queue import QueuedJob
from slurm_fraction.usage.status.gpus import GpuStatus
from slurm_fraction.usage.status.waiting import explain
from slurm_fraction.usage.why import ended, running, waiting

ROOT = Path(__file__).parents[2]
CODES = re.sub("#.*", "", (ROOT / "tests/data/slurm_reasons.txt").read_text()).split()
GPU = GpuStatus("n1", 0, "h100", "h100", "timeslice", 79360, 79360, True, False, None, ("gpu",), ())
#: Slurm often leaves an estimate of the start on a job that can no longer start.
FRACTION = QueuedJob(
    *(9, "9", "PENDING", "None", 1000, "alice", "a", ("gpu",), "small", "", "afterok:8"),
    *((("node", Gres.parse("shard:80")),), "", SubmittedFraction(20480), 5000, 100),
    priority=7,
)
WHOLE = replace(FRACTION, gres_per=(("node", Gres.parse("gpu:1")),), submitted=None)

OWNER_RELEASES, ADMIN_RELEASES = "`scontrol release 9` lets it", "Ask your admin for `scontrol release 9`"
#: By cause and a part of the remedy, the reasons with which a job does not start by itself.
STUCK = {
    ("held", OWNER_RELEASES): [
        "JobHeldUser",
        "job requeued in held state",
        "job_requeued_in_held_state",
        "job requeued in special exit state",
        "launch failed requeued held",
        "user env retrieval failed requeued held",
    ],
    ("held", ADMIN_RELEASES): [
        "JobHeldAdmin",
        "JobHoldMaxRequeue",
        "launch failure limit exceeded requeued held",
        "License request 'matlab:2' is no longer valid, holding job",
        "BurstBufferOperation",
        "burst_buffer/lua: slurm_bb_data_in: no space",
        "Burst buffer pre_run error",
        "Could not find burst buffer record",
        "Error managing persistent burst buffers",
    ],
    ("reservation", OWNER_RELEASES): ["ReservationDeleted", "Reservation a_1 was deleted"],
    ("reservation", ADMIN_RELEASES): ["ReservationInvalid", "Reservation a is invalid"],
    ("dependency", "Dependency="): ["DependencyNeverSatisfied"],
    ("unavailable", "Ask your admin"): ["PartitionDown", "PartitionInactive"],
    ("invalid_request", "Account=NAME"): [
        "InvalidAccount",
        "AccountNotAllowed",
        "Job's account not permitted to use this partition (gpu allows a,b not c)",
        "Job's account not known, so it can't use this partition (gpu allows a)",
    ],
    ("invalid_request", "QOS=NAME"): [
        "InvalidQOS",
        "QOSNotAllowed",
        "Job's QOS not permitted to use this partition (gpu denies small including small)",
    ],
    ("invalid_request", "Partition=NAME"): [
        "PartitionConfig",
        "uid 1000 not in group permitted to use this partition (gpu). groups allowed: staff",
    ],
    ("invalid_request", "submit it again"): ["BadConstraints"],
    ("limit", "TimeLimit=MINUTES"): [
        *("PartitionTimeLimit", "AssociationTimeLimit", "QOSTimeLimit"),
        *(code for code in CODES if code.endswith(("MinutesPerJob", "MinutesPerJobLimit"))),
        *("QOSMaxWallDurationPerJobLimit", "AssocMaxWallDurationPerJobLimit"),
    ],
    ("limit", "count of nodes"): ["PartitionNodeLimit"],
    ("limit", "with more"): [code for code in CODES if code.startswith("QOSMin")],
    ("limit", "with less"): [
        "MaxMemPerLimit",
        *(
            code
            for code in CODES
            if re.search("Per(Job|Node)(Limit)?$", code) and not re.search("Minutes|Wall", code)
        ),
    ],
}
#: By cause and a part of the answer, a sample of the other codes, and the descriptions that replace them.
PASSING = {
    ("limit", "past use decays"): ["AssocGrpCPUMinutesLimit", "QOSGrpBillingMinutes", "QOSGrpWallLimit"],
    ("limit", "by itself"): ["AssocGrpCPURunMinutesLimit", "MaxGRESRunMinsPerUser", "MaxNodePerAccount"],
    ("limit", "number of jobs"): ["QOSMaxJobsPerUserLimit", "AssocGrpJobsLimit", "MaxJobsPerAccount"],
    ("limit", "ArrayTaskThrottle"): ["JobArrayTaskLimit"],
    ("unavailable", "n[1-2],n7"): ["ReqNodeNotAvail, UnavailableNodes:n[1-2],n7"],
    ("unavailable", "higher priority"): [
        "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions",
        "Nodes required for job are DOWN, DRAINED, REBOOTING or reserved for jobs in higher priority",
    ],
    ("other_resources", "another job"): ["ReqNodeNotAvail, May be reserved for other job"],
    ("reservation", "maintenance"): ["ReqNodeNotAvail, Reserved for maintenance"],
    ("no_room", "topology"): ["No suitable topology unit found", "Required nodes do not fit topology"],
    ("scheduler", "how its last run ended"): ["NodeDown", "RaisedSignal:9(Killed)", "TimeLimit"],
}


def cases(table):
    return [(reason, *expected) for expected, reasons in table.items() for reason in reasons]


def ask(job, gpus=(GPU,), **change):
    """What `status` finds, what `why` answers, and all the latter's words."""
    job = replace(job, **change)
    (wait,) = explain([job], gpus, 0)
    answer = waiting.explain(job, wait, None, "gpu_mem", last_ran=False)
    return wait, answer, " ".join([*answer.why, answer.advice or ""])


@pytest.mark.parametrize(("job", "gpus"), [(FRACTION, [GPU]), (FRACTION, None), (WHOLE, [])])
def test_every_code_of_every_release_has_a_documented_cause(job, gpus):
    documented = (
        (ROOT / "docs/reference/json.md").read_text().partition("| Waits |")[2].partition("| Runs |")[0]
    )
    stuck = {reason for reason, *_ in cases(STUCK)}
    assert len(CODES) > 200
    for code in CODES:
        wait, answer, words = ask(job, gpus, reason=code)
        assert f"`{answer.cause}`" in documented, code
        assert (wait.cause, wait.needs_action) == (answer.cause, code in stuck), code
        assert answer.advice or code == "Dependency", code
        assert not re.search("[{}]|Slurm's reason is", words), code


@pytest.mark.parametrize(("reason", "cause", "remedy"), cases(STUCK))
def test_a_job_that_does_not_start_by_itself_is_not_told_to_wait(reason, cause, remedy):
    for job in (FRACTION, WHOLE, replace(FRACTION, restarts=1, preempt_time=50)):
        wait, answer, words = ask(job, reason=reason)
        assert (answer.cause, wait.needs_action, wait.expected_start) == (cause, True, None)
        assert remedy in answer.advice
        assert not re.search(r"(?i)\bwait|expects", words)


@pytest.mark.parametrize(("reason", "cause", "said"), cases(PASSING))
def test_a_job_that_may_yet_start(reason, cause, said):
    for job in (FRACTION, WHOLE):
        wait, answer, words = ask(job, reason=reason)
        assert (answer.cause, wait.needs_action) == (cause, False)
        assert said in words
        assert ("expects" in words) == (cause not in ("limit", "unavailable"))


def test_one_partitions_refusal_is_not_final_for_a_job_that_has_another():
    wait, _, words = ask(WHOLE, reason="PartitionTimeLimit", partitions=("gpu", "long"))
    assert (wait.needs_action, "never" in words, "may still start in another" in words) == (
        False,
        False,
        True,
    )


@pytest.mark.parametrize(("priority", "cause"), [(7, "other"), (0, "held")])
def test_an_unknown_reason_promises_nothing(priority, cause):
    wait, answer, words = ask(FRACTION, reason="Novel {id}", priority=priority)
    assert (answer.cause, wait.expected_start, "Novel {id}" in words) == (cause, None, True)


@pytest.mark.parametrize(("gpu", "needs_action"), [({"total_mib": 16384}, True), ({"mode": "sm"}, False)])
def test_a_fraction_that_no_gpu_is_large_enough_for_is_not_told_to_wait(gpu, needs_action):
    wait, answer, _ = ask(FRACTION, [replace(GPU, **gpu)], reason="Resources")
    assert (wait.needs_action, answer.advice.startswith("Wait")) == (needs_action, not needs_action)


def test_a_range_of_tasks_with_several_reasons():
    wait, answer, words = ask(WHOLE, address="9_[1-5%2]", reason="Resources,JobHeldUser")
    assert (answer.cause, wait.expected_start, "also gives JobHeldUser" in words) == ("no_room", None, True)


@pytest.mark.parametrize(
    ("state", "reason", "said"),
    [
        ("TIMEOUT", "TimeLimit", "more with --time"),
        ("TIMEOUT", "InactiveLimit", "use sbatch"),
        ("TIMEOUT", "Reservation a, which this job was running under, has ended", "longer reservation"),
        ("TIMEOUT", "Job is at or exceeds QOS a's group wall limit of 5 with 6", "Ask your admin"),
        ("FAILED", "BadConstraints", "another request"),
        ("FAILED", "Unable to load job environment", "tell your admin"),
    ],
)
def test_an_end_for_which_the_state_alone_would_mislead(state, reason, said):
    run = PastRun("9", 9, "1000", state, "", "1:0", 90, 100, 100, has_shards=True)
    answer = ended.explain(run, None, reason)
    assert said in answer.advice
    assert answer.cause != "refused"


def test_a_job_whose_prolog_runs_is_starting():
    assert running.explain(replace(WHOLE, state="RUNNING", reason="Prolog"), list).cause == "starting"
