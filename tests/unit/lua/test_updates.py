"""`scontrol update`, and how fractions wait for the planner."""

from __future__ import annotations

import os
import time

import pytest
from support.lua import OWNER, gpus, node, request_of

from slurm_fraction.planner.hold import HOLD_SECONDS, is_held

TRES_FIELDS = ("tres_per_node", "tres_per_job", "tres_per_task", "tres_per_socket")


@pytest.fixture(scope="module")
def planned_site(make_site):
    def typed(model):
        return [spec for index in range(2) for spec in gpus(1, model, None, f"{model}_g{index}")]

    return make_site(
        [node("h1", typed("h100")), node("a1", typed("a100"))], release=(24, 11), placement="planner"
    )


@pytest.mark.parametrize("field", TRES_FIELDS)
@pytest.mark.parametrize("gres", ["gres:shard:8", "gres/gpu_mem:2G", "nvme:1,gres:shard:h100:1", "mode:sm"])
def test_an_owner_cannot_make_a_job_a_fraction(site, field, gres):
    assert "submit it again" in site.modify({"tres_per_node": "gres:gpu:1"}, **{field: gres}).refusal()


@pytest.mark.parametrize(
    "change",
    [
        *({field: "gres:gpu:1"} for field in TRES_FIELDS),
        *(
            {"tres_per_node": gres}
            for gres in ("", "gres:nvme:1", "gres:mode:sm", "gres:gpu_mem:sm:9G", "gres:gpu:2,gres:vram:9G")
        ),
        *({"tres_per_socket": text} for text in ("", "sf1/weight/9:0")),
        {"mem_per_tres": "gres:gpu:100"},
        {"ntasks_per_tres": 1},
        {"shared": 0},
    ],
    ids=str,
)
def test_an_owner_cannot_change_a_fraction(site, change):
    assert "submit it again" in site.modify(site.submit("gpu_mem:2G").job, **change).refusal()


@pytest.mark.parametrize(
    "change",
    [{"time_limit": 5}, {"features": "x"}, {"num_tasks": 4}, {"tres_per_task": "cpu=2"}, {"req_nodes": "n2"}],
    ids=str,
)
def test_other_changes_pass(site, change):
    assert site.modify(site.submit("gpu_mem:2G").job, **change).accepted().items() >= change.items()


@pytest.mark.parametrize(
    ("gres", "typed", "stored"),
    [
        ("gpu_mem:2G", "", "n3"),
        ("gpu_mem:2G", "n1", "n3,n1"),
        ("gpu_mem:2G", "n3,n1", "n3,n1"),
        ("vram:sm:2G", "", "n[1-2]"),
    ],
)
def test_new_exclusions_keep_the_pool(site, gres, typed, stored):
    assert site.modify(site.submit(gres).job, exc_nodes=typed).accepted()["exc_nodes"] == stored


def test_new_exclusions_keep_away_old_drivers(make_site):
    site = make_site([node("old", gpus(1), 580), node("new", gpus(1), 615)])
    job = site.submit("gpu_mem:2G,gpu_mem_limit:4G").job
    assert site.modify(job, exc_nodes="").accepted()["exc_nodes"] == "old"


def test_a_node_of_the_other_pool_cannot_be_required(site):
    assert "node n3" in site.modify(site.submit("gpu_mem:2G").job, req_nodes="n[2-3]").refusal()


@pytest.mark.parametrize("change", [{"num_tasks": 4}, {"ntasks_per_node": 2}, {"min_nodes": 2}], ids=str)
def test_more_tasks_cannot_multiply_a_fraction(make_site, change):
    site = make_site([node("n1", gpus(2))], release=(24, 11), sharing=True)
    assert "tied to" in site.modify(site.submit("gpu_mem:2G").job, **change).refusal()


@pytest.mark.parametrize("uid", [0, os.geteuid()])
def test_root_and_slurm_user_may_set_shards(site, uid):
    job = site.submit("gpu_mem:2G").job
    change = {"tres_per_node": "gres:shard:9", "exc_nodes": "n1"}
    assert site.modify(job, uid, **change).accepted().items() >= change.items()
    assert site.modify(job, uid, tres_per_node="gres:gpu_mem:3G").job["tres_per_node"] == "gres:shard:12"
    assert "set shards instead" in site.modify({}, uid, tres_per_node="gres:gpu_mem:3G").refusal()


def test_a_whole_gpu_job_can_still_be_changed(site, split_site):
    assert site.modify({}, tres_per_node="gres:gpu:h100:2").accepted()["tres_per_node"] == "gres:gpu:h100:2"
    assert "only at submission" in split_site.modify({}, tres_per_node="gres/gpu:h100:3").refusal()


def test_a_fraction_waits_for_the_planner(planned_site):
    job = planned_site.submit("gpu:h100:2,gpu_mem:40G").accepted()
    assert (job["tres_per_node"], job["exc_nodes"]) == ("gres/shard:160", "a1")
    assert request_of(job).endswith(";per_node=2;model=h100")
    assert is_held(job["begin_time"], time.time())
    later = int(time.time()) + 86400
    assert planned_site.submit("gpu_mem:2G", begin_time=later).job["begin_time"] == later + HOLD_SECONDS


def test_an_owner_cannot_choose_a_gpu_for_the_planner(planned_site):
    job = planned_site.submit("shard:h100_g1:8,mode:sm").accepted()
    assert job["tres_per_node"] == "gres/shard:8"
    assert is_held(planned_site.modify(job, begin_time=1).accepted()["begin_time"], time.time())
    again = planned_site.modify(job, begin_time=job["begin_time"])
    assert again.accepted()["begin_time"] == job["begin_time"]
    assert "the planner chooses" in planned_site.modify(job, req_nodes="h1").refusal()
    assert planned_site.modify(job, 0, begin_time=1).accepted()["begin_time"] == 1


def test_whole_gpus_do_not_wait_for_the_planner(planned_site):
    job = planned_site.submit("gpu:h100:2").accepted()
    assert (job["tres_per_node"], job["exc_nodes"], job["begin_time"]) == ("gres/gpu:2", "a1", 0)


def test_the_planner_takes_no_deadline(planned_site):
    assert planned_site.client("sbatch", "gpu_mem:2G").accepted()
    assert (
        "--deadline" in planned_site.client("sbatch", "gpu_mem:2G", deadline="2031-01-01T00:00:00").refusal()
    )


def test_new_exclusions_keep_a_job_to_a_model_that_has_no_type(make_site):
    site = make_site([node("h1", gpus(1, gres_type=None)), node("a1", gpus(1, "a100", gres_type=None))])
    job = site.submit("gpu:h100:1,gpu_mem:2G").accepted()
    assert site.modify(job, exc_nodes="x1").accepted()["exc_nodes"] == "a1,x1"


@pytest.mark.parametrize("size", ["gres:gpu_mem:70G", "gres:shard:280", "vram:70G"])
def test_an_owner_can_resize_a_fraction_only_while_it_waits(site, size):
    job, wanted = (site.submit(f"gpu_mem:{gib}G,mode:sm,gpu_sm:9,nvme:1").job for gib in (2, 70))
    change = site.modify(job, tres_per_node=size).accepted()
    assert (change["tres_per_node"], request_of(change)) == (wanted["tres_per_node"], request_of(wanted))
    assert "while it waits" in site.modify({**job, "job_state": 1}, tres_per_node=size).refusal()
    assert "offers 77.5G" in site.modify(job, tres_per_node="gres:gpu_mem:99G").refusal()


def test_only_the_latest_refused_updates_are_kept(site):
    job = {"job_state": 1, "tres_per_node": "gres:shard:8"}
    change = {"tres_per_node": "gres:gpu_mem:4G"}

    def kept(ids):
        calls = [{"job": change, "record": {**job, "job_id": each}, "uid": OWNER} for each in ids]
        for index, call in enumerate(calls):
            call["is_setup"] = index not in (400, len(calls) - 1)
        costs, _, _ = site.measure(calls, 10**6)
        return costs[-1]["kept"] - costs[400]["kept"]

    assert kept(range(1200)) - kept([7] * 1200) < 50_000
