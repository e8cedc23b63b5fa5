"""The stand-in for Slurm's cgroup plugins, under real slurmstepd and without the agent."""

import json

import pytest

HOOK = "#!/bin/sh\n/bin/ls @DIR@/driver/cgroup/n1/system.slice/*.scope >@DIR@/log/{}-$SLURM_JOB_ID\n"


@pytest.fixture(scope="module")
def cluster(make_module_cluster):
    return make_module_cluster(
        site="bare",
        nodes=1,
        slurm_conf="Prolog=@ETC@/before\nEpilog=@ETC@/after",
        files={"before": HOOK.format("before"), "after": HOOK.format("after")},
    )


def test_a_jobs_cgroup_exists_only_between_its_prolog_and_its_epilog(cluster):
    job = cluster.sbatch(script="cat /proc/self/cgroup; srun cat /proc/self/cgroup")
    assert cluster.wait_ended(job) == "COMPLETED"
    path = f"0::/system.slice/n1_slurmstepd.scope/job_{job}/step_{{}}/user/task_0".format
    assert cluster.output(job).split() == [path("batch"), path(0)]
    for hook in ("before", "after"):
        listing = cluster.dir / f"log/{hook}-{job}"
        assert f"job_{job}" not in cluster.wait_for(lambda path=listing: path.exists() and path.read_text())


def test_a_job_sees_only_the_gpu_that_slurm_gave_it(cluster):
    first = cluster.sbatch("--gres=gpu:1")
    cluster.wait_state(first, "RUNNING")
    script = 'echo $SLURM_STEP_GPUS $CUDA_VISIBLE_DEVICES; env -i "$(command -v slurm-fraction)" probe info'
    numbers, info = cluster.out("srun", "--gres=gpu:1", "sh", "-c", script).splitlines()
    assert numbers == "1 0"
    assert [device["uuid"] for device in json.loads(info)["devices"]] == [cluster.driver.gpu("n1", 1)["uuid"]]
    assert "No devices were found" in cluster.run("srun", "nvidia-smi", check=False).stdout
