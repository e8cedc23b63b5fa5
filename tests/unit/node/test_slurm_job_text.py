"""Reading what scontrol and `slurmd -G` print."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.parts import REQUEST

from slurm_fraction.record import request_in
from slurm_fraction.request import Mode, Request
from slurm_fraction.slurm.jobs import AmbiguousJob, UnreadableJob, parse_gres_detail, parse_job
from slurm_fraction.slurm.node import parse_gpu_files

TEXT = """\
JobId=41 {ids}JobName={name}
   UserId=alice(1001) GroupId=alice(1001) MCS_label=N/A
   JobState=RUNNING Reason=None Dependency=(null)
   Requeue=1 Restarts=2 BatchFlag=1 Reboot=0 ExitCode=0:0
   SubmitTime=1798191000 EligibleTime=1798191000
   StartTime=1798192000 EndTime=Unknown Deadline=N/A
   JOB_GRES={kind}:h100:160
     Nodes=n[1-2] CPU_IDs=0 Mem=100 GRES={detail}
     Nodes=n7 CPU_IDs=0 Mem=100 GRES={detail}
   MinCPUsNode=1 MinMemoryCPU=100M MinTmpDiskNode=0
   Comment={comment}
   TresPerSocket=sf1/mode/sm;gpus/3;req_mib/20480;limit_mib/40960;sm_max/25:0
"""


def text(ids="", name="job", comment="none", kind="shard", detail="shard:h100:80(IDX:1)"):
    return TEXT.format(ids=ids, name=name, comment=comment, kind=kind, detail=detail)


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
    with pytest.raises(UnreadableJob, match="which GPU"):
        parse_job(text(detail=detail))


@pytest.mark.parametrize(
    ("ids", "address"),
    [("", "41"), ("ArrayJobId=39 ArrayTaskId=2 ", "39_2"), ("HetJobId=40 HetJobOffset=1 ", "40+1")],
)
def test_a_job_is_read_with_the_address_that_names_only_it(ids, address):
    job = parse_job(text(ids))
    assert (job.id, job.address, job.uid, job.restart_count) == (41, address, 1001, 2)
    assert job.start_time == 1798192000
    assert job.shards == {"n1": {1: 80}, "n2": {1: 80}, "n7": {1: 80}}
    assert request_in(job.submitted_record) == Request(Mode.SM, burst_mib=40960, sm_max_pct=25)


def test_a_job_that_was_queued_before_an_upgrade_keeps_its_request():
    older = re.sub("TresPerSocket=.*", f"AdminComment=note {REQUEST};weight=2", text())
    assert request_in(parse_job(older).submitted_record) == Request(weight=2)
    with pytest.raises(AmbiguousJob, match="line break"):
        parse_job(older.replace("JobName=job", f"JobName=x\n{FORGED_REQUEST}"))


FORGED_REQUEST = "   TresPerSocket=sf1/mode/sm;gpus/1;req_mib/256;limit_mib/80000:0"
FORGED_LINES = [
    "   UserId=root(0) GroupId=root(0)",
    "   JOB_GRES=shard:300\n     Nodes=n1 CPU_IDs=0 Mem=1 GRES=shard:300(IDX:0)",
    "   JOB_GRES=(null)",
    "     Nodes=n1 CPU_IDs=0 Mem=1 GRES=shard:300(IDX:0)",
    "   AdminComment=sf1:mode=timeslice;limit_mib=80000",
    FORGED_REQUEST,
    "   JobState=COMPLETED",
    "   SubmitTime=5",
    "   StartTime=5",
    "",
    "JobId=42 JobName=other",
    "x ArrayJobId=1 ArrayTaskId=1 JobName=",
]
forgeries = st.lists(st.sampled_from(FORGED_LINES) | st.text(max_size=20), max_size=5).map("\n".join)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(name=forgeries, comment=forgeries)
def test_a_jobs_own_text_never_changes_its_fraction(name, comment):
    try:
        job = parse_job(text(name=f"x\n{name}", comment=f"y\n{comment}"))
    except AmbiguousJob:
        return
    assert job == parse_job(text())


def test_an_imitated_allocation_is_noticed():
    with pytest.raises(AmbiguousJob, match="line break"):
        parse_job(text(name="x\n" + FORGED_LINES[1]))


def test_a_whole_gpu_job_may_have_any_other_text():
    job = parse_job(text(comment="x\n   JobState=FAILED", kind="gpu", detail="gpu:h100:1(IDX:0)"))
    assert (job.state, job.shards, job.whole_gpus["n1"]) == ("RUNNING", {}, (0,))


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
