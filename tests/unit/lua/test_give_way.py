"""Which fractions wait for a job that backfill overlooks, and which partition a fraction goes to."""

import time

import pytest
from support.lua import gpus, node, request_of

NOW = int(time.time())
YEAR = 365 * 86400


def job(gres, submit, **fields):
    common = {"partition": "gpu", "qos": "normal", "priority": 10, "array_job_id": 0, "min_nodes": 1}
    common["time_limit"] = 0xFFFFFFFF
    return {**common, "tres_per_node": f"gres/{gres}", "submit_time": NOW + submit, **fields}


def running(gres, submit, nodes="n1", **fields):
    return job(gres, submit, job_state=1, start_time=NOW + submit, nodes=nodes, **fields)


def waiting(gres="gpu:1", **fields):
    return job(gres, -500, **{"job_state": 0, "start_time": NOW + YEAR, **fields})


#: Both GPUs of n1 have a fraction, job 3 has passed job 2, and job 4 has both GPUs of n2.
STARVED = {"1": running("shard:20", -900), "2": waiting(), "3": running("shard:20", -100)}
STARVED["4"] = running("gpu:2", -800, "n2")


@pytest.fixture(scope="module")
def site(make_site):
    nodes = [node(name, gpus(2), partitions=("gpu", "twin")) for name in ("n1", "n2")]
    nodes.append(node("a1", gpus(2, "a100"), partitions=("old",)))
    return make_site(nodes, release=(26, 5), backfill_minutes=1440)


@pytest.mark.parametrize(
    ("changes", "fields", "expected"),
    [
        ({}, {}, "after:2"),
        ({}, {"time_limit": 1441}, "after:2"),
        ({}, {"time_limit": 0xFFFFFFFF}, "after:2"),
        ({}, {"partition": "twin"}, "after:2"),
        ({}, {"dependency": "afterok:1"}, "afterok:1,after:2"),
        ({"2": waiting("shard:300")}, {}, "after:2"),
        ({"2": waiting("gpu:h100:1", job_state=0x2000)}, {}, "after:2"),
        ({"2": waiting(array_job_id=2)}, {}, "after:2_0:2_1"),
        ({"5": waiting(priority=11)}, {}, "after:5"),
        ({"5": waiting()}, {}, "after:2"),
        ({}, {"dependency": "0"}, "after:2"),
        ({"2": waiting(priority=20, qos="high")}, {"default_qos": "normal"}, "after:2"),
        ({"1": running("gpu:1", -900, "n[1-2]"), "4": running("gpu:1", -800, "n2")}, {}, "after:2"),
    ],
)
def test_a_long_fraction_waits_for_a_job_that_fractions_starve(site, changes, fields, expected):
    outcome = site.submit("gpu_mem:5G", jobs={**STARVED, **changes}, **fields)
    assert outcome.accepted()["dependency"] == expected
    first = expected.rpartition("after:")[2][0]
    assert f"waits until job {first} has started" in outcome.message
    assert f";after={first}" in request_of(outcome.job)


@pytest.mark.parametrize(
    ("changes", "fields"),
    [
        pytest.param({}, {"time_limit": 1440}, id="backfill can judge it"),
        pytest.param({}, {"reservation": "class"}, id="it has a reservation"),
        pytest.param({}, {"qos": "urgent"}, id="it may outrank the other"),
        pytest.param({}, {"partition": "old"}, id="it goes to other nodes"),
        pytest.param({}, {"dependency": "afterok:1?afterok:3"}, id="its dependencies cannot take another"),
        pytest.param({}, {"is_stale": True}, id="Slurm's table is not safe to read"),
        pytest.param({"2": waiting(start_time=NOW + 3600)}, {}, id="backfill keeps room"),
        pytest.param({"2": waiting(start_time=0)}, {}, id="the other waits for a limit"),
        pytest.param({"2": waiting(priority=0)}, {}, id="the other is held"),
        pytest.param({"2": waiting(priority=9)}, {}, id="fractions outrank the other"),
        pytest.param({"2": waiting(resv_name="later")}, {}, id="the other waits for its reservation"),
        pytest.param({"2": waiting("gpu:2")}, {}, id="the other needs two GPUs"),
        pytest.param({"2": waiting(min_nodes=2)}, {}, id="the other needs two nodes"),
        pytest.param({"2": waiting("gpu:a100:1")}, {}, id="the other needs another model"),
        pytest.param({"2": waiting("shard:20")}, {}, id="the other is no larger"),
        pytest.param({"2": waiting("nvme:1")}, {}, id="the other needs no GPU"),
        pytest.param({"3": running("shard:20", -600)}, {}, id="no fraction has passed the other"),
        pytest.param({"4": running("shard:20", -50, "n2")}, {}, id="a GPU is empty"),
        pytest.param({"4": running("gpu:2", -800, "a1")}, {}, id="a node is idle"),
        pytest.param(
            {"3": running("shard:20", -100, qos="short", time_limit=60)},
            {"qos": "short"},
            id="its QOS may give it a short limit",
        ),
        pytest.param({"4": running("gpu:2", -50, "n2")}, {}, id="whole GPUs change hands"),
        pytest.param(
            {"2": waiting(array_job_id=2), "4": running("gpu:2", -800, "n2", array_job_id=2)},
            {},
            id="the array has a GPU",
        ),
    ],
)
def test_no_other_fraction_waits(site, changes, fields):
    outcome = site.submit("gpu_mem:5G", jobs={**STARVED, **changes}, **fields)
    assert (outcome.accepted().get("dependency"), outcome.message) == (fields.get("dependency"), "")


def test_the_partitions_default_time_stands_for_a_missing_limit(make_site):
    site = make_site([node("n1", gpus(2))], release=(26, 5), backfill_minutes=1440)
    site.partitions["gpu"]["default_time"] = 60
    assert "dependency" not in site.submit("gpu_mem:5G", jobs=STARVED).accepted()
    assert site.submit("gpu_mem:5G", jobs=STARVED, time_limit=2000).accepted()["dependency"] == "after:2"


def test_a_resized_fraction_still_says_whom_it_waits_for(site):
    queued = site.submit("gpu_mem:5G", jobs=STARVED).accepted()
    changed = site.modify(queued, tres_per_node="gres/gpu_mem:6G").accepted()
    assert request_of(changed).endswith(";after=2")
    assert "req_mib=6144" in request_of(changed)


def test_a_job_without_a_fraction_never_waits(site):
    assert "dependency" not in site.submit("gpu:1", jobs=STARVED).accepted()
    assert "dependency" not in site.submit(jobs=STARVED).accepted()


@pytest.fixture
def twinned(make_site):
    nodes = [node(name, gpus(2), partitions=("gpu", "shared", "debug")) for name in ("n1", "n2")]
    return make_site(nodes, fraction_partitions={"gpu": "shared"})


@pytest.mark.parametrize(
    ("gres", "fields", "expected"),
    [
        ("gpu_mem:5G", {}, "shared"),
        ("gpu_mem:5G", {"partition": "gpu"}, "shared"),
        ("gpu_mem:5G", {"partition": "debug,gpu,shared"}, "debug,shared"),
        ("gpu_mem:5G", {"partition": "debug"}, "debug"),
        ("gpu_mem:5G", {"partition": "gpu", "reservation": "class"}, "gpu"),
        ("gpu:1", {"partition": "gpu"}, "gpu"),
        (None, {}, None),
    ],
)
def test_only_fractions_go_to_the_fraction_partition(twinned, gres, fields, expected):
    assert twinned.submit(gres, **fields).accepted().get("partition") == expected


@pytest.mark.parametrize("name", ["gpu", "shared"])
def test_a_fraction_stays_where_either_partition_is_closed(twinned, name):
    twinned.partitions[name]["state_up"] = 1
    assert twinned.submit("gpu_mem:5G", partition="gpu").accepted()["partition"] == "gpu"
    del twinned.partitions[name]
    assert twinned.submit("gpu_mem:5G", partition="gpu").accepted()["partition"] == "gpu"
