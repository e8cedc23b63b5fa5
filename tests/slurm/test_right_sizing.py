"""`gpu_mem:auto`, observed whole-GPU jobs and the idle guard, on real Slurm."""

import json
import re
import time

import pytest
from support.holding import always_busy
from support.node import edit_settings, hold, reload_agent
from support.why import why

from slurm_fraction.slurm.durations import parse_duration

GUARD = {"warn_after": "5s", "cancel_after": "12s", "exempt_partitions": ["serve"]}
#: A job that is slow to start is idle, so a test starts its jobs under these times.
LENIENT = {"warn_after": "9m", "cancel_after": "10m"}


@pytest.fixture(scope="module")
def c(make_module_cluster):
    fraction = {"observe_whole_gpus": True, "idle": GUARD}
    return make_module_cluster(driver=615, fraction=fraction, slurm_conf="PartitionName=serve Nodes=ALL")


def offer(c, name, **how):
    """What sbatch says that it would give."""
    said = c.run("sbatch", "--test-only", "--gres=gpu_mem:auto", f"-J{name}", "--wrap=true", **how).stderr
    return re.search(r"gpu_mem:auto is ([^;\n]*)", said)[1]


def report(c, job):
    return json.loads(c.out("slurm-fraction", "report", "-j", job, "--json"))["jobs"][0]


def set_guard(c, guard, *nodes):
    """The other nodes keep their settings. Idle times run on, but a warning is given anew."""
    edit_settings(c, idle=guard)
    for node in nodes:
        reload_agent(c, "reloaded the settings", node)


def test_auto_shrinks_to_what_its_owner_used_and_grows_again(c):
    name = "a\n1 2 3 done %s"
    assert offer(c, name).startswith("38.75G: you have no earlier run")
    first = c.sbatch("--gres=gpu_mem:auto", f"-J{name}", script=hold("7G", 1))
    assert c.record(first)["req_mib"] == "39680"
    c.wait_for(lambda: offer(c, name) == "9G: your recent runs of this name used up to 7616M")
    assert offer(c, name, user=c.bob).startswith("38.75G")
    inside = c.out("srun", "--gres=gpu_mem:auto", f"-J{name}", "printenv", "SLURM_FRACTION_REQUEST_MIB")
    assert inside == "10240"
    c.sbatch("--gres=gpu_mem:9G", f"-J{name}", script=hold("20G", 1))
    c.wait_for(lambda: offer(c, name) == "18G: your last run of this name ran out of memory in 9G")
    state = c.dir / "state/slurmctld"
    assert [path.name for path in state.glob("fraction_sizes*")] == ["fraction_sizes.d"]
    assert any((state / "fraction_sizes.d").iterdir())
    assert (state / "fraction_sizes.d").stat().st_mode & 0o777 == 0o700


def test_an_array_teaches_its_largest_task(c):
    c.sbatch("--gres=gpu_mem:20G", "--array=2,9,3", "-Jsweep", script=hold("${SLURM_ARRAY_TASK_ID}G", 1))
    c.wait_for(lambda: offer(c, "sweep").endswith("used up to 9664M"))


def test_a_whole_gpu_job_gets_a_record(c):
    began = time.monotonic()
    one = c.sbatch("--gres=gpu:1", "-Jwhole", script="slurm-fraction probe work 5G --seconds 5 --sm-pct 60")
    two = c.sbatch("-N2", "--gres=gpu:1", script="srun " + hold("3G", 0))
    c.wait_ended(one)
    seconds, record = time.monotonic() - began, c.record(one)
    assert [record[key] for key in ("cap", "req_mib", "peak_mib", "end")] == ["none", "81408", "5568", "ok"]
    # The mean also covers the job's start, however long that took.
    assert int(record["sm_pct"]) * seconds > 0.75 * 60 * 5
    assert record["slowdown"] == "1.00"
    assert re.search("[▁-█]{3}", c.out("slurm-fraction", "report", "-j", one))
    assert max(map(int, record["mem_series"].split(","))) == 7
    assert [c.record(two)[key] for key in ("cap", "gpus", "peak_mib")] == ["none", "2", "3520"]
    assert report(c, one)["next_gres"] == "gpu_mem:7G"
    c.wait_for(lambda: offer(c, "whole").endswith("used up to 5568M"))


@pytest.mark.parametrize("rounds", [3, pytest.param(5, marks=pytest.mark.slow)])
def test_the_guard_warns_and_then_cancels_only_an_idle_job(c, rounds):
    def start(gres, *options, script=None):
        return c.sbatch(f"--gres={gres}", "-wn1", *options, script=script or hold("1G", 600))

    # Only n2 has GUARD's times throughout.
    set_guard(c, {**GUARD, **LENIENT}, "n1")
    spared = [
        start("gpu_mem:4G", script=always_busy(c, 1)),
        start("gpu_mem:4G,gpu_idle:1"),
        start("gpu_mem:4G", "-pserve"),
        c.sbatch("--gres=gpu_mem:4G", "-N2"),
    ]
    in_bursts = f"for i in $(seq {rounds}); do {hold('2G', 1, '--busy')}; sleep 5; done"
    bursts = c.sbatch("--gres=gpu_mem:4G", "-wn2", script=in_bursts)
    unused = c.sbatch("--gres=gpu_mem:4G", "-wn2", script=hold("1G", 600))
    paused = start("gpu_mem:4G")
    idle = start("gpu_mem:4G")
    for job in (*spared[:3], paused, idle):
        c.wait_output(job, "holding")

    set_guard(c, {**GUARD, "cancel_after": "10m"}, "n1")
    c.wait_output(paused, "Unless it resumes")
    c.run("scontrol", "suspend", paused, user=c.admin)
    resume_at = time.monotonic() + 5
    for said in (why(c, paused)["why"][-1], c.out("slurm-fraction", "status", "-j", paused)):
        assert "that warning still stands" in said
    assert "gpu_idle:HOURS in its --gres next time" in c.wait_output(idle, "Unless it resumes")
    answer = c.wait_for(lambda: (found := why(c, idle))["cause"] == "idle" and found)
    (use,), grace = answer["live"], 600 - 5
    assert (answer["state"], grace - use["idle_s"] <= use["cancel_in_s"] <= grace) == ("RUNNING", True)
    inside = ("srun", "--overlap", f"--jobid={idle}", "slurm-fraction", "status")
    for said in (answer["why"][0], c.out("slurm-fraction", "status", "-j", idle), c.out(*inside)):
        assert re.search(r"idle guard has warned it.* it is cancelled in about \dm\d\ds, at 20", said)

    set_guard(c, GUARD, "n1")

    time.sleep(max(0, resume_at - time.monotonic()))
    c.run("scontrol", "resume", paused, user=c.admin)
    for job in (idle, unused):
        assert c.wait_ended(job) == "CANCELLED"
        assert re.search(
            r"(?s)no work on its GPU .* Unless it resumes.* 7 s.*so it is cancelled", c.output(job)
        )
        record = c.record(job)
        assert (record["end"], why(c, job)["cause"]) == ("idle", "idle")
        assert int(record["idle_s"]) >= 12
        assert set(record["sm_series"].split(",")) <= {"0", "na"}

    assert c.wait_ended(paused) == "CANCELLED"
    assert 12 <= int(c.record(paused)["idle_s"]) <= parse_duration(c.squeue(paused, "TimeUsed")) + 1
    assert (c.wait_ended(bursts), c.record(bursts)["end"]) == ("COMPLETED", "ok")
    assert [(c.state(job), "no work" in c.output(job)) for job in spared] == [("RUNNING", False)] * 4


#: Each context is too short for a sample. With `apart`, each is in a process of its own.
BURSTS = """#!/usr/bin/python3 -IS
import ctypes as c, os, sys, time
def burst():
    cuda, context = c.CDLL("libcuda.so.1"), c.c_void_p()
    assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0))
    cuda.cuDevicePrimaryCtxRelease_v2(0)
for number in range(7):
    if sys.argv[1] != "apart":
        burst()
    elif not os.fork():
        burst(), os._exit(0)
    time.sleep(2.3)
    if number == 0:
        print("working", flush=True)
"""


@pytest.mark.parametrize("driver", [580, pytest.param(615, marks=pytest.mark.slow)])
def test_the_guard_sees_contexts_that_no_sample_does(make_cluster, driver):
    c = make_cluster(driver=driver, gpus=2, sm_gpus=1, fraction={"idle": LENIENT})
    bursts, timeslice, sm = c.write("bursts", BURSTS), "--gres=gpu_mem:4G", "--gres=gpu_mem:4G,mode:sm"
    working = [c.sbatch(gres, "-wn1", script=f"{bursts} apart") for gres in (timeslice, sm)]
    # An MPS client connects only once, so only a process outside MPS shows each of its contexts.
    outside = f"env -u CUDA_MPS_PIPE_DIRECTORY {bursts} together"
    beside_idle = outside if driver == 615 else hold("1G", 16, "--busy")
    working.append(c.sbatch(timeslice, "-wn2", script=beside_idle))
    scripts = {timeslice: hold("1G", 600), sm: "sleep 600"}
    idle = [c.sbatch(gres, "-wn2", script=script, user=c.bob) for gres, script in scripts.items()]
    c.wait_for(
        lambda: all(re.search("working|holding", c.output(job)) for job in working), "the work to begin"
    )
    set_guard(c, {"warn_after": "5s", "cancel_after": "6s"}, *c.nodes)
    assert [(c.record(job)["end"], "no work" in c.output(job)) for job in working] == [("ok", False)] * 3
    assert [c.record(job)["end"] for job in idle] == ["idle"] * 2
    if driver == 615:
        assert c.record(c.sbatch(sm, script=hold("1G", 600)))["end"] == "idle"


@pytest.mark.slow
def test_a_suspension_after_the_warning_pauses_the_clock(make_cluster):
    c = make_cluster(nodes=1, fraction={"idle": {"warn_after": "10s", "cancel_after": "40s"}})
    job = c.sbatch("--gres=gpu_mem:4G", script=hold("1G", 600))
    c.wait_output(job, "Unless it resumes")
    c.run("scontrol", "suspend", job, user=c.admin)
    time.sleep(24)
    c.run("scontrol", "resume", job, user=c.admin)
    assert c.wait_ended(job) == "CANCELLED"
    assert 40 <= int(c.record(job)["idle_s"]) <= parse_duration(c.squeue(job, "TimeUsed")) + 1


def test_on_trial_the_guard_only_takes_notes(make_cluster):
    c = make_cluster(nodes=1, fraction={"idle": {"warn_after": "1s", "cancel_after": "2s", "trial": True}})
    job = c.sbatch("--gres=gpu_mem:4G")
    c.wait_for(lambda: re.search("on trial.*so it is cancelled", c.log("agent-n1")))
    assert (c.state(job), c.output(job)) == ("RUNNING", "")
    c.cancel(job)
    record = c.record(job)
    assert record["end"] == "ok"
    assert int(record["idle_s"]) >= 2
