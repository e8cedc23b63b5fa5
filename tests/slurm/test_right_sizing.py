"""`gpu_mem:auto`, observed whole-GPU jobs and the idle guard, on real Slurm."""

import json
import re

import pytest
from support.node import hold

GUARD = {"warn_after": "3s", "cancel_after": "6s", "exempt_partitions": ["serve"]}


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
    one = c.sbatch("--gres=gpu:1", "-Jwhole", script="slurm-fraction probe work 5G --seconds 5 --sm-pct 60")
    two = c.sbatch("-N2", "--gres=gpu:1", script="srun " + hold("3G", 0))
    record = c.record(one)
    assert [record[key] for key in ("cap", "req_mib", "peak_mib", "end")] == ["none", "81408", "5568", "ok"]
    assert int(record["sm_pct"]) > 30
    assert record["slowdown"] == "1.00"
    assert re.search("[▁-█]{3}", c.out("slurm-fraction", "report", "-j", one))
    assert max(map(int, record["mem_series"].split(","))) == 7
    assert [c.record(two)[key] for key in ("cap", "gpus", "peak_mib")] == ["none", "2", "3520"]
    assert report(c, one)["next_gres"] == "gpu_mem:7G"
    c.wait_for(lambda: offer(c, "whole").endswith("used up to 5568M"))


def test_the_guard_warns_and_then_cancels_only_an_idle_job(c):
    def start(gres, *options, work=()):
        job = c.sbatch(f"--gres={gres}", "-wn1", *options, script=hold("1G", 600, *work))
        c.wait_output(job, "holding")
        return job

    spared = [
        start("gpu_mem:4G", work=["--busy"]),
        start("gpu_mem:4G,gpu_idle:1"),
        start("gpu_mem:4G", "-pserve"),
    ]
    idle = start("gpu_mem:4G")
    assert c.wait_ended(idle) == "CANCELLED"
    assert re.search(r"(?s)no work on its GPU .* Unless it resumes.*so it is cancelled", c.output(idle))
    record = c.record(idle)
    assert record["end"] == "idle"
    assert json.loads(c.out("slurm-fraction", "why", idle, "--json"))["cause"] == "idle"
    assert int(record["idle_s"]) >= 6
    assert set(record["sm_series"].split(",")) <= {"0", "na"}
    assert [(c.state(job), "no work" in c.output(job)) for job in spared] == [("RUNNING", False)] * 3


def test_on_trial_the_guard_only_takes_notes(make_cluster):
    c = make_cluster(nodes=1, fraction={"idle": {"warn_after": "1s", "cancel_after": "2s", "trial": True}})
    job = c.sbatch("--gres=gpu_mem:4G")
    c.wait_for(lambda: re.search("on trial.*so it is cancelled", c.log("agent-n1")))
    assert (c.state(job), c.output(job)) == ("RUNNING", "")
    c.cancel(job)
    record = c.record(job)
    assert record["end"] == "ok"
    assert int(record["idle_s"]) >= 2
