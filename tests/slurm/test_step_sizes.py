"""A step keeps to the size that it names, and is told that size."""

import pytest
from support import node
from support.node import attempt, hold
from support.retries import finish

TOLD = "printenv SLURM_FRACTION_REQUEST_MIB SLURM_FRACTION_LIMIT_MIB"
SIZED = (
    "printenv SLURM_FRACTION_REQUEST_MIB SLURM_FRACTION_LIMIT_MIB CUPY_GPU_MEMORY_LIMIT OLLAMA_CONTEXT_LENGTH"
)
NOTICE = "a step of job"


class Console(node.Console):
    def run(self, command):
        """Without the notice of a step's refusal, which comes when it will."""
        return "\n".join(line for line in super().run(command).splitlines() if NOTICE not in line)


@pytest.fixture(params=["watched_cluster", "hard_cluster"])
def c(request):
    return request.getfixturevalue(request.param)


def sh(*commands):
    return f"sh -c '{'; '.join(commands)}'"


def on_gpu(number, size):
    return f"{hold(size, 0, f'--device {number}')} >/dev/null 2>&1; echo $?"


def test_three_steps_are_each_told_their_size_and_refused_beyond_it(c):
    job = Console(c, "--gres=gpu_mem:20G", "-n3")
    together = "touch $SLURM_JOB_ID.$SLURM_STEP_ID; until [ -e $SLURM_JOB_ID.2 ]; do sleep 0.05; done"
    step = f"srun -n1 --exact --gres=gpu_mem:6G {sh(together, TOLD, attempt('5G'), attempt('7G'))}"
    said = job.run(f"for i in 1 2 3; do {step} >$SLURM_JOB_ID-$i & done; wait; cat $SLURM_JOB_ID-?")
    assert said.split() == ["6144", "6144", "5G=0", "7G=3"] * 3
    whole = sh(TOLD, attempt("19G"))
    assert job.run(f"{whole}; srun -n1 {whole}").split() == ["20480", "20480", "19G=0"] * 2
    assert c.wait_output(job.job, NOTICE).count(NOTICE) == 1
    # A larger job would not have helped them.
    record = job.record()
    assert (record.get("oom"), record["refusals"]) == (None, "na")


def test_a_step_can_allocate_its_share_and_is_known_to_be_refused_nothing(c):
    job = Console(c, "--gres=gpu_mem:20G")
    step = "srun --gres=gpu_mem:4G"
    share = float(job.run(f"{step} printenv SLURM_FRACTION_SHARE"))
    mib = int(share * job.devices(step)[0]["total_mib"])
    assert 3300 < mib <= 4096 - 768
    assert job.run(f"{step} {sh(hold(f'{mib}M', 1.5))} >/dev/null; echo $?") == "0"
    assert job.run(f"CUPY_GPU_MEMORY_LIMIT=1 {step} printenv CUPY_GPU_MEMORY_LIMIT") == "1"
    assert job.record()["refusals"] == "0"


@pytest.mark.every_release
def test_each_way_to_start_a_step_carries_its_size(watched_cluster):
    c = watched_cluster
    job = Console(c, "--gres=gpu_mem:20G")
    show = "/usr/bin/printenv SLURM_FRACTION_LIMIT_MIB CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
    six = "srun --overlap --gres=gpu_mem:6G"
    for start, mib in {
        "srun --gres=shard:8": 2048,
        "srun --gres=gpu_frac:10": 7936,
        f"{six} --export=NONE": 6144,
        f"SLURM_EXPORT_ENV=NONE {six} --cpus-per-gpu=1": 6144,
        f"{six} --gpus=1": 6144,
        f"{six} srun --overlap --gres=gpu_mem:10G": 10240,
    }.items():
        assert job.run(f"{start} {show}").split() == [str(mib), f"0={mib}M"], start
    for start in ("srun --gres=gpu_mem:20G", "srun --cpus-per-gpu=1", f"{six} srun --overlap"):
        assert job.run(f"{start} {show} 2>/dev/null") == "20480", start
    assert job.run(f"{six} srun --overlap {SIZED}") == job.run(SIZED)
    assert c.out(*six.split(), f"--jobid={job.job}", *show.split()).split() == ["6144", "0=6144M"]


def test_only_a_step_that_names_all_of_its_job_is_retried_and_grows_with_it(watched_cluster):
    c = watched_cluster
    whole, part = (
        c.sbatch("--gres=gpu_mem:8G,gpu_retry:1", script=f"srun --gres=gpu_mem:{size} {hold('9G', 0)}")
        for size in ("8G", "4G")
    )
    assert finish(c, whole, part) == ["COMPLETED", "FAILED"]
    assert c.squeue(part, "RestartCnt") == "0"


def test_the_jobs_cap_binds_its_steps_together(hard_cluster):
    job = Console(hard_cluster, "--gres=gpu_mem:20G")
    step = "srun --overlap --gres=gpu_mem:15G"
    job.start_holding("12G", step)
    assert job.run(f"{step} {sh(attempt('12G'), attempt('6G'))}").split() == ["12G=3", "6G=0"]


def test_a_step_bursts_only_to_its_own_ceiling(hard_cluster):
    job = Console(hard_cluster, "--gres=gpu_mem:10G,gpu_mem_limit:40G")
    step = f"srun --gres=gpu_mem:6G,gpu_mem_limit:16G {sh(TOLD, attempt('15G'), attempt('17G'))}"
    assert job.run(step).split() == ["6144", "16384", "15G=0", "17G=3"]
    assert job.run(f"srun --cpus-per-gpu=1 {TOLD}").split() == ["10240", "40960"]


def test_a_step_can_only_lower_its_sm_ceiling(hard_cluster):
    job = Console(hard_cluster, "--gres=gpu_mem:20G,mode:sm,gpu_sm:50")
    counts = [
        job.devices(f"srun --gres=gpu_mem:6G,mode:sm{more}") for more in ("", ",gpu_sm:25", ",gpu_sm:75")
    ]
    assert [devices[0]["sm_count"] for devices in counts] == [66, 32, 66]


@pytest.mark.every_release
def test_each_component_of_a_step_has_its_own_size(watched_cluster):
    job = Console(watched_cluster, "--gres=gpu_mem:20G", "-wn1", ":", "--gres=gpu_mem:10G", "-wn2")
    show = "printenv SLURM_FRACTION_LIMIT_MIB"
    assert sorted(job.run(f"srun --gres=gpu_mem:6G {show} : {show}").split()) == ["10240", "6144"]


def test_a_step_on_two_gpus_keeps_to_its_size_and_hiding_one_costs_no_limit(watched_cluster):
    c = watched_cluster
    c.require_release(23, 11)
    job = Console(c, "--gres=gpu:2,gpu_mem:20G", "-n2")
    step = "srun --gres=gpu:2,gpu_mem:6G"
    assert job.run(f"{step} -n1 {sh(TOLD, on_gpu(0, '7G'), on_gpu(1, '21G'))}").split() == [
        "6144",
        "6144",
        "3",
        "3",
    ]
    assert job.run(f"{step} -n1 env CUDA_VISIBLE_DEVICES=1 {sh(on_gpu(0, '7G'))}") == "3"
    bound = f"srun --gres=gpu_mem:6G -n2 --gpus-per-task=1 {sh(on_gpu(0, '5G'), on_gpu(0, '7G'))}"
    assert sorted(job.run(bound).split()) == ["0", "0", "3", "3"]
