"""Requests on real Slurm, through each of its commands."""

from __future__ import annotations

import re

import pytest

from slurm_fraction.core.request import Mode, read_submitted

SHOW = "echo limit=$SLURM_FRACTION_LIMIT_MIB mode=$SLURM_FRACTION_MODE"


def request_of(cluster, job):
    return (
        cluster.squeue(job, "tres-per-node"),
        cluster.squeue(job, "tres-per-task"),
        read_submitted(cluster.squeue(job, "tres-per-socket"), ""),
    )


def test_any_spelling_of_one_size_gives_the_same_job(watched_cluster):
    c = watched_cluster
    spellings = [
        "gpu_mem:20G",
        "gpu_mem:20GiB,mode:time-slicing",
        "vram:20480M",
        "gpu_mem:timeslice:20g",
        "vram:timeslice:19.9G",
        "shard:80",
    ]
    jobs = [c.sbatch("--hold", f"--gres={gres}") for gres in spellings]
    jobs.append(c.sbatch("--hold", script="#!/bin/sh\n#SBATCH --gres=gpu_mem:20G\n#SBATCH --gpus=1\n"))
    jobs.append(c.sbatch("--hold", "--gpus-per-node=1", env={"SBATCH_GRES": "gpu_mem:20G"}))
    (request,) = {request_of(c, job) for job in jobs}
    assert "shard:80" in request[0] + request[1]
    assert (request[2].request.mode, request[2].gpus) == (Mode.TIMESLICE, 1)
    assert request[2].req_mib == request[2].limit_mib == 20480


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--gres=gpu_mem:20", "needs a unit"),
        ("--gres=gpu_mem:0G", "more than zero"),
        ("--gres=gpu_mem:-4G", "more than zero"),
        ("--gres=gpu_mem:9999999999999999999999G", "offers 77.5G"),
        ("--gres=gpu_mem:96G", "offers 77.5G"),
        ("--gres=gpu_mem:100M", "CUDA context"),
        ("--gres=shard:1", "CUDA context"),
        ("--gres=gpu_mem:20G,mode:timeslce", "did you mean 'timeslice'?"),
        ("--gres=gpu_mem:20G,gpu_mem:10G", "both give the size"),
        ("--gres=gpu_mem:20G,gpu_mem_limit:40G", "needs NVIDIA driver 615"),
        ("--gres=gpu_mem:20G,gpu_weight:2", "needs NVIDIA driver 620"),
        ("--gres=gpu_mem:20G --exclusive", "--exclusive would take"),
        ("--gres=gpu_mem:20G --gpus=3 -N2", "--gpus-per-node"),
    ],
)
def test_each_command_refuses_a_mistake_with_its_cause(watched_cluster, options, words):
    for command in (["sbatch", "--wrap=true"], ["salloc", "true"], ["srun", "true"]):
        done = watched_cluster.run(command[0], *options.split(), command[1], check=False)
        assert done.returncode
        assert "slurm-fraction: " in done.stderr
        assert words in done.stderr
        assert done.stdout == ""


def test_slurm_refuses_what_is_too_long_for_job_submit_to_read(watched_cluster):
    c = watched_cluster
    job = c.sbatch("--hold", "--gres=gpu:1")
    for option in ("--comment=" + "x" * 100_000, "--partition=" + "x," * 50_000):
        done = c.run("sbatch", option, "--wrap=true", check=False)
        assert "too long" in done.stderr or "nvalid partition" in done.stderr
        assert "slurm-fraction" not in done.stderr
    prefix = "gres/" if c.release >= (23, 11) else "gres:"
    before = request_of(c, job)
    for field in ("TresPerNode", "TresPerJob", "TresPerTask", "TresPerSocket"):
        padded = f"{field}={prefix}gpu:1{',' * 3000}{prefix}shard:8"
        assert "too long" in c.run("scontrol", "update", f"JobId={job}", padded, check=False).stderr
    assert request_of(c, job) == before


def test_a_direct_srun_is_limited_and_keeps_its_comment(watched_cluster):
    c = watched_cluster
    lines = c.out(
        "srun", "--gres=gpu_mem:20G", "--comment=mine (100%)", "sh", "-c", f"{SHOW}; echo $SLURM_JOB_ID"
    )
    shown, job = lines.splitlines()
    assert shown == "limit=20480 mode=timeslice"
    assert c.squeue(job, "Comment") == "mine (100%)"


def test_steps_that_each_name_a_part_run_side_by_side(watched_cluster):
    c = watched_cluster
    meet = c.write(
        "meet",
        f"#!/bin/sh\ntouch $1.$SLURM_JOB_ID\nuntil [ -e $2.$SLURM_JOB_ID ]; do sleep 0.1; done\n{SHOW}\n",
    )
    step = f"srun --exact -n1 -c1 --mem=100 --gres=gpu_mem:10G {meet}"
    job = c.sbatch("-N1", "-n2", "--gres=gpu_mem:20G", script=f"{step} a b & {step} b a; wait")
    assert c.wait_ended(job) == "COMPLETED"
    assert c.output(job).count("limit=10240") == 2


@pytest.mark.parametrize("option", ["--gpus=1", "--gpus-per-node=h100:1"])
def test_a_gpu_count_beside_a_fraction_gives_no_whole_gpu(watched_cluster, option):
    c = watched_cluster
    step = ["srun", "sh", "-c", f"{SHOW}; squeue -hj $SLURM_JOB_ID -O tres-alloc:200"]
    for before in (["salloc", "--gres=gpu_mem:2G", option], []):
        said = c.out(*before, step[0], *([] if before else ["--gres=gpu_mem:2G", option]), *step[1:])
        assert "limit=2048" in said
        assert "gres/shard=8" in said
        assert "gres/gpu" not in said


def test_each_component_and_each_array_task_has_its_own_request(watched_cluster):
    c = watched_cluster
    mixed = c.sbatch("--hold", "--gres=gpu_mem:2G", ":", "--gres=gpu:1", ":", "--gres=gpu_frac:50")
    shown = [c.out("scontrol", "show", "job", f"{mixed}+{offset}") for offset in range(3)]
    assert [re.findall(r"req_mib/(\d+)", text) for text in shown] == [["2048"], [], ["39680"]]
    array = c.sbatch("--array=1-2", "--gres=gpu_mem:3G", script=SHOW)
    c.wait_ended(array)
    assert [c.output(f"{array}_{task}") for task in (1, 2)] == ["limit=3072 mode=timeslice\n"] * 2


def test_a_heterogeneous_srun_gives_each_component_its_own(watched_cluster):
    show = watched_cluster.write("show", f"#!/bin/sh\n{SHOW}\n")
    said = watched_cluster.out("srun", "--gres=gpu_mem:2G", show, ":", "--gres=gpu_mem:3G", show)
    assert sorted(said.splitlines()) == ["limit=2048 mode=timeslice", "limit=3072 mode=timeslice"]


def test_an_owner_cannot_change_a_job_to_or_from_a_fraction(watched_cluster):
    c = watched_cluster
    if c.alice == c.admin:
        pytest.skip("needs a user who is not SlurmUser, and so root")
    prefix = "gres/" if c.release >= (23, 11) else "gres:"
    fraction, whole = c.sbatch("--hold", "--gres=gpu_mem:2G"), c.sbatch("--hold", "--gres=gpu:1")
    before = request_of(c, fraction), request_of(c, whole)
    attempts = [(fraction, f"Gres={gres}") for gres in ("gpu:1", "mode:sm", "gpu_mem:sm:70G")]
    attempts += [(fraction, f"TresPerJob={prefix}gpu:1"), (fraction, "AdminComment=sf1:mode=sm")]
    attempts += [
        (fraction, "TresPerSocket=sf1/weight/9:0"),
        (fraction, "TresPerSocket="),
    ]
    attempts += [(whole, "Gres=shard:1"), (whole, "Gres=gpu_mem:2G"), (whole, f"TresPerTask={prefix}shard:1")]
    for job, change in attempts:
        done = c.run("scontrol", "update", f"JobId={job}", change, check=False)
        # 22.05 passes no message from an update to the user, and Slurm itself guards AdminComment.
        is_silent = c.release < (23, 2) or change.startswith("Admin")
        assert done.returncode
        assert ("permission denied" if is_silent else "submit it again") in done.stderr
    assert (request_of(c, fraction), request_of(c, whole)) == before
    c.run("scontrol", "update", f"JobId={fraction}", "TimeLimit=5", "Comment=mine")
    c.run("scontrol", "update", f"JobId={whole}", "Gres=gpu:2")
    cpu_job = c.sbatch("--hold")
    c.run("scontrol", "update", f"JobId={cpu_job}", "Gres=shard:9", user=c.admin)
    assert "shard:9" in c.squeue(cpu_job, "tres-per-node")
