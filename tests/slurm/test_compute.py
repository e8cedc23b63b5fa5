"""How fractions share a GPU's compute: `mode:sm`, SM ceilings and partitions, and weights."""

import signal

import pytest
from support.node import (
    Console,
    attempt,
    gpu_of,
    gpus,
    hold,
    only_daemon_state,
    paths,
    view,
    wait_until_clean,
)

from slurm_fraction.core.processes import Process

SM = "--gres=gpu_mem:20G,mode:sm"


@pytest.fixture
def c(hard_cluster):
    yield hard_cluster
    hard_cluster.driver.set_unsafe_kill("harmless")


def server_of(c, pid):
    gpu, process = gpu_of(c, pid)
    return next(server for server in gpu["servers"] if server["pid"] == process["server"])


def test_two_users_share_one_server_each_with_a_ceiling_and_a_cap(c):
    asked = Console(c, f"{SM},gpu_sm:50", "-w", "n1")
    default = Console(c, SM, "-w", "n1", user=c.bob)
    pids = [job.start_holding("12G") for job in (asked, default)]
    assert server_of(c, pids[0])["clients"] == pids
    # Of 132 SMs: half, and the job's share of the memory, rounded down to pairs.
    assert [job.devices()[0]["sm_count"] for job in (asked, default)] == [66, 34]
    assert default.run(attempt("12G")) == "12G=3"

    theirs = asked.run("realpath $CUDA_MPS_PIPE_DIRECTORY")
    for elsewhere in (theirs, f"{theirs}/../default", f"{theirs}/.."):
        assert default.run(f"test -w {elsewhere}/control; echo $?") == "1"
    assert default.run("test -w $CUDA_MPS_PIPE_DIRECTORY/control; echo $?") == "0"

    c.cancel()
    assert not any(gpu["servers"] for gpu in gpus(c)), "the GPU must be clean as soon as the epilog has run"
    assert c.out("srun", "-w", "n1", "--gres=gpu:2", "bash", "-c", hold("78G", 0, "--device all"))
    record = c.record(default.job)
    assert (record["mode"], record["cap"], record["sm_pct"]) == ("sm", "hard", "na")


def test_the_next_job_starts_after_a_fault_whose_victim_hangs_on(c):
    faulty = Console(c, SM, "-w", "n1")
    pid = faulty.start_holding("5G", "", "--busy")
    faulty.run(f"kill -{signal.SIGSTOP.value} {pid}")
    restarts = view(c)["mps_restarts_total"]
    c.driver.inject_fault(pid)

    following = Console(c, SM, "-w", "n1", user=c.bob)
    assert server_of(c, following.start_holding("5G"))["faulted"] is False
    assert view(c)["mps_restarts_total"] == restarts + 1
    c.wait_output(faulty.job, "was faulted, and was restarted")


@pytest.mark.slow
def test_a_server_that_a_cancelled_job_has_wedged_is_replaced(c):
    c.driver.set_unsafe_kill("wedge")
    staying, cancelled = (Console(c, SM, "-w", "n1") for _ in range(2))
    pid = cancelled.start_holding("5G", "", "--busy")
    wedged = server_of(c, pid)["pid"]
    c.wait_for(lambda: any(fraction["used_mib"] for fraction in view(c)["fractions"]))
    c.cancel(cancelled.job)
    c.wait_output(staying.job, "was wedged, and was restarted")
    server = server_of(c, staying.start_holding("5G"))
    assert server["pid"] != wedged
    namespace = staying.run("basename $(realpath $CUDA_MPS_PIPE_DIRECTORY)")
    assert server["namespaces"][namespace]["thread_pct"] == 26


def test_we_end_a_client_through_mps_before_killing_it(c):
    c.driver.set_unsafe_kill("fault")
    neighbour = Console(c, "--gres=gpu_mem:10G,mode:sm", "-w", "n1", user=c.bob)
    bystander = neighbour.start_holding("5G", "", "--busy")
    borrower = Console(c, f"{SM},gpu_mem_limit:60G", "-w", "n1")
    victim = borrower.start_holding("50G", "", "--busy")
    # The driver evicts for no process outside MPS, so the agent must.
    Console(c, "--gres=gpu_mem:40G,mode:sm", "-w", "n1").start_holding("1G", "env -i")
    c.wait_for(lambda: not Process.find(victim))
    gpu, process = gpu_of(c, bystander)
    assert process["error"] == 0
    assert not [
        event for event in gpu["events"] if event["pid"] == victim and event["event"] == "unsafe_kill"
    ]


def test_a_dead_daemon_comes_back_with_every_namespace(c):
    jobs = [Console(c, f"{SM},gpu_sm:{pct}", "-w", "n1") for pct in (25, 50)]
    for daemon in c.driver.state()["nodes"]["n1"]["daemons"]:
        Process.find(daemon["pid"]).kill()
    c.wait_for(lambda: [job.devices()[0]["sm_count"] for job in jobs] == [32, 66])


def test_the_agent_keeps_the_modes_apart_when_slurm_does_not(c):
    timeslice = Console(c, "--gres=gpu_mem:10G", "-w", "n1")
    job = c.sbatch("--hold", "--gres=gpu_mem:10G", "-w", "n1", script="echo started")
    forged = c.squeue(job, "tres-per-socket").replace("mode/timeslice", "mode/sm")
    c.run("scontrol", "update", f"JobId={job}", f"TresPerSocket={forged}", user=c.admin)
    c.run("scontrol", "release", job, user=c.admin)
    c.wait_for(lambda: c.squeue(job, "RestartCnt") == "1" and c.state(job) == "PENDING")
    assert "started" not in c.output(job).split()
    assert f"job {job}: refused: GPU 0 of n1 is running mode:timeslice jobs" in c.log("agent-n1")
    assert "drain" not in c.node_state("n1")
    assert timeslice.record()["end"] == "ok"


def test_five_processes_of_one_job_take_one_turn(c):
    crowd, single = (Console(c, "--gres=gpu_mem:20G", "-w", "n1", user=user) for user in (c.alice, c.bob))
    pids = [job.start_holding("1G") for job in [crowd] * 5 + [single]]
    servers = [gpu_of(c, pid)[1]["server"] for pid in pids]
    assert len(set(servers[:5])) == 1
    assert None not in servers
    assert servers[5] != servers[0]


@pytest.fixture(scope="module")
def r620(make_module_cluster):
    partitions = [
        {"name": "small", "chunks": 4, "shareable": True},
        {"name": "large", "chunks": 8, "max_chunks": 10, "include_remainder": True},
    ]
    mps = {"timeslice": "long", "force_polling": True, "sm_partitions": partitions}
    return make_module_cluster(driver=620, nodes=1, sm_gpus=1, fraction={"mps": mps})


def test_a_turn_follows_the_size_times_the_weight(r620):
    c = r620
    sizes = ("10G", "10G,gpu_weight:2", "10G,gpu_weight:4", "38G")
    jobs = [Console(c, f"--gres=gpu_mem:{size}") for size in sizes]
    servers = [server_of(c, job.start_holding("5G")) for job in jobs]
    assert [server["timeslice_pct"] for server in servers] == [3, 6, 12, 12]
    assert len({server["pid"] for server in servers}) == 4
    daemon = only_daemon_state(c)
    assert (daemon["settings"]["timeslice"], daemon["settings"]["force_polling"]) == ("long", True)
    assert jobs[0].run(attempt("7G")) == "7G=3"
    assert jobs[1].record()["weight"] == "2"


def test_jobs_are_spread_over_the_sites_sm_partitions(r620):
    c = r620
    large = Console(c, "--gres=gpu_mem:50G,mode:sm")
    small = Console(c, SM)
    pids = [job.start_holding("5G") for job in (small, large)]
    assert server_of(c, pids[0])["partitions"] == {
        "small": {"chunks": 4, "shareable": True, "max_chunks": "-"},
        "large": {"chunks": 12, "shareable": False, "max_chunks": "12"},
    }
    # Of 132 SMs, the large one has four chunks that no partition named, and the four SMs that are no chunk.
    assert [gpu_of(c, pid)[1]["sm_count"] for pid in pids] == [32, 100]
    c.cancel()
    wait_until_clean(c)


def test_locality_domains_reach_mps(make_cluster):
    c = make_cluster(driver=620, nodes=1, sm_gpus=1, fraction={"mps": {"locality_domains": True}})
    assert server_of(c, Console(c, SM).start_holding("1G"))["locality_domains"] is True


def test_a_setting_that_the_driver_lacks_fails_closed(make_cluster):
    c = make_cluster(driver=615, nodes=1, fraction={"driver": 620, "mps": {"force_polling": True}})
    for gres in ("gpu_mem:10G", "gpu_mem:10G,gpu_weight:2"):
        refused = c.run("srun", f"--gres={gres}", "echo", "ran", check=False)
        assert "ran" not in refused.stdout.split()
        assert "this job was not started" in refused.stdout + refused.stderr
    assert "drain" not in c.node_state("n1")
    c.wait_for(lambda: not list((paths(c).run_dir / "jobs").iterdir()))
