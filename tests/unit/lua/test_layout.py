"""What each folder of etc/lua/ may load, and that no module calls one that has called it."""

import graphlib
import re

import pytest
from support.lua import IN_20G_JOB, SHIPPED, SM, gpus, node

#: Each may also load its own modules, lib/ and the settings.
MAY_LOAD = {
    "lib": "",
    "request": "",
    "options": "request",
    "history": "request",
    "place": "request options history",
    "site_rules": "request options history place",
    "submit": "request options history place site_rules",
    "update": "request options place",
    "client": "request options site_rules",
    "job_submit": "request history site_rules submit update",
    "cli_filter": "client",
}
#: These are started from outside, and so load the loader.
PROGRAMS = {"job_submit", "cli_filter", "request/check_profiles"}
TEXTS = {str(path.relative_to(SHIPPED).with_suffix("")): path.read_text() for path in SHIPPED.rglob("*.lua")}
CODE = {module: re.sub(r"(?m)^ *--.*", "", text) for module, text in TEXTS.items()}
LOADS = {module: set(re.findall(r'\buse\("(.*?)"\)', code)) - {"settings"} for module, code in CODE.items()}

BATCH = {"script": "#!/bin/sh\ntrain\n", "environment": {}, "user_id": 1000, "name": "train"}


def folder(module):
    return module.partition("/")[0]


def forbidden(graph):
    return [
        (module, other)
        for module, others in graph.items()
        for other in others
        if folder(other) not in {folder(module), "lib", *MAY_LOAD[folder(module)].split()}
    ]


def loaded_by(module):
    return {module}.union(*map(loaded_by, LOADS[module]))


def test_a_folder_loads_only_what_it_may():
    assert set(map(folder, CODE)) == set(MAY_LOAD)
    assert forbidden(LOADS) == []


def test_no_module_loads_itself_through_others():
    graphlib.TopologicalSorter(LOADS).prepare()


def test_every_module_is_used():
    from_entry_files = {"lib/loader", "site_rules/knows_shards"}
    assert from_entry_files.union(*map(loaded_by, PROGRAMS)) == set(CODE)


def test_a_client_loads_nothing_that_needs_the_controller():
    assert not {"place", "history", "submit", "update"} & set(map(folder, loaded_by("cli_filter")))


def test_what_guards_against_damaged_files_loads_none():
    assert LOADS["lib/guard"] == LOADS["lib/chain"] == set()


@pytest.mark.parametrize("module", sorted(set(CODE) - PROGRAMS - {"lib/loader"}))
def test_a_module_loads_others_only_at_its_top(module):
    _, body = re.fullmatch(
        r'(?s)\s*(local use = \.\.\.\n(?:local \w+ = use\("[\w/]+"\)[.\w]*\n)+)?(.*)', CODE[module]
    ).groups()
    # The one library from outside is lua-posix.
    body = re.sub(r'"(?:[^"\\\n]|\\.)*"', '""', body.replace('pcall(require, "posix")', ""))
    assert re.findall(r"(?<![\w.])(?:use|dofile|loadfile|loadstring|load|require)\b", body) == []


@pytest.fixture(scope="module")
def traces(make_site):
    """The traces of calls that reach every module, for job_submit and for cli_filter."""
    split = gpus(2) + gpus(1, mode=SM, gres_type="h100_sm")
    nodes = [node("n1", split), node("n2", split), node("w1", gpus(2, mode=None, shards=0))]
    submitted, filtered = [], []
    for how in (
        {"mix_whole_gpus": False},
        {"sharing": True, "backfill_minutes": 1},
        {"placement": "planner"},
    ):
        site = make_site(nodes, release=(24, 11), **how)
        site.is_traced = True
        site.rules = """{
            submit = function(job)
                if job.name == "retry" then job.tres_per_node = "gpu_mem:4G,gpu_retry:1" end
            end,
            modify = function() end,
            pre_submit = function() package.preload.posix = error end,
        }"""
        job = site.submit("gpu_mem:4G,gpu_retry:2", **BATCH).accepted()
        submitted += [
            site.submit(uid=0, comment="sf1_ended_1000_1_1_1:1:done:1:1:1"),
            site.submit(comment="sf1_refused_7"),
            site.submit("gpu_mem:auto", tres_per_job="gres/gpu:2", jobs={}, **BATCH),
            site.submit("gpu_mem:2G", comment="slurm-fraction(unread=gpu_mem:2G)", req_nodes="n1", **BATCH),
            site.submit("gpu:1", **{**BATCH, "name": "retry"}),
            site.submit("gpu:h100:1"),
            site.submit(uid=0, **job),
            site.modify(job, tres_per_node="gpu_mem:8G,gpu_retry:1", exc_nodes=""),
            site.modify({"tres_per_node": "gres/gpu:1"}, tres_per_node="gres/gpu:h100:1", exc_nodes=""),
        ]
        filtered += [
            site.client("sbatch", "gpu_mem:auto"),
            site.client("srun", "gpu_mem:2G", gpus="1"),
            site.client("srun", "gpu_mem:2G", IN_20G_JOB, gpus_per_task="1"),
        ]
    assert [each for each in submitted + filtered if "internal error" in each.log + each.message] == []
    return [each.trace for each in submitted], [each.trace for each in filtered]


def test_no_callback_hides_a_circle(traces):
    calls = {module: set() for module in CODE}
    for trace in (*traces[0], *traces[1]):
        for caller, callee in map(str.split, trace["calls"]):
            calls[caller] |= {callee} - {caller}
    unreached = set(CODE) - PROGRAMS - set().union(*calls.values())
    assert {module for module in unreached if folder(module) != "lib"} == {"site_rules/knows_shards"}
    graphlib.TopologicalSorter({module: calls[module] | LOADS[module] for module in CODE}).prepare()
    # Any module may be given a job that is one of these proxies.
    assert forbidden({module: others - {"site_rules/proxies"} for module, others in calls.items()}) == []


def test_job_submit_reads_no_module_after_its_start(traces):
    """`configure` may replace or delete the files under a running slurmctld."""
    assert [module for trace in traces[0] for module in trace["loaded"]] == []
    assert all(trace["loaded"] for trace in traces[1])
