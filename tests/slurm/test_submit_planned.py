"""Submission where the planner places fractions, and every GPU has a type of its own."""

from __future__ import annotations

import json
import time

import pytest

from slurm_fraction.planner.hold import is_held
from slurm_fraction.sandbox import host

pytestmark = pytest.mark.skipif(
    host.slurm_release() < (24, 11), reason="the planner needs Slurm 24.11 or later"
)


@pytest.fixture(scope="module")
def cluster(make_module_cluster):
    return make_module_cluster(placement="planner", nodes=1, driver=615, slurm_conf="ScronParameters=enable")


def test_an_owner_cannot_start_a_fraction_past_the_planner(cluster):
    c = cluster
    if c.alice == c.admin:
        pytest.skip("needs a user who is not SlurmUser, and so root")
    c.stop("planner")
    job = c.sbatch("--gres=shard:h100_g1:8,mode:sm", script="true")
    for words in (["hold", job], ["release", job], ["update", f"JobId={job}", "StartTime=now"]):
        c.run("scontrol", *words)
    assert c.run("scontrol", "update", f"JobId={job}", "ReqNodeList=n1", check=False).returncode
    # This counts as a new size, and the GPU that it names is passed over.
    c.run("scontrol", "update", f"JobId={job}", "Gres=shard:h100_g1:12")
    assert c.squeue(job, "tres-per-node") == "gres/shard:12"
    begin = c.out("squeue", "-hj", job, "-O", "EligibleTime:30", env={"SLURM_TIME_FORMAT": "%s"})
    assert is_held(int(begin), time.time())
    c.start("planner")
    assert c.wait_ended(job) == "COMPLETED"


def test_steps_reach_every_gpu_of_a_fraction(cluster):
    c = cluster
    step = "srun --gres=gpu:2,gpu_mem:20G slurm-fraction probe info"
    job = c.sbatch("--gres=gpu:2,gpu_mem:20G", script=step)
    assert c.wait_ended(job) == "COMPLETED", c.output(job)
    for said in (c.output(job), c.out(*step.split())):
        assert [device["total_mib"] for device in json.loads(said)["devices"]] == [20480, 20480]
    said = c.out("salloc", "--gres=vram:2G", "srun", "--gres=vram:2G", "slurm-fraction", "probe", "info")
    assert [device["total_mib"] for device in json.loads(said)["devices"]] == [2048]


def test_a_model_still_names_whole_gpus(cluster):
    assert cluster.out("srun", "--gres=gpu:h100:2", "printenv", "SLURM_STEP_GPUS") == "0,1"


def test_a_scrontab_entry_is_told_to_submit_its_fraction(cluster):
    table = cluster.write("table", "#SCRON --gres=vram:2G\n0 0 1 1 * true\n")
    done = cluster.run("scrontab", table, check=False, input="n\n")
    assert "have the entry run `sbatch" in done.stdout + done.stderr
    assert cluster.out("squeue", "--noheader") == ""
