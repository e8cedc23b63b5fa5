"""Which GPUs a job can reach: pools, models, drivers, and whole GPUs that were given other types."""

from __future__ import annotations

import pytest
from support.lua import SM, gpus, node, request_of


def placed(outcome):
    job = outcome.accepted()
    return job["tres_per_node"], job.get("exc_nodes")


@pytest.mark.parametrize(
    ("gres", "fields", "excluded"),
    [
        ("gpu_mem:sm:2G", {}, "n[1-2]"),
        ("gpu_mem:2G", {"exc_nodes": "n1"}, "n3,n1"),
        ("gpu_mem:2G", {"features": "[a*1&b*1]", "prefer": "c"}, "n3"),
        ("gpu_mem:2G", {"partition": "cpu,gpu"}, "n3"),
        ("gpu_mem:2G", {"req_nodes": "n[1-2]"}, "n3"),
        ("gpu_mem:2G", {"req_nodes": "n[2-3]", "min_nodes": 1, "max_nodes": 1}, "n3"),
        ("gpu_mem:2G", {"req_nodes": "n[1-99999999999]"}, "n3"),
    ],
)
def test_whole_node_pools_exclude_the_other_pool(site, gres, fields, excluded):
    assert placed(site.submit(gres, **fields)) == ("gres:shard:8", excluded)


@pytest.mark.parametrize(
    ("gres", "fields", "words"),
    [
        (
            "gpu_mem:2G",
            {"req_nodes": "n3"},
            "no GPU in the pool for mode:timeslice is on n3; name other nodes",
        ),
        ("gpu_mem:2G", {"req_nodes": "n[2-3]"}, "node n3 has no GPU in this fraction's pool"),
        ("gpu_mem:2G", {"req_nodes": "login"}, "no GPU on login is shared"),
        ("gpu_mem:2G", {"partition": "cpu"}, "no GPU in partition 'cpu' is shared; try --partition=gpu"),
    ],
)
def test_a_job_that_cannot_reach_its_pool_is_told_so(site, gres, fields, words):
    assert words in site.submit(gres, **fields).refusal()


@pytest.mark.parametrize(
    ("gres", "expected"),
    [
        ("gpu_mem:sm:2G", ("gres/shard:h100_sm:8", None)),
        ("shard:h100_sm:8", ("gres/shard:h100_sm:8", None)),
        ("shard:h100:8,mode:sm", ("gres/shard:h100_sm:8", None)),
        ("gpu_mem:2G", ("gres/shard:h100:8", None)),
        ("gpu:A100:1,gpu_mem:2G", ("gres/shard:a100:8", None)),
        ("gpu:a100:1,gpu_frac:50", ("gres/shard:a100:77", None)),
        ("gpu_mem:2G,gpu_mem_limit:60G", ("gres/shard:h100:8", None)),
    ],
)
def test_pools_within_a_node_use_types(split_site, gres, expected):
    assert placed(split_site.submit(gres)) == expected


def test_the_type_follows_the_nodelist_and_a_constraint_gets_a_warning(split_site):
    assert placed(split_site.submit("gpu_mem:2G", req_nodes="a1")) == ("gres/shard:8", "s[1-2]")
    assert "gpu:MODEL:1" in split_site.submit("gpu_mem:2G", features="ampere").message
    assert split_site.submit("gpu:a100:1,gpu_mem:2G", features="ampere").message == ""


def test_a_type_gives_its_mode_and_cannot_contradict_it(split_site):
    assert request_of(split_site.submit("shard:h100_sm:8").job).startswith("mode=sm;")
    assert "these GPUs run mode:sm" in split_site.submit("shard:h100_sm:8,mode:timeslice").refusal()


def test_a_share_needs_one_size_of_gpu(split_site):
    assert "differ in size (a100, h100); name a model" in split_site.submit("gpu_frac:25").refusal()
    assert placed(split_site.submit("gpu_frac:sm:25"))[0] == "gres/shard:h100_sm:77"


def test_a_share_stays_on_its_size_of_gpu_in_other_partitions(make_site):
    site = make_site([node("h1", gpus(1)), node("a1", gpus(1, "a100"), partitions=("old",))])
    assert placed(site.submit("gpu_frac:25")) == ("gres:shard:77", "a1")
    assert "offers 38.75G; ask for no more, or try --partition=gpu" in (
        site.submit("gpu_mem:60G", partition="old").refusal()
    )


def test_untyped_gpus_of_a_model_are_reached_by_exclusion(make_site):
    site = make_site([node("h1", gpus(1, gres_type=None)), node("a1", gpus(1, "a100", gres_type=None))])
    assert placed(site.submit("gpu:a100:1,gpu_mem:2G")) == ("gres:shard:8", "h1")


def test_the_minimum_keeps_a_gpu_within_48_mps_clients(site):
    assert (
        "MPS's limit on clients; ask for gpu_mem:1.75G (shard:7)" in site.submit("shard:6,mode:sm").refusal()
    )
    assert site.submit("shard:7,mode:sm").accepted()


@pytest.fixture(scope="module")
def drivers():
    both = [(f"t{branch}", gpus(1), branch) for branch in (550, 615, 620, None)]
    both += [(f"s{branch}", gpus(1, mode=SM), branch) for branch in (550, 580)]
    return [node(name, specs, branch, ("gpu", name)) for name, specs, branch in both]


@pytest.mark.parametrize(
    ("gres", "excluded"),
    [
        ("gpu_mem:2G", "s550,s580"),
        ("gpu_mem:sm:2G", "t550,t615,t620,tNone,s550"),
        ("gpu_mem:2G,gpu_mem_limit:4G", "t550,tNone,s550,s580"),
        ("gpu_mem:2G,gpu_weight:2", "t550,t615,tNone,s550,s580"),
    ],
)
def test_nodes_whose_driver_cannot_honour_an_option_are_excluded(make_site, drivers, gres, excluded):
    assert placed(make_site(drivers).submit(gres))[1] == excluded


def test_an_option_that_no_driver_honours_is_refused(make_site, drivers):
    site = make_site(drivers)
    message = site.submit("gpu_mem:2G,gpu_weight:2", partition="t615").refusal()
    assert "gpu_weight needs NVIDIA driver 620 or later, which no node in partition 't615' has" in message
    assert "mode:sm needs NVIDIA driver 555" in site.submit("gpu_mem:sm:2G", partition="s550").refusal()
    unknown = make_site([node("n1", gpus(1), None)])
    assert "set `driver` in fraction.yaml" in unknown.submit("gpu_mem:2G,gpu_frac_limit:50").refusal()
    assert "set sm_gpus" in unknown.submit("gpu_mem:sm:2G").refusal()


def test_a_site_that_demands_hard_caps_excludes_drivers_known_to_be_old(make_site, drivers):
    site = make_site(drivers, enforcement="hard")
    assert placed(site.submit("gpu_mem:2G"))[1] == "t550,s550,s580"
    assert "demands hard caps" in site.submit("gpu_mem:2G", partition="t550").refusal()


@pytest.mark.parametrize(
    ("gres", "expected"),
    [
        ("gpu:h100:1", ("gres/gpu:1", "a1,m1")),
        ("nvme:1,gpu:h100:3", ("gres/nvme:1,gres/gpu:3", "a1,m1")),
        ("gpu:h100_sm:1", ("gres/gpu:h100_sm:1", None)),
        ("gpu:a100:2", ("gres/gpu:a100:2", None)),
        ("gpu:2", ("gres/gpu:2", None)),
        ("gpu:h100:9", ("gres/gpu:h100:9", None)),
    ],
)
def test_a_model_still_names_all_its_whole_gpus(split_site, gres, expected):
    assert placed(split_site.submit(gres)) == expected


def test_a_model_works_in_the_other_gpu_options(split_site):
    job = split_site.submit(tres_per_job="gres/gpu:h100:6", tres_per_task="cpu=2,gres/gpu:h100=1").accepted()
    assert (job["tres_per_job"], job["tres_per_task"]) == ("gres/gpu:6", "cpu=2,gres/gpu:1")


def test_beside_another_model_a_whole_gpu_job_gets_one_type_or_is_told_what_to_type(make_site):
    site = make_site([node("n1", gpus(2) + gpus(1, mode=SM, gres_type="h100_sm") + gpus(1, "a100"))])
    assert placed(site.submit("gpu:h100:2")) == ("gres:gpu:h100:2", None)
    assert placed(site.submit("gpu:h100:1,gpu:a100:1")) == ("gres:gpu:h100:1,gres:gpu:a100:1", None)
    assert "the types h100, h100_sm" in site.submit("gpu:h100:3").refusal()


def test_remembered_answers_are_those_of_a_first_submission(make_site, drivers):
    nodes = [*drivers, node("a1", gpus(1, "a100")), node("a2", gpus(2, "a100", mode=SM))]
    site = make_site(nodes)
    sizes = ["gpu_mem:1G", "gpu_mem:2G", "gpu_mem:38.75G", "gpu_mem:39G", "gpu:a100:1,gpu_frac:20"]
    options = ["", ",mode:sm", ",gpu_mem_limit:38.75G", ",gpu_mem_limit:50G", ",gpu_weight:2"]
    requests = [size + option for size in sizes for option in options]
    for gres in requests:
        assert site.submit(gres, after=requests) == site.submit(gres)
