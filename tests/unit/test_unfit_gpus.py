"""What is asked of Slurm for an unfit GPU. tests/slurm/test_unfit_gpus.py shows it on a real cluster."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from slurm_fraction.slurm.nodes import NodeGpu, NodeState
from slurm_fraction.slurm.requeued import Requeued, can_do_without
from slurm_fraction.slurm.unfit_gpus import LAST_RESORT_WEIGHT, causes_in, updates

NOTE = "[slurm-fraction: GPU 1 is unfit: lost]"
GPU_1 = ["TresName=gres/gpu", "NodeName=n1", "Index=1"]
ONE_LOST, ALL_FIT = {0: None, 1: "lost"}, {0: None, 1: None}


def described(weight=5, **lines):
    more = "".join(f"   {key}={value}\n" for key, value in lines.items())
    return f"NodeName=n1\n   State=IDLE Weight={weight} Owner=N/A\n{more}   Extra={{}}\n\n"


def test_nothing_is_written_that_slurm_has_already():
    assert updates("n1", described(Comment="two\nlines"), ALL_FIT, False) == []
    published = described(LAST_RESORT_WEIGHT, Comment=f"{NOTE} [slurm-fraction: the weight was 5]")
    assert updates("n1", published, ONE_LOST, False) == []


def test_a_weight_that_the_site_has_set_meanwhile_is_kept():
    changed = described(7, Comment=f"before {NOTE} [slurm-fraction: the weight was 5] after")
    assert updates("n1", changed, ALL_FIT, False) == [["NodeName=n1", "Comment=before after"]]


def test_a_cause_cannot_end_its_note_or_pass_for_a_field():
    ((_, comment, _),) = updates("n1", described(), {0: "a]\n   State=DOWN"}, False)
    assert causes_in(described(Comment=comment.partition("=")[2])) == {0: "a     State DOWN"}


def test_slurm_26_11_drains_the_gpu_and_only_our_own_drain_is_resumed():
    assert updates("n1", described(), ONE_LOST, True) == [
        ["NodeName=n1", f"Comment={NOTE}"],
        [*GPU_1, "Action=Drain", "Reason=slurm-fraction"],
    ]
    drained = described(DrainedTRES="gres/gpu(IDX:0)(ecc),gres/gpu(IDX:1)(slurm-fraction),cpu(IDX:2)(hot)")
    assert updates("n1", drained, ALL_FIT, False) == [[*GPU_1, "Action=Resume"]]
    assert causes_in(drained)[0] == "it is drained (ecc)"


def test_a_fault_of_every_gpu_drains_none():
    ((_, _, weight),) = updates("n1", described(), {0: "no MPS", 1: "no MPS"}, True)
    assert weight == f"Weight={LAST_RESORT_WEIGHT}"


GPU = NodeGpu(0, "h100", 310, 0, False)
HERE = NodeState("n1", None, ("gpu",), True, 0, (GPU,), frozenset(), frozenset(["ib", "old"]), 64, 1000)
JOB = Requeued("7", frozenset(["gpu"]), features=frozenset(["ib"]), cpus=8, ram_mib=100, typed=True)


@pytest.mark.parametrize(
    ("job", "other", "can"),
    [
        ({}, {"cpus": 8, "ram_mib": 100, "features": {"ib"}}, True),
        ({"typed": False}, {"gpus": (replace(GPU, gres_type="a100"),)}, True),
        ({}, {"gpus": (replace(GPU, gres_type="a100"),)}, False),
        ({}, {"gpus": (replace(GPU, shards=19),)}, False),
        ({}, {"gpus": (replace(GPU, unfit="lost"), GPU)}, False),
        ({}, {"closed": "drain"}, False),
        ({}, {"partitions": ("other",)}, False),
        ({}, {"features": {"old"}}, False),
        ({}, {"cpus": 7}, False),
        ({}, {"ram_mib": 99}, False),
        ({"reservation": "course"}, {}, False),
    ],
)
def test_a_node_is_excluded_only_if_another_could_run_the_job(job, other, can):
    nodes = [HERE, replace(HERE, name="n2", **other)]
    assert can_do_without("n1", replace(JOB, **job), SimpleNamespace(shards={"n1": {0: 20}}), nodes) is can


def test_a_job_of_two_nodes_needs_two_others():
    run = SimpleNamespace(shards={"n1": {0: 20}, "n2": {0: 20}})
    nodes = [replace(HERE, name=name) for name in ("n1", "n2", "n3")]
    assert [can_do_without("n1", JOB, run, nodes[:count]) for count in (2, 3)] == [False, True]
