"""The variables that let GPU programs run in a fraction as they are."""

import re

import pytest
from support.node import Console, attempt

DEFAULTS = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "CUDF_PANDAS_RMM_MODE": "async",
    "CUPY_GPU_MEMORY_LIMIT": str((30 * 1024 - 768) << 20),
    "OLLAMA_CONTEXT_LENGTH": "32768",
}
NO_MPS = "env -u CUDA_MPS_PIPE_DIRECTORY"


@pytest.fixture(params=["watched_cluster", "hard_cluster"])
def c(request):
    return request.getfixturevalue(request.param)


def variables(text):
    return dict(line.split("=", 1) for line in text.splitlines() if "=" in line)


def assert_names_agree(job, prefix=""):
    """Return CUDA_VISIBLE_DEVICES, once CUDA with and without MPS, and NVML, have read it alike."""
    env = variables(job.run(f"{prefix} env"))
    uuids = env["SLURM_FRACTION_GPU_UUIDS"].split(",")
    for way in ("", NO_MPS):
        assert [device["uuid"] for device in job.devices(f"{prefix} {way}")] == uuids
    query = f"{prefix} nvidia-smi --query-gpu=uuid --format=csv,noheader -i"
    assert [job.run(f"{query} {name}") for name in env["CUDA_VISIBLE_DEVICES"].split(",")] == uuids
    return env["CUDA_VISIBLE_DEVICES"]


def test_a_fraction_of_either_gpu_is_device_0(watched_cluster):
    jobs = [Console(watched_cluster, "--gres=gpu_mem:60G", "-w", "n1") for _ in range(2)]
    assert [assert_names_agree(job) for job in jobs] == ["0", "0"]
    assert assert_names_agree(jobs[1], "srun") == "0"


@pytest.mark.parametrize("mode", ["timeslice", "sm"])
def test_both_modes_have_numbers_under_mps_v3(hard_cluster, mode):
    assert assert_names_agree(Console(hard_cluster, f"--gres=gpu_mem:20G,mode:{mode}")) == "0"


def test_several_gpus_are_numbered_in_nvmls_order(watched_cluster):
    watched_cluster.require_release(23, 11)
    assert assert_names_agree(Console(watched_cluster, "--gres=gpu:2,gpu_mem:20G")) == "0,1"


@pytest.mark.parametrize("driver", [580, 615])
def test_without_device_constraints_a_number_is_given_only_where_it_holds(make_cluster, driver):
    """Every task sees both GPUs, while a job's MPS server has only one."""
    c = make_cluster(driver=driver, nodes=1)
    c.driver.set_constrain_devices(False)
    jobs = [Console(c, "--gres=gpu_mem:60G") for _ in range(2)]
    names = sorted(assert_names_agree(job) for job in jobs)
    assert [name for name in names if not name.startswith("GPU-")] == ["0"]


@pytest.mark.parametrize("size", [1, 4, 40])
def test_a_process_can_allocate_its_share_of_the_total(c, size):
    job = Console(c, f"--gres=gpu_mem:{size}G")
    mib = int(float(job.run("echo $SLURM_FRACTION_SHARE")) * job.devices()[0]["total_mib"])
    assert size * 1024 - 900 < mib <= job.devices()[0]["free_mib"]
    assert job.run(attempt(f"{mib}M")) == f"{mib}M=0"


def test_defaults_yield_to_the_user(watched_cluster):
    c = watched_cluster
    assert DEFAULTS.items() <= variables(c.out("srun", "--gres=gpu_mem:30G", "env")).items()
    own = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "CUPY_GPU_MEMORY_LIMIT": ""}
    env = variables(c.out("srun", "--gres=gpu_mem:30G", "env", env=own))
    assert {name: env[name] for name in DEFAULTS} == {**DEFAULTS, **own}
    assert not [name for name in env if "MEM_FRACTION" in name or name.startswith("PYTORCH")]

    job = Console(c, "--gres=gpu_mem:30G")
    env = variables(job.run("OLLAMA_CONTEXT_LENGTH=8192 srun env"))
    assert {name: env[name] for name in DEFAULTS} == {**DEFAULTS, "OLLAMA_CONTEXT_LENGTH": "8192"}


@pytest.mark.parametrize("gres", ["gpu:1", "none", "gpu_mem:4G"])
def test_a_job_that_a_fraction_submits_is_like_one_from_a_login_node(watched_cluster, gres):
    c = watched_cluster
    own = {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    parent = Console(c, "--gres=gpu_mem:30G", "-w", "n1", env=own)
    submit = f"sbatch --parsable -w n2 --gres={gres} --wrap env"

    def ours(job):
        c.wait_ended(job)
        env = variables(c.output(job))
        return {
            name: re.sub(r"/users/\d+/\d+/", "/JOB/", value)
            for name, value in env.items()
            if name in DEFAULTS or (name.startswith(("CUDA_", "SLURM_FRACTION_")) and "JOB_ID" not in name)
        }

    inherited = ours(parent.run(submit).split()[-1])
    assert inherited == ours(c.out(*submit.split(), env=own))
    assert inherited["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
