"""gpu_retry: what a job carries from its submission, and the update that makes it grow."""

from __future__ import annotations

import re

import pytest
from support.lua import IN_20G_JOB, SM, gpus, node, request_of

BATCH = {"script": "#!/bin/sh\ntrain\n", "environment": {}, "user_id": 1000, "name": "train"}
H100, A100 = 79360, 39680


def keys(job, *names):
    values = dict(item.split("=") for item in request_of(job).split(";"))
    return tuple(int(values[name]) if values.get(name, "").isdigit() else values.get(name) for name in names)


def retried(site, job, mib, left=1):
    """The job after the update that its node makes."""
    job = {"restart_cnt": 1, **job}
    gres = site.listed(f"gpu_mem:{mib}M,gpu_retry:{left}")
    change = site.modify(job, tres_per_node=gres, exc_nodes=job.get("exc_nodes", "")).accepted()
    fields = ("tres_per_node", "tres_per_task", "tres_per_socket", "exc_nodes")
    kept = {name: value for name, value in job.items() if name != "tres_per_node"}
    return {**kept, **{name: change[name] for name in fields if name in change}}


@pytest.fixture(scope="module")
def mixed_site(make_site):
    """Its a100s are the most, and each model has a type for each mode."""

    def split(model, count):
        return gpus(count, model) + gpus(1, model, SM, f"{model}_sm")

    nodes = [node(f"a{number}", split("a100", 4), partitions=("gpu", "small")) for number in (1, 2)]
    return make_site([*nodes, node("h1", split("h100", 1))], release=(24, 11))


@pytest.mark.parametrize(
    ("gres", "expected"),
    [
        ("gpu_mem:4G,gpu_retry:2", (2, H100)),
        ("gpu_frac:25,gpu_retry:16", (16, H100)),
        ("gpu_mem:auto,gpu_retry:7", (7, H100)),
        ("gpu_mem:auto,gpu_retry:0", (None, None)),
        ("gpu_mem:4G", (None, None)),
    ],
)
def test_the_request_says_how_a_job_may_grow(site, gres, expected):
    job = site.submit(gres, **BATCH).accepted()
    assert keys(job, "retry", "most_mib") == expected
    assert ("trap" in job["script"]) == bool(expected[1])
    assert ";key/" in job["tres_per_socket"]


def test_auto_has_the_retries_that_reach_the_largest_gpu(make_site):
    outcome = make_site([node("n1", gpus(1))], auto_mib=4096).submit("gpu_mem:auto", **BATCH)
    size, retries = keys(outcome.accepted(), "req_mib", "retry")
    assert size * 2 ** (retries - 1) < H100 <= size * 2**retries
    assert outcome.message.endswith("it is retried at twice the size, up to 77.5G")


@pytest.mark.parametrize("value", ["17", "-1", "1.5", "", "yes", "9" * 400])
def test_a_bad_number_of_retries_is_refused(site, value):
    assert "from 0 to 16" in site.submit(f"gpu_mem:4G,gpu_retry:{value}", **BATCH).refusal()


def test_gpu_retry_is_an_item_like_the_others(make_site):
    site = make_site([node("n1", gpus(1))], profiles={"safe": "gpu_mem:4G,gpu_retry:3"})
    assert keys(site.submit("gpu_mem:safe", **BATCH).accepted(), "retry") == (3,)
    assert "needs a size" in site.submit("gpu_retry:1", **BATCH).refusal()
    assert "did you mean 'gpu_retry'" in site.client("sbatch", "gpu_mem:4G,gpu_retries:2").message
    step = site.client("srun", "gpu_mem:20G,gpu_retry:2", env=IN_20G_JOB)
    assert (step.accepted()["gres"], step.message) == ("shard:80", "")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"script": None}, "only a batch job"),
        ({"requeue": 0}, "--no-requeue"),
        ({"het_job_offset": 0}, "heterogeneous"),
        ({"cron_job": 1}, "scrontab"),
    ],
)
def test_a_job_that_cannot_be_retried_is_told(site, fields, words):
    outcome = site.submit("gpu_mem:4G,gpu_retry:2", **{**BATCH, **fields})
    assert keys(outcome.accepted(), "retry", "most_mib") == (None, None)
    assert "gpu_retry:2 has no effect" in outcome.message
    assert words in outcome.message
    assert "is retried" not in site.submit("gpu_mem:auto", **{**BATCH, **fields}).message


def test_only_the_users_word_requeues_where_the_site_does_not(make_site):
    site = make_site([node("n1", gpus(1))], requeues=False)
    assert site.submit("gpu_mem:4G,gpu_retry:1", **BATCH).accepted()["requeue"] == 1
    assert keys(site.submit("gpu_mem:auto", **BATCH).accepted(), "most_mib") == (None,)
    assert keys(site.submit("gpu_mem:auto", requeue=1, **BATCH).accepted(), "most_mib") == (H100,)


def test_a_driver_without_a_log_is_mentioned(make_site):
    site = make_site([node("old", gpus(1), 570), node("new", gpus(1), 575, ("gpu", "new"))])
    assert "driver before 575" in site.submit("gpu_mem:4G,gpu_retry:1", **BATCH).message
    assert site.submit("gpu_mem:4G,gpu_retry:1", partition="new", **BATCH).message == ""


@pytest.mark.parametrize(
    ("gres", "fields", "most", "last"),
    [
        ("", {}, H100, "h100"),
        (",mode:sm", {}, H100, "h100_sm"),
        (",gpu:a100:1", {}, A100, "a100"),
        ("", {"partition": "small"}, A100, "a100"),
        ("", {"exc_nodes": "h1"}, A100, "a100"),
        ("", {"exc_nodes": "a1"}, H100, "h100"),
        ("", {"req_nodes": "a1"}, A100, "a100"),
        ("", {"req_nodes": "h1"}, H100, "h100"),
        ("", {"features": "fast"}, A100, "a100"),
        ("", {"min_nodes": 2}, A100, "a100"),
    ],
    ids=str,
)
def test_a_job_grows_to_what_it_can_get(mixed_site, gres, fields, most, last):
    job = mixed_site.submit("gpu_mem:10G,gpu_retry:9" + gres, **BATCH, **fields).accepted()
    first = job["tres_per_node"].split(":")[1]
    assert keys(job, "most_mib") == (most,)
    job = retried(mixed_site, job, 20480)
    assert job["tres_per_node"] == f"gres/shard:{first}:80"
    job = retried(mixed_site, job, most)
    assert job["tres_per_node"] == f"gres/shard:{last}:{most // 256}"
    assert job.get("exc_nodes", "") == fields.get("exc_nodes", "")


def test_a_retry_changes_only_the_size_and_can_be_repeated(site):
    job = site.submit("gpu:h100:1,gpu_mem:4G,mode:sm,gpu_sm:9,nvme:1,gpu_retry:3", exc_nodes="x", **BATCH).job
    grown = retried(site, job, 8192, 2)
    expected = request_of(job).replace("=4096", "=8192").replace("retry=3", "retry=2")
    assert request_of(grown) == expected.replace(";model=", ";was_mib=4096;model=")
    assert re.findall("key/[0-9]+", grown["tres_per_socket"]) == re.findall(
        "key/[0-9]+", job["tres_per_socket"]
    )
    assert (grown["tres_per_node"], grown["exc_nodes"]) == ("gres:shard:h100:32,gres:nvme:1", "n[1-2],x")
    assert retried(site, grown, 8192, 2) == grown
    assert keys(retried(site, {**job, "restart_cnt": 0}, 8192), "was_mib") == (None,)


def test_a_job_remembers_the_size_that_it_began_with(site):
    job = site.submit("gpu_mem:4G,gpu_retry:3", **BATCH).accepted()
    for size in (8192, 16384, 32768, 32768):
        job = retried(site, job, size)
    assert keys(job, "was_mib", "first_mib") == (16384, 4096)


def test_a_burst_ceiling_grows_with_the_size(site):
    job = site.submit("gpu_mem:10G,gpu_mem_limit:30G,gpu_retry:3", **BATCH).accepted()
    for size, limit in ((20480, 61440), (20480, 61440), (40960, H100), (H100, H100)):
        job = retried(site, job, size)
        assert keys(job, "req_mib", "limit_mib") == (size, limit)


def test_several_gpus_grow_together(make_site):
    nodes = [node("a1", gpus(2, "a100")), node("h1", gpus(1))]
    site = make_site(nodes, release=(24, 11), sharing=True)
    job = retried(site, site.submit("gpu:2,gpu_mem:4G,gpu_retry:1", **BATCH).accepted(), 8192)
    assert (job["tres_per_task"], job.get("tres_per_node")) == ("gres/shard:32", None)
    assert keys(job, "gpus", "most_mib") == (2, A100)


def test_several_sm_gpus_grow_within_their_pool(make_site):
    nodes = [node("a1", gpus(1, "a100") + gpus(2, "a100", SM, "a100_sm")), node("h1", gpus(2))]
    site = make_site(nodes, release=(24, 11), sharing=True)
    job = retried(site, site.submit("gpu:2,gpu_mem:sm:4G,gpu_retry:1", **BATCH).accepted(), 8192)
    assert job["tres_per_task"] == "gres/shard:a100_sm:32"
    assert keys(job, "mode", "gpus", "most_mib") == ("sm", 2, A100)


def test_a_job_that_the_planner_has_placed_can_outgrow_its_gpus(make_site):
    def typed(model):
        return [spec for index in range(2) for spec in gpus(1, model, None, f"{model}_g{index}")]

    site = make_site([node("h1", typed("h100")), node("a1", typed("a100"))], placement="planner")
    job = site.submit("gpu:2,gpu_mem:30G,gpu_retry:1", **BATCH).accepted()
    job = retried(site, {**job, "tres_per_node": "gres:shard:a100_g0:120,gres:shard:a100_g1:120"}, 61440)
    assert job["tres_per_node"] == "gres:shard:a100_g0:240,gres:shard:a100_g1:240"
    assert (job["exc_nodes"], keys(job, "per_node", "most_mib")) == ("a1", (2, H100))
    assert "model" not in request_of(job)


def test_an_owner_can_change_the_retries_but_not_their_bound(mixed_site):
    job = mixed_site.submit("gpu_mem:4G,gpu_retry:3", partition="small", **BATCH).accepted()
    names = ("req_mib", "retry", "most_mib")
    assert keys(mixed_site.modify(job, tres_per_node="gpu_mem:6G").accepted(), *names) == (6144, 3, A100)
    assert keys(mixed_site.modify(job, tres_per_node="gpu_retry:0").accepted(), *names) == (4096, 0, A100)
    forged = job["tres_per_socket"].replace(str(A100), str(H100))
    change = mixed_site.modify(job, tres_per_node="shard:24", tres_per_socket=forged, partition="gpu")
    assert keys(change.accepted(), *names) == (6144, 3, A100)
    assert mixed_site.modify(job, tres_per_socket=forged).refusal()
    plain = mixed_site.submit("gpu_mem:4G", **BATCH).accepted()
    assert "submitted with retries" in mixed_site.modify(plain, tres_per_node="vram:8G,gpu_retry:1").refusal()


@pytest.mark.parametrize(
    ("command", "gres", "options", "appends"),
    [
        ("sbatch", "gpu_mem:auto", {}, True),
        ("sbatch", "gpu_mem:4G,gpu_retry:1", {"gpus": "1"}, True),
        ("sbatch", "gpu_mem:4G", {}, False),
        ("sbatch", "gpu_mem:auto,gpu_retry:0", {}, False),
        ("sbatch", "gpu_mem:auto", {"open_mode": "t"}, False),
        ("sbatch", "gpu_mem:auto", {"requeue": "no-requeue"}, False),
        ("srun", "gpu_mem:auto", {}, False),
    ],
    ids=str,
)
def test_a_job_that_may_be_retried_appends_to_files_that_start_empty(site, command, gres, options, appends):
    sent = site.client(command, gres, comment="mine", **options).accepted()
    assert (sent.get("open-mode") == "append") == appends
    batch = {**BATCH, "environment": {"SLURM_FRACTION_TRUNCATE": "inherited"}, "std_out": "train.log"}
    job = site.submit(sent["gres"], comment=sent["comment"], **batch).accepted()
    assert (job["comment"], job["environment"]["SLURM_FRACTION_TRUNCATE"]) == ("mine", "1" * appends)


@pytest.mark.parametrize(
    ("files", "value"),
    [
        ({}, "0"),
        ({"std_out": "%x-%8j.out", "std_err": "/dev/null"}, "0"),
        ({"std_err": "%x-%a.err"}, "1"),
        ({"std_out": "\\%j.out"}, "1"),
    ],
)
def test_only_files_that_an_earlier_job_may_have_left_are_emptied(site, files, value):
    sent = site.client("sbatch", "gpu_mem:auto").accepted()
    job = site.submit(sent["gres"], comment=sent["comment"], **{**BATCH, "environment": {}, **files})
    assert job.accepted()["environment"]["SLURM_FRACTION_TRUNCATE"] == value


def test_a_site_that_appends_anyway_is_left_alone(make_site):
    sent = make_site([node("n1", gpus(1))], appends=True).client("sbatch", "gpu_mem:auto").accepted()
    assert not {"open-mode", "comment"} & set(sent)


@pytest.mark.parametrize(
    ("rule", "most", "most_calls"),
    [
        ("", H100, 2),
        ("job.qos = job.qos or 'gpu' job.gres = job.gres .. ',nvme:1' job.environment.A = 'b'", H100, 2),
        ("if job.partition then return 7 end job.partition = 'gpu'", H100, 2),
        ("if job.exc_nodes or job.script:find('trap') then return 7 end", H100, 2),
        ("if mib > 20480 then slurm.log_user('no') slurm.log_error('no') return 7 end", 16384, 5),
        ("if mib > 40000 then job.partition = 'cpu' end", 32768, 5),
        ("if mib < 9000 then job.qos = 'small' end", 8192, 5),
        ("if mib > 9000 then job.environment.A = 'large' end", 8192, 5),
        ("if mib > 9000 then job.gres = 'gpu:h100:1' end", 8192, 5),
        ("if mib > 9000 then error('broken') end", 8192, 5),
        ("if mib > 2048 then job.gres = 'gpu_mem:2G,gpu_retry:3' end", 2048, 5),
    ],
)
@pytest.mark.parametrize("carried", [False, True])
def test_a_job_grows_only_while_the_sites_rule_treats_it_the_same(make_site, rule, most, most_calls, carried):
    site = make_site([node("n1", gpus(1)), node("n2", gpus(1, mode=SM))])
    site.rules = f"""(function() local calls = 0 return {{submit = function(job)
        calls = calls + 1
        if calls > {most_calls} or job.fraction.is_trial ~= (calls > 1) then os.exit(1) end
        local mib = job.fraction.mib
        {rule}
    end}} end)()"""
    gres = "gpu_mem:4G,gpu_retry:3"
    fields = {"gres": "shard:1", "comment": f"slurm-fraction(gres={gres})"} if carried else {"gres": gres}
    outcome = site.submit(**fields, **BATCH)
    job = outcome.accepted()
    assert keys(job, "most_mib") == (most,)
    assert ("cannot get more than 2G" in outcome.message) if most == 2048 else outcome.message == ""
    assert job.get("partition") != "cpu"
    assert job["environment"].get("A") != "large"


def test_a_rule_bounds_the_size_and_not_the_ceiling(make_site):
    site = make_site([node("n1", gpus(1))], profiles={"safe": "gpu_mem:4G,gpu_mem_limit:20G,gpu_retry:3"})
    site.rules = (
        "{submit = function(job) return job.gres:find('shard:[13-4]%d$') and 0 or 7 end, knows_shards = 1}"
    )
    job = retried(site, site.submit("gpu_mem:safe", **BATCH).accepted(), 8192)
    assert keys(job, "most_mib", "limit_mib") == (8192, 40960)


@pytest.mark.parametrize(
    ("gres", "fields"), [("gpu_mem:4G", {}), ("gpu_mem:auto", {"requeue": 0}), ("gpu:1", {})], ids=str
)
def test_a_rule_is_not_tried_for_a_job_that_is_not_retried(make_site, gres, fields):
    site = make_site([node("n1", gpus(1))])
    site.rules = "{submit = function(job) if job.fraction and job.fraction.is_trial then os.exit(1) end end}"
    assert site.submit(gres, **BATCH, **fields).accepted()
