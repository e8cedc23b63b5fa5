"""`mode:sm` on several GPUs: one MPS server for them all, and what a fault on one costs the others."""

import signal

import pytest
from support.node import Console, gpu_of, gpus, hold, only_daemon_state, paths, view, wait_until_clean

from slurm_fraction.sandbox import host

SMALL = "--gres=gpu_mem:30G,mode:sm"
LARGE = "--gres=gpu:4,gpu_mem:40G,mode:sm"
QUICK = [(580, "planner"), (615, "pools"), (620, "planner")]
SLOW = [(580, "pools"), (615, "planner"), (620, "pools")]


def name(case):
    return "{}-{}".format(*case)


@pytest.fixture(
    scope="module", params=[*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW)], ids=name
)
def c(request, make_module_cluster):
    driver, placement = request.param
    release = (23, 11) if placement == "pools" else (24, 11)
    if host.slurm_release() < release:
        pytest.skip("needs Slurm {}.{} or later".format(*release))
    sm_gpus = 4 if placement == "pools" else 0
    return make_module_cluster(nodes=1, gpus=4, driver=driver, placement=placement, sm_gpus=sm_gpus)


def process(c, pid):
    return gpu_of(c, pid)[1]


def test_a_job_on_four_gpus_is_limited_on_each_and_shares_its_neighbours_server(c):
    neighbour = Console(c, SMALL, user=c.bob)
    theirs = process(c, neighbour.start_holding("25G"))
    large = Console(c, LARGE)
    pid = large.start_holding("35G", "", "--device all")
    contexts = [each for gpu in gpus(c) for each in gpu["processes"] if each["pid"] == pid]
    # 40G is 52% of the GPU's memory, and so of its 132 SMs.
    assert [(each["server"], each["sm_count"]) for each in contexts] == [(theirs["server"], 68)] * 4
    large.run(f"kill {pid}; wait")
    said = large.run(f"for n in 0 1 2 3; do {hold('41G', 0, '--device $n')} >/dev/null 2>&1; echo $?; done")
    assert said.split() == ["3"] * 4
    assert large.record().items() >= {"gpus": "4", "req_mib": "40960", "mode": "sm", "end": "ok"}.items()
    assert not any(gpu["mixed_modes"] for gpu in gpus(c))
    c.cancel()
    assert not any(gpu["servers"] for gpu in gpus(c))


def apart(c):
    """Two jobs that no GPU can hold together, and a process of each."""
    jobs = [Console(c, "--gres=gpu_mem:50G,mode:sm", user=user) for user in (c.alice, c.bob)]
    pids = [job.start_holding("5G") for job in jobs]
    assert process(c, pids[0])["server"] == process(c, pids[1])["server"]
    return jobs, pids


def test_a_fault_ends_no_process_on_another_gpu(c):
    (faulty, bystander), (victim, survivor) = apart(c)
    first = process(c, survivor)["server"]
    # Until it leaves, the server turns away every new client.
    faulty.run(f"kill -{signal.SIGSTOP.value} {victim}")
    c.driver.inject_fault(victim)

    newcomer = Console(c, "--gres=gpu:2,gpu_mem:10G,mode:sm", user=c.bob)
    second = process(c, newcomer.start_holding("5G"))["server"]
    assert second != first
    assert (process(c, survivor)["error"], process(c, survivor)["server"]) == (0, first)
    c.wait_output(bystander.job, "was faulted, and new processes get another")
    later = process(c, bystander.start_holding("5G"))
    assert (later["server"], later["sm_count"]) == (second, process(c, survivor)["sm_count"])
    assert bystander.run(f"{hold('51G', 0)} >/dev/null 2>&1; echo $?") == "3"

    assert bystander.record()["end"] == "ok"
    c.cancel()
    assert not any(gpu["servers"] for gpu in gpus(c))


@pytest.mark.slow
def test_a_server_recovers_by_itself_from_a_fault_whose_victim_exits(c):
    (_, bystander), (victim, survivor) = apart(c)
    restarts = view(c)["mps_restarts_total"]
    c.driver.inject_fault(victim)
    newcomer = Console(c, SMALL)
    assert process(c, newcomer.start_holding("5G"))["server"] == process(c, survivor)["server"]
    assert view(c)["mps_restarts_total"] == restarts
    assert "MPS server" not in c.output(bystander.job)


@pytest.mark.slow
def test_a_wedged_server_keeps_its_clients_through_a_restart_of_the_agent_and_ends_with_the_last(c):
    (staying, leaving), (survivor, pid) = apart(c)
    wedged = process(c, survivor)["server"]
    c.wait_for(lambda: all(fraction["used_mib"] for fraction in view(c)["fractions"]))
    c.driver.wedge(wedged)
    leaving.run(f"kill {pid}; wait")
    c.wait_output(staying.job, "was wedged, and new processes get another")
    c.restart("agent-n1")
    assert process(c, staying.start_holding("5G"))["server"] not in (None, wedged)
    assert process(c, survivor)["error"] == 0
    staying.run(f"kill {survivor}")
    c.wait_for(lambda: wedged not in {server["pid"] for gpu in gpus(c) for server in gpu["servers"]})
    c.cancel()
    wait_until_clean(c)


@pytest.mark.slow
def test_a_new_server_keeps_off_a_whole_gpu_and_a_lost_one(c):
    whole = Console(c, "--gres=gpu:1")
    held = gpu_of(c, whole.start_holding("79G"))[0]["uuid"]
    job = Console(c, SMALL)
    gpu, first = gpu_of(c, job.start_holding("5G"))
    assert [each["uuid"] for each in gpus(c) if not each["servers"]] == [held]

    lost = next(index for index, each in enumerate(gpus(c)) if each["uuid"] not in (held, gpu["uuid"]))
    c.driver.set_lost("n1", lost, True)
    try:
        c.run("kill", "-KILL", first["server"], user=c.admin)
        # Outside MPS a process would have all 132 SMs.
        c.wait_for(lambda: '"sm_count": 50' in job.run("slurm-fraction probe info --json"))
    finally:
        c.driver.set_lost("n1", lost, False)


@pytest.mark.slow
def test_a_whole_gpu_job_that_fills_one_of_a_servers_gpus_stops_no_sm_job(c):
    job, whole = Console(c, SMALL), Console(c, "--gres=gpu:1", user=c.bob)
    theirs = int(whole.run("echo $SLURM_JOB_GPUS"))
    whole.start_holding(f"{gpus(c)[theirs]['free_mib'] - 452}M")
    first = process(c, job.start_holding("5G"))["server"]

    daemon = only_daemon_state(c)
    c.run("kill", "-KILL", daemon["pid"], user=c.admin)
    c.wait_output(job.job, "was gone, and new processes get another")
    for each in (job, Console(c, SMALL)):
        later = process(c, each.start_holding("5G"))
        assert (later["server"] not in (None, first), later["sm_count"]) == (True, 50)
    assert [server["pid"] for server in gpus(c)[theirs]["servers"]] == [first]
    c.cancel()
    wait_until_clean(c)


@pytest.mark.slow
def test_a_server_that_a_lost_ledger_has_left_ends_with_its_last_client(c):
    job = Console(c, SMALL)
    pid = job.start_holding("5G")
    first = process(c, pid)["server"]
    c.stop("agent-n1", signal.SIGKILL)
    for file in paths(c).state_dir.glob("ledger.sqlite*"):
        file.unlink()
    c.start("agent-n1")
    c.wait_for(lambda: len(gpu_of(c, pid)[0]["servers"]) == 2)
    assert process(c, pid)["error"] == 0
    job.run(f"kill {pid}; wait")
    c.wait_for(lambda: first not in {server["pid"] for gpu in gpus(c) for server in gpu["servers"]})
    assert process(c, job.start_holding("5G"))["sm_count"] == 50
