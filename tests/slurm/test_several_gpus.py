"""A fraction is never split, and several GPUs each get the size."""

from __future__ import annotations

import json

import pytest

from slurm_fraction.sandbox import host

SHOW = "sh -c 'echo task limit=$SLURM_FRACTION_LIMIT_MIB gpus=$SLURM_GPUS_ON_NODE'"


@pytest.fixture(scope="module")
def cluster(make_module_cluster):
    return make_module_cluster(nodes=1, gpus=3, driver=615, fraction={"several_gpus": True})


@pytest.fixture(scope="module")
def sm_cluster(make_module_cluster):
    """On each of two nodes, GPU 0 takes turns, and GPUs 1 and 2 run mode:sm."""
    if host.slurm_release() < (23, 11):
        pytest.skip("needs Slurm 23.11 or later")
    return make_module_cluster(nodes=2, gpus=3, sm_gpus=2, driver=615, fraction={"several_gpus": True})


def run_job(cluster, *options, script):
    job = cluster.sbatch(*options, script=f"set -e\n{script}")
    assert cluster.wait_ended(job) == "COMPLETED", cluster.output(job)
    return job, cluster.output(job)


def test_an_old_slurm_refuses_several_gpus(cluster):
    if cluster.release >= (23, 11):
        pytest.skip("needs a Slurm before 23.11")
    refused = cluster.run("sbatch", "--gres=gpu:2,gpu_mem:40G", "--wrap=true", check=False)
    assert "need Slurm 23.11 or later" in refused.stderr


def test_one_process_opens_its_size_on_each_of_two_gpus(cluster):
    c = cluster
    if c.release < (23, 11):
        pytest.skip("needs Slurm 23.11 or later")
    job, output = run_job(c, "--gres=gpu:2,gpu_mem:40G", script="slurm-fraction probe info")
    devices = json.loads(output)["devices"]
    assert len({device["uuid"] for device in devices}) == 2
    assert [device["total_mib"] for device in devices] == [40960, 40960]
    assert c.record(job).items() >= {"gpus": "2", "req_mib": "40960"}.items()


@pytest.mark.parametrize(("options", "tasks"), [([], 1), (["-n2"], 2), (["-n3", "-c2"], 3)])
def test_a_job_on_two_gpus_keeps_its_task_count(cluster, options, tasks):
    cluster.require_release(23, 11)
    script = f"srun {SHOW}; srun --gres=gpu:2,gpu_mem:40G {SHOW}"
    _, output = run_job(cluster, "--gres=gpu:2,gpu_mem:40G", *options, script=script)
    assert output == "task limit=40960 gpus=2\n" * 2 * tasks


def test_four_tasks_share_one_fraction(cluster):
    script = f"echo $SLURM_NTASKS $SLURM_TASKS_PER_NODE $SLURM_SHARDS_ON_NODE; srun {SHOW}"
    job, output = run_job(cluster, "-n4", "--gres=gpu_mem:20G", script=script)
    first, *tasks = output.splitlines()
    assert first == "4 4 80"
    assert [line.split()[1] for line in tasks] == ["limit=20480"] * 4
    assert cluster.record(job).items() >= {"gpus": "1", "req_mib": "20480"}.items()


def test_an_allocation_made_from_a_fraction_is_not_given_its_shards(cluster):
    _, output = run_job(cluster, "--gres=gpu_mem:20G", script="salloc -Q -n1 srun echo ran")
    assert output == "ran\n"


def test_a_job_submitted_from_a_step_keeps_its_task_count(cluster):
    job = cluster.out("srun", "sbatch", "--parsable", "-n4", "--gres=vram:2G", "--wrap=echo $SLURM_NTASKS")
    cluster.wait_ended(job)
    assert cluster.output(job) == "4\n"


def test_a_step_may_divide_the_cpus_of_one_task(cluster):
    _, output = run_job(cluster, "-c4", "--gres=gpu_mem:20G", script=f"srun -n4 -c1 {SHOW}")
    assert output.count("limit=20480") == 4
    forms = ["--gres=vram:20G", ""]
    steps = " && ".join(f"srun -n4 -c1 {form} {SHOW}" for form in forms)
    said = cluster.out("salloc", "-c4", "--gres=vram:20G", "sh", "-c", steps)
    assert said.count("limit=20480") == 4 * len(forms)


def test_a_direct_srun_starts_its_tasks_or_says_what_to_type(cluster):
    done = cluster.run("sh", "-c", f"srun -n4 --gres=gpu_mem:20G {SHOW}", check=False)
    if cluster.release <= (24, 11):
        assert done.stdout.count("limit=20480") == 4
    else:
        assert "use sbatch, or --nodes=1 --ntasks-per-node=1" in done.stderr
    if cluster.release >= (23, 11):
        said = cluster.out("sh", "-c", f"srun --ntasks-per-node=2 --gres=gpu:2,gpu_mem:20G {SHOW}")
        assert said.count("limit=20480") == 2


def test_a_job_submitted_from_a_fraction_is_not_given_its_shards(cluster):
    c = cluster
    _, output = run_job(c, "-n2", "--gres=gpu_mem:20G", script="sbatch --parsable -n1 --wrap='srun echo ran'")
    child = output.strip()
    assert c.wait_ended(child) == "COMPLETED", c.output(child)
    assert c.output(child) == "ran\n"
    child = c.out("salloc", "-Q", "--gres=vram:2G", "sbatch", "--parsable", "--wrap=srun echo ran").strip()
    assert c.wait_ended(child) == "COMPLETED", c.output(child)


@pytest.mark.parametrize("options", ["--gres=gpu_mem:60G", "--gres=gpu_mem:60G -n4", "--gres=shard:240"])
def test_with_20g_free_on_each_of_three_gpus_a_60g_job_waits(cluster, options):
    c = cluster
    fillers = [c.sbatch("--gres=gpu_mem:57.5G") for _ in range(3)]
    for filler in fillers:
        c.wait_state(filler, "RUNNING")
    job = c.sbatch(*options.split(), script="echo $SLURM_JOB_GPUS")
    c.wait_for(
        lambda: c.squeue(job, "Reason") == "Resources" or c.state(job) != "PENDING", "Slurm to try the job"
    )
    assert c.state(job) == "PENDING"
    c.cancel(fillers[1])
    assert c.wait_ended(job) == "COMPLETED"
    assert c.output(job).strip().isdigit()


def test_an_allocation_made_in_an_interactive_fraction_is_not_given_its_shards(cluster):
    inner = "salloc -Q -n1 srun echo ran; salloc -Q -n1 --gpus=1 srun --gpus=1 echo ran"
    for client in ("salloc", "srun"):
        assert cluster.out(client, "-Q", "--gres=vram:2G", "sh", "-ec", inner) == "ran\nran"


def test_a_step_in_salloc_sees_all_its_gpus(cluster):
    cluster.require_release(23, 11)
    step = ["srun", "-n1", "sh", "-c", "echo $SLURM_FRACTION_GPU_UUIDS"]
    assert cluster.out("salloc", "--ntasks-per-node=2", "--gres=gpu:2,vram:2G", *step).count("GPU-") == 2


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ("--gres=gpu:2,gpu_mem:40G,mode:sm", 1),
        ("--gres=gpu_mem:sm:40G --gpus=4", 2),
        ("--gres=gpu_mem:sm:40G,gpu_sm:50,gpu_mem_limit:60G --gpus-per-task=1 -n4", 2),
    ],
)
def test_an_sm_job_gets_the_gpus_of_its_pool(sm_cluster, options, nodes):
    script = "echo $SLURM_JOB_GPUS; srun sh -c 'echo $SLURMD_NODENAME $SLURM_FRACTION_MODE'"
    job, output = run_job(sm_cluster, *options.split(), script=script)
    indices, *tasks = output.splitlines()
    assert indices == "1,2"
    assert [line.split()[1] for line in set(tasks)] == ["sm"] * nodes
    assert (
        sm_cluster.record(job).items() >= {"mode": "sm", "gpus": str(2 * nodes), "req_mib": "40960"}.items()
    )


def test_an_sm_job_waits_for_one_nodes_pool_and_starts_once_it_is_made_smaller(sm_cluster):
    c = sm_cluster
    for node in ("n1", "n2"):
        c.wait_state(c.sbatch("--gres=gpu_mem:sm:60G", f"--nodelist={node}"), "RUNNING")
    job = c.sbatch("--gres=gpu:2,gpu_mem:sm:40G", script="echo $SLURM_JOB_GPUS $SLURM_FRACTION_LIMIT_MIB")
    c.wait_for(lambda: c.squeue(job, "Reason") == "Resources", "Slurm to try the job")
    assert "too few nodes have room on 2 of their GPUs" in " ".join(
        c.out("slurm-fraction", "why", job).split()
    )
    c.run("scontrol", "update", f"JobId={job}", "Gres=gpu_mem:10G")
    assert c.wait_ended(job) == "COMPLETED"
    assert c.output(job) == "1,2 10240\n"


def test_an_interactive_sm_job_on_two_gpus_runs_and_one_on_three_is_refused(sm_cluster):
    c, show = sm_cluster, ["printenv", "SLURM_FRACTION_MODE"]
    assert c.out("srun", "--gres=gpu_mem:sm:2G", "--gpus-per-task=1", "-n4", *show).split() == ["sm"] * 4
    assert c.out("salloc", "-Q", "--ntasks-per-node=2", "--gres=gpu:2,vram:sm:2G", "srun", *show) == "sm\nsm"
    refused = c.run("sbatch", "--gres=gpu:3,gpu_mem:sm:2G", "--wrap=true", check=False)
    assert "the pool for mode:sm has at most 2 of a node's GPUs" in refused.stderr
