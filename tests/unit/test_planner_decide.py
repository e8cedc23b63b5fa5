"""The service's decisions in states that are hard to bring about on a live cluster."""

import json
from dataclasses import replace

import pytest

from slurm_fraction.core.config import Config, PlannerSettings
from slurm_fraction.core.request import Mode, Request, SubmittedFraction
from slurm_fraction.core.resources import shipped
from slurm_fraction.planner import heartbeat
from slurm_fraction.planner.hold import HOLD_SECONDS
from slurm_fraction.planner.live.constraints import has_features
from slurm_fraction.planner.live.decide import Switches, decide
from slurm_fraction.planner.live.picture import tasks, whole_address
from slurm_fraction.planner.live.release import release
from slurm_fraction.planner.live.setbacks import Setbacks
from slurm_fraction.planner.live.snapshot import GresPerNode, NodeSnapshot, QueueEntry, Snapshot
from slurm_fraction.slurm.jobs.lookup import SlurmJob as Allocation
from slurm_fraction.slurm.nodes.node_gpus import NodeGpu
from slurm_fraction.slurm.nodes.partitions import Reservation

NOW = 1_800_000_000
BOTH = Switches(order=True, place=True, steering=True, max_boost=1000, shard_mib=256)
PARTITIONS = frozenset(["gpu"])


def node(*taken, name="n1", model="h100", shards=100):
    gpus = tuple(NodeGpu(at, f"{model}_g{at}", shards, used, False) for at, used in enumerate(taken))
    return NodeSnapshot(name, gpus, partitions=PARTITIONS)


def held(number, shards=40, mode="timeslice", per_node=1, model=None, ceiling=0, **fields):
    request = Request(Mode(mode), burst_mib=ceiling * 256 or None)
    asked = SubmittedFraction(shards * 256, request, gpus_per_node=per_node, model=model)
    gres = (GresPerNode("shard", None, shards),)
    entry = QueueEntry(number, str(number), gres=gres, submitted=asked, partitions=PARTITIONS)
    return replace(entry, **{"submit": NOW, "begin": NOW + HOLD_SECONDS, "limit": 600, **fields})


def sent(number, shards=40, mode="timeslice", gpu=0, **fields):
    gres = (GresPerNode("shard", f"h100_g{gpu}", shards),)
    return held(
        number,
        shards,
        mode,
        **{"gres": gres, "required_nodes": "n1", "begin": NOW, "reason": "None", **fields},
    )


def running(number, shards=40, mode="timeslice", gpu=0, **fields):
    return sent(number, shards, mode, gpu, pending=False, node_list="n1", end=NOW + 600, **fields)


def snapshot(nodes, jobs, now=NOW, **fields):
    allocations = {
        job.id: Allocation(
            job.id,
            job.address,
            0,
            "RUNNING",
            0,
            0,
            0,
            "",
            {"n1": {int(job.gres[0].type[-1]): job.gres[0].count}},
            {},
        )
        for job in jobs
        if not job.pending
    }
    return Snapshot(now, tuple(nodes), tuple(jobs), allocations, **fields)


def decisions(nodes, jobs, switches=BOTH, setbacks=None, **fields):
    found = decide(snapshot(nodes, jobs, **fields), switches, setbacks or Setbacks())
    return {decision.job: decision for decision in found}


def actions(*arguments, **options):
    return {job: decision.action for job, decision in decisions(*arguments, **options).items()}


def test_one_update_names_the_gpus_and_ends_the_hold():
    assert decisions([node(0, 0)], [held(1, per_node=2)])["1"].updates == (
        ("Gres=shard:h100_g0:40,shard:h100_g1:40", "ReqNodeList=n1", "StartTime=now", "SiteFactor=1000"),
    )


@pytest.mark.parametrize(("spread", "gpus", "reason"), [(True, 6, "fewest jobs"), (False, 1, "wastes least")])
def test_six_fractions_on_idle_nodes(spread, gpus, reason):
    nodes = [node(0, 0, 0, 0), node(0, 0, 0, 0, name="n2")]
    found = decisions(nodes, [held(job, 12) for job in range(6)], replace(BOTH, spread=spread)).values()
    assert len({(decision.nodes, decision.gpus) for decision in found}) == gpus
    assert all(reason in decision.reason for decision in found)


def test_a_queue_in_one_partition_packs_no_fractions_in_another():
    other = frozenset(["other"])
    nodes = [node(0, 0), replace(node(0, name="n2"), partitions=other)]
    found = decisions(
        nodes, [held(1, 10), held(2, 10), *(held(job, 90, partitions=other) for job in range(3, 9))]
    )
    assert found["1"].gpus != found["2"].gpus


def test_a_heterogeneous_job_is_sent_by_excluding_the_other_nodes():
    nodes = [node(0), node(0, name="n2")]
    assert decisions(nodes, [held(1, address="1+0")])["1+0"].updates == (
        ("Gres=shard:h100_g0:40", "StartTime=now", "ExcNodeList=n2", "SiteFactor=1000"),
    )
    job = sent(1, address="1+0", required_nodes="", excluded_nodes="n2", site_factor=1000)
    assert decisions(nodes, [job])["1+0"].updates == ()


def test_the_components_of_a_heterogeneous_job_get_different_nodes():
    found = decisions([node(0), node(0, name="n2")], [held(1, address="1+0"), held(2, address="1+1")])
    assert [decision.nodes for decision in found.values()] == [("n1",), ("n2",)]


def test_after_a_restart_a_job_that_was_sent_keeps_its_room_and_its_mode():
    found = decisions([node(0)], [sent(1, 60, site_factor=1000), held(2, 10, "sm"), held(3, 50)])
    assert (found["1"].action, found["1"].updates) == ("start", ())
    assert (found["2"].action, found["2"].updates) == ("wait", ())
    assert found["3"].action != "start"


def test_a_job_that_points_at_the_other_mode_or_at_no_gpu_is_taken_back():
    found = decisions([node(40, 0)], [running(1), sent(2, mode="sm"), held(3, begin=NOW)])
    for job in "23":
        assert found[job].updates == ((f"StartTime=uts{NOW + HOLD_SECONDS}", "SiteFactor=0"),)


def test_a_gpu_with_an_unknown_tenant_is_left_alone():
    assert decisions([node(10, 0)], [held(1, 10)])["1"].gpus == ("h100_g1",)


def test_a_job_is_not_queued_for_a_gpu_that_the_other_mode_still_uses():
    assert actions([node(80)], [running(1, 80), held(2, mode="sm")]) == {"2": "wait"}
    assert actions([node(80)], [running(1, 80), held(2)]) == {"2": "queue"}


def test_the_model_and_the_burst_ceiling_choose_among_gpus():
    nodes = [node(0, model="l4", shards=50), node(0, name="n2")]
    for job in (held(1, model="h100"), held(1, ceiling=60)):
        assert decisions(nodes, [job])["1"].nodes == ("n2",)


def test_a_coming_reservation_stops_only_the_jobs_that_would_reach_into_it():
    window = Reservation("maintenance", NOW + 1000, NOW + 2000, frozenset(["n1"]))
    jobs = [held(1, limit=1200), held(2, limit=900)]
    assert actions([node(0)], jobs, reservations=(window,)) == {"1": "wait", "2": "start"}


def test_reserved_gpus_close_their_node_and_reserved_cores_do_not():
    cores = Reservation("few", NOW - 1, NOW + 2000, frozenset(["n1"]), partial=True)
    assert actions([node(0)], [held(1)], reservations=(cores,)) == {"1": "start"}
    assert actions([node(0)], [held(1)], reservations=(replace(cores, some_gpus=True),)) == {"1": "wait"}


def test_without_order_slurms_priority_decides_and_none_is_changed():
    jobs = [held(1, 80, limit=60, submit=NOW - 99), held(2, 80, limit=9000, priority=5)]
    assert actions([node(0)], jobs)["1"] == "start"
    found = decisions([node(0)], jobs, replace(BOTH, order=False))
    assert found["2"].action == "start"
    assert "SiteFactor" not in str([decision.updates for decision in found.values()])


def test_without_place_no_job_is_sent():
    assert decisions([node(0)], [held(1)], replace(BOTH, place=False))["1"].updates == ()


def test_a_job_that_slurm_never_starts_gives_up_its_gpu_for_a_while():
    setbacks, jobs = Setbacks(), [sent(1, 80)]
    seen = [actions([node(0)], jobs, setbacks=setbacks, now=NOW + at)["1"] for at in (0, 91, 92, 160)]
    assert seen == ["start", "start", "hold", "start"]


def test_an_owner_at_a_limit_gets_one_try_for_each_job_that_ends():
    setbacks, queue = Setbacks(), [held(3, 10), held(4, 10)]
    jobs = [running(1, 10), sent(2, 10, reason="QOSMaxJobsPerUserLimit"), *queue]
    assert actions([node(10)], jobs, setbacks=setbacks) == {"2": "hold", "3": "wait", "4": "wait"}
    assert actions([node(0)], queue, setbacks=setbacks) == {"3": "start", "4": "wait"}


def test_release_keeps_a_job_held_rather_than_mix_modes():
    state = snapshot([node(40)], [running(1), held(2, mode="sm"), held(3, 90)])
    found = release(state, steering=True, shard_mib=256)
    assert {decision.job: decision.action for decision in found} == {"2": "hold", "3": "queue"}


@pytest.mark.parametrize(
    ("constraint", "met"),
    [
        *(("", True), ("a", True), ("c", False), ("a&b", True), ("a,c", False), ("c|b", True)),
        *(
            ("(c|a)&b", True),
            ("a|b&c", False),
            ("[c|a]", True),
            ("[c*1&a*2]", True),
            ("[(a&c)*1&d*1]", False),
        ),
    ],
)
def test_constraints(constraint, met):
    assert has_features(frozenset("ab"), constraint) is met


def test_array_addresses():
    assert list(tasks("7_[1,4-8:2,11-1...%2]")) == ["7_1", "7_4", "7_6", "7_8"]
    assert [whole_address(a) for a in ("7_[1,4-8,1...%2]", "7_3", "7+1")] == ["7_[1,4-8]", "7_3", "7+1"]


def test_job_submit_holds_for_as_long_as_the_planner_expects():
    assert f"HOLD_SECONDS = {HOLD_SECONDS}\n" in shipped("etc/lua/place/planner_hold.lua").read_text()


def test_the_heartbeat(tmp_path):
    path = tmp_path / "beat.json"
    config = Config(planner=PlannerSettings(order=True, heartbeat=str(path)))
    assert heartbeat.health(Config()) is None
    assert heartbeat.health(config).state == "down"
    heartbeat.beat(config)
    assert heartbeat.health(config).state == "up"
    note = json.loads(path.read_text())
    path.write_text(json.dumps({**note, "host": "other", "time": note["time"] - 500}))
    assert "its last pass on other was" in heartbeat.health(config).message
    heartbeat.beat(config, problem="no slurmctld")
    assert "down: its last pass failed: no slurmctld" in heartbeat.health(config).message
    path.write_text("[")
    assert heartbeat.health(config).state == "unknown"


def test_no_fraction_is_sent_to_an_unfit_gpu_or_left_waiting_for_one():
    def with_fault(*taken):
        first, *others = node(*taken).gpus
        return [replace(node(), gpus=(replace(first, unfit="it is lost"), *others))]

    assert decisions(with_fault(0, 0), [held(1)])["1"].gpus == ("h100_g1",)
    assert actions(with_fault(0), [held(1)]) == {"1": "wait"}
    assert actions(with_fault(0, 0), [sent(1)]) == {"1": "hold"}
