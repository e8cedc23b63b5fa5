"""The syntax of `--gres`, from what a user types to the shards and the record."""

from __future__ import annotations

from dataclasses import replace

import pytest
from support.lua import gpus, node, request_of, submitted

from slurm_fraction.core.request import Mode, Request

REQUEST_20G = "mode=timeslice;gpus=1;req_mib=20480;limit_mib=20480"


@pytest.mark.parametrize(
    "gres",
    [
        *(f"gpu_mem:{size}" for size in ("20G", "20g", "20GB", "20gb", "20Gi", "20GiB", "20480M", "20.0G")),
        *(f"gpu_mem:{size}" for size in ("020G", "20971520K", "0.01953125T", "19.9G", "20 G")),
        "gpu_mem=20G",
        "vram:20G",
        "gpu_mem:20G,mode:timeslice",
        "mode:Time-Slicing, gpu_mem:20G,",
        "gpu_mem:timeslice:20G",
        "gpu:1,gpu_mem:20G",
        "gpu,gpu_mem:20G",
        "gpu_mem:20G,gpu_mem_limit:20G",
        "shard:80",
    ],
)
def test_every_spelling_of_one_size_gives_the_same_job(site, gres):
    job = site.submit(gres).accepted()
    assert (job["tres_per_node"], job["exc_nodes"], request_of(job)) == (
        "gres:shard:80",
        "n3",
        REQUEST_20G,
    )


@pytest.mark.parametrize("text", ["gpu_mem:20G", "gres/gpu_mem:20G", "gres:gres/gpu_mem:20G"])
def test_the_prefix_may_be_missing_as_from_slurmrestd(site, text):
    assert site.submit(tres_per_node=text).accepted()["tres_per_node"] == "gres:shard:80"


@pytest.mark.parametrize(
    ("gres", "shards", "wanted"),
    [
        ("gpu_mem:1.5G", 6, Request()),
        ("gpu_mem:1025M", 5, Request()),
        ("gpu_mem:77.5G", 310, Request()),
        ("gpu_frac:25", 77, Request()),
        ("gpu_frac:0.25", 77, Request()),
        ("gpu_frac:25%", 77, Request()),
        ("gpu_frac:12.5", 38, Request()),
        ("gpu_frac:0.7", 217, Request()),
        ("gpu_frac:sm:50", 155, Request(Mode.SM)),
        ("gpu_mem:sm:20G", 80, Request(Mode.SM)),
        ("vram:20G,mode:sm-sharing", 80, Request(Mode.SM)),
        ("shard:8,mode:sm", 8, Request(Mode.SM)),
        ("gpu_mem:20G,mode:sm,gpu_sm:25", 80, Request(Mode.SM, sm_max_pct=25)),
        ("gpu_mem:20G,gpu_weight:2", 80, Request(weight=2)),
        ("gpu_mem:20G,gpu_mem_limit:40G", 80, Request(burst_mib=40960)),
        ("gpu_mem:20G,gpu_frac_limit:80", 80, Request(burst_mib=248 * 256)),
        ("gpu_mem:small", 40, Request(Mode.SM)),
        ("vram:SMALL,gpu_sm:5", 40, Request(Mode.SM, sm_max_pct=5)),
        ("gpu_mem:gentle,gpu_mem:2G", 8, Request(Mode.SM, sm_max_pct=10)),
    ],
)
def test_the_agent_reads_what_the_user_asked_for(site, gres, shards, wanted):
    job = site.submit(gres).accepted()
    assert job["tres_per_node"] == f"gres:shard:{shards}"
    assert f";req_mib={shards * 256};" in request_of(job)
    assert replace(submitted(job).request, history_key=None) == wanted


@pytest.mark.parametrize(
    ("gres", "cause", "remedy"),
    [
        ("gpu_mem:20", "needs a unit", "20G for GiB or 20M for MiB"),
        ("gpu_mem", "is not a size", "such as 20G"),
        ("gpu_mem:", "is not a size", "such as 20G"),
        ("gpu_mem:0G", "more than zero", "such as 20G"),
        ("gpu_mem:0", "more than zero", "such as 20G"),
        ("gpu_mem:-4G", "more than zero", "such as 20G"),
        ("gpu_mem:1e3M", "is not a size", "such as 20G"),
        ("gpu_mem:0x10G", "is not a size", "such as 20G"),
        ("gpu_mem:1.2.3G", "is not a size", "such as 20G"),
        ("gpu_mem:50%", "takes a size", "gpu_frac:25"),
        ("gpu_mem:96G", "the largest suitable GPU in partition 'gpu' offers 77.5G", "--gres=gpu:N"),
        ("gpu_mem:9P", "offers 77.5G", "ask for no more"),
        (f"gpu_mem:{'9' * 400}G", "offers 77.5G", "ask for no more"),
        ("gpu_mem:100M", "CUDA context", "gpu_mem:1G (shard:4) or more"),
        ("shard:3", "CUDA context", "shard:4"),
        ("shard:0", "from 1 up", "shard:8"),
        ("shard:20G", "'20g'", "h100"),
        ("shard:311", "offers 77.5G", "ask for no more"),
        ("gpu_mem:20G,mode:timeslce", "unknown mode 'timeslce'", "did you mean 'timeslice'?"),
        ("gpu_mem:20G,mode:mig", "unknown mode", "choose from sm, sm-sharing, time-slicing, timeslice"),
        ("gpu_mem:20G:sm", "the mode comes first", "gpu_mem:sm:20G"),
        ("gpu_mem:h100:20G", "a model is named apart", "gpu:h100:1,gpu_mem:20G"),
        ("gpu_mem:sm", "size is missing", "gpu_mem:sm:20G"),
        ("mode:sm", "needs a size", "gpu_mem:20G"),
        ("gpu:1,gpu_weight:2", "needs a size", "gpu_mem:20G"),
        ("gpu_mem:20G,gpu_mem:20G", "both give the size", "keep one"),
        ("gpu_mem:20G,gpu_frac:25", "both give the size", "keep one"),
        ("gpu_mem:20G,shard:8", "both give the size", "keep one"),
        ("gpu_mem:sm:20G,mode:timeslice", "both give the mode", "keep one"),
        ("gpu_mem:small,mode:timeslice", "both give the mode", "keep one"),
        ("gpu_mem:20G,gpu:1,gpu:2", "both give the number of GPUs", "keep one"),
        ("gpu_mem:20G,gpu:0", "from 1 up", "gpu:2"),
        ("gpu_mem:20G,gpu:h10:1", "model 'h10'", "did you mean 'h100'?"),
        ("gpu_mem:20G,mps:50", "cannot be combined", "mode:sm"),
        ("gpu_frac:1", "1% or a whole GPU", "0.01"),
        ("gpu_frac:1.0", "1% or a whole GPU", "--gres=gpu:1"),
        ("gpu_frac:100", "below 100%", "--gres=gpu:1"),
        ("gpu_frac:0", "more than zero", "25 or 0.25"),
        ("gpu_frac:1/4", "not a share", "25 or 0.25"),
        ("gpu_frac:0.01", "768M is below the minimum", "gpu_mem:1G"),
        ("gpu_mem:20G,gpu_mem_limit:10G", "below the request, 20G", "raise it"),
        ("gpu_mem:20G,gpu_mem_limit:90G", "offers 77.5G", "ask for no more"),
        ("gpu_mem:20G,gpu_frac_limit:100", "below 100%", "gpu:1"),
        ("gpu_mem:20G,gpu_sm:25", "needs mode:sm", "add that"),
        ("gpu_mem:sm:20G,gpu_sm:91", "from 1 to 90", "whole number"),
        ("gpu_mem:sm:20G,gpu_sm:0", "from 1 to 90", "whole number"),
        ("gpu_mem:sm:20G,gpu_weight:2", "needs mode:timeslice", "use gpu_sm"),
        ("gpu_mem:20G,gpu_weight:5", "from 1 to 4", "whole number"),
        ("gpu_mem:2G" + ",gpu" * 30000, "longer than 2048", "shorten"),
        ("gpu_mem:smal", "nor a profile", "did you mean 'small'?"),
        ("gpu_mem:broken", "profile is faulty (gpu_mem:10: the size needs a unit", "your administrator"),
        ("gpu:2,gpu_mem:20G", "Slurm 23.11", "--nodes"),
        ("gpu:2,gpu_mem:sm:20G", "Slurm 23.11", "--nodes"),
    ],
    ids=lambda text: text[:40],
)
def test_a_refusal_names_cause_and_remedy(site, gres, cause, remedy):
    message = site.submit(gres).refusal()
    assert cause in message
    assert remedy in message


def test_a_site_may_set_a_unit(make_site):
    site = make_site([node("n1", gpus(1))], default_unit="G", shard_mib=1024)
    assert site.submit("gpu_mem:20").accepted()["tres_per_node"] == "gres:shard:20"


def test_other_gres_are_kept(site):
    job = site.submit("nvme:2,gpu_mem:1G,bandwidth:lustre:4G").accepted()
    assert job["tres_per_node"] == "gres:shard:4,gres:nvme:2,gres:bandwidth:lustre:4G"


@pytest.mark.parametrize("gres", [None, "gpu:2", "gpu:h100:1", "nvme:mode:1", "gpu:nonsense:x", "none"])
def test_a_job_without_a_fraction_is_untouched(site, gres):
    fields = {"comment": "mine", "exc_nodes": "n1", "shared": 0, "mem_per_tres": "gres:gpu:100"}
    outcome = site.submit(gres, **fields)
    assert outcome.message == ""
    assert outcome.accepted().items() >= fields.items()
    assert outcome.job.get("tres_per_node") == (gres and site.listed(gres))
    assert "admin_comment" not in outcome.job


def test_a_record_that_came_with_the_job_is_dropped_and_other_text_kept(site):
    forged = "note sf1:mode=sm;limit_mib=80000 more"
    for gres in ("gpu_mem:20G", "gpu:1"):
        assert site.submit(gres, admin_comment=forged).job["admin_comment"] == "note more"
    forged_request = site.submit("gpu_mem:20G,gpu_mem_limit:70G").accepted()["tres_per_socket"]
    job = site.submit("gpu_mem:20G", comment=forged, tres_per_socket=f"gres:nvme:1,{forged_request}\n:0").job
    assert (
        job["tres_per_socket"].replace(";key/0", "")
        == "gres:nvme:1,sf1/mode/timeslice;gpus/1;req_mib/20480;limit_mib/20480:0"
    )
    assert request_of(job) == REQUEST_20G
    assert "admin_comment" not in job


def test_the_record_counts_fractions_over_all_nodes(site):
    assert ";gpus=2;" in request_of(site.submit("gpu_mem:20G", min_nodes=2, max_nodes=2).accepted())


def test_a_real_gres_named_gpu_mem_stays_the_sites_own(make_site):
    site = make_site([node("n1", gpus(2))], foreign=("gpu_mem",))
    assert site.submit("gpu:1,gpu_mem:6000").accepted()["tres_per_node"] == "gres:gpu:1,gres:gpu_mem:6000"
    assert site.submit("vram:20G").accepted()["tres_per_node"] == "gres:shard:80"
    assert "vram:20G" in site.submit("mode:timeslice").refusal()


@pytest.mark.parametrize("damaged", ["settings.lua", "place/placement.lua"])
def test_a_fault_of_ours_stops_only_fractions(make_site, damaged):
    site = make_site([node("n1", gpus(2))])
    (site.directory / damaged).parent.mkdir(exist_ok=True)
    (site.directory / damaged).write_text("return {")
    for gres in (None, "gpu:1", "gpu_model:1"):
        assert site.submit(gres).code == 0
        assert site.client("srun", gres).code == 0
    assert site.modify({"tres_per_node": "gres:gpu:1"}, exc_nodes="n1").code == 0
    assert site.modify({"tres_per_node": "gres:shard:8"}, uid=0, exc_nodes="n1").code == 0
    assert site.modify({"tres_per_node": "gres:shard:8"}, exc_nodes="n1").code != 0
    for gres in ("gpu_mem:20G", "shard:8"):
        outcome = site.submit(gres)
        assert outcome.code != 0
        assert "slurm-fraction check" in outcome.message
        assert damaged in outcome.log
