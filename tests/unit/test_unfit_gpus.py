"""What is asked of Slurm for an unfit GPU. tests/slurm/test_unfit_gpus.py shows it on a real cluster."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_fraction.slurm.jobs.other_nodes import can_do_without
from slurm_fraction.slurm.jobs.requeued import Requeued
from slurm_fraction.slurm.nodes import agent_note
from slurm_fraction.slurm.nodes.node_entry import NodeEntry
from slurm_fraction.slurm.nodes.unfit_gpus import causes_in, drain_updates, drained_in, published_in, showing

NOTE = "[slurm-fraction: GPU 1 is unfit: lost]"
GPU_1 = ["TresName=gres/gpu", "NodeName=n1", "Index=1"]
RUNNING = agent_note.Running("0.2.0", "0badf00d", 1_800_000_000)

OBJECTS = st.builds(
    lambda members, indent, pad: pad + json.dumps(members, indent=indent).replace("1.1", "1.10") + pad,
    st.dictionaries(st.text(max_size=4), st.sampled_from([1.1, "}", "é", {"a": []}, None])),
    st.sampled_from([None, 2]),
    st.sampled_from(["", " ", "\n"]),
)
TEXTS = st.text(max_size=20) | OBJECTS | st.sampled_from(["{ }", "[1]", "{broken", "1.10", "a ", "caf\udce9"])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(weight=st.integers(0, 1_000_000_000) | st.integers(2**31, 2**32 - 17), comment=TEXTS, extra=TEXTS)
def test_whatever_a_site_has_set_comes_back_exactly(weight, comment, extra):
    own = NodeEntry("n1", weight, comment, extra)
    ours = replace(showing(own, {1: "lost"}), extra=agent_note.with_note(extra, str(RUNNING)))
    assert (published_in(ours.comment), agent_note.running_in(ours.extra)) == ({1: "lost"}, RUNNING)
    assert ours.weight >= max(weight, 100_000_000)
    assert showing(ours, {1: "lost"}) == ours
    stopped = replace(ours, extra=agent_note.with_note(ours.extra, agent_note.STOPPED))
    assert agent_note.says_stopped(stopped.extra)
    assert agent_note.as_the_site_set_it(ours) == agent_note.as_the_site_set_it(stopped) == own


@settings(derandomize=True, deadline=None)
@given(extra=OBJECTS, indent=st.sampled_from([None, 1]), sort_keys=st.booleans())
def test_json_stays_json_even_if_a_script_writes_it_anew(extra, indent, sort_keys):
    marked = json.loads(agent_note.with_note(extra, str(RUNNING)))
    assert marked == {**json.loads(extra), "slurm_fraction": str(RUNNING)}
    rewritten = json.dumps({**marked, "zone": 2}, indent=indent, sort_keys=sort_keys)
    assert agent_note.running_in(rewritten) == RUNNING
    assert json.loads(agent_note.without_note(rewritten)) == {**json.loads(extra), "zone": 2}


def test_what_the_site_has_set_meanwhile_is_kept():
    changed = NodeEntry("n1", 7, f"before {NOTE} after")
    assert showing(changed, {}) == NodeEntry("n1", 7, "before after")


def test_the_marks_of_version_0_1_are_taken_back():
    comment = f"mine {NOTE} [slurm-fraction: the weight was 5]"
    old = NodeEntry("n1", 1_000_000_000, comment, '{"a": 1, "slurm_fraction": "agent 0.1.0 with ab at 17"}')
    assert agent_note.running_in(old.extra).version == "0.1.0"
    assert agent_note.as_the_site_set_it(old) == NodeEntry("n1", 5, "mine", '{"a": 1}')


def described(**lines):
    more = "".join(f"   {key}={value}\n" for key, value in lines.items())
    return f"NodeName=n1\n   State=IDLE Weight=5 Owner=N/A\n{more}   Extra={{}}\n\n"


def test_a_cause_cannot_end_its_note_or_pass_for_a_field():
    comment = showing(NodeEntry("n1"), {0: "a]\n   State=DOWN"}).comment
    assert causes_in(described(Comment=f"two\nlines {comment}")) == {0: "a     State DOWN"}


@pytest.mark.parametrize("gpu", ["gpu", "gres/gpu", "gres/gpu:h100"])
def test_on_slurm_26_11_only_our_own_drain_is_resumed_and_no_reason_is_overwritten(gpu):
    listed = f"{gpu}(IDX:0,2-3)(ecc (twice)),{gpu}(IDX:1)(slurm-fraction),cpu(IDX:4)(hot),tgpu(IDX:5)(odd)"
    drained = drained_in(described(DrainedTRES=listed))
    assert sorted(drained) == [0, 1, 2, 3]
    assert drain_updates("n1", drained, []) == [[*GPU_1, "Action=Resume"]]
    assert drain_updates("n1", drained, [0, 1]) == []
    assert drain_updates("n1", {}, [1]) == [[*GPU_1, "Action=Drain", "Reason=slurm-fraction"]]
    assert causes_in(described(DrainedTRES=f"{gpu}(IDX:0)(ecc)")) == {0: "it is drained (ecc)"}


def test_a_drained_gpu_needs_no_raised_weight():
    assert showing(NodeEntry("n1", 5), {1: "lost"}, drained=[1]) == NodeEntry("n1", 5, NOTE)


HERE = NodeEntry(
    "n1",
    1,
    "",
    "",
    "IDLE",
    frozenset(["gpu"]),
    "gpu:h100:1,shard:h100:310",
    frozenset(["ib", "old"]),
    64,
    1000,
)
A100 = {"gres": "gpu:a100:1,shard:a100:310"}
JOB = Requeued("7", frozenset(["gpu"]), features=frozenset(["ib"]), cpus=8, ram_mib=100, typed=True)


@pytest.mark.parametrize(
    ("job", "other", "can"),
    [
        ({}, {"cpus": 8, "ram_mib": 100, "features": {"ib"}}, True),
        ({"typed": False}, A100, True),
        ({}, A100, False),
        ({}, {"gres": "gpu:h100:1,shard:h100:19"}, False),
        ({}, {"gres": ""}, False),
        ({}, {"comment": NOTE}, False),
        ({}, {"state": "IDLE+DRAIN"}, False),
        ({}, {"partitions": ("other",)}, False),
        ({}, {"features": {"old"}}, False),
        ({}, {"cpus": 7}, False),
        ({}, {"ram_mib": 99}, False),
        ({"reservation": "course"}, {}, False),
    ],
)
def test_a_node_is_excluded_only_if_another_could_run_the_job(job, other, can):
    nodes = [replace(HERE, name="n2", **other)]
    assert can_do_without(HERE, replace(JOB, **job), SimpleNamespace(shards={"n1": {0: 20}}), nodes) is can


def test_a_job_of_two_nodes_needs_two_others():
    run = SimpleNamespace(shards={"n1": {0: 20}, "n2": {0: 20}})
    nodes = [replace(HERE, name=name) for name in ("n2", "n3")]
    assert [can_do_without(HERE, JOB, run, nodes[:count]) for count in (1, 2)] == [False, True]
