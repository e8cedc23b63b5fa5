"""A record's peak is true or `na`, and it says when a job ran out of GPU memory."""

import shutil

import pytest
from support.holding import seen_holding
from support.node import Console, attempt, hold, mps_processes, paths, start_holder, view

SPIKE = hold("15G", 0)


@pytest.fixture(params=["watched_cluster", "hard_cluster"])
def c(request):
    return request.getfixturevalue(request.param)


def assert_true_or_unknown(record, true_mib):
    assert record["peak_mib"] in (str(true_mib), "na")
    assert int(record.get("seen_mib", 0)) <= true_mib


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
    c.restart("agent-n1")
    c.wait_for(lambda: 7616 in [fraction["used_mib"] for fraction in view(c)["fractions"]])
    assert (busy.record()["peak_mib"], idle.record()["peak_mib"]) == ("7616", "0")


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
    idle, frozen, steady = (Console(c, "--gres=gpu_mem:20G") for _ in range(3))
    steady.run(hold("7G", 2))
    frozen.run(hold("1G", 2))
    assert (steady.record()["peak_mib"], idle.record()["peak_mib"]) == ("7616", "na")
    c.freeze("agent-n1")
    frozen.run(hold("18G", 2))
    c.thaw("agent-n1")
    record = frozen.record()
    assert (record["peak_mib"], record["seen_mib"]) == ("na", "1472")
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
