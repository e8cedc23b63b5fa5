"""`gpu_mem:auto`: what job_submit learns from the agents, and what it makes of that."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.learning import BATCH, key_of
from support.lua import IN_20G_JOB, OWNER, gpus, node, submitted
from support.parts import part

from slurm_fraction.core.config import Idle
from slurm_fraction.core.request import Request
from slurm_fraction.node.publish.ended_runs import word_for

COMPLETED, CANCELLED, FAILED = "COMPLETED", "CANCELLED by 1", "FAILED"
HALF = 155 * 256
IDS = itertools.count(1)


@pytest.fixture
def site(make_site):
    return make_site([node("n1", gpus(2))])


def word(told, state="COMPLETED", array=None, name="train"):
    """`told` is what the agent knows: `peak`, `least` or `oom`, the MiB used, and the limit."""
    seconds = 5 if state == CANCELLED else 600
    evidence, mib, limit = told.split("_")
    used = {"peak_mib": int(mib)} if evidence == "peak" else {"peak_mib": None, "seen_mib": int(mib)}
    request, number = Request(history_key=key_of(name)), next(IDS)
    sizes = {"req_mib": int(limit), "limit_mib": int(limit), **used}
    ended = part(oom=evidence == "oom", uid=OWNER, request=request, **sizes)
    run = replace(ended.run, job_id=number, start_time=1000 * number, submit_time=1000 * (array or number))
    return word_for(replace(ended, run=run), SimpleNamespace(state=state, end=run.start_time + seconds))


def ran(site, told, state="COMPLETED", uid=0, array=None):
    return site.submit(uid=uid, comment=word(told, state, array))


def size(site, gres="gpu_mem:auto", **job):
    return submitted(site.submit(gres, **{**BATCH, "name": "train", **job}).accepted()).req_mib


def test_a_history_is_one_owners_and_one_names(site):
    assert size(site) == HALF
    assert "noted" in ran(site, "peak_10000_39680").refusal()
    assert size(site) == 12288
    assert size(site, name="train2") == size(site, user_id=OWNER + 1) == HALF
    assert size(site, "gpu_mem:auto,gpu_mem_limit:8G") == 8192


def test_a_user_cannot_teach_it(site):
    ran(site, "peak_1_2", uid=OWNER).accepted()
    # As the job reaches another cluster of a federation.
    site.submit(uid=0, user_id=OWNER, comment=word("peak_1_2")).accepted()
    assert size(site) == HALF


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([("least_900_4096", COMPLETED)], HALF),
        ([("peak_900_4096", CANCELLED)], HALF),
        ([("peak_3000_4096", COMPLETED), ("peak_500_4096", FAILED)], HALF),
        ([("peak_3000_4096", COMPLETED), ("least_20000_40960", CANCELLED)], 23552),
        ([("oom_500_40960", COMPLETED)], 79360),
        ([("peak_20000_20480", FAILED)], 40960),
        ([("oom_500_61440", FAILED)], 79360),
        ([("oom_500_10000", FAILED), ("peak_2000_39680", COMPLETED)], 20224),
        ([("peak_30000_39680", COMPLETED)] + [("peak_10000_39680", COMPLETED)] * 16, 10752),
    ],
)
def test_what_each_ending_teaches(site, runs, expected):
    for told, state in runs:
        ran(site, told, state).refusal()
    assert size(site) == expected


def test_an_array_does_not_push_out_its_largest_task(site):
    array = next(IDS)
    for mib in [10000] + [2000] * 17:
        ran(site, f"peak_{mib}_39680", array=array)
    assert size(site) == 12288


def test_a_damaged_history_or_a_full_disk_stops_no_job(site):
    path = site.directory / f"fraction_sizes.d/{OWNER}"
    ran(site, "peak_10000_39680")
    path.write_text(path.read_text().replace("done", "d\0ne"))
    assert size(site) == HALF
    path.with_name(path.name + ".new").symlink_to("/dev/full")
    assert "cannot write" in ran(site, "peak_10000_39680").log
    assert size(site) == HALF


def test_a_sites_rule_sees_the_size_that_the_job_gets(site):
    ran(site, "peak_10000_39680")
    site.rules = "{submit = function(job) return job.fraction.mib == 12288 and 0 or 1 end}"
    assert size(site) == 12288


def test_the_sites_settings(make_site):
    assert size(make_site([node("n1", gpus(2))], auto_mib=8192)) == 8192
    assert size(make_site([node("n1", gpus(2))], auto_pct=100)) == 79360
    assert size(make_site([node("n1", gpus(2))], profiles={"auto": "gpu_mem:3G"})) == 3072


def test_a_step_that_repeats_it_gets_the_whole_job(site):
    assert site.client("srun", "gpu_mem:auto", env=IN_20G_JOB).accepted()["gres"] == "shard:80"


def test_a_claim_of_idle_time_is_bounded(make_site, site):
    guarded = make_site([node("n1", gpus(2))], idle=Idle(60, max_claim=4 * 3600))
    assert submitted(guarded.submit("gpu_mem:4G,gpu_idle:4").accepted()).request.idle_hours == 4
    assert "from 1 to 4" in guarded.submit("gpu_mem:4G,gpu_idle:5").refusal()
    assert "no extra idle time" in site.submit("gpu_mem:4G,gpu_idle:1").refusal()


def test_the_hundred_latest_names_are_kept(site):
    words = [word("peak_10000_39680", name=f"sweep-{number}" * 9) for number in range(101)]
    site.submit(uid=0, comment=" ".join(words))
    assert [size(site, name=f"sweep-{number}" * 9) for number in (0, 1, 100)] == [HALF, 12288, 12288]


@pytest.mark.parametrize("name", ["", "a b\nsf1_ended_1_1_done_1_", "é" * 150 + "x", "x" + "模" * 99])
def test_any_name_is_learnt(site, name):
    site.submit(uid=0, comment=f"{word('peak_30000_39680')} {word('peak_10000_39680', name=name)}").refusal()
    assert size(site, name=name) == 12288
