"""Requests that the clients themselves would refuse, misread or leave unexplained."""

from __future__ import annotations

import pytest
from support.lua import IN_20G_JOB, gpus, node


@pytest.fixture(scope="module")
def sharing_site(make_site):
    return make_site([node("n1", gpus(2)), node("n2", gpus(2))], release=(26, 5), sharing=True)


@pytest.mark.parametrize("gres", ["vram:sm:2.5G", "gpu_frac:sm:0.25", "gpu_frac:sm:25%", "gpu_mem=sm=2G"])
def test_a_count_that_slurm_cannot_read_goes_round_its_check(site, gres):
    sent = site.client("sbatch", gres, comment="mine").accepted()
    assert sent["gres"] == "shard:1"
    assert site.submit("shard:1", comment=sent["comment"]).job == site.submit(gres, comment="mine").accepted()


@pytest.mark.parametrize("gres", ["gpu_mem:20G,mode:sm", "vram:sm:20G", "gpu:h100:1,gpu_frac:0.25"])
def test_what_slurm_can_read_is_left_for_the_sites_own_job_submit_to_see(site, gres):
    sent = site.client("sbatch", gres).accepted()
    assert (sent["gres"], sent.get("comment")) == (gres, None)


@pytest.mark.parametrize(
    ("gres", "remedy"),
    [
        ("gpu_mem:20G:sm", "write gpu_mem:sm:20G"),
        ("gpu_mem:20G;mode:sm", "put commas between items"),
        ("gpu_mem:", "such as 20G"),
        ("gpu:2,gpu:h100:1,gpu_mem:2G", "keep one"),
    ],
)
def test_what_slurm_would_refuse_without_a_reason_gets_one(site, gres, remedy):
    assert remedy in site.client("sbatch", gres).refusal()


@pytest.mark.parametrize(
    ("gres", "hint"),
    [
        ("gpumem:20G", "did you mean 'gpu_mem'?"),
        ("GPU_MEM:20G", "did you mean 'gpu_mem'?"),
        ("gpu_mem:20G,mod:sm", "did you mean 'mode'?"),
        ("gpu_mem:20G,sm", "did you mean 'mode:sm'?"),
        ("gpu:20G", "write gpu_mem:20G"),
        ("mps:25", "write --gres=gpu_frac:25%,mode:sm"),
        ("gpu:h100:20G", "write --gres=gpu:h100:1,gpu_mem:20G"),
        ("gpu:0.5", "write gpu_mem:20G"),
        ("gpu:gpu_mem:20G", "write gpu_mem:20G"),
    ],
)
def test_a_misspelling_gets_a_hint_and_is_left_to_slurm(site, gres, hint):
    outcome = site.client("sbatch", gres)
    assert hint in outcome.message
    assert outcome.accepted()["gres"].replace("gres:", "") == gres


@pytest.mark.parametrize("gres", ["gpu:2", "gpu", "gpu:1g.10gb:1", "nvram:1", "none", "tmp:10G"])
def test_other_gres_get_no_hint(site, gres):
    outcome = site.client("sbatch", gres)
    assert (outcome.accepted()["gres"], outcome.message) == (site.listed(gres), "")


def test_gpus_that_are_named_twice_need_their_model_only_once(site, split_site):
    for gres, count in (("gpu:h100:1", "1"), ("gpu:1", "h100:1")):
        job = site.submit(f"{gres},vram:2G", tres_per_job=f"gres:gpu:{count}").accepted()
        assert job["tres_per_node"] == site.submit("gpu:h100:1,vram:2G").accepted()["tres_per_node"]
    assert "keep one" in split_site.submit("gpu:h100:1,vram:2G", tres_per_job="gres/gpu:a100:1").refusal()


def test_a_share_in_gpus_gets_the_line_to_type(site):
    assert "write --gres=gpu_frac:0.5" in site.client("sbatch", gpus="0.5").message


@pytest.mark.parametrize("option", ["core_spec", "thread_spec"])
def test_specialized_cores_would_take_whole_nodes(site, option):
    assert "GPUs whole" in site.client("sbatch", "gpu_mem:2G", **{option: "0"}).refusal()
    assert "GPUs whole" in site.submit("gpu_mem:2G", **{option: 1}).refusal()
    assert "GPUs whole" in site.modify(site.submit("gpu_mem:2G").accepted(), **{option: 1}).refusal()
    assert site.client("sbatch", "gpu_mem:2G", **{option: "unset"}).accepted()
    assert site.client("sbatch", "gpu:1", **{option: "1"}).accepted()


def test_overcommitted_tasks_do_not_become_cpus(site, sharing_site):
    options = {"overcommit": "set", "ntasks": "200"}
    assert "to srun in the job" in sharing_site.client("sbatch", "gpu_mem:2G", **options).refusal()
    assert sharing_site.client("srun", "gpu_mem:2G", IN_20G_JOB, **options).accepted()
    assert site.client("sbatch", "gpu_mem:2G", **options).accepted()


def test_a_range_of_nodes_is_not_narrowed_silently(sharing_site):
    outcome = sharing_site.submit("gpu_mem:2G", min_nodes=1, max_nodes=2)
    assert outcome.accepted()["max_nodes"] == 1
    assert "fixed number of nodes, here 1" in outcome.message


def test_a_plain_step_in_salloc_can_have_any_number_of_tasks(sharing_site):
    per_task = "gres/shard:h100:80"
    env = {"SLURM_JOB_ID": "7", "SLURM_TASKS_PER_NODE": "2(x2)", "SLURM_TRES_PER_TASK": per_task}
    sent = sharing_site.client("srun", None, env, tres_per_task=per_task, jobid="7").accepted()
    assert (sent["gres"], sent["tres-per-task"]) == ("shard:160", "")
    assert "gres" not in sharing_site.client("srun", None, env, jobid="8").accepted()


def test_a_job_without_a_fraction_does_not_inherit_shards_per_task(sharing_site):
    job = sharing_site.submit(script="#!", environment={"SLURM_TRES_PER_TASK": "cpu=2,gres/shard:h100:80"})
    assert job.accepted()["environment"] == {"SLURM_TRES_PER_TASK": "cpu=2"}
