"""The watched level, on a driver with MPS v2 only."""

import json

import pytest
from support.node import (
    Console,
    attempt,
    hold,
    mps_processes,
    only_daemon,
    paths,
    start_holder,
    wait_until_clean,
)
from support.why import why

from slurm_fraction.core.processes import Process

BOTH = f"{attempt('7G')}; {attempt('30G')}"
REAL_PIPES = "realpath $CUDA_MPS_PIPE_DIRECTORY"
LIMITED = ["7G=0", "30G=3"]
ASK_LIMIT = "echo get_default_device_pinned_mem_limit 0 | nvidia-cuda-mps-control"
NO_MPS = "env -u CUDA_MPS_PIPE_DIRECTORY"


@pytest.fixture
def c(watched_cluster):
    return watched_cluster


def results(text):
    return [word for word in text.split() if word.startswith(("7G=", "30G="))]


@pytest.mark.every_release
@pytest.mark.parametrize("who", ["alice", "bob"])
def test_every_way_of_starting_a_job_gets_the_limit(c, who):
    user = getattr(c, who)
    gres = "--gres=gpu_mem:20G,mode:timeslice"
    both = c.write("both", f"#!/bin/bash\n{BOTH}\n")

    assert results(c.out("srun", gres, both, user=user)) == LIMITED
    assert results(c.out("salloc", gres, "srun", both, user=user)) == LIMITED
    assert sorted(results(c.out("srun", "-N2", gres, both, user=user))) == sorted(LIMITED * 2)

    batch = c.sbatch(gres, script=f"{both}; srun {both}; srun --gres=gpu_mem:20G {both}", user=user)
    array = c.sbatch(gres, "--array=1-3", script=str(both), user=user)
    shards = c.sbatch("--gres=shard:80", script=str(both), user=user)
    for job, runs in [(batch, 3), (shards, 1), *((f"{array}_{task}", 1) for task in (1, 2, 3))]:
        record = c.record(job)
        assert results(c.output(job)) == LIMITED * runs
        assert (record["cap"], record["req_mib"], record["end"]) == ("watched", "20480", "ok")


@pytest.mark.parametrize("who", ["alice", "bob"])
def test_a_job_with_no_exported_environment_gets_the_limit(c, who):
    c.require_login()
    job = c.sbatch("--gres=gpu_mem:20G", "--export=NONE", script=BOTH, user=getattr(c, who))
    assert c.wait_ended(job) == "COMPLETED"
    assert results(c.output(job)) == LIMITED


def test_a_job_is_on_the_gpu_that_slurm_allocated_and_one_that_does_not_fit_waits(c):
    jobs = [Console(c, "--gres=gpu_mem:60G", "-w", "n1") for _ in range(2)]
    for job in jobs:
        gpu = c.driver.gpu("n1", int(job.run("echo $SLURM_JOB_GPUS")))
        assert [device["uuid"] for device in job.devices()] == [gpu["uuid"]]
        assert 60000 < job.devices()[0]["free_mib"] <= 61440

    waiting = c.sbatch("--gres=gpu_mem:60G", "-w", "n1", script=attempt("50G"))
    c.wait_for(lambda: c.squeue(waiting, "Reason") == "Resources")
    jobs[1].finish()
    assert c.wait_ended(waiting) == "COMPLETED"
    assert "50G=0" in c.output(waiting)


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(f"{hold('12G')} & {hold('12G')}; wait", id="two processes together"),
        pytest.param(f"{NO_MPS} {hold('30G')}", id="one outside MPS"),
        pytest.param(f"{NO_MPS} {hold('20G')}", id="one just over, outside MPS"),
        pytest.param(f"{hold('10G')} & {hold('9.5G')}; wait", id="two just over"),
        pytest.param(f"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=7=1G {hold('21G')}", id="one that cancels its limit"),
        pytest.param(f"(setsid {NO_MPS} {hold('30G')} &) | cat", id="one that leaves its parent"),
    ],
)
def test_a_job_over_its_limit_is_stopped_and_told_why(c, script):
    neighbour = Console(c, "--gres=gpu_mem:20G", "-w", "n1", user=c.bob)
    pid = neighbour.start_holding("15G")

    job = c.sbatch("--gres=gpu_mem:20G", "-w", "n1", script=f"{script}; echo survived; sleep 600")
    c.wait_output(job, "survived")
    c.wait_output(job, "over its limit of 20G")
    c.cancel(job)
    record = c.record(job)
    assert record["end"] == "over_limit"
    assert int(record["peak_mib"]) > 20480
    assert why(c, job)["cause"] == "over_limit"

    assert Process.find(pid)
    record = neighbour.record()
    assert record["end"] == "ok"
    assert 15360 <= int(record["peak_mib"]) <= 16384


def test_a_process_at_its_limit_is_left_alone_although_nvml_counts_more(c):
    job = Console(c, "--gres=gpu_mem:20G")
    free = job.devices()[0]["free_mib"]
    pid = job.start_holding(f"{free}M")
    job.run("sleep 1.5")
    assert Process.find(pid)
    record = job.record()
    assert (record["end"], record["peak_mib"]) == ("ok", "20576")


def test_a_second_user_cannot_reach_a_jobs_pipes(c):
    job = Console(c, "--gres=gpu_mem:20G", "-w", "n1")
    pipes = job.run("echo $CUDA_MPS_PIPE_DIRECTORY")
    ask = f"export CUDA_MPS_PIPE_DIRECTORY={pipes}; {ASK_LIMIT}"
    assert job.run(ask) == "20G"
    assert c.run("sh", "-c", ask, user=c.bob, check=False).returncode == 1
    assert "Permission denied" in c.run("ls", pipes, user=c.bob, check=False).stderr
    # Nor can the owner put anything where root will look, or open the way for others.
    top = (paths(c).run_dir / "jobs" / job.job).resolve()
    for command in (
        f"echo >>{pipes}/nvidia-cuda-mps-control.pid",
        f"touch {pipes}/x",
        f"touch {top}/x",
        f"chmod 777 {top}",
        f"rm -f {top}/env",
    ):
        assert c.run("sh", "-c", command, check=False).returncode, command


def test_other_jobs_run_as_before_on_a_gpu_that_has_just_held_fractions(c):
    c.cancel(*[start_holder(c, "gpu_mem:50G", "10G", "-w", "n1") for _ in range(2)])
    wait_until_clean(c)

    whole = Console(c, "--gres=gpu:2", "-w", "n1")
    assert whole.run("env | grep -c -e ^CUDA_MPS -e ^SLURM_FRACTION_LEVEL") == "0"
    assert [device["free_mib"] > 78000 for device in whole.devices()] == [True, True]
    assert whole.run(attempt("75G")) == "75G=0"
    cpu = c.sbatch("-w", "n1", script="echo fine")
    assert c.wait_ended(cpu) == "COMPLETED"
    c.wait_for(lambda: not mps_processes(c), "any trial client to end")
    c.cancel(whole.job)
    assert c.sacct(whole.job, "AdminComment") == c.sacct(cpu, "AdminComment") == ""


def test_a_job_does_not_inherit_the_fraction_that_submitted_it(c):
    parent = Console(c, "--gres=gpu_mem:5G", "-w", "n1")
    for gres, size in [("gpu:1", "70G"), ("gpu_mem:20G", "15G")]:
        script = c.write("child", f"#!/bin/bash\n{attempt(size)}\n")
        child = parent.run(f"sbatch --parsable -w n1 --gres={gres} {script}").split()[-1]
        c.wait_output(child, f"{size}=0")


def test_a_dead_mps_daemon_is_replaced_with_the_same_limit(c):
    job = Console(c, "--gres=gpu_mem:20G", "-w", "n1")
    daemon = only_daemon(c)
    daemon.kill()
    c.wait_for(lambda: job.run(ASK_LIMIT) == "20G")
    assert results(job.run(BOTH)) == LIMITED
    assert job.record()["end"] == "ok"
    wait_until_clean(c)


def test_sm_jobs_of_two_users_share_one_v2_server(make_cluster):
    c = make_cluster(driver=580, nodes=1, gpus=1, sm_gpus=1)
    first = Console(c, "--gres=gpu_mem:20G,mode:sm,gpu_sm:50")
    first.start_holding("10G")
    second = Console(c, "--gres=gpu_mem:20G,mode:sm", user=c.bob)
    assert results(second.run(BOTH)) == LIMITED
    assert first.run(REAL_PIPES) == second.run(REAL_PIPES)
    assert first.devices()[0]["sm_count"] == 66
    first.finish()
    pipes = second.run(REAL_PIPES)
    assert "Permission denied" in c.run("ls", pipes, check=False).stderr
    second.finish()
    wait_until_clean(c)


def test_a_driver_without_a_multi_user_server_never_leaves_a_user_waiting(make_cluster):
    # The site claims a newer driver than the node has, so the request gets past submission.
    c = make_cluster(driver=550, nodes=1, gpus=2, sm_gpus=1, fraction={"driver": 580})
    refused = c.run("srun", "--gres=gpu_mem:20G,mode:sm", "echo", "started", check=False)
    assert "started" not in refused.stdout.split()
    assert "needs driver r555" in refused.stdout + refused.stderr
    assert "drain" not in c.node_state("n1")

    start_holder(c, "gpu_mem:20G", "10G")
    info = json.loads(c.out("srun", "--gres=gpu_mem:20G", "slurm-fraction", "probe", "info", user=c.bob))
    assert 19000 < info["devices"][0]["free_mib"] <= 20480
