"""The hard level: the driver's cap on the job's cgroup, and bursting."""

import pytest
from support.cluster import PATIENCE
from support.node import Console, attempt, gpu_of, gpus, hold, paths, start_holder, view, wait_until_clean
from support.why import why

from slurm_fraction.core.processes import Process
from slurm_fraction.node.state.claims import Claims

BARE = "env -i"


@pytest.fixture
def c(hard_cluster):
    return hard_cluster


@pytest.mark.every_release
def test_the_cap_covers_the_whole_job_and_kills_nothing(c):
    job = Console(c, "--gres=gpu_mem:10G", "-w", "n1")
    first = job.start_holding("7G")
    assert job.run(attempt("7G")) == "7G=3"
    assert job.run(attempt("7G", BARE)) == "7G=3"
    assert job.run(attempt("7G", "srun --overlap")) == "7G=3"
    assert job.run(attempt("1G", "srun --overlap")) == "1G=0"

    outsider = c.popen("bash", "-c", f"read -r; {attempt('7G')}; {attempt('1G')}")
    c.driver.adopt(outsider.pid, "n1", int(job.job))
    assert outsider.communicate("\n")[0].split() == ["7G=3", "1G=0"]

    assert Process.find(first)
    assert job.devices()[0]["total_mib"] == job.devices(BARE)[0]["total_mib"] == 10240
    assert job.run("nvidia-smi --query-gpu=memory.total --format=csv,noheader,nounits") == "10240"
    assert job.run("echo $SLURM_FRACTION_LEVEL") == "hard"
    record = job.record()
    assert (record["cap"], record["end"]) == ("hard", "ok")


def test_the_cap_needs_no_task_prolog(make_cluster):
    c = make_cluster(nodes=1)
    (c.etc / "fraction" / "task_prolog").write_text("#!/bin/sh\n")
    job = Console(c, "--gres=gpu_mem:10G")
    assert job.run("echo ${SLURM_FRACTION_LEVEL-none}") == "none"
    c.wait_for(lambda: any(gpu["limits"] for gpu in gpus(c)))
    first = job.start_holding("7G")
    assert job.run(attempt("7G")) == "7G=3"
    assert Process.find(first)


def test_memory_taken_before_the_cap_is_not_kept(make_cluster):
    # The site's prolog runs after ours and holds the agent still, so the job gets to the GPU first.
    c = make_cluster(nodes=1)
    (c.etc / "fraction" / "task_prolog").write_text("#!/bin/sh\n")
    prolog = c.etc / "fraction" / "prolog.d" / "50-slurm-fraction"
    prolog.write_text(prolog.read_text().replace("&& exit", f"&& kill -STOP {c.pid('agent-n1')} && exit"))
    job = c.sbatch("--gres=gpu_mem:10G", script=f"{hold('7G')}; {attempt('7G')}; {attempt('12G')}; sleep 600")
    c.wait_output(job, "holding")
    c.thaw("agent-n1")
    assert "7G=0" in c.wait_output(job, "12G=3")
    c.wait_output(job, "before its memory limit was in place")


def test_the_controller_reaches_the_job_and_no_deeper(c):
    job = Console(c, "--gres=gpu_mem:10G", "-w", "n1")

    def with_misc():
        cgroups = c.driver.state()["nodes"]["n1"]["cgroups"]
        return [
            name.rpartition("/")[2]
            for name, has in cgroups.items()
            if f"job_{job.job}" in name and "misc" in has
        ]

    assert with_misc() == [f"job_{job.job}"]
    # As Slurm does for each step at a site with EnableExtraControllers=misc.
    (cgroup,) = paths(c).cgroup_root.glob(f"*/*/job_{job.job}")
    write = f"open('{cgroup}/cgroup.subtree_control', 'w').write('+misc')"
    c.run("python3", "-c", write, user=c.admin, env=c.driver.environment("n1"))
    assert len(with_misc()) > 1
    job.start_holding("1G")
    c.wait_for(lambda: with_misc() == [f"job_{job.job}"])


@pytest.mark.parametrize("backend", ["misc", "dmem"])
@pytest.mark.parametrize(
    "pinned", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["as shipped", "without the clean-up"]
)
def test_no_limit_or_reservation_outlives_its_job(make_cluster, backend, pinned):
    c = make_cluster(nodes=1, gpus=1, backend=backend)
    for _ in range(3):
        job = Console(c, "--gres=gpu_mem:10G")
        assert job.run(attempt("12G")) == "12G=3"
        if not pinned:
            # Lets Slurm remove the cgroup before the epilog, as it would if we did nothing.
            (pin,) = paths(c).cgroup_root.glob(f"*/*/job_{job.job}/slurm-fraction")
            c.run(
                "python3", "-c", f"import os; os.rmdir('{pin}')", user=c.admin, env=c.driver.environment("n1")
            )
        job.finish()
    whole = c.out("srun", "--gres=gpu:1", "bash", "-c", attempt("70G"))
    harmed = whole != "70G=0" or gpus(c)[0]["leaked_mib"] > 0
    assert harmed != pinned
    if pinned:
        wait_until_clean(c)


def test_a_site_can_demand_the_hard_level(make_cluster):
    c = make_cluster(nodes=1, driver=580, fraction={"enforcement": "hard", "driver": 615})
    refused = c.run("srun", "--gres=gpu_mem:10G", "echo", "started", check=False)
    assert "started" not in refused.stdout.split()
    assert "demands the hard level" in refused.stdout + refused.stderr
    assert c.out("srun", "--gres=gpu:1", "echo", "started") == "started"


def test_a_new_driver_without_cgroup_v2_falls_back_openly(make_cluster):
    c = make_cluster(nodes=1, sm_gpus=1, fraction={"paths": {"cgroup_root": "@DIR@/no-cgroups"}})
    for mode in ("timeslice", "sm"):
        job = Console(c, f"--gres=gpu_mem:10G,mode:{mode}")
        assert job.run(f"echo $SLURM_FRACTION_LEVEL; {attempt('7G')}; {attempt('12G')}").split() == [
            "watched",
            "7G=0",
            "12G=3",
        ]
        assert job.record()["cap"] == "watched"


def test_the_watchdog_still_acts_if_the_driver_does_not(make_cluster):
    c = make_cluster(nodes=1)
    c.driver.set_rigged()
    job = c.sbatch("--gres=gpu_mem:10G", script=hold("12G"))
    assert c.record(job)["end"] == "over_limit"


def test_a_gpu_fault_in_a_timeslice_job_spares_its_neighbours(c):
    jobs = [Console(c, "--gres=gpu_mem:10G", "-w", "n1", user=user) for user in (c.alice, c.bob)]
    faulty, neighbour = (job.start_holding("5G", "", "--busy") for job in jobs)
    assert gpu_of(c, faulty)[0]["uuid"] == gpu_of(c, neighbour)[0]["uuid"]
    c.driver.inject_fault(faulty)
    c.wait_for(lambda: not Process.find(faulty))
    assert gpu_of(c, neighbour)[1]["error"] == 0
    assert jobs[1].run(attempt("2G")) == "2G=0"


@pytest.mark.parametrize("prefix", ["", BARE], ids=["borrower known to MPS", "borrower under env -i"])
def test_a_borrower_gives_way_to_a_newcomer(c, prefix):
    borrower = Console(c, "--gres=gpu_mem:20G,gpu_mem_limit:60G", "-w", "n1")
    assert borrower.run(attempt("62G")) == "62G=3"
    pid = borrower.start_holding("50G", prefix)

    small = start_holder(c, "gpu_mem:10G", "9G", "-w", "n1", user=c.bob)
    assert Process.find(pid), "there is still room for all that it borrowed"
    newcomer = Console(c, "--gres=gpu_mem:40G", "-w", "n1", user=c.bob)
    assert bool(Process.find(pid)) == (prefix != BARE), "only the driver can wait until the newcomer asks"
    newcomer.start_holding("39G")
    c.wait_for(lambda: not Process.find(pid))
    c.wait_output(borrower.job, "can no longer be lent" if prefix else "the driver took back")

    # It keeps its guarantee, is refused what is another job's, and can borrow again afterwards.
    assert borrower.run(f"{attempt('19G')}; {attempt('40G')}").split()[-2:] == ["19G=0", "40G=3"]
    newcomer.finish()
    c.cancel(small)
    assert borrower.run(attempt("50G")) == "50G=0"
    record = borrower.record()
    assert (record["end"], record["req_mib"], record["limit_mib"]) == ("evicted", "20480", "61440")
    assert why(c, borrower.job)["cause"] == "evicted"
    assert (c.record(newcomer.job)["end"], c.record(newcomer.job).get("starved")) == ("ok", None)


def test_two_borrowers_cannot_take_a_third_jobs_guarantee(c):
    """They are outside MPS, where the driver cannot evict them."""
    owner = Console(c, "--gres=gpu_mem:30G", "-w", "n1", user=c.bob)
    older, newer = (Console(c, "--gres=gpu_mem:10G,gpu_mem_limit:60G", "-w", "n1") for _ in range(2))
    kept = older.start_holding("30G", BARE)
    newer.run(f"{BARE} $(command -v slurm-fraction) probe hold 30G --seconds 600 >/dev/null")
    assert owner.run(attempt("29G")) == "29G=0"
    assert Process.find(kept)
    c.cancel()
    assert [c.record(job.job)["end"] for job in (owner, older, newer)] == ["ok", "ok", "evicted"]


def full_gpu(c, mode="timeslice", gpus=""):
    """An idle job, and one that may burst into its memory."""
    sizes = ("gpu_mem:57G", "gpu_mem:20G,gpu_mem_limit:60G")
    return [Console(c, f"--gres={gpus}{size},mode:{mode}", "-w", "n1") for size in sizes]


def assert_takes_its_memory_back(c, lender, borrower):
    assert lender.run(attempt("56G")) == "56G=0"
    c.wait_output(borrower.job, "the driver took back GPU memory that it had borrowed")
    assert borrower.record()["end"] == "evicted"
    record = lender.record()
    assert (record["end"], record.get("starved"), record.get("oom")) == ("ok", None, None)


@pytest.mark.parametrize("mode", ["timeslice", "sm"])
def test_idle_memory_is_lent_until_its_owner_asks(c, mode):
    lender, borrower = full_gpu(c, mode)
    borrower.start_holding("50G")
    pid = lender.start_holding("1G")
    c.wait_output(lender.job, "sizes itself by free memory, run `slurm-fraction probe hold 56G`")
    lender.run(f"kill {pid}; wait")
    assert lender.run(attempt("56G")) == "56G=0"
    c.wait_output(borrower.job, "the driver took back")
    borrower.start_holding("50G")
    assert lender.run(attempt("56G")) == "56G=0"
    c.wait_for(lambda: c.output(borrower.job).count("the driver took back") == 2)
    assert_takes_its_memory_back(c, lender, borrower)


@pytest.fixture(scope="module")
def dmem_cluster(make_module_cluster):
    return make_module_cluster(nodes=1, gpus=1, driver=620, backend="dmem")


def test_a_loan_outlasts_the_agent_and_a_leaked_reservation(dmem_cluster):
    c = dmem_cluster
    lender, borrower = full_gpu(c)
    trials = c.log("agent-n1").count("the driver evicts borrowers")
    c.stop("agent-n1")
    assert borrower.run(attempt("50G")) == "50G=3", "no loan begins while no agent could end it"
    top = paths(c).cgroup_root / "system.slice" / "dmem.min"
    leak = f"region = open('{top}').read().split()[0]; open('{top}', 'w').write(region + ' {200 << 30}')"
    c.run("python3", "-c", leak, user=c.admin, env=c.driver.environment("n1"))
    c.start("agent-n1")
    c.wait_for(lambda: borrower.run(attempt("50G")) == "50G=0")
    pid = borrower.start_holding("50G")
    c.restart("agent-n1")
    c.wait_for(lambda: borrower.run(attempt("5G")) == "5G=0")
    c.stop("agent-n1")
    assert Process.find(pid)
    assert lender.run(attempt("56G")) == "56G=0"
    c.start("agent-n1")
    assert_takes_its_memory_back(c, lender, borrower)
    assert c.log("agent-n1").count("the driver evicts borrowers") == trials


def test_the_trial_of_eviction_gives_way_and_its_failure_costs_only_the_loan(dmem_cluster):
    c = dmem_cluster
    c.stop("agent-n1")
    for proof in paths(c).state_dir.glob("evicts-*"):
        proof.unlink()
    c.driver.set_server_start(1.5)
    c.start("agent-n1")
    c.wait_for(lambda: "own" in [server["name"] for server in gpus(c)[0]["servers"]])
    # The trial stands still until the job has claimed the GPU.
    c.freeze("agent-n1")
    whole = c.popen("srun", "--gres=gpu:1", "bash", "-c", attempt("79G"))
    c.wait_for(lambda: Claims(paths(c).run_dir, "n1").on(0), "the job's claim")
    c.thaw("agent-n1")
    assert whole.communicate(timeout=PATIENCE)[0] == "79G=0\n"
    assert "gave way to a whole-GPU job" in c.log("agent-n1")
    c.driver.set_server_start(0)

    c.driver.set_rigged()
    _, borrower = full_gpu(c)
    c.driver.set_rigged(False)
    assert "a trial of eviction failed: a client was refused its guarantee" in c.log("agent-n1")
    assert borrower.run(f"{attempt('19G')}; {attempt('23G')}").split() == ["19G=0", "23G=3"]
    c.cancel()
    c.restart("agent-n1")


def test_each_of_a_jobs_gpus_lends(hard_cluster, make_cluster):
    hard_cluster.require_release(23, 11)
    c = make_cluster(nodes=1, fraction={"several_gpus": True})
    lender, borrower = full_gpu(c, gpus="gpu:2,")
    for gpu in ("${CUDA_VISIBLE_DEVICES%,*}", "${CUDA_VISIBLE_DEVICES#*,}"):
        borrower.start_holding("50G", f"CUDA_VISIBLE_DEVICES={gpu}")
    assert lender.run(attempt("56G", "CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES#*,}")) == "56G=0"
    assert sorted(gpu["used_mib"] // 10240 for gpu in gpus(c)) == [0, 5]
    assert_takes_its_memory_back(c, lender, borrower)


def test_a_borrower_that_takes_a_loan_outside_mps_is_at_fault_and_gets_no_other(c):
    lender, borrower = full_gpu(c)
    c.freeze("agent-n1")
    pid = borrower.start_holding("50G", BARE)
    c.thaw("agent-n1")
    c.wait_output(borrower.job, "The next time, the job is cancelled")
    borrower.run(f"wait {pid}")
    total = "nvidia-smi --query-gpu=memory.total --format=csv,noheader,nounits"
    c.wait_for(lambda: int(borrower.run(total).split()[-1]) < 23 * 1024)
    assert lender.record()["starved"] == "1"


def test_an_eviction_by_the_driver_reaches_the_record(c):
    owner = Console(c, "--gres=gpu_mem:30G", "-w", "n1", user=c.bob)
    borrowers = [Console(c, "--gres=gpu_mem:10G,gpu_mem_limit:60G", "-w", "n1") for _ in range(2)]
    borrowers[0].start_holding("30G")
    c.wait_for(lambda: any(fraction["peak_mib"] for fraction in view(c)["fractions"]))
    c.freeze("agent-n1")
    borrowers[1].start_holding("30G")
    assert owner.run(attempt("29G")) == "29G=0"
    c.thaw("agent-n1")
    events = gpus(c)[0]["events"]
    victim = next(str(event["job"]) for event in reversed(events) if event["event"] == "evicted")
    assert victim == borrowers[0].job
    assert borrowers[0].record()["end"] == "evicted"


def test_an_admins_comment_leaves_the_request_alone(hard_cluster):
    c = hard_cluster
    job = c.sbatch(
        "--hold", "--gres=gpu_mem:10G,gpu_mem_limit:40G", script="printenv SLURM_FRACTION_LIMIT_MIB"
    )
    c.run("scontrol", "update", f"JobId={job}", "AdminComment=ticket 4711", user=c.admin)
    c.run("scontrol", "release", job)
    assert (c.wait_ended(job), c.output(job)) == ("COMPLETED", "40960\n")
