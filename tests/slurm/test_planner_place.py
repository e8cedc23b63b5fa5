"""Place, on two nodes of two GPUs unless a test says otherwise."""

import json
import re
import signal

import pytest

from slurm_fraction.sandbox import host

pytestmark = pytest.mark.skipif(host.slurm_release() < (24, 11), reason="Place needs Slurm 24.11 or later")

SHOW_GPUS = "echo gpus=$SLURM_FRACTION_GPU_UUIDS.; sleep 600"


@pytest.fixture(scope="module")
def shared(make_module_cluster):
    def add_feature(sandbox):
        text = sandbox.slurm_conf.read_text()
        sandbox.slurm_conf.write_text(text.replace("NodeName=n2 ", "NodeName=n2 Features=fast TmpDisk=1000 "))

    conf = "AccountingStorageEnforce=associations,limits,qos"
    cluster = make_module_cluster(placement="planner", driver=580, slurm_conf=conf, edit=add_feature)
    for words in (["account", "lab"], ["qos", "one", "MaxJobsPerUser=1"]):
        cluster.run("sacctmgr", "-i", "add", *words, user=cluster.admin)
    cluster.run(
        "sacctmgr", "-i", "add", "user", cluster.alice, "account=lab", "qos=normal,one", user=cluster.admin
    )
    cluster.wait_for(
        lambda: not cluster.run("sbatch", "--test-only", "--qos=one", "--wrap=:", check=False).returncode
    )
    return cluster


@pytest.fixture
def c(shared):
    yield shared
    shared.reset()
    assert not re.search("ERROR|Traceback", shared.log("planner"))


def fraction(c, gres, *options, script=SHOW_GPUS):
    return c.sbatch(f"--gres={gres}", "--time=10", *options, script=script)


def gpus_of(c, job):
    return set(re.search(r"gpus=(\S+)\.", c.wait_output(job, "gpus="))[1].split(","))


def reasons(c):
    output = c.out("slurm-fraction", "planner", "--dry-run", "--json", user=c.admin)
    return {item["job"]: item["reason"] for item in json.loads(output)["decisions"]}


def states(c, *jobs):
    return sorted(state for job in jobs for state in c.state(job).split())


def test_modes_never_mix_and_an_empty_gpu_changes_mode(c):
    slicers = [fraction(c, "gpu_mem:40G,mode:timeslice") for _ in range(4)]
    used = [gpus_of(c, job) for job in slicers]
    assert len(set.union(*used)) == 4
    sm = fraction(c, "gpu_mem:10G,mode:sm")
    small = fraction(c, "gpu_mem:10G", "--time=1", "--nodelist=" + c.squeue(slicers[0], "NodeList"))
    assert gpus_of(c, small) < set.union(*used)
    assert c.state(sm) == "PENDING"
    emptied = next(at for at, gpus in enumerate(used) if gpus != gpus_of(c, small))
    c.cancel(slicers[emptied])
    assert gpus_of(c, sm) == used[emptied]
    assert gpus_of(c, fraction(c, "gpu_mem:10G,mode:sm")) == used[emptied]


@pytest.mark.parametrize(("spread", "gpus"), [(True, 6), (False, 1)])
def test_six_fractions_on_eight_idle_gpus(make_cluster, spread, gpus):
    c = make_cluster(placement="planner", gpus=4, driver=580, fraction={} if spread else {"spread": False})
    jobs = [fraction(c, "gpu_mem:10G") for _ in range(6)]
    assert len(set.union(*(gpus_of(c, job) for job in jobs))) == gpus


def test_fractions_over_several_gpus_and_nodes(c):
    two = fraction(c, "gpu:2,gpu_mem:30G", script="srun slurm-fraction probe info; echo done; sleep 600")
    devices = json.loads(c.wait_output(two, "done").rpartition("done")[0])["devices"]
    assert len({device["uuid"] for device in devices}) == 2
    spread = fraction(c, "gpu_mem:20G", "--nodes=2", script="srun printenv SLURM_FRACTION_GPU_UUIDS")
    assert c.wait_ended(spread) == "COMPLETED"
    assert len(set(c.output(spread).split())) == 2
    assert c.out("srun", "--gres=gpu_mem:5G", "printenv", "SLURM_FRACTION_LIMIT_MIB") == "5120"


def test_an_sm_job_for_two_gpus_waits_until_neither_has_the_other_mode(c):
    first = gpus_of(c, fraction(c, "gpu:2,gpu_mem:40G,mode:sm", "--nodelist=n1"))
    slicer = fraction(c, "gpu_mem:10G")
    assert len(first) == 2
    assert not gpus_of(c, slicer) & first
    assert gpus_of(c, fraction(c, "gpu_mem:sm:10G", "--gpus=2")) == first
    large = fraction(c, "gpu:2,gpu_mem:sm:40G")
    c.wait_for(lambda: reasons(c).get(large, "").startswith("it is next"), "the planner to find no room")
    assert c.state(large) == "PENDING"
    freed = gpus_of(c, slicer)
    c.cancel(slicer)
    assert freed < gpus_of(c, large)


def test_holds_dependencies_begin_times_and_array_throttles(c):
    first = fraction(c, "gpu_mem:1G")
    held = fraction(c, "gpu_mem:1G", "--hold")
    after = fraction(c, "gpu_mem:1G", f"--dependency=afterany:{first}")
    later = fraction(c, "gpu_mem:1G", "--begin=now+1hour")
    array = fraction(c, "gpu_mem:1G", "--array=1-4%2")
    c.wait_for(lambda: states(c, array) == ["PENDING"] * 2 + ["RUNNING"] * 2, "two tasks to run")
    assert reasons(c) == {
        held: "it is on hold",
        after: "it waits for a dependency",
        later: "its begin time has not come",
        f"{array}_[3-4%2]": "its array runs as many tasks as it may",
    }
    c.cancel(first)
    c.run("scancel", f"{array}_1", f"{array}_2")
    c.run("scontrol", "release", held)
    c.hurry(later, user=c.alice)
    for job in (held, after, later, f"{array}_3", f"{array}_4"):
        c.wait_state(job, "RUNNING")


def test_features_cpus_ram_drains_and_reservations(c):
    def node_of(*options):
        job = fraction(c, "gpu_mem:1G", *options)
        c.wait_state(job, "RUNNING")
        node = c.squeue(job, "NodeList")
        c.cancel(job)
        return node

    assert node_of("--constraint=fast") == node_of("--exclude=n1") == "n2"
    for hog in ("--cpus-per-task=128 --mem=1G", "--mem=1024G"):
        job = c.sbatch("--nodelist=n1", *hog.split())
        c.wait_state(job, "RUNNING")
        assert node_of() == "n2"
        c.cancel(job)
    c.run("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=test", user=c.admin)
    assert node_of() == "n2"
    c.run("scontrol", "update", "NodeName=n1", "State=RESUME", user=c.admin)
    window = ["ReservationName=r", "StartTime=now", "Duration=60", "Nodes=n1", f"Users={c.alice}"]
    c.run("scontrol", "create", "reservation", *window, user=c.admin)
    try:
        assert [node_of(), node_of("--reservation=r")] == ["n2", "n1"]
    finally:
        c.cancel()
        c.run("scontrol", "delete", "ReservationName=r", user=c.admin)


def test_a_need_that_the_planner_does_not_model_is_met_on_a_later_try(c):
    job = fraction(c, "gpu_mem:1G", "--tmp=500")
    c.wait_state(job, "RUNNING")
    assert c.squeue(job, "NodeList") == "n2"


def test_a_heterogeneous_job(c):
    script = "#SBATCH --gres=gpu_mem:5G\n#SBATCH hetjob\n#SBATCH --gres=gpu_mem:5G,mode:sm\nsleep 600"
    c.wait_state(c.sbatch(script=script), "RUNNING")


def test_jobs_at_a_qos_limit_keep_no_gpu_from_others(c):
    limited = [fraction(c, "gpu_mem:70G", "--qos=one") for _ in range(5)]
    for job in [fraction(c, "gpu_mem:70G,mode:sm") for _ in range(3)]:
        c.wait_state(job, "RUNNING")
    (running,) = c.wait_for(lambda: [job for job in limited if c.state(job) == "RUNNING"])
    c.cancel(running)
    c.wait_for(lambda: "RUNNING" in states(c, *limited), "the next job of the QOS")


def test_a_fraction_is_not_starved_by_whole_gpu_jobs(c):
    running = [c.sbatch("--gres=gpu:1", "--time=60") for _ in range(4)]
    for job in running:
        c.wait_state(job, "RUNNING")
    job = fraction(c, "gpu_mem:10G")
    for _ in range(4):
        c.sbatch("--gres=gpu:1", "--time=60")
    c.wait_for(lambda: f"job {job}: queue on" in c.log("planner"), "the fraction to be queued")
    c.cancel(*running)
    c.wait_state(job, "RUNNING")


def test_a_requeued_job_is_placed_anew_within_its_owners_nodes(c):
    job = fraction(c, "gpu_mem:10G", "--nodelist=n2")
    c.wait_output(job, "gpus=")
    c.run("scontrol", "requeue", job, user=c.admin)
    c.wait_for(lambda: f"job {job}: hold" in c.log("planner"), "the job to be held again")
    other = fraction(c, "gpu_mem:10G,mode:sm", "--nodelist=n2")
    taken = gpus_of(c, other)
    (c.work / f"slurm-{job}.out").unlink()
    c.hurry(job, user=c.alice)
    assert gpus_of(c, job) != taken
    assert c.squeue(job, "NodeList") == "n2"


def test_a_killed_planner_harms_nothing_and_resumes(c):
    survivor = fraction(c, "gpu_mem:10G,mode:sm")
    kept = gpus_of(c, survivor)
    jobs = []
    for round in range(3):
        jobs += [fraction(c, f"gpu_mem:10G,mode:{mode}") for mode in ("sm", "timeslice")]
        c.stop("planner", signal.SIGKILL)
        if round == 0:
            assert "planner is down" in c.run("slurm-fraction", "status", check=False).stdout
            assert c.out("srun", "--gres=gpu:1", "echo", "whole") == "whole"
        jobs += [fraction(c, f"gpu_mem:10G,mode:{mode}") for mode in ("sm", "timeslice")]
        c.start("planner")
    sm, timeslice = (set.union(*(gpus_of(c, job) for job in jobs[at::2])) for at in (0, 1))
    assert not (sm | kept) & timeslice
    assert {c.squeue(job, "RestartCnt") + c.state(job) for job in [survivor, *jobs]} == {"0RUNNING"}


def test_release_runs_the_held_jobs_without_a_planner(c):
    running = fraction(c, "gpu_mem:10G,mode:sm")
    kept = gpus_of(c, running)
    c.stop("planner", signal.SIGKILL)
    jobs = [fraction(c, f"gpu_mem:15G,mode:{mode}") for mode in ("sm", "timeslice") * 3]
    array = fraction(c, "gpu_mem:1G", "--array=1-3")
    later = fraction(c, "gpu_mem:1G", "--begin=now+1hour")
    c.run("slurm-fraction", "planner", "release", "--dry-run", user=c.admin)
    assert set(states(c, *jobs)) == {"PENDING"}
    c.run("slurm-fraction", "planner", "release", user=c.admin)
    sm, timeslice = (set.union(*(gpus_of(c, job) for job in jobs[at::2])) for at in (0, 1))
    assert not (sm | kept) & timeslice
    c.wait_state(array, "RUNNING")
    assert (
        3000
        < int(c.out("date", "+%s", "-d", c.squeue(later, "EligibleTime"))) - int(c.out("date", "+%s"))
        <= 3600
    )
