"""Order, on pools. It needs nothing that an old release lacks."""

import json
import signal

import pytest

PLANNER = {"planner": {"order": True, "interval": 0.3, "max_boost": 500}}


@pytest.fixture(scope="module")
def shared(make_module_cluster):
    return make_module_cluster(nodes=1, gpus=1, driver=580, fraction=PLANNER)


@pytest.fixture
def c(shared):
    yield shared
    shared.reset()


def planner(c, *arguments, **how):
    return c.run("slurm-fraction", "planner", *arguments, user=c.admin, **how)


def serve(c):
    return c.popen("slurm-fraction", "planner", user=c.admin)


def site_factors(c):
    rows = c.out("sprio", "--noheader", "--format=%i %S", user=c.admin).splitlines()
    return {job: int(factor) for job, factor in map(str.split, rows)}


def blocker_and_queue(c):
    blocker = c.sbatch("--gres=gpu:1", "--time=10")
    c.wait_state(blocker, "RUNNING")
    long = c.sbatch("--gres=gpu:1", "--time=10:00:00")
    longer = c.sbatch("--gres=gpu_mem:60G", "--time=20:00:00")
    short = c.sbatch("--gres=gpu_mem:60G", "--time=1")
    return blocker, long, longer, short


def test_a_short_fraction_overtakes_and_other_jobs_are_left_alone(c):
    blocker, long, longer, short = blocker_and_queue(c)
    held = c.sbatch("--gres=gpu:1", "--time=1", "--hold")
    no_gpu = c.sbatch("--cpus-per-task=128", "--time=1")
    serve(c)

    def ordered():
        factors = dict.fromkeys((long, longer, short), 0) | site_factors(c)
        return factors[short] > factors[long] > factors[longer] > 0 and factors

    factors = c.wait_for(ordered, "the short job to rank first")
    assert max(factors.values()) <= 500
    assert factors[no_gpu] == 0
    c.cancel(no_gpu)
    c.cancel(blocker)
    c.wait_state(short, "RUNNING")
    assert [c.state(long), c.state(longer), c.squeue(held, "Reason")] == ["PENDING", "PENDING", "JobHeldUser"]


def test_a_dry_run_explains_every_job_and_changes_nothing(c):
    _, *waiting = blocker_and_queue(c)
    after = c.sbatch("--gres=gpu:1", f"--dependency=afterok:{waiting[0]}")
    decisions = {
        item["job"]: item for item in json.loads(planner(c, "--dry-run", "--json").stdout)["decisions"]
    }
    assert set(decisions) == {*waiting, after}
    assert decisions[after]["reason"] == "it waits for a dependency"
    assert sum("it is next" in item["reason"] for item in decisions.values()) == 1
    assert all(decisions[job]["site_factor"] > 0 for job in waiting)
    assert set(site_factors(c).values()) == {0}


def test_a_dead_planner_is_reported_and_release_restores_priorities(c):
    service = serve(c)

    def state():
        return json.loads(c.run("slurm-fraction", "status", "--json", check=False).stdout)["planner"]["state"]

    c.wait_for(lambda: state() == "up", "a pass over the empty queue")
    blocker, long, _, _ = blocker_and_queue(c)
    array = c.sbatch("--gres=gpu:1", "--array=1-3%2", "--time=5")
    c.wait_for(lambda: all(site_factors(c).get(job) for job in (long, array)))
    assert "a planner is running" in planner(c, check=False).stderr
    assert "a planner is running" in planner(c, "release", check=False).stderr

    service.send_signal(signal.SIGKILL)
    service.wait()
    assert state() == "down"
    check = c.run("slurm-fraction", "check", user=c.admin, check=False)
    assert check.returncode == 1
    assert "planner is down" in check.stdout
    planner(c, "release")
    assert set(site_factors(c).values()) == {0}
    assert c.state(blocker) == "RUNNING"


def test_the_simulator_reads_what_sacct_prints(c):
    jobs = [c.sbatch(gres, "--time=1", script="sleep 1") for gres in ("--gres=gpu:1", "--gres=gpu_mem:20G")]
    for job in jobs:
        c.wait_accounted(job)
    columns = "JobID,State,Submit,Start,End,Suspended,Timelimit,Priority,AllocTRES,AdminComment"
    saved = c.write("jobs.txt", c.out("sacct", "-aP", "-j", ",".join(jobs), "-o", columns, user=c.admin))
    options = [f"--jobs={saved}", "--cluster=1x1", "--shards-per-gpu=310", "--json"]
    study = json.loads(c.out("slurm-fraction", "simulate", "replay", *options))
    assert (study["jobs"], study["suggested_pools"]) == (2, {"sm": 0, "timeslice": 1})
