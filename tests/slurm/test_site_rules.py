"""A site with rules of its own, which keeps whole-GPU jobs and fractions on different nodes."""

from __future__ import annotations

import re

import pytest
import yaml
from support import sites

JOB_SUBMIT = """\
local function gpus(job)
    return (job.tres_per_node or "") .. (job.tres_per_job or "") .. (job.tres_per_task or "")
end
function slurm_job_submit(job)
    if job.name == "banned" and gpus(job):find("gpu") then
        slurm.log_user("no GPUs for you")
        return slurm.ERROR
    elseif job.partition == "strict" and not (job.tres_per_node or ""):find("^gres[:/]gpu:%d+$") then
        slurm.log_user("this partition is for GPU jobs")
        return slurm.ERROR
    elseif job.name == "typo" then
        return job.nothing.here
    elseif job.name == "bounded" and job.fraction.mib > 20480 then
        slurm.log_user("too large")
        return slurm.ERROR
    elseif job.name == "bounded" and not job.min_mem_per_node then
        job.min_mem_per_node, job.time_limit, job.environment.RULED = 50, "5", "yes"
    end
    return slurm.SUCCESS
end
function slurm_job_modify(change, job)
    return change.name == "banned" and gpus(job):find("gpu") and slurm.ERROR or slurm.SUCCESS
end
return slurm.SUCCESS
"""
CLI_FILTER = """\
function slurm_cli_pre_submit(options)
    if options["job-name"] == "filtered" and (options.gres or ""):find("gpu:1") then
        slurm.log_error("no GPUs from here: %s", #slurm.json_cli_options(options))
        return slurm.ERROR
    end
    return slurm.SUCCESS
end
"""
PARTITIONS = """\
PartitionName=strict Nodes=n[1-3]
PartitionName=excl Nodes=n[1-3] OverSubscribe=EXCLUSIVE
PartitionName=small Nodes=n[1-2]
"""
#: n1 takes turns, n2 runs mode:sm, and n3 gives out whole GPUs.
NODES = [{"names": "n[1-2]", "share": True}, {"names": "n2", "sm_gpus": "all"}]
LIMIT = ("printenv", "SLURM_FRACTION_LIMIT_MIB")


@pytest.fixture(scope="module")
def c(make_module_cluster):
    return make_module_cluster(
        nodes=3,
        slurm_conf=f"JobSubmitPlugins=lua\nCliFilterPlugins=lua\n{PARTITIONS}",
        files={"job_submit.lua": JOB_SUBMIT, "cli_filter.lua": CLI_FILTER},
        fraction={"mix_whole_gpus": False, "nodes": NODES},
    )


def refusal(c, *argv, **how):
    done = c.run(*argv, check=False, **how)
    assert done.returncode
    return done.stderr


def test_a_rule_bounds_what_a_job_may_grow_to(c):
    done = c.run(
        "sbatch", "--parsable", "--hold", "-Jbounded", "--gres=gpu_mem:4G,gpu_retry:5", "--wrap=true"
    )
    assert done.stderr == ""
    assert ";most_mib/16384" in c.squeue(done.stdout.strip(), "tres-per-socket")
    assert c.squeue(done.stdout.strip(), "MinMemory") == "50M"


def node_of(c, *options):
    return c.out("srun", *options, "printenv", "SLURMD_NODENAME")


@pytest.mark.parametrize("gres", ["vram:60G", "gpu_mem:60G", "shard:8"])
def test_a_ban_on_gpus_holds_for_fractions(c, gres):
    for command, last in (("sbatch", "--wrap=true"), ("salloc", "true"), ("srun", "true")):
        assert "no GPUs for you" in refusal(c, command, "-Jbanned", f"--gres={gres}", last)
        assert "no GPUs from here" in refusal(c, command, "-Jfiltered", f"--gres={gres}", last)


def test_a_rule_on_updates_sees_the_gpu_too(c):
    fraction, other = c.sbatch("--hold", "--gres=vram:2G"), c.sbatch("--hold")
    refusal(c, "scontrol", "update", f"JobId={fraction}", "JobName=banned")
    c.run("scontrol", "update", f"JobId={other}", "JobName=banned")


def test_a_partition_for_gpu_jobs_takes_fractions(c):
    assert "is for GPU jobs" in refusal(c, "srun", "-pstrict", "true")
    assert c.out("srun", "-pstrict", "--gres=gpu_mem:20G", *LIMIT) == "20480"
    assert c.wait_ended(c.sbatch("-pstrict", "--gres=vram:2G", script="true")) == "COMPLETED"


def test_a_rule_that_fails_does_not_skip_ours(c):
    assert "below the minimum" in refusal(c, "sbatch", "-Jtypo", "--gres=shard:1", "--wrap=true")
    # Slurm still hears of the failure. Older releases then take the job, and newer ones refuse it.
    done = c.run("srun", "-Jtypo", "--gres=gpu_mem:20G", *LIMIT, check=False)
    assert done.returncode or done.stdout == "20480\n"
    assert "field 'nothing'" in done.stderr + c.log("slurmctld")


def test_a_node_takes_one_kind_of_job(c):
    assert node_of(c, "--gres=vram:2G") == "n1"
    assert {node_of(c, option) for option in ("--gres=gpu:1", "--gpus=h100:1")} == {"n3"}
    assert node_of(c, "--nodelist=n1") == "n1"
    for option in ("--nodelist=n1", "--partition=small"):
        assert "only fractions" in refusal(c, "sbatch", "--gres=gpu:1", option, "--wrap=true")


def test_an_owner_cannot_move_a_whole_gpu_job_among_fractions(c):
    if c.alice == c.admin:
        pytest.skip("needs a user who is not SlurmUser, and so root")
    whole, other = c.sbatch("--hold", "--gres=gpu:1"), c.sbatch("--hold")
    c.run("scontrol", "update", f"JobId={whole}", "ExcNodeList=", "Gres=gpu:2")
    refusal(c, "scontrol", "update", f"JobId={other}", "Gres=gpu:1")
    c.run("scontrol", "release", whole)
    c.wait_state(whole, "RUNNING")
    assert c.squeue(whole, "NodeList") == "n3"


def test_a_partition_is_taken_as_it_is_now(c):
    c.run("scontrol", "create", "PartitionName=course", "Nodes=n1", user=c.admin)
    assert node_of(c, "-pcourse", "--gres=vram:2G") == "n1"
    assert "no GPU in the pool for mode:sm" in refusal(c, "srun", "-pcourse", "--gres=vram:sm:2G", "true")
    c.run("scontrol", "update", "PartitionName=course", "Nodes=ALL", user=c.admin)
    assert node_of(c, "-pcourse", "--gres=vram:sm:2G") == "n2"


def test_an_exclusive_partition_is_left_out_of_a_list(c):
    assert c.out("srun", "-pexcl,gpu", "--gres=vram:2G", "printenv", "SLURM_JOB_PARTITION") == "gpu"
    assert "whole nodes" in refusal(c, "srun", "-pexcl", "--gres=vram:2G", "true")


def test_gpus_are_not_retyped_under_whole_gpu_jobs(c):
    settings = yaml.safe_load(c.sandbox.fraction_yaml.read_text())
    settings["nodes"].append({"names": "n3", "share": True, "sm_gpus": [1]})
    argv = [
        "slurm-fraction",
        "configure",
        "--config",
        c.write("split.yaml", yaml.safe_dump(settings)),
        "--apply",
    ]
    running, waiting = c.sbatch("--gres=gpu:1"), c.sbatch("--hold", "--gres=gpu:h100:2")
    c.sbatch("--hold", "--gres=gpu:1")
    c.wait_state(running, "RUNNING")
    before = sites.contents(c.etc)
    listed = re.search(
        r"types of n\[2-3\] under the whole-GPU jobs (.*), which", refusal(c, *argv, user=c.admin)
    )
    assert set(listed[1].split(", ")) == {running, waiting}
    assert sites.contents(c.etc) == before


def test_check_names_a_reservation_that_fractions_would_ignore(c):
    c.require_release(23, 11)
    words = ["ReservationName=few", "StartTime=now", "Duration=5", f"Users={c.admin}", "Nodes=n1"]
    c.run("scontrol", "create", "reservation", *words, "TRES=gres/gpu=1", user=c.admin)
    try:
        assert "n1" in sites.errors(c, "slurm-fraction", "check")["gpu-reservation"]["problem"]
    finally:
        c.run("scontrol", "delete", "ReservationName=few", user=c.admin)


def test_a_node_that_was_removed_blocks_no_submission(c):
    conf = c.etc / "slurm.conf"
    text = re.sub(r"(?m)^NodeName=n2 .*\n", "", conf.read_text())
    stock = conf.read_text()
    conf.write_text(text.replace("n1,n2,n3", "n1,n3").replace("n[1-3]", "n[1,3]").replace("n[1-2]", "n1"))
    try:
        c.restart("slurmctld")
        for gres in ("vram:2G", "gpu:1"):
            c.sbatch("--hold", f"--gres={gres}")
        c.cancel()
    finally:
        conf.write_text(stock)
        c.restart("slurmctld")
