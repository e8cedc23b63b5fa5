"""A script gets the same with a whole GPU as with a size added: tasks, CPUs, memory, GPUs and variables."""

import re
import shlex

import pytest
from support.node import attempt

SIZE = "gpu_mem:8G"
#: One line for each task. Which GPU a job gets is Slurm's choice, so only their number counts.
SHOW = r"""#!/bin/bash
count() { tr , '\n' <<<"$1" | grep -c .; }
variables=$(env | grep -E '^SLURM_[A-Z_]*GPU' | grep -vE 'FRACTION|_(JOB|STEP)_GPUS' | sort | xargs)
echo "$1 task=$SLURM_PROCID cpus=$SLURM_CPUS_ON_NODE gpus=$(count "$CUDA_VISIBLE_DEVICES")" \
    "held=$(count "$SLURM_JOB_GPUS$([ "$SLURM_JOB_GPUS" ] || echo "$SLURM_STEP_GPUS")") $variables"
"""


@pytest.fixture(scope="module")
def c(make_module_cluster):
    defaults = "PartitionName=defaults Nodes=ALL DefCpuPerGPU=6 DefMemPerGPU=5000"
    cluster = make_module_cluster(gpus=4, driver=615, slurm_conf=defaults, fraction={"several_gpus": True})
    cluster.write("show", SHOW)
    return cluster


@pytest.fixture(scope="module")
def plain(make_module_cluster):
    cluster = make_module_cluster(gpus=4, driver=580, slurm_conf="DefCpuPerGPU=4")
    cluster.write("show", SHOW)
    return cluster


def with_size(options):
    """The only edit."""
    edited, count = re.subn(r"--gres=\S+", rf"\g<0>,{SIZE}", options)
    return shlex.split(edited if count else f"{options} --gres={SIZE}")


def held(c, job):
    tres = dict(item.split("=") for item in c.squeue(job, "tres-alloc").split(","))
    return tres["cpu"], tres["mem"], tres["node"]


def compare(c, options, script):
    jobs = [
        c.sbatch(*words, script=f"set -e\n{script}") for words in (shlex.split(options), with_size(options))
    ]
    for job in jobs:
        assert c.wait_ended(job) == "COMPLETED", c.output(job)
    whole, fraction = (
        sorted(re.findall(r"(?m)^(?!srun: .*[Ss]tep.* creat).+", c.output(job))) for job in jobs
    )
    assert fraction == whole != []
    assert held(c, jobs[1]) == held(c, jobs[0])
    assert "shard" in c.squeue(jobs[1], "tres-alloc")
    assert "gres/gpu" not in c.squeue(jobs[1], "tres-alloc")


HEADERS = [
    "--gpus=1",
    "--gpus=h100:1 -n4",
    "--gpus-per-node=1",
    "-n1 --gpus-per-task=1",
    "--gres=gpu:1 --ntasks-per-gpu=1",
    "--gpus=1 --ntasks-per-gpu=2",
    "--gpus=1 --cpus-per-gpu=4",
    "--gpus=1 --mem-per-gpu=3G",
    "--gres=gpu:1 -n2 --gpu-bind=closest",
    "--gres=gpu:1 --gres-flags=disable-binding -c2",
    "-N2 --gpus=2",
    "-N2 --ntasks-per-node=1 --gpus-per-task=1 -c2",
    "-N2 --gpus-per-node=1 --cpus-per-gpu=2 --mem-per-gpu=2G",
]


@pytest.mark.parametrize("options", HEADERS)
def test_a_header(plain, options):
    compare(plain, options, "./show batch; srun ./show step")


@pytest.mark.parametrize(
    "options",
    [
        "-pdefaults --gpus=1",
        "-pdefaults --gpus=1 -c2 --mem=1G",
        "-n1 --gpus-per-task=1",
        "--gpus=1 --cpus-per-gpu=4 --mem-per-gpu=3G",
    ],
)
def test_a_header_where_a_job_may_share_several_gpus(c, options):
    compare(c, options, "./show batch; srun ./show step")


@pytest.mark.parametrize(
    "options",
    ["--gpus-per-node=2 -c2", "-N1 --ntasks-per-node=2 --gpus-per-task=1", "-N1 --gpus=2 --ntasks-per-gpu=2"],
)
def test_a_header_with_several_gpus(c, options):
    c.require_release(23, 11)
    compare(c, options, "./show batch; srun ./show step")


def test_tasks_that_each_have_a_gpu_get_different_ones(c):
    c.require_release(23, 11)
    job = c.sbatch(
        *with_size("-N1 -n2 --gpus-per-task=1"), script="srun slurm-fraction probe info | grep uuid"
    )
    c.wait_ended(job)
    assert len(c.output(job).splitlines()) == len(set(c.output(job).splitlines())) == 2


def test_the_cpus_of_a_gpu_can_run_as_many_tasks(plain):
    compare(plain, "--gpus=1 --cpus-per-gpu=4", "srun -n4 ./show step")


def test_steps(plain):
    steps = ["--gres=gpu:1", "--gpus=1", "-G 1", "-n1 --gpus-per-task=1", "--gpus-per-node 1", "--gres=none"]
    steps += ["-n2 --gpu-bind=closest", "--gpus=1 -n1 --mem-per-gpu=1G --export=NONE"]
    steps += ["-n1 --gpus-per-t 1 --mem-per-g=1G"]
    script = "\n".join(f"srun {options} ./show {number}" for number, options in enumerate(steps))
    compare(plain, "--gres=gpu:1 -N1 -n2 -c2", script)


@pytest.mark.parametrize("client", ["salloc", "srun"])
@pytest.mark.parametrize(
    "options", ["--gpus=1", "-n1 --gpus-per-task=1", "--gpus=1 --cpus-per-gpu=4 --mem-per-gpu=3G"]
)
def test_the_other_clients(plain, client, options):
    command = ["srun", "./show"] if client == "salloc" else ["./show"]
    whole, fraction = (plain.out(client, *words, *command) for words in (options.split(), with_size(options)))
    assert fraction == whole != ""


def test_a_step_that_srun_runs_again_is_limited_and_keeps_its_input_and_status(plain):
    script = f"{attempt('7G')}; {attempt('9G')}; cat; exit 7"
    done = plain.run(
        "srun", *with_size("-n1 --gpus-per-task=1"), "sh", "-c", script, input="it's", check=False
    )
    assert (done.returncode, done.stdout) == (7, "7G=0\n9G=3\nit's")


def test_a_size_alone_is_enough_for_ntasks_per_gpu(plain):
    job = plain.sbatch(f"--gres={SIZE}", "--ntasks-per-gpu=1", script=f"srun sh -c '{attempt('9G')}'")
    plain.wait_ended(job)
    assert plain.output(job) == "9G=3\n"


def test_steps_wait_until_their_sizes_fit(plain):
    step = (
        "marks=steps-$SLURM_JOB_ID; echo + >>$marks; "
        "until [ $(grep -c + $marks) -gt 1 ]; do sleep 0.1; done; "
        "slurm-fraction probe hold 4G --seconds 1; echo - >>$marks"
    )
    script = f"for i in 1 2 3 4 5 6; do srun -Q --exact -n1 --gres=gpu_mem:5G sh -ec '{step}' & done; wait"
    job = plain.sbatch("--gres=gpu_mem:10G", "-N1", "-n6", script=script)
    assert plain.record(job)["end"] == "ok"
    marks = (plain.work / f"steps-{job}").read_text().split()
    assert marks.count("-") == 6
    assert max(marks[:at].count("+") - marks[:at].count("-") for at in range(12)) == 2


def test_a_waiting_fraction_is_resized_in_its_place(plain):
    c = plain
    job = c.sbatch("--begin=now+1hour", "--array=1-2", "--gres=gpu_mem:4G", script=attempt("6G"))
    before = c.squeue(job, "SubmitTime"), c.squeue(job, "PriorityLong")
    assert c.run("scontrol", "update", f"JobId={job}", "Gres=gpu_mem:99G", check=False).returncode
    c.run("scontrol", "update", f"JobId={job}", "Gres=gpu_mem:8G")
    assert (c.squeue(job, "SubmitTime"), c.squeue(job, "PriorityLong")) == before
    c.run("scontrol", "update", f"JobId={job}", "StartTime=now")
    c.wait_ended(job)
    for task in (f"{job}_1", f"{job}_2"):
        assert (c.output(task), c.record(task)["req_mib"]) == ("6G=0\n", "8192")


@pytest.mark.parametrize(
    "directory", ["", "export CUDA_MPS_PIPE_DIRECTORY=$PWD/p$$ CUDA_MPS_LOG_DIRECTORY=$PWD/l$$"]
)
def test_a_script_that_starts_and_quits_mps_stays_limited(plain, directory):
    script = f"""set -e
        {directory}
        nvidia-cuda-mps-control -d >/dev/null
        set +e; {attempt("7G")}; {attempt("9G")}; set -e
        echo quit | nvidia-cuda-mps-control
        [ -n '{directory}' ] || {{ set +e; {attempt("9G")}; }} | grep -q 9G=3
    """
    job = plain.sbatch(f"--gres={SIZE}", script=script)
    assert plain.wait_ended(job) == "COMPLETED"
    assert plain.output(job).split() == ["7G=0", "9G=3"]
