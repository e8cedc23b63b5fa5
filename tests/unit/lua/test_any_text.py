"""Whatever a user or an admin writes, the plugins neither throw nor run it."""

from __future__ import annotations

import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.lua import gpus, node, submitted

from slurm_fraction.core.config import Config, Model
from slurm_fraction.core.errors import FractionError
from slurm_fraction.site.files import templates
from slurm_fraction.site.hooks import lua_settings
from slurm_fraction.site.inventory import gres_names

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=80)

# C strings have no NUL.
anything = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12)
values = st.sampled_from(
    ["2G", "20G", "1", "2", "25", "0.5", "sm", "timeslice", "h100", "small", "1e9", "%s", "."]
)
names = st.sampled_from([*gres_names.GRES_NAMES, "shard", "gpu", "gres/gpu_mem", "nvme"])
items = st.builds(
    lambda name, parts: ":".join([name, *parts]), names, st.lists(values | anything, max_size=3)
)
requests = st.builds(
    lambda size, rest: ",".join([*size, *rest]),
    st.lists(st.sampled_from(["gpu_mem:20G", "gpu_frac:25", "shard:8"]), max_size=1),
    st.lists(items | anything, max_size=3),
)
node_lists = st.none() | st.text("n0123[]-, ", max_size=12) | anything


@SEEDED
@given(gres=requests, comment=anything, nodes=node_lists)
def test_any_request_is_refused_or_becomes_shards_with_a_record(site, gres, comment, nodes):
    outcome = site.submit(tres_per_node=gres, comment=comment, req_nodes=nodes)
    if outcome.code:
        assert "\n" not in outcome.refusal()
        return
    job = outcome.accepted()
    names_left = {re.split("[:=]", item.split("gres:")[-1])[0] for item in job["tres_per_node"].split(",")}
    assert not names_left & set(gres_names.GRES_NAMES)
    assert ("shard" in names_left) == (submitted(job) is not None)
    assert not {"shard", "gpu"} <= names_left


@SEEDED
@given(gres=requests, nodes=node_lists, command=st.sampled_from(["srun", "sbatch"]), in_job=st.booleans())
def test_clients_and_updates_never_throw(split_site, gres, nodes, command, in_job):
    sent = split_site.client(
        command, gres, {"SLURM_JOB_ID": "1"} if in_job else None, gpus=nodes, nodes=nodes
    )
    assert "internal error" not in sent.message
    record = {"tres_per_node": "gres/shard:8", "tres_per_socket": f"sf1/{gres}:0"}
    assert split_site.modify(record, exc_nodes=nodes, req_nodes=nodes).log == ""
    assert split_site.modify({}, tres_per_node=gres).log == ""


@SEEDED
@given(text=st.text(max_size=30) | st.text("\"\\'[]=\n\r019-", max_size=12))
def test_configured_text_stays_text(site, text):
    assert site.evaluate(f"return {{{templates.literal(text)}}}") == [text]


def test_names_that_look_like_code_do_no_harm(make_site):
    code = '"]=os.exit(9)--]]\n'
    nodes = [node("n1", gpus(1, code, shards=8), partitions=("gpu", code))]
    site = make_site(nodes, profiles={code: code})
    assert site.submit("gpu_mem:1G").accepted()["tres_per_node"] == "gres:shard:4"


@pytest.mark.skipif(not shutil.which("lua5.1"), reason="needs a Lua interpreter")
@pytest.mark.parametrize(
    ("profiles", "words"),
    [
        ({"small": "gpu_mem:10"}, "profile 'small': gpu_mem:10: the size needs a unit"),
        ({"small": "gpu_mem:1G,mod:sm"}, "did you mean 'mode'?"),
        ({"small": "gpu:a100:1"}, "model 'a100'"),
        ({"small": ""}, "it is empty"),
        ({"a": "gpu_mem:b", "b": "gpu_mem:a"}, "cannot name another profile"),
        ({"10g": "gpu_mem:10G"}, "reads as a size"),
        ({"sm": "gpu_mem:10G"}, "reads as a size or a mode"),
        ({"a,b": "gpu_mem:10G"}, "only letters"),
        ({"a": "gpu_mem:1G", "A": "gpu_mem:2G"}, "given twice"),
    ],
)
def test_a_faulty_profile_is_found_when_configuring(profiles, words):
    config = {"models": {"h100": Model(81920)}}
    lua_settings.check_profiles(Config(profiles={"1g.10gb": "gpu:h100:1,gpu_mem:sm:10G"}, **config))
    with pytest.raises(FractionError, match=re.escape(words)):
        lua_settings.check_profiles(Config(profiles=profiles, **config))
