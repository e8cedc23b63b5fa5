"""Reading what scontrol and `slurmd -G` print."""

import pytest

from slurm_fraction.core.errors import FractionError
from slurm_fraction.slurm.jobs.gres_detail import parse_gres_detail
from slurm_fraction.slurm.local.slurmd import parse_gpu_files


@pytest.mark.parametrize(
    ("detail", "shards", "whole"),
    [
        ("shard:20(IDX:0)", {0: 20}, ()),
        ("shard:h100:0(IDX:),shard:h100_sm:20(IDX:3)", {3: 20}, ()),
        ("shard:20(0/80,20/80,0/80)", {1: 20}, ()),
        ("shard:h100_g1:40(0/80,40/80,0/80),shard:h100_g2:40(0/80,0/80,40/80)", {1: 40, 2: 40}, ()),
        ("shard:160(IDX:0-1)", {0: 80, 1: 80}, ()),
        ("gpu:a100_3g.20gb:3(IDX:0,2-3)", {}, (0, 2, 3)),
        ("bandwidth(CNT:4),nic:1(IDX:0),shard:8(IDX:2)", {2: 8}, ()),
        ("", {}, ()),
    ],
)
def test_gres_details_of_each_release(detail, shards, whole):
    assert parse_gres_detail(detail) == (shards, whole)


@pytest.mark.parametrize(
    "detail",
    ["shard:20(somewhere)", "shard:h100(CNT:20)", "shard(CNT:20)", "shard:20(IDX:)", "shard:20(0/80)"],
)
def test_shards_on_no_known_gpu_are_an_error_not_an_unlimited_job(detail):
    with pytest.raises(FractionError, match="which GPU"):
        parse_gres_detail(detail)


def test_gpus_are_numbered_in_slurms_order_not_by_device_file():
    log = """\
slurmd: Gres Name=gpu Type=a100 Count=2 Index=0 ID=1 File=/dev/nvidia[3,1] Links=(null) Flags=HAS_FILE
slurmd: Gres Name=gpu Type=1g Count=1 Index=22 ID=1 File=/dev/nvidia2,/dev/nvidia-caps/nvidia-cap22 Flags=X
slurmd: Gres Name=gpu Type=(null) Count=1 Index=0 ID=1 File=/dev/nvidia0 Cores=0-3 CoreCnt=4 Flags=HAS_FILE
slurmd: Gres Name=shard Type=a100 Count=300 Index=0 ID=2 File=/dev/nvidia[3,1] Links=(null) Flags=HAS_FILE
slurmd: Gres Name=shard Type=(null) Count=60 Index=0 ID=2 File=/dev/nvidia0 Links=(null) Flags=HAS_FILE
slurmd: Gres Name=gpu_mem Type=(null) Count=0 ID=3 Links=(null) Flags=CountOnly
"""
    assert [(gpu.minor, gpu.shards) for gpu in parse_gpu_files(log)] == [
        (3, 150),
        (1, 150),
        (None, 0),
        (0, 60),
    ]
