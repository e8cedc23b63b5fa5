"""What limits must become on differently shaped sites. tests/slurm/test_limits.py sets them for real."""

from dataclasses import replace

import pytest
from support.sites import MODELS, SHAPES

from slurm_fraction.site.billing import quotas
from slurm_fraction.site.billing.kinds import GpuKinds
from slurm_fraction.slurm.db.limits import TresLimit

SITES = {
    **SHAPES,
    "mixed-split": replace(SHAPES["mixed-models"], fraction=MODELS + "nodes: [{names: n1, sm_gpus: [2]}]\n"),
}


def needs(site, counts, field="GrpTRES", **how):
    before = site.conf()
    assert before.gres_statements
    after = site.apply().conf()
    found = quotas.needs([TresLimit(("qos",), field, counts, **how)], after, GpuKinds(before, after))
    changes = {tres: n for setting in found.settings for tres, n in setting.counts.items()}
    # Once they are set, nothing more is asked for.
    again = quotas.needs(
        [TresLimit(("qos",), field, {**counts, **changes}, **how)], after, GpuKinds(after, after)
    )
    assert again.settings == []
    return changes, found


@pytest.mark.parametrize(
    ("shape", "counts", "changes"),
    [
        ("plain", {"cpu": 8}, {}),
        ("plain", {"gres/gpu": 0}, {"gres/shard": 0}),
        ("plain", {"gres/gpu": 2}, {"gres/shard": 620}),
        ("plain", {"gres/gpu": 2, "gres/shard": 9999}, {}),
        ("plain", {"gres/gpu:h100": 1}, {"gres/shard": 310}),
        ("plain", {"gres/gpu:v100": 1}, {}),
        ("mixed-models", {"gres/gpu:a100": 2}, {"gres/shard:a100": 310}),
        ("mixed-models", {"gres/gpu": 4, "gres/gpu:h100": 1}, {"gres/shard": 1240, "gres/shard:h100": 310}),
        ("mixed-models", {"gres/gpu": 1, "gres/shard:a100": 5}, {"gres/shard": 310}),
        ("planner", {"gres/gpu:h100": 1}, {"gres/gpu": 1, "gres/shard": 310}),
        ("planner", {"gres/gpu:h100": 1, "gres/shard:h100": 40}, {"gres/gpu": 1, "gres/shard": 40}),
        (
            "mixed-split",
            {"gres/gpu:h100": 0},
            {"gres/gpu:h100_sm": 0, "gres/shard:h100": 0, "gres/shard:h100_sm": 0},
        ),
        ("existing-shards", {"gres/shard": 8}, {"gres/shard": 310}),
        ("existing-shards", {"gres/gpu": 1, "gres/shard": 1}, {"gres/shard": 38}),
    ],
)
def test_a_limit_allows_as_much_gpu_memory_as_before(shape, counts, changes, make_site):
    changed, found = needs(make_site(SITES[shape]), counts)
    assert (changed, found.obstacles, found.converts) == (changes, [], shape == "existing-shards")


def test_a_limit_that_slurm_cannot_keep_is_an_obstacle(make_site):
    _, found = needs(make_site(SITES["mixed-split"]), {"gres/gpu:h100": 2})
    assert found.obstacles[0][2].startswith("split 2 over gres/gpu:h100, gres/gpu:h100_sm")


@pytest.mark.parametrize(("how", "shards"), [({"qos": "small"}, 155), ({"partition": "old"}, 155), ({}, 310)])
def test_a_partitions_limit_counts_that_partitions_gpus(how, shards, make_site):
    site = make_site(SHAPES["untyped"], "PartitionName=old Nodes=n2 QOS=small\n")
    assert needs(site, {"gres/gpu": 1}, **how)[0] == {"gres/shard": shards}


def test_a_percentage_stays_one(make_site):
    assert needs(make_site(), {"gres/gpu": 50}, is_relative=True)[0] == {"gres/shard": 50}


def test_a_minimum_is_converted_but_never_added(make_site):
    site = make_site(SHAPES["existing-shards"])
    assert needs(site, {"gres/shard": 4}, "MinTRESPerJob")[0] == {"gres/shard": 155}
    assert needs(site, {"gres/gpu": 1}, "MinTRESPerJob")[0] == {}
