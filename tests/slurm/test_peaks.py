"""A record's peak is true or `na`, and it says when a job ran out of GPU memory."""

import json
import shutil

import pytest
from support.holding import seen_holding
from support.node import Console, attempt, hold, mps_processes, paths, start_holder, view, wait_until_clean

OUTSIDE_MPS = "env -u CUDA_MPS_PIPE_DIRECTORY"
SPIKE = hold("15G", 0)
#: `spikes GIB` holds 2G, and GIB more for 20 ms. `spikes apart SECONDS GIB...` runs a process for each size.
SPIKES = """#!/usr/bin/python3 -IS
import ctypes as c, os, sys, time
def spike(gib, seconds=0):
    cuda, context, address = c.CDLL("libcuda.so.1"), c.c_void_p(), c.c_uint64()
    cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0), cuda.cuCtxSetCurrent(context)
    assert not gib or not cuda.cuMemAlloc_v2(c.byref(address), c.c_size_t(gib << 30))
    time.sleep(seconds)
    return lambda: cuda.cuMemFree_v2(address)
if sys.argv[1] == "apart":
    for gib in map(int, sys.argv[3:]):
        if not os.fork():
            spike(gib, float(sys.argv[2])), os._exit(0)
        os.wait()
else:
    spike(2, 0.7), spike(int(sys.argv[1]), 0.02)(), time.sleep(0.3)
"""


@pytest.fixture(params=["watched_cluster", "hard_cluster"])
def c(request):
    return request.getfixturevalue(request.param)


def assert_true_or_unknown(record, true_mib):
    assert record["peak_mib"] in (str(true_mib), "na")
    assert int(record.get("seen_mib", 0)) <= true_mib <= int(record.get("bound_mib", true_mib))


@pytest.mark.parametrize("steady", [False, True], ids=["alone", "beside a steady process"])
def test_a_peak_between_samples(c, steady):
    job = Console(c, "--gres=gpu_mem:20G")
    if steady:
        job.start_holding("1G")
    job.run(f"sleep 3.5; {SPIKE}")
    assert_true_or_unknown(job.record(), 15808 + 1472 * steady)


@pytest.mark.parametrize("steady", [False, True], ids=["alone", "beside a steady process"])
def test_a_short_peak_under_a_shared_server(hard_cluster, steady):
    job = Console(hard_cluster, "--gres=gpu_mem:20G,mode:sm")
    if steady:
        job.start_holding("1G")
    job.run(f"sleep 3.5; {hold('5G', 0)}")
    assert_true_or_unknown(job.record(), 5568 + 1472 * steady)


@pytest.mark.parametrize("before", ["true", hold("1G", 1)], ids=["nothing seen", "less seen"])
def test_a_peak_while_the_agent_is_frozen(c, before):
    job = Console(c, "--gres=gpu_mem:20G", "-w", "n1")
    job.run(before)
    c.freeze("agent-n1")
    job.run(hold("18G", 2))
    c.thaw("agent-n1")
    assert_true_or_unknown(job.record(), 18880)


def test_ordinary_and_idle_jobs_keep_their_figures_across_a_restart_of_the_agent(c):
    busy, idle = (Console(c, "--gres=gpu_mem:20G", "-w", "n1") for _ in range(2))
    busy.start_holding("7G")
    neighbour = Console(c, "--gres=gpu_mem:10G", "-w", "n1", user=c.bob)
    neighbour.run(hold("6G", 1))
    c.restart("agent-n1")
    c.wait_for(lambda: 7616 in [fraction["used_mib"] for fraction in view(c)["fractions"]])
    assert (busy.record()["peak_mib"], idle.record()["peak_mib"]) == ("7616", "0")
    assert neighbour.record()["peak_mib"] == "6592"


def test_a_spike_outside_mps_beside_a_client(watched_cluster):
    c = watched_cluster
    spikes, job = c.write("spikes", SPIKES), Console(c, "--gres=gpu_mem:30G")
    job.start_holding("8G")
    job.run(f"env -u CUDA_MPS_PIPE_DIRECTORY {spikes} 10")
    assert_true_or_unknown(job.record(), 21376)


def test_a_neighbour_that_is_refused_at_once_costs_a_job_nothing(c):
    job = Console(c, "--gres=gpu_mem:4G", "-w", "n1")
    job.run(hold("2G", 1.5))
    job.start_holding("2G")
    c.run(
        "srun", "--gres=gpu_mem:10G", "-wn1", "bash", "-c", f"{attempt('30G')}; {attempt('8G')}", user=c.bob
    )
    assert job.record()["peak_mib"] == "2496"


def test_neighbours_that_start_as_others_end_cost_no_job_its_peak(hard_cluster):
    c = hard_cluster
    array = c.sbatch("--gres=gpu_mem:10G", "-wn1", "--array=1-60", script=seen_holding(2))
    assert [c.record(f"{array}_{task}")["peak_mib"] for task in range(1, 61)] == ["2496"] * 60


def test_a_spike_under_a_shared_servers_earlier_peak(hard_cluster):
    c, options = hard_cluster, ("--gres=gpu_mem:20G,mode:sm", "-wn1")
    spikes, job = c.write("spikes", SPIKES), Console(c, *options)
    c.run("srun", "--gres=gpu_mem:32G,mode:sm", "-wn1", "bash", "-c", hold("30G", 1))
    job.run(f"sleep 2; {spikes} 12")
    assert_true_or_unknown(job.record(), 14784)


@pytest.mark.parametrize("mode", ["sm", "timeslice"])
def test_a_neighbour_that_costs_a_steady_job_its_peak_leaves_it_a_size(hard_cluster, mode):
    c, name = hard_cluster, f"steady-{mode}"
    options = (f"--gres=gpu_mem:20G,mode:{mode}", "-wn1")
    if mode == "sm":
        # A shared server's account would still hold the peaks of earlier tests.
        wait_until_clean(c)
    job, neighbour = Console(c, *options, f"-J{name}"), Console(c, *options, user=c.bob)
    job.start_holding("4G")
    c.wait_for(lambda: 4544 in [fraction["used_mib"] for fraction in view(c)["fractions"]])
    # In timeslice, only a process outside MPS that no sample meets can be taken for the job's.
    c.freeze("agent-n1")
    neighbour.run(f"{OUTSIDE_MPS * (mode == 'timeslice')} {hold('1G', 0)}")
    c.thaw("agent-n1")
    record = job.record()
    neighbour.finish()
    assert [record[key] for key in ("peak_mib", "seen_mib", "bound_mib")] == ["na", "4544", "6016"]
    why = json.loads(c.out("slurm-fraction", "why", "--json", job.job))
    assert "Its peak was between 4.4G and 5.9G" in " ".join(why["why"])
    (row,) = json.loads(c.out("slurm-fraction", "report", "--json", "-j", job.job))["jobs"]
    assert why["next_gres"] == row["next_gres"] == "gpu_mem:7G" + (",mode:sm" if mode == "sm" else "")
    auto = ("sbatch", "--test-only", "--gres=gpu_mem:auto", f"-J{name}", "--wrap=true")
    c.wait_for(lambda: "gpu_mem:auto is 7G" in c.run(*auto).stderr)


def test_a_short_sm_job_with_a_server_to_itself_has_its_peak(hard_cluster):
    c = hard_cluster
    spikes = c.write("spikes", SPIKES)
    scripts = {"n1": f"{spikes} 12", "n2": f"{spikes} apart 0 5"}
    jobs = [c.sbatch("--gres=gpu_mem:20G,mode:sm", f"-w{node}", script=scripts[node]) for node in scripts]
    assert [c.record(job)["peak_mib"] for job in jobs] == ["14784", "5568"]


def test_a_peak_that_the_driver_has_forgotten(hard_cluster):
    c = hard_cluster
    spikes, job = c.write("spikes", SPIKES), Console(c, "--gres=gpu_mem:20G", "-wn1")
    job.start_holding("1G")
    c.freeze("agent-n1")
    job.run(f"{OUTSIDE_MPS} {spikes} apart 0 15 {'0 ' * 130}")
    c.thaw("agent-n1")
    assert job.record()["peak_mib"] == "na"


@pytest.mark.slow
def test_a_steady_job_keeps_its_peak_beside_a_neighbours_short_processes(hard_cluster):
    c = hard_cluster
    spikes, job = c.write("spikes", SPIKES), Console(c, "--gres=gpu_mem:20G", "-wn1")
    job.start_holding("6G")
    c.run("srun", "--gres=gpu_mem:10G", "-wn1", spikes, "apart", "0.3", *["3"] * 30, user=c.bob)
    assert job.record()["peak_mib"] == "6592"


def test_sm_jobs_where_accounts_are_the_clients(make_cluster):
    c = make_cluster(driver=580, nodes=1, gpus=1, sm_gpus=1)
    c.driver.set_credits_clients(True)
    c.restart("agent-n1")
    first = Console(c, "--gres=gpu_mem:4G,mode:sm")
    first.start_holding("1G")
    c.wait_for(lambda: [fraction["used_mib"] for fraction in view(c)["fractions"]] == [1472])
    idle = Console(c, "--gres=gpu_mem:4G,mode:sm")
    assert (idle.record()["peak_mib"], first.record()["peak_mib"]) == ("0", "1472")


def test_a_site_can_keep_accounting_mode_off(make_cluster):
    c = make_cluster(driver=580, nodes=1, gpus=1, fraction={"nvml_accounting": False})
    idle, steady = (Console(c, "--gres=gpu_mem:20G") for _ in range(2))
    steady.start_holding("7G")
    c.wait_for(lambda: 7616 in [fraction["used_mib"] for fraction in view(c)["fractions"]])
    found = [(record["peak_mib"], record.get("seen_mib")) for record in (steady.record(), idle.record())]
    assert found == [("na", "7616"), ("na", None)]
    mode = c.out("nvidia-smi", "--query-gpu=accounting.mode", "--format=csv,noheader", user=c.admin)
    assert mode == "Disabled"


def test_a_job_that_is_cancelled_as_its_agent_dies_is_not_lost(c):
    jobs = []
    for pause in (0, 0.05, 1):
        jobs.append(start_holder(c, "gpu_mem:4G", "1G", "-w", "n1"))
        agent = c.pid("agent-n1")
        kill, cancel = f"kill -9 {agent}", f"scancel {jobs[-1]}"
        first, second = (cancel, kill) if pause < 0.5 else (kill, cancel)
        c.run("sh", "-c", f"{first}; sleep {pause}; {second}", user=c.admin)
        c.wait_for(lambda agent=agent: c.pid("agent-n1") != agent)
        c.start("agent-n1")
    assert [c.record(job)["end"] for job in jobs] == ["ok"] * len(jobs)


def test_nor_is_one_whose_agent_died_between_its_ledger_entry_and_its_directory(watched_cluster):
    c = watched_cluster
    job = Console(c, "--gres=gpu_mem:4G", "-w", "n1")
    c.stop("agent-n1")
    for process in mps_processes(c):
        process.kill()
    link = paths(c).run_dir / "jobs" / job.job
    shutil.rmtree(link.resolve())
    link.unlink()
    c.cancel(job.job)
    c.start("agent-n1")
    assert c.record(job.job)["end"] == "ok"
