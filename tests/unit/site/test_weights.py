"""`configure` keeps the worth of a site's weights. tests/slurm/test_billing.py has Slurm's own sums."""

import re
from dataclasses import replace

import pytest
from support.sites import MODELS, PLAIN, SHAPES

OWN = replace(
    PLAIN,
    slurm=PLAIN.slurm.replace("h100:2", "h100:2,shard:h100:8"),
    gres=PLAIN.gres + "Name=shard Count=8\n",
)
SITES = {**SHAPES, "own": OWN}


def paid(weights):
    return f'PartitionName=paid Nodes=n[1-2] TRESBillingWeights="{weights}"\n'


def billing(site):
    return site.conf().partitions["paid"].get("TRESBillingWeights")


@pytest.mark.parametrize(
    ("shape", "weights", "more", "added"),
    [
        ("plain", "CPU=1,GRES/gpu=31", "", "gres/shard=0.1"),
        ("plain", "gres/gpu=100", "", "gres/shard=0.322581"),
        ("plain", "gres/gpu=317440K", "", "gres/shard=1"),
        ("plain", "CPU=400,gres/gpu=-310", "", "gres/shard=-1"),
        ("plain", "gres/gpu:h100=620", "", "gres/shard:h100=2"),
        ("mixed-models", "gres/gpu=310", "", "gres/shard:a100=2,gres/shard:h100=1"),
        ("mixed-models", "gres/gpu=310,gres/gpu:h100=620", "", "gres/shard:a100=2,gres/shard:h100=3"),
        (
            "mixed-models",
            "gres/gpu=310,gres/gpu:h100=620",
            "PriorityFlags=MAX_TRES\n",
            "gres/shard:a100=2,gres/shard:h100=2",
        ),
        ("untyped", "gres/gpu=310", "", "gres/shard=1"),
        ("own", "gres/gpu=310", "", "gres/shard=1"),
    ],
)
def test_fraction_is_billed_its_share_of_a_gpu(shape, weights, more, added, make_site):
    site = make_site(SITES[shape], more + paid(weights)).apply()
    assert billing(site) == f"{weights},{added}"
    assert site.conf().partitions["gpu"].get("TRESBillingWeights") is None
    assert all(site.conf().has("AccountingStorageTRES", item.partition("=")[0]) for item in added.split(","))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("GRES/shard=25", "gres/shard=0.322581"),
        ("GRES/gpu=620,GRES/shard=77.5", "GRES/gpu=620,gres/shard=1"),
        ("gres/shard:h100=155", "gres/shard:h100=2"),
        ("gres/gpu=620,gres/shard=0", "gres/gpu=620,gres/shard=0"),
        ("gres/gpu=620,gres/shard=2", "gres/gpu=620,gres/shard=2"),
    ],
)
def test_the_sites_own_shards_keep_their_price_for_a_gpu(before, after, make_site):
    site = make_site(OWN, paid(before))
    stock = site.text()
    assert billing(site.apply().apply()) == after
    assert site.findings() == []
    site.configure("--remove")
    assert site.text() == stock


@pytest.mark.parametrize(
    ("weights", "more", "mended"),
    [
        ("CPU=0,GRES/gpu=1", "", "CPU=0,GRES/gpu=100"),
        ("CPU=1,Mem=0.25G,GRES/gpu=1", "", "CPU=100,Mem=25G,GRES/gpu=100"),
        ("gres/gpu:h100=77", "", "gres/gpu:h100=770"),
        ("CPU=0.9,gres/gpu=31", "PriorityFlags=MAX_TRES\n", "CPU=9,gres/gpu=310"),
    ],
)
def test_weights_that_make_fractions_free_are_refused_with_some_that_work(weights, more, mended, make_site):
    site = make_site(more=more + paid(weights))
    lines = dict(re.findall(r'PartitionName=(\w+) TRESBillingWeights="(.*)"', site.refusal()))
    assert lines["paid"] == mended
    assert lines["gpu"] in ("CPU=10", "CPU=100")
    site.edit(weights, mended)
    assert site.apply().findings() == []


def test_coarse_weights_that_still_bill_get_a_note(make_site):
    assert "worth less than 1" in make_site(more=paid("CPU=1,GRES/gpu=8")).configure("--apply")["notes"][0]


def test_check_names_fractions_that_are_billed_nothing(make_site):
    site = make_site().apply()
    site.append(paid("gres/gpu=1,gres/shard=0.00322581"))
    assert [(f["code"], "by 100" in f["remedy"]) for f in site.findings()] == [("gpu-billing", True)]


def test_another_shard_size_keeps_the_price_or_is_refused(make_site, monkeypatch):
    monkeypatch.setattr("slurm_fraction.site.configure.queued_jobs.fractional_jobs", lambda slurm, on: [])
    site = make_site(more=paid("gres/gpu=310")).apply()
    site.append("shard_size: 512M\n", "fraction.yaml")
    assert site.run("configure", "--apply").exit_code == 0
    assert billing(site) == "gres/gpu=310,gres/shard=2"
    site.append("PartitionName=own Nodes=n1 TRESBillingWeights=gres/shard=3\n")
    site.edit("512M", "1G", "fraction.yaml")
    assert 'PartitionName=own TRESBillingWeights="gres/shard=6"' in site.run("configure", "--apply").output


PILOT = MODELS + "nodes: [{names: 'n[2-3]', share: false}]\n"


@pytest.mark.parametrize(
    ("shape", "fields", "before", "after"),
    [
        ("plain", {}, "CPU=10,GRES/gpu=3000", "CPU=10,GRES/gpu=3000,gres/shard=3000"),
        ("plain", {}, "GRES/gpu=-1000", "GRES/gpu=-1000,gres/shard=-1000"),
        ("plain", {"fraction": PILOT}, "gres/gpu=3000", "gres/gpu=3000,gres/shard=1000"),
        ("plain", {"fraction": PILOT}, "gres/gpu:h100=3000", "gres/gpu:h100=3000,gres/shard:h100=1000"),
        ("plain", {}, "gres/gpu=620 PriorityFlags=NO_NORMAL_ALL", "gres/gpu=620,gres/shard=2"),
        ("plain", {}, "gres/gpu=620,gres/shard=7", "gres/gpu=620,gres/shard=7"),
        ("mixed-models", {}, "gres/gpu=600", "gres/gpu=600,gres/shard=500"),
        ("own", {}, "gres/shard=900", "gres/shard=900"),
        ("own", {"fraction": PILOT}, "gres/shard=900", "gres/shard=300"),
        ("own", {}, "gres/shard=155 PriorityFlags=NO_NORMAL_TRES", "gres/shard=2"),
        (
            "two-modes-billed",
            {},
            "gres/gpu:h100=900",
            "gres/shard:h100=500,gres/gpu:h100=500,gres/shard:h100_sm=400,gres/gpu:h100_sm=400",
        ),
    ],
)
def test_a_fraction_gets_its_share_of_a_gpus_priority(shape, fields, before, after, make_site):
    conf = make_site(SITES[shape], f"PriorityWeightTRES={before}\n", **fields).apply().conf()
    assert conf.get("PriorityWeightTRES") == after
    assert all(conf.has("AccountingStorageTRES", tres) for tres in re.findall("(gres/shard[^=]*)", after))


def test_where_partitions_differ_no_fraction_outranks_its_share(make_site):
    site = make_site(more="PriorityWeightTRES=gres/gpu=3000\nPartitionName=pilot Nodes=n1\n", fraction=PILOT)
    assert "less than its share" in site.configure("--apply")["notes"][0]
    assert site.conf().get("PriorityWeightTRES") == "gres/gpu=3000,gres/shard=1000"


def test_the_admin_is_told_when_new_types_renumber_gpus(make_site):
    notes = " ".join(make_site(SHAPES["two-modes-billed"]).configure()["notes"])
    assert "on n1, GPU 1 becomes GPU 2, GPU 2 becomes GPU 1." in notes
