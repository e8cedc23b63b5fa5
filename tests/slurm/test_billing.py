"""Fractions count against limits, cost their share of a GPU, and show in sreport."""

import re
import time

import pytest


@pytest.fixture(scope="module")
def c(make_module_cluster):
    def bill(sandbox):
        text = sandbox.slurm_conf.read_text()
        sandbox.slurm_conf.write_text(
            text.replace("Default=YES", "Default=YES TRESBillingWeights=GRES/gpu=1000")
        )

    c = make_module_cluster(nodes=1, edit=bill, slurm_conf="AccountingStorageEnforce=limits,qos")
    c.run("sacctmgr", "-i", "add", "account", "lab", user=c.admin)
    c.run("sacctmgr", "-i", "add", "user", c.alice, "account=lab", user=c.admin, check=False)
    c.wait_for(lambda: not c.run("sbatch", "--test-only", "--wrap=true", check=False).returncode, "the user")
    return c


def test_limit_in_gib_holds_a_job_back(c):
    c.run("sacctmgr", "-i", "modify", "qos", "normal", "set", "MaxTRESPerUser=gres/shard=160", user=c.admin)
    known = ("scontrol", "show", "assoc_mgr", "flags=qos")
    c.run("srun", "--gres=gpu_mem:1G", "true")
    c.wait_for(lambda: "gres/shard=160(" in c.out(*known, user=c.admin), "slurmctld to learn the limit")
    first, second = c.sbatch("--gres=gpu_mem:30G"), c.sbatch("--gres=gpu_mem:20G")
    c.wait_state(first, "RUNNING")
    c.wait_for(lambda: c.squeue(second, "Reason") == "QOSMaxGRESPerUser", "the limit to be the reason")
    c.cancel(first)
    c.wait_state(second, "RUNNING")


def test_half_a_gpu_costs_half_and_sreport_shows_it(c):
    began = time.time()
    half, whole = (c.sbatch(f"--gres={gres}", script="sleep 2") for gres in ("gpu_frac:50", "gpu:1"))
    for job, bill in ((half, "500"), (whole, "1000")):
        assert c.wait_ended(job) == "COMPLETED"
        c.wait_accounted(job)
        assert re.search(r"billing=(\d+)", c.sacct(job, "AllocTRES"))[1] == bill

    # slurmdbd sums up use hour by hour, so have it do the current hour early.
    start, end = (time.strftime("%Y-%m-%dT%H:00:00", time.gmtime(t)) for t in (began, time.time() + 3600))
    utc = {"user": c.admin, "env": {"TZ": "UTC"}}
    c.run("sacctmgr", "-i", "rollup", start, end, **utc)
    report = ["cluster", "AccountUtilizationByUser", f"start={start}", f"end={end}", "format=Login,Used"]
    used = dict(
        row.split("|")
        for row in c.out("sreport", "-nP", "-tseconds", "-Tgres/shard", *report, **utc).splitlines()
    )
    assert int(used[c.alice]) >= 155 * int(c.sacct(half, "ElapsedRaw")) > 0


@pytest.mark.parametrize("weight", [8000, -8000])
def test_half_a_gpu_gets_half_its_priority_where_one_node_of_two_is_shared(make_cluster, weight):
    c = make_cluster(
        slurm_conf=f"PriorityWeightTRES=GRES/gpu={weight}",
        fraction={"nodes": [{"names": "n2", "share": False}]},
    )
    # A priority cannot fall below 1, so each job gets a start that the weight cannot use up.
    half, whole, plain = (
        int(c.squeue(c.sbatch(f"--gres={gres}", "--nice=-10000", "--time=1", user=c.admin), "PriorityLong"))
        for gres in ("gpu_frac:50", "gpu:1", "none")
    )
    assert (half - plain, whole - plain) == (weight / 8, weight / 4)
