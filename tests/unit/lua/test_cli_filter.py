"""What sbatch, salloc and srun do to a request before they send it."""

from __future__ import annotations

import pytest
from support.lua import IN_20G_JOB, gpus, node

IN_JOB = {"SLURM_JOB_ID": "7"}


def submitted_by_srun(site, gres, **options):
    sent = site.client("srun", gres, **options).accepted()
    return site.submit(sent["gres"], comment=sent.get("comment")).accepted()


@pytest.mark.parametrize("comment", [None, "rule_a (x) 100% done ", "slurm-fraction("])
@pytest.mark.parametrize("gres", ["gpu_mem:20G,mode:sm,nvme:1", "gpu_frac:25%", "shard:8", "gpu_mem=2G"])
def test_srun_submits_the_same_job_as_sbatch(site, gres, comment):
    assert submitted_by_srun(site, gres, comment=comment) == site.submit(gres, comment=comment).accepted()


def test_a_carried_request_is_checked_like_any_other(site):
    assert "offers 77.5G" in site.submit("shard:1", comment="slurm-fraction(gres=gpu_mem:99G)").refusal()
    job = site.submit("gpu:1", comment="mine slurm-fraction(gres=gpu_mem:2G)").accepted()
    assert (job["tres_per_node"], job["comment"]) == ("gres:gpu:1", "mine")


def test_a_component_does_not_inherit_a_request(site):
    first = site.client("srun", "gpu_mem:2G", comment="mine").job
    assert site.client("srun", None, comment=first["comment"]).job["comment"] == "mine"


@pytest.mark.parametrize(
    ("asked", "sent"),
    [
        ("gpu_mem:5G,nvme:1", "shard:20,nvme:1"),
        ("gpu_mem=20G,mode=timeslice", "shard:80"),
        ("gpu:1", "shard:80"),
        ("shard:2", "gres:shard:2"),
    ],
)
def test_a_step_takes_its_size_of_the_jobs_shards(site, asked, sent):
    outcome = site.client("srun", asked, IN_20G_JOB)
    assert (outcome.accepted()["gres"], outcome.message) == (sent, "")


@pytest.mark.parametrize(
    ("asked", "export", "sent"),
    [
        ("gpu_mem:5G", None, "SLURM_FRACTION_STEP=5120:0:0,ALL"),
        ("gpu_mem:1100M,gpu_mem_limit:9G", "NONE", "SLURM_FRACTION_STEP=1280:9216:0,NONE"),
        ("gpu_frac:10", "A=1", "SLURM_FRACTION_STEP=u100000:0:0,A=1"),
        ("gpu_mem:auto", None, "SLURM_FRACTION_STEP=0:0:0,ALL"),
        ("shard:2", "SLURM_FRACTION_STEP=5120:0:0,ALL", "SLURM_FRACTION_STEP=512:0:0,ALL"),
        ("gpu:1", None, None),
    ],
)
def test_a_step_tells_the_task_prolog_what_it_names(make_site, asked, export, sent):
    site = make_site([node("n1", gpus(1)), node("n2", gpus(1, "a100"))])
    assert site.client("srun", asked, IN_20G_JOB, export=export).accepted().get("export") == sent


def test_a_step_within_a_step_is_bounded_by_the_job(site):
    sizes = {"SLURM_FRACTION_REQUEST_MIB": "6144", "SLURM_FRACTION_LIMIT_MIB": "6144"}
    env = {**IN_20G_JOB, **sizes, "SLURM_FRACTION_JOB_SIZE": "20480:20480"}
    assert site.client("srun", "gpu_mem:10G", env).accepted()["gres"] == "shard:40"
    assert "this job has only 20G" in site.client("srun", "gpu_mem:30G", env).refusal()


def test_a_step_cannot_have_more_than_its_job(site):
    assert "holds no fraction" in site.client("srun", "gpu_mem:5G", IN_JOB).refusal()
    assert "this job has only 20G" in site.client("srun", "gpu_mem:30G", IN_20G_JOB).refusal()
    assert "runs in mode:timeslice" in site.client("srun", "gpu_mem:sm:5G", IN_20G_JOB).refusal()
    assert "cannot have 2" in site.client("srun", "gpu:2", IN_20G_JOB).refusal()
    assert site.client("srun", "gpu:1", IN_20G_JOB, jobid="8").accepted()
    assert "needs a unit" in site.client("srun", "gpu_mem:5", IN_20G_JOB).refusal()


@pytest.mark.parametrize(
    ("options", "gres"), [({"gpus_per_node": "h100:1"}, "none"), ({"cpus_per_gpu": "2"}, "gpu:1")], ids=str
)
def test_beside_gpu_options_the_client_sees_whole_gpus_and_job_submit_the_fraction(site, options, gres):
    sent = site.client("sbatch", "gpu_mem:2G", **options).accepted()
    assert sent["gres"] == gres
    assert site.submit("gpu:1", comment=sent["comment"]).job == site.submit("gpu_mem:2G").accepted()


def test_srun_leaves_a_retyped_model_to_its_job(split_site):
    assert split_site.client("srun", None, IN_JOB, gpus="h100:2").accepted()["gpus"] == "2"
    assert submitted_by_srun(split_site, "gpu:h100:3") == split_site.submit("gpu:h100:3").accepted()
    assert split_site.client("srun", "gpu:a100:1").accepted()["gres"] == "gres/gpu:a100:1"


def test_steps_share_a_fraction_that_slurm_counts_per_task(make_site):
    site = make_site([node("n1", gpus(2))], release=(26, 5), sharing=True)
    per_task = "cpu=2,gres/shard:80"
    env = {**IN_20G_JOB, "SLURM_SHARDS_ON_NODE": "160", "SLURM_TRES_PER_TASK": per_task}
    for gres in (None, "gpu:2,gpu_mem:20G"):
        sent = site.client("srun", gres, env, tres_per_task=per_task).accepted()
        assert (sent["gres"], sent["tres-per-task"]) == ("shard:160", "cpu=2")
    assert "gres" not in site.client("srun", None, env, tres_per_task="gres/shard:1").accepted()
    assert "gres" not in site.client("srun", None, IN_JOB).accepted()


def test_a_share_or_a_ceiling_in_a_step_is_checked_like_a_size(site, split_site):
    assert "this job has only 20G" in site.client("srun", "gpu_frac:90", IN_20G_JOB).refusal()
    assert site.client("srun", "gpu_frac:10", IN_20G_JOB).accepted()["gres"] == "shard:31"
    assert "has only 20G" in site.client("srun", "gpu_mem:20G,gpu_mem_limit:60G", IN_20G_JOB).refusal()
    assert split_site.client("srun", "gpu_frac:50", IN_20G_JOB).accepted()


def test_a_step_may_ask_for_no_gpu(site):
    assert site.client("srun", "gpu:0", IN_20G_JOB).accepted()["gres"] == "none"


def test_an_srun_that_cannot_start_again_is_refused_with_the_remedy(site):
    site.rules = "{pre_submit = function() package.preload.posix = error end}"
    try:
        assert "package lua-posix" in site.client("srun", None, IN_20G_JOB, gpus_per_task="1").refusal()
    finally:
        site.rules = None
