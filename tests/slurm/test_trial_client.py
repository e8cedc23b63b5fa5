"""A GPU takes fractions only once a real client has run on it, and what that client measured is used."""

import json
import time

import pytest
from support.node import Console, attempt, gpus, mps_processes, paths, view

from slurm_fraction.core.processes import Process


@pytest.fixture(scope="module")
def cluster(make_module_cluster):
    return make_module_cluster(driver=580, nodes=1, gpus=1, gpu_memory_mib=16384)


def offered(c):
    return [gpu["level"] for gpu in view(c)["gpus"]] == ["watched"]


@pytest.fixture
def c(cluster):
    cluster.wait_for(lambda: offered(cluster))
    server = cluster.driver.bin_dir / "nvidia-cuda-mps-server"
    yield cluster
    server.unlink(missing_ok=True)
    server.symlink_to("nvidia-cuda-mps-control")
    cluster.driver.set_version("580.95.05")
    cluster.driver.set_uncounted(96)
    cluster.driver.set_server_start(0)
    cluster.cancel()
    cluster.restart("agent-n1")


def break_server(c, script=None):
    server = c.driver.bin_dir / "nvidia-cuda-mps-server"
    server.unlink()
    if script:
        server.write_text(script)
        server.chmod(0o755)


def refusal(c):
    done = c.run("srun", "--gres=gpu_mem:4G", "echo", "started", check=False)
    assert "started" not in done.stdout.split()
    assert "drain" not in c.node_state("n1")
    return done.stdout + done.stderr


def errors(c):
    done = c.run("slurm-fraction", "check", "--node", "n1", "--json", user=c.admin, check=False)
    return {found["code"] for found in json.loads(done.stdout)["findings"] if found["severity"] == "error"}


@pytest.mark.parametrize("script", [None, "#!/bin/sh\nexit 1\n"], ids=["absent", "dies"])
def test_a_node_whose_server_cannot_start_takes_no_fraction(c, script):
    break_server(c, script)
    c.restart("agent-n1")
    assert "CUDA_ERROR_MPS_CONNECTION_FAILED (805)" in refusal(c)
    assert not offered(c)
    assert errors(c) == ({"cuda-client"} if script else {"cuda-client", "mps-missing"})
    assert "exited with status 1" in c.log("agent-n1")
    assert c.out("srun", "--gres=gpu:1", "bash", "-c", attempt("10G")) == "10G=0"


def test_a_server_that_breaks_later_costs_one_job_and_the_node_recovers_by_itself(c):
    break_server(c)
    job = c.sbatch("--gres=gpu_mem:4G", script=attempt("1G"))
    c.wait_ended(job)
    assert c.output(job).strip() == "1G=1"
    assert f"job {job}: an MPS server failed. The log ends: " in c.log("agent-n1")
    assert "a trial CUDA client failed" in refusal(c)

    (c.driver.bin_dir / "nvidia-cuda-mps-server").symlink_to("nvidia-cuda-mps-control")
    c.wait_for(lambda: offered(c))
    assert c.out("srun", "--gres=gpu_mem:4G", "bash", "-c", attempt("1G")) == "1G=0"


def test_no_trial_runs_beside_a_whole_gpu_job(c):
    whole = Console(c, "--gres=gpu:1")
    contexts = len(gpus(c)[0]["history"])
    c.restart("agent-n1")
    c.wait_for(lambda: [gpu["used_mib"] for gpu in view(c)["gpus"]] == [0])
    assert (len(gpus(c)[0]["history"]), offered(c)) == (contexts, False)
    whole.finish()
    assert c.out("srun", "--gres=gpu_mem:4G", "bash", "-c", attempt("1G")) == "1G=0"
    assert len(gpus(c)[0]["history"]) == contexts + 2


def test_a_whole_gpu_job_waits_for_a_trial_to_leave(c):
    c.driver.set_server_start(4)
    c.restart("agent-n1")
    c.wait_for(lambda: gpus(c)[0]["servers"])
    info = json.loads(c.out("srun", "--gres=gpu:1", "slurm-fraction", "probe", "info"))
    assert info["devices"][0]["free_mib"] == 16384 - 102 - 448


def test_it_also_waits_while_the_agent_stalls_in_the_trial(c):
    c.driver.set_server_start(4)
    c.restart("agent-n1")
    c.wait_for(lambda: gpus(c)[0]["servers"])
    c.freeze("agent-n1")
    try:
        job = c.sbatch("--gres=gpu:1", script="slurm-fraction probe info")
        c.wait_for((paths(c).run_dir / "whole" / job).exists)
        time.sleep(5)  # The prolog gives up on the agent after three seconds.
    finally:
        c.thaw("agent-n1")
    c.wait_for(lambda: c.state(job) == "COMPLETED")
    assert json.loads(c.output(job))["devices"][0]["free_mib"] == 16384 - 102 - 448


def test_a_gpu_on_which_the_watchdog_would_end_innocent_jobs_takes_none(c):
    c.driver.set_uncounted(1100)
    c.restart("agent-n1")
    assert "NVML counted 1100 MiB more than its MPS limit" in refusal(c)


def test_an_early_r535_is_refused(c):
    c.driver.set_version("535.86.10")
    assert "upgrade it to 535.104 or later" in refusal(c)
    assert "gpu-unfit" in errors(c)


def test_a_gpu_full_of_small_full_jobs_keeps_every_guarantee(c):
    """Their servers, and what their limits do not count, need more than the shards leave over."""
    jobs = [Console(c, "--gres=gpu_mem:2G") for _ in range(7)] + [Console(c, "--gres=gpu_mem:1.5G")]
    rooms = [job.devices()[0]["free_mib"] // 2 * 2 for job in jobs]
    assert min(rooms[:-1]) > 2048 - 448 - 30
    pids = [job.start_holding(f"{room}M") for job, room in zip(jobs, rooms)]
    assert all(map(Process.find, pids))
    assert "device_full" not in [event.get("cause") for event in gpus(c)[0]["events"]]


def test_a_new_agent_waits_for_a_server_that_is_starting(c):
    job = Console(c, "--gres=gpu_mem:4G")
    c.stop("agent-n1")
    c.driver.set_server_start(5)
    job.run(f"({attempt('5G')}) >/dev/null &")
    c.wait_for(lambda: len(mps_processes(c)) == 2)
    before = len(c.log("agent-n1"))
    c.start("agent-n1")
    assert job.run(f"wait; {attempt('5G')}") == "5G=3"
    assert "did not take" not in c.log("agent-n1")[before:]
