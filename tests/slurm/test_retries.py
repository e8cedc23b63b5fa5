"""A batch job that fails for want of GPU memory runs again with twice as much."""

import re
import signal
from pathlib import Path

import pytest
from support.node import attempt, hold, paths, skipping
from support.retries import finish, runs, wait_resized
from support.why import why

from slurm_fraction.sandbox import host

#: Neither reaches the agent before Slurm has taken the job for failed, so the epilog retries them.
OWN_TRAP = "trap 'echo cleaning up' EXIT; {}"
PYTHON = "#!/usr/bin/python3\nimport subprocess\nsubprocess.run({!r}, shell=True, check=True)\n"


@pytest.fixture
def c(watched_cluster):
    return watched_cluster


def needs(size):
    return f"echo has $SLURM_FRACTION_REQUEST_MIB; {hold(size, 0)}"


def sizes(output):
    return [int(mib) for mib in re.findall(r"(?m)^has (\d+)$", output)]


@pytest.mark.every_release
def test_a_job_grows_until_it_fits_and_keeps_its_dependants_and_output(c):
    scripts = [needs("9G"), OWN_TRAP.format(needs("9G")), PYTHON.format(needs("9G"))]
    jobs = [c.sbatch("--gres=gpu_mem:4G,gpu_retry:3", script=script) for script in scripts]
    after = c.sbatch(f"--dependency=afterok:{':'.join(jobs)}", "--kill-on-invalid-dep=yes", script="true")
    assert finish(c, *jobs) == ["COMPLETED"] * 3
    assert c.wait_ended(after) == "COMPLETED"
    for job in jobs:
        assert sizes(c.output(job)) == [4096, 8192, 16384]
        assert f"job {job} ran out of GPU memory in 8G, and now runs again with 16G" in c.output(job)
        states, records = zip(*runs(c, job, 3))
        # Some releases keep FAILED on the row of a run that was requeued while it was completing.
        assert states == ("REQUEUED", "REQUEUED", "COMPLETED") or job != jobs[0]
        assert [(r.req_mib, r.oom, r.number("retry_mib")) for r in records] == [
            (4096, True, 8192),
            (8192, True, 16384),
            (16384, False, None),
        ]
        charged = c.out("sacct", "-nDXP", f"--jobs={job}", "--format=AllocTRES", user=c.admin)
        assert re.findall(r"gres/shard=(\d+)", charged) == ["16", "32", "64"]
    assert "in 4G, and is requeued with 8G" in c.output(jobs[0])
    assert not list((paths(c).state_dir / "retries").glob("*"))


@pytest.mark.every_release
def test_each_task_of_an_array_grows_by_itself(c):
    array = c.sbatch(
        "--gres=gpu_mem:4G,gpu_retry:2", "--array=2,5,9", script=needs("${SLURM_ARRAY_TASK_ID}G")
    )
    after = c.sbatch(f"--dependency=afterok:{array}", "--kill-on-invalid-dep=yes", script="true")
    tasks = [f"{array}_{task}" for task in (2, 5, 9)]
    assert finish(c, *tasks) == ["COMPLETED"] * 3
    assert [sizes(c.output(task)) for task in tasks] == [[4096], [4096, 8192], [4096, 8192, 16384]]
    assert c.wait_ended(after) == "COMPLETED"
    assert [record.number("retry") for _, record in runs(c, tasks[2], 3)] == [2, 1, 0]
    runs(c, tasks[1], 2)
    assert "In its array, 2 tasks outgrew 4G and were retried, with up to 16G." in why(c, array)["why"]


def test_why_tells_of_a_retry_while_it_runs_after_it_ended_waiting_and_to_a_dependant(c):
    gres = "--gres=gpu_mem:4G,gpu_retry:2"
    cancelled = c.sbatch(gres, script=needs("5G"))
    late = c.sbatch(gres, "--time=1", "--deadline=now+1hour", script=needs("5G"))
    array = c.sbatch(gres, "--array=1,5", script=OWN_TRAP.format(needs("${SLURM_ARRAY_TASK_ID}G")))
    after = c.sbatch(f"--dependency=afterok:{array}", script="true")
    inside = '[ -n "$SLURM_RESTART_COUNT" ] || exit 1; sleep 1; slurm-fraction status; sleep 600'
    running = c.sbatch(gres, script=f"{needs('9G')}; {inside}")
    for job in (cancelled, running, late):
        wait_resized(c, job, 1)
    # This stands in for a wait that leaves no room before the deadline.
    c.run("scontrol", "update", f"JobId={late}", "TimeLimit=120", user=c.admin)
    c.hurry(late)
    c.hurry(running)
    c.run("scancel", cancelled)
    assert finish(c, f"{array}_1", f"{array}_5") == ["COMPLETED"] * 2
    assert c.wait_ended(late) == "DEADLINE"
    outgrew = "Its last run ran out of GPU memory in 4G, and it was requeued at 8G."
    for job in (cancelled, late):
        c.wait_for(lambda job=job: outgrew in why(c, job)["why"])
        assert why(c, job)["next_gres"] == "gpu_mem:8G,gpu_retry:2"
    assert why(c, cancelled)["why"][0] == "It was cancelled by its owner while it waited to run again."
    c.wait_for(lambda: f"Every task of array {array} completed." in " ".join(why(c, after)["why"]))

    c.wait_for(lambda: "SM use" in c.output(running))
    assert "Retry   an earlier run ran out of GPU memory in 4G" in c.output(running)
    assert "Refused 1 request for GPU memory so far" in c.output(running)
    said = why(c, running)["why"]
    assert "This run is a retry: an earlier one ran out of GPU memory in 4G." in said
    assert "The driver has refused it GPU memory 1 time so far." in said


def test_the_manuals_own_trap_cleans_up_and_requeues_the_job_while_it_runs(c):
    page = (Path(__file__).parents[2] / "docs/reference/retries.md").read_text()
    trap = re.search(r"(?m)^trap .*", page)[0]
    script = f"set -eu; scratch=scratch-$SLURM_JOB_ID; mkdir $scratch; {trap}; {needs('5G')}"
    job = c.sbatch("--gres=gpu_mem:4G,gpu_retry:1", script=script)
    assert finish(c, job) == ["COMPLETED"]
    assert "is requeued with 8G" in c.output(job)


def test_what_is_never_retried(c):
    gres, refused = "--gres=gpu_mem:4G,gpu_retry:2", attempt("5G")
    copy = f'[ "$1" ] && {{ {refused}; exit 1; }}; bash "$0" copy; true'
    jobs = {
        c.sbatch(gres, script=f"{hold('2G', 0)}; exit 3"): "FAILED",
        c.sbatch(gres, script=refused): "COMPLETED",
        c.sbatch(gres, script=copy): "COMPLETED",
        c.sbatch(gres, "--no-requeue", script=hold("5G")): "FAILED",
        c.sbatch("--gres=gpu_mem:4G", script=hold("5G")): "FAILED",
        c.sbatch(gres, script=f"{refused}; scancel $SLURM_JOB_ID; sleep 600"): "CANCELLED",
        c.sbatch(
            gres, script=f"trap 'exit 1' TERM; {refused}; scancel $SLURM_JOB_ID; sleep 600"
        ): "CANCELLED",
    }
    assert {job: c.wait_ended(job) for job in jobs} == jobs
    assert [c.squeue(job, "RestartCnt") for job in jobs] == ["0"] * len(jobs)
    assert c.run("srun", gres, "sh", "-c", hold("5G"), check=False).returncode == 3


@pytest.mark.parametrize("shell", ["bash", "sh"])
def test_a_script_that_scancel_signals_is_not_retried(c, shell):
    job = c.sbatch("--gres=gpu_mem:4G,gpu_retry:2", script=f"#!/bin/{shell}\n{attempt('5G')}\nsleep 600\n")
    c.wait_output(job, "5G=3")
    c.run("scancel", "--full", "--signal=TERM", job)
    assert (finish(c, job), c.squeue(job, "RestartCnt")) == (["FAILED"], "0")


def test_a_retry_neither_calls_a_handler_of_sigterm_nor_doubles_a_steps_file(c):
    step = f"srun -o result.csv sh -c 'echo header; {hold('5G', 0)} >/dev/null 2>&1'"
    job = c.sbatch("--gres=gpu_mem:4G,gpu_retry:1", script=f"trap 'echo handled' TERM; cat $0; {step}")
    assert finish(c, job) == ["COMPLETED"]
    assert "is requeued with 8G" in c.output(job)
    assert "handled" not in c.output(job).splitlines()
    assert (c.work / "result.csv").read_text().count("header") == 1


def test_growth_ends_with_the_retries_or_the_gpu(c):
    few = c.sbatch("--gres=gpu_mem:4G,gpu_retry:1", script=needs("30G"))
    huge = c.sbatch("--gres=gpu_mem:60G,gpu_retry:5", script=needs("100G"))
    assert finish(c, few, huge) == ["FAILED"] * 2
    assert (sizes(c.output(few)), sizes(c.output(huge))) == ([4096, 8192], [61440, 79360])
    assert "is not retried, since it has no gpu_retry left" in c.output(few)
    assert [runs(c, job, 2)[1][1].text("no_retry") for job in (few, huge)] == ["used_up", "largest"]
    assert c.sacct(few, "ExitCode") == "3:0"


def test_a_job_whose_shards_an_admin_has_set_grows_from_those(c):
    job = c.sbatch("--gres=gpu_mem:2G,gpu_retry:1", "--hold", script=needs("5G"))
    kind = re.search(r"shard(:[a-z]\w*)?", c.squeue(job, "tres-per-node:100,tres-per-task"))[0]
    field = "Gres=" if "shard" in c.squeue(job, "tres-per-node") else "TresPerTask=gres/"
    c.run("scontrol", "update", f"JobId={job}", f"{field}{kind}:16", user=c.admin)
    c.run("scontrol", "release", job)
    assert (finish(c, job), sizes(c.output(job))) == (["COMPLETED"], [4096, 8192])


def test_a_job_that_the_watchdog_stops_is_retried(c):
    until_stopped = hold("3G", "$((SLURM_RESTART_COUNT ? 4 : 600))")
    both = f"{until_stopped} & first=$!; {until_stopped} && wait $first"
    once = c.sbatch("--gres=gpu_mem:4G,gpu_retry:1", "-wn1", script=both)
    twice = c.sbatch("--gres=gpu_mem:4G,gpu_retry:1", "-wn2", script=f"until {both}; do sleep 4; done")
    assert finish(c, once, twice) == ["COMPLETED"] * 2
    for job in (once, twice):
        assert [(r.end, r.req_mib) for _, r in runs(c, job, 2)] == [("over_limit", 4096), ("ok", 8192)]


def test_a_job_on_two_nodes_is_requeued_once(c):
    options = ("--gres=gpu_mem:4G,gpu_retry:3", "--nodes=2")
    second = f"srun sh -c '[ $SLURM_NODEID = 0 ] || {hold('5G', 0)}'"
    scripts = [f"srun {hold('5G', 0)}", OWN_TRAP.format(f"srun {hold('5G', 0)}"), second]
    jobs = [c.sbatch(*options, script=script) for script in scripts]
    assert finish(c, *jobs) == ["COMPLETED"] * 3
    for job in jobs:
        assert [(r.req_mib, r.number("retry_mib")) for _, r in runs(c, job, 2)] == [
            (4096, 8192),
            (8192, None),
        ]


def test_a_new_job_starts_with_an_empty_file_and_a_retry_adds_to_it(c):
    for name in ("fit.log", "fit-007.err"):
        c.write(name, "of an earlier job\n").chmod(0o666)
    options = ("--gres=gpu_mem:4G,gpu_retry:1", "--array=7", "--job-name=fit", "-o%x.log", "-e%x-%3a.err")
    # A job that a retried one submits inherits this variable.
    assert finish(c, c.sbatch(*options, script=needs("5G"), env={"SLURM_RESTART_COUNT": "2"})) == [
        "COMPLETED"
    ]
    output, errors = ((c.work / name).read_text() for name in ("fit.log", "fit-007.err"))
    assert (sizes(output), "earlier job" in output + errors) == ([4096, 8192], False)
    assert "CUDA_ERROR_OUT_OF_MEMORY" in errors


def test_auto_retries_by_default_and_sbatch_waits_for_the_last_run(c):
    options = ("--wait", "--parsable", "--job-name=outgrows", "--gres=gpu_mem:auto", f"--wrap={needs('50G')}")
    client = c.popen("sbatch", *options)
    job = c.wait_for(lambda: c.out("squeue", "-h", "--name=outgrows", "--format=%i"))
    assert finish(c, job) == ["COMPLETED"]
    assert (client.wait(120), sizes(c.output(job))) == (0, [39680, 79360])


RULES = """
function slurm_job_submit(job)
    local is_too_large = job.fraction and job.account == "small" and job.fraction.mib > 10240
    return is_too_large and slurm.ERROR or slurm.SUCCESS
end
function slurm_job_modify(change, job)
    if job.name == "ignored" and change.tres_per_node then
        change.tres_per_node = ""
    end
    return job.name == "frozen" and change.tres_per_node and slurm.ERROR or slurm.SUCCESS
end
"""


@pytest.fixture(scope="module")
def strict(make_module_cluster):
    settings = """
        AccountingStorageEnforce=limits
        JobSubmitPlugins=lua
        PriorityWeightAge=1000
        PriorityMaxAge=1
        PreemptType=preempt/partition_prio
        PreemptMode=CANCEL
        PartitionName=low Nodes=n1 PriorityTier=0 GraceTime=60 PreemptMode=CANCEL
        PartitionName=billed Nodes=n1 TRESBillingWeights=CPU=6,Mem=4G,GRES/shard=0.5 QOS=normal
    """
    c = make_module_cluster(driver=615, nodes=1, gpus=1, slurm_conf=settings, files={"job_submit.lua": RULES})
    for change in (
        "add qos capped MaxTRESPerJob=gres/shard=24",
        "add qos billing MaxTRESPerJob=billing=22 Flags=DenyOnLimit",
        "add qos minutes MaxTRESMinsPerJob=gres/shard=240",
        "add qos each MaxTRESPerUser=gres/shard=24",
        "add account lab,small qos=normal,capped,billing,minutes,each defaultqos=normal",
        "add account faculty GrpTRES=gres/shard=24",
        "add account group parent=faculty",
        f"add user {c.alice} account=lab,small,group",
        f"modify user {c.alice} where account=group set GrpTRES=gres/shard=1000",
    ):
        c.run("sacctmgr", "-i", *change.split(), user=c.admin)
    c.wait_for(lambda: not c.run("sbatch", "--test-only", "-Agroup", "--wrap=true", check=False).returncode)
    return c


@pytest.mark.every_release
def test_a_job_grows_as_far_as_its_limits_let_it_start(strict):
    c = strict
    ways = ["-qcapped", "-qeach", "-qminutes -t10", "-qbilling -pbilled --mem=1G", "-Agroup"]
    gres, script = "--gres=gpu_mem:4G,gpu_retry:5", needs("30G")
    jobs = [c.sbatch(gres, "-Alab", *way.split(), script=script) for way in ways]
    assert finish(c, *jobs) == ["FAILED"] * len(ways)
    assert [sizes(c.output(job)) for job in jobs] == [[4096, 6144]] * len(ways)
    assert runs(c, jobs[0], 2)[1][1].text("no_retry") == "limit"
    # The manual warns that Slurm works out a job's billing only once.
    charged = c.out("sacct", "-nDXP", f"--jobs={jobs[3]}", "--format=AllocTRES", user=c.admin)
    assert re.findall(r"billing=(\d+).*gres/shard=(\d+)", charged) == [("18", "16"), ("18", "24")]


def test_the_sites_rules_hold_at_the_new_size(strict):
    c, gres = strict, "--gres=gpu_mem:4G,gpu_retry:5"
    ruled = c.sbatch(gres, "--account=small", script=needs("30G"))
    stuck = [c.sbatch(gres, "-Alab", f"-J{name}", script=needs("30G")) for name in ("frozen", "ignored")]
    assert finish(c, ruled, *stuck) == ["FAILED", "CANCELLED", "CANCELLED"]
    assert sizes(c.output(ruled)) == [4096, 8192]
    for job in stuck:
        assert "cancelled, since it was refused 8G" in c.squeue(job, "Comment")
        assert 'Its comment says "cancelled, since it was refused 8G' in why(c, job)["why"][1]


def test_a_preempted_job_is_not_retried_for_a_refusal_that_it_had_outlived(strict):
    c, script = strict, f"{attempt('5G')}; srun sh -c 'echo ready; sleep 600'"
    job = c.sbatch("--gres=gpu_mem:4G,gpu_retry:1", "-Alab", "-plow", script=script)
    c.wait_output(job, "ready")
    c.sbatch("-Alab", "--exclusive", script="true")
    assert finish(c, job) != ["COMPLETED"]
    assert c.squeue(job, "RestartCnt") == "0"


def test_a_retried_job_keeps_the_priority_that_it_had_waited_for(strict):
    c = strict
    blocker = c.sbatch("--gres=gpu:1", "--account=lab")
    job = c.sbatch("--gres=gpu_mem:40G,gpu_retry:1", "--account=lab", script=needs("50G"))
    c.wait_for(lambda: c.squeue(job, "AccrueTime") != "N/A")
    c.run("sleep", "6")
    c.cancel(blocker)
    wait_resized(c, job, 1)
    later = c.sbatch("--gres=gpu_mem:50G", "--account=lab", "--begin=now+600")
    # Six of PriorityMaxAge's 60 seconds are worth 100 points.
    assert 100 <= int(c.squeue(job, "PriorityLong")) - int(c.squeue(later, "PriorityLong")) <= 1001


def test_the_planner_places_a_retried_job_anew(make_cluster):
    if host.slurm_release() < (24, 11):
        pytest.skip("needs Slurm 24.11 or later")
    c = make_cluster(driver=580, nodes=1, gpus=2, placement="planner")
    job = c.sbatch("--gres=gpu:2,gpu_mem:4G,gpu_retry:1", script=f"{needs('5G')} --device all")
    assert finish(c, job) == ["COMPLETED"]
    assert [(r.gpus, r.req_mib) for _, r in runs(c, job, 2)] == [(2, 4096), (2, 8192)]


def test_an_agent_that_is_down_after_the_requeue_resizes_the_job_later(c):
    # Without an epilog the agent does not hear that the run has ended, and so leaves its size.
    with skipping(c, "epilog"):
        job = c.sbatch("--gres=gpu_mem:4G,gpu_retry:1", "-wn1", script=needs("5G"))
        c.wait_for(lambda: (c.state(job), c.squeue(job, "RestartCnt")) == ("PENDING", "1"))
        c.stop("agent-n1", signal.SIGKILL)
    assert "req_mib/4096" in c.squeue(job, "tres-per-socket")
    assert "Held" not in c.squeue(job, "Reason")
    c.start("agent-n1")
    assert finish(c, job) == ["COMPLETED"]
    assert [(r.req_mib, r.number("retry_mib")) for _, r in runs(c, job, 2)] == [(4096, 8192), (8192, None)]


@pytest.mark.slow
def test_a_job_is_resized_within_a_short_requeue_delay_after_a_long_epilog(make_cluster):
    def shorten(sandbox):
        sandbox.slurm_conf.write_text(
            sandbox.slurm_conf.read_text().replace("AuthInfo=", "AuthInfo=cred_expire=5,")
        )

    epilog = {"slow": "#!/bin/sh\n/bin/sleep 25\n"}
    c = make_cluster(nodes=1, gpus=1, slurm_conf="Epilog=@ETC@/slow", files=epilog, edit=shorten)
    job = c.sbatch("--gres=gpu_mem:4G,gpu_retry:1", script=needs("5G"))
    c.wait_output(job, "holding")
    assert sizes(c.output(job)) == [4096, 8192]
