"""Slurm keeps each mode to its GPUs, whatever else a job says."""

from __future__ import annotations

import re

import pytest

#: n1 and n3 take turns, and n2 runs mode:sm. Only n2 has the feature `fast`.
NODE_POOLS = {"nodes": [{"names": "n2", "sm_gpus": "all"}], "profiles": {"small": "gpu_mem:10G,mode:sm"}}


@pytest.fixture(scope="module")
def node_pools(make_module_cluster):
    def add_features(sandbox):
        text = sandbox.slurm_conf.read_text()
        for node, features in (("n1", "a"), ("n2", "a,b,fast"), ("n3", "b")):
            text = text.replace(f"NodeName={node} ", f"NodeName={node} Features={features} ")
        sandbox.slurm_conf.write_text(text + "PartitionName=second Nodes=n2\n")

    return make_module_cluster(nodes=3, gpus=1, driver=580, fraction=NODE_POOLS, edit=add_features)


def nodes_of(cluster, job):
    cluster.wait_state(job, "RUNNING")
    return cluster.squeue(job, "NodeList")


def gpus_of(cluster, job):
    """The indices of the GPUs that Slurm gave a job of one node."""
    cluster.wait_state(job, "RUNNING")
    return cluster.wait_output(job, "\n").strip()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--gres=gpu_mem:small", "n2"),
        ("--gres=shard:8,mode:sm", "n2"),
        ("--gres=gpu_mem:2G --constraint=b", "n3"),
        ("--gres=gpu_mem:2G --constraint=[a*1&b*1] -N2", "n[1,3]"),
        ("--gres=gpu_mem:2G --constraint=a --prefer=b", "n3"),
        ("--gres=shard:8 --exclude=n1", "n3"),
        ("--gres=gpu_mem:2G --partition=second,gpu --exclude=n3", "n1"),
    ],
)
def test_a_job_lands_in_its_pool(node_pools, options, expected):
    assert nodes_of(node_pools, node_pools.sbatch(*options.split())) == expected


@pytest.mark.parametrize(
    "option", ["--nodelist=n2", "--nodelist=n[1-2]", "--partition=second", "--constraint=fast"]
)
def test_a_job_that_insists_on_the_other_pool_is_refused(node_pools, option):
    assert node_pools.run("sbatch", "--gres=gpu_mem:2G", option, "--wrap=true", check=False).returncode


def test_an_update_cannot_leave_the_pool(node_pools):
    c = node_pools
    if c.alice == c.admin:
        pytest.skip("needs a user who is not SlurmUser, and so root")
    job = c.sbatch("--hold", "--gres=gpu_mem:2G", "--exclude=n3")
    assert c.run("scontrol", "update", f"JobId={job}", "ReqNodeList=n2", check=False).returncode
    c.run("scontrol", "update", f"JobId={job}", "ExcNodeList=")
    assert re.search(r"ExcNodeList=n2\s", c.out("scontrol", "show", "job", job))
    c.run("scontrol", "update", f"JobId={job}", "ExcNodeList=n1")
    c.run("scontrol", "release", job)
    assert nodes_of(c, job) == "n3"


def test_each_mode_gets_its_own_gpu_of_a_node(hard_cluster):
    c = hard_cluster
    script = "echo $SLURM_JOB_GPUS; sleep 600"
    jobs = [
        c.sbatch("-wn1", f"--gres={gres}", script=script)
        for gres in ("vram:sm:2G", "vram:70G", "shard:h100_sm:8")
    ]
    assert [gpus_of(c, job) for job in jobs] == ["1", "0", "1"]
    waiting = c.sbatch("-wn1", "--gres=gpu_mem:20G")
    c.wait_for(
        lambda: c.squeue(waiting, "Reason") == "Resources", "the job to wait beside a GPU of the other pool"
    )


def test_a_model_still_names_whole_gpus_that_were_retyped(hard_cluster):
    c = hard_cluster
    show = c.write("show-gpus", "#!/bin/sh\necho $SLURM_STEP_GPUS\n")
    assert c.out("srun", "--gres=gpu:h100:2", show) == "0,1"
    assert c.out("srun", "--gpus-per-node=h100:2", show) == "0,1"
    job = c.sbatch("-N1", "--gpus=h100:2", script=f"srun {show}; srun --gres=gpu:h100:2 {show}")
    assert c.wait_ended(job) == "COMPLETED"
    assert c.output(job) == "0,1\n0,1\n"
