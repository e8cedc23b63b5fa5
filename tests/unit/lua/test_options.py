"""Slurm's other options beside a fraction, and tasks where a site lets a job share several GPUs."""

from __future__ import annotations

import pytest
from support.lua import SM, gpus, node, request_of

ONE_TASK_PER_SHARING, MULTIPLE_TASKS_PER_SHARING = 1 << 38, 1 << 39
BATCH = {"script": "#!/bin/sh", "environment": {}}
TRES_FIELDS = ("tres_per_node", "tres_per_job", "tres_per_task", "tres_per_socket")


def tres(job):
    """The job's resources, less the entry that carries its request."""
    lists = {field[9:]: job[field] for field in TRES_FIELDS if field in job}
    return {scope: text for scope, text in lists.items() if not text.startswith("sf1/")}


def nodes(count):
    return {"min_nodes": count, "max_nodes": count}


@pytest.fixture(scope="module")
def sharing_site(make_site):
    return make_site([node("n1", gpus(3)), node("n2", gpus(3))], release=(24, 11), sharing=True)


@pytest.mark.parametrize(
    ("gres", "fields", "shards"),
    [
        ("gpu_mem:2G", {"tres_per_job": "gres:gpu:1"}, 8),
        ("gpu_mem:2G", {"tres_per_job": "gres:gpu:2", **nodes(2)}, 8),
        ("gpu:1,gpu_mem:2G", {"tres_per_job": "gres:gpu:1"}, 8),
        ("gpu_mem:2G", {"num_tasks": 4}, 8),
        ("gpu_mem:2G", {"tres_per_job": "gres:gpu:1", "num_tasks": 4}, 8),
        ("gpu_mem:2G", {"tres_per_task": "gres:gpu:1", "num_tasks": 2}, 8),
        ("gpu_mem:2G", {"tres_per_socket": "gres:gpu:1", "sockets_per_node": 1}, 8),
        ("gpu_mem:2G", {"shared": 2}, 8),
        (None, {"tres_per_task": "gres:shard:8"}, 8),
        (None, {"tres_per_task": "gres:shard:8", "num_tasks": 4, **nodes(1)}, 32),
        (None, {"tres_per_task": "gres:shard:2", "ntasks_per_node": 3}, 6),
        (None, {"tres_per_job": "gres:shard:16", **nodes(2)}, 8),
        (None, {"tres_per_socket": "gres:shard:4", "sockets_per_node": 2}, 8),
    ],
)
def test_what_can_be_said_per_node_is_translated(site, gres, fields, shards):
    job = site.submit(gres, **fields).accepted()
    assert tres(job) == {"node": f"gres:shard:{shards}"}
    assert f"req_mib={shards * 256};" in request_of(job)


@pytest.mark.parametrize(
    ("gres", "fields", "alternative"),
    [
        ("gpu_mem:2G", {"tres_freq": "gpu:high"}, "drop it, or use --gres=gpu:1"),
        ("gpu_mem:2G", {"shared": 0}, "drop it, or use --gres=gpu:1"),
        ("gpu_mem:2G", {"tres_per_socket": "gres:gpu:1"}, "add --sockets-per-node"),
        ("gpu_mem:2G", {"tres_per_task": "gres:gpu:1", "num_tasks": 3, **nodes(2)}, "add --ntasks-per-node"),
        ("gpu_mem:2G", {"cpus_per_tres": "gres:gpu:2", "het_job_offset": 1}, "--cpus-per-task and --mem"),
        ("shard:8", {"shared": 0}, "drop it, or use --gres=gpu:1"),
        ("gpu_mem:2G", {"tres_per_job": "gres:gpu:3", **nodes(2)}, "use --nodes with --gpus-per-node"),
        ("gpu:1,gpu_mem:2G", {"tres_per_job": "gres:gpu:2", **nodes(1)}, "keep one"),
        (None, {"tres_per_task": "gres:gpu_mem:2G"}, "put it in --gres"),
        (None, {"tres_per_task": "gres:shard:8", "num_tasks": 4}, "use --gres=gpu_mem:SIZE"),
        (None, {"tres_per_socket": "gres:shard:8"}, "use --gres=gpu_mem:SIZE"),
        (None, {"tres_per_task": "gres:shard:1"}, "shard:4"),
    ],
)
def test_the_rest_is_refused_with_the_alternative(site, gres, fields, alternative):
    assert alternative in site.submit(gres, **fields).refusal()


@pytest.mark.parametrize(
    ("fields", "counts"),
    [
        ({"cpus_per_tres": "gres:gpu:4"}, {"cpus_per_task": 4}),
        ({"cpus_per_tres": "gres:gpu:5", "num_tasks": 2, **nodes(1)}, {"cpus_per_task": 3, "pn_min_cpus": 6}),
        ({"mem_per_tres": "gres:gpu:3072"}, {"min_mem_per_node": 3072}),
        ({"ntasks_per_tres": 2, "num_tasks": 4}, {"min_nodes": 2, "ntasks_per_node": 2}),
        ({"tres_per_task": "gres:gpu:1", "tres_per_job": "gres:gpu:2"}, {"num_tasks": 2, "min_nodes": 2}),
    ],
    ids=str,
)
def test_options_per_gpu_become_counts(site, fields, counts):
    job = site.submit("gpu_mem:2G", **fields).accepted()
    assert {name: job[name] for name in counts} == counts
    assert not {"cpus_per_tres", "mem_per_tres"} & job.keys()


def test_a_partition_of_whole_nodes_is_refused(make_site):
    site = make_site([node("n1", gpus(1))])
    site.partitions["gpu"]["max_share"] = 0
    assert "partition 'gpu' gives each job whole nodes" in site.submit("gpu_mem:2G").refusal()


def test_several_gpus_are_refused_until_the_site_turns_them_on(make_site):
    site = make_site([node("n1", gpus(2))], release=(24, 11))
    assert "`several_gpus: true`" in site.submit("gpu:2,gpu_mem:2G").refusal()


def test_a_fraction_is_per_task_where_slurm_would_split_it(sharing_site):
    outcome = sharing_site.submit("gpu_mem:60G", **nodes(2))
    job = outcome.accepted()
    assert tres(job) == {"task": "gres/shard:240"}
    assert (job["num_tasks"], job["ntasks_per_node"], job["bitflags"], outcome.message) == (2, 1, 0, "")


def test_each_task_gets_a_gpu_of_its_own(sharing_site):
    outcome = sharing_site.submit(
        "gpu:2,gpu_mem:40G", ntasks_per_node=2, bitflags=MULTIPLE_TASKS_PER_SHARING | 16
    )
    job = outcome.accepted()
    assert tres(job) == {"task": "gres/shard:160"}
    assert (job["num_tasks"], job["bitflags"], outcome.message) == (2, ONE_TASK_PER_SHARING | 16, "")
    assert ";gpus=2;req_mib=40960;" in request_of(job)


def test_hand_typed_shards_with_a_gpu_per_task_are_several_gpus(sharing_site):
    fields = {"tres_per_task": "gres/shard:8", "ntasks_per_node": 3, "bitflags": ONE_TASK_PER_SHARING}
    assert ";gpus=3;req_mib=2048;" in request_of(sharing_site.submit(**fields).accepted())


@pytest.mark.parametrize(
    ("gres", "fields", "slurm_sees", "script_sees"),
    [
        ("gpu_mem:20G", {"num_tasks": 4}, (1, 4), "NTASKS=4 NPROCS=4 TASKS_PER_NODE=4 TRES_PER_TASK="),
        ("gpu:2,gpu_mem:40G", {}, (2, 1), "NTASKS NPROCS FRACTION_CPUS=1 TASKS_PER_NODE=1 TRES_PER_TASK="),
        (
            "gpu:2,gpu_mem:40G",
            {"num_tasks": 5, "cpus_per_task": 3, "tres_per_task": "cpu=3", **nodes(2)},
            (4, 5),
            "NTASKS=5 NPROCS=5 TASKS_PER_NODE=3,2 TRES_PER_TASK=cpu=3 CPUS_PER_TASK=3",
        ),
    ],
)
def test_a_batch_job_keeps_its_tasks_and_is_told_of_the_regrouping(
    sharing_site, gres, fields, slurm_sees, script_sees
):
    environment = {"SLURM_CPUS_PER_TASK": str(fields["cpus_per_task"])} if "cpus_per_task" in fields else {}
    outcome = sharing_site.submit(gres, **{**BATCH, "environment": environment}, **fields)
    job = outcome.accepted()
    assert (job["num_tasks"], job["cpus_per_task"]) == slurm_sees
    assert job["environment"]["SLURM_FRACTION_TASKS"].replace("SLURM_", "") == script_sees
    assert "one task for each GPU" in outcome.message


def test_the_counts_of_a_parent_job_are_not_inherited(sharing_site):
    job = sharing_site.submit(
        "gpu_mem:2G", script="#!", environment={"SLURM_FRACTION_TASKS": "SLURM_NTASKS=4"}
    )
    kept = "SLURM_NTASKS SLURM_NPROCS SLURM_FRACTION_CPUS SLURM_TRES_PER_TASK="
    assert job.accepted()["environment"] == {"SLURM_FRACTION_TASKS": kept}


@pytest.mark.parametrize("fields", [{}, {**BATCH, "het_job_offset": 0}])
def test_tasks_that_cannot_be_regrouped_are_refused(sharing_site, fields):
    assert "--nodes=1 --ntasks-per-node=2" in sharing_site.submit("gpu:2,gpu_mem:2G", **fields).refusal()
    assert "--ntasks-per-node=1" in sharing_site.submit("gpu_mem:2G", num_tasks=4, **fields).refusal()


def test_more_gpus_than_a_node_has_are_refused(sharing_site):
    assert "has that many GPUs" in sharing_site.submit("gpu:4,gpu_mem:2G", **BATCH).refusal()


@pytest.fixture(scope="module")
def sm_site(make_site):
    """On s1 and s2, four GPUs run mode:sm and two take turns. t1 takes turns, and has more GPUs and CPUs."""
    split = gpus(2) + gpus(4, mode=SM, gres_type="h100_sm")
    members = [node("s1", split, cpus=32), node("s2", split, cpus=32), node("t1", gpus(8))]
    members.append(node("b1", gpus(6, mode=SM, gres_type="h100_sm"), partitions=("big",)))
    profiles = {"serve": "gpu_mem:40G,mode:sm"}
    return make_site(members, release=(24, 11), sharing=True, profiles=profiles)


@pytest.mark.parametrize(
    ("gres", "fields", "count"),
    [
        ("gpu:4,gpu_mem:40G,mode:sm", {}, 1),
        ("gpu:h100:4,gpu_mem:sm:40G,gpu_sm:50,gpu_mem_limit:60G", nodes(2), 2),
        ("gpu:4,gpu_frac:sm:50", {}, 1),
        ("gpu:4,gpu_mem:auto,mode:sm", {"user_id": 1000, "name": "serve"}, 1),
        ("gpu_mem:sm:40G", {"tres_per_job": "gres/gpu:4"}, 1),
        ("gpu_mem:40G,mode:sm-sharing", {"tres_per_job": "gres/gpu:8"}, 2),
        ("gpu_mem:serve", {"tres_per_job": "gres/gpu:8"}, 2),
        ("gpu_mem:40G", {"tres_per_job": "gres/gpu:h100_sm:8"}, 2),
        ("gpu_mem:sm:40G", {"tres_per_task": "gres/gpu:2", "num_tasks": 4}, 2),
        ("gpu_mem:sm:40G", {"ntasks_per_tres": 2, "num_tasks": 16}, 2),
        ("gpu:4,gpu_mem:sm:40G", {"num_tasks": 64}, 2),
    ],
    ids=str,
)
def test_an_sm_job_takes_as_many_nodes_as_its_own_pool_calls_for(sm_site, gres, fields, count):
    job = sm_site.submit(gres, **BATCH, **fields).accepted()
    assert job["tres_per_task"].startswith("gres/shard:h100_sm:")
    assert (job["min_nodes"], job["ntasks_per_node"], job["bitflags"]) == (count, 4, ONE_TASK_PER_SHARING)
    assert f"mode=sm;gpus={4 * count};" in request_of(job)


@pytest.mark.parametrize(
    ("gres", "remedy"),
    [
        ("gpu:5,gpu_mem:sm:2G", "try --partition=big"),
        ("gpu:7,gpu_mem:sm:2G", "add to sm_gpus in fraction.yaml"),
    ],
)
def test_more_gpus_than_a_nodes_sm_pool_has_are_refused(sm_site, gres, remedy):
    message = sm_site.submit(gres, **BATCH).refusal()
    assert "the pool for mode:sm has at most 4 of a node's GPUs in partition 'gpu'" in message
    assert "--nodes and --gpus-per-node" in message
    assert remedy in message


def test_under_the_planner_an_sm_job_may_have_all_of_a_nodes_gpus(make_site):
    typed = [spec for index in range(4) for spec in gpus(1, "h100", None, f"h100_g{index}")]
    site = make_site([node("n1", typed), node("n2", typed)], release=(24, 11), placement="planner")
    job = site.submit("gpu_mem:sm:40G", tres_per_job="gres/gpu:8", **BATCH).accepted()
    assert job["min_nodes"] == 2
    assert {"mode=sm", "gpus=8", "per_node=4"} <= set(request_of(job).split(";"))
    assert "has that many GPUs" in site.submit("gpu:5,gpu_mem:sm:2G", **BATCH).refusal()
