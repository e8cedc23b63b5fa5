"""What `status` makes of Slurm's words. tests/slurm/test_status.py shows it on a real cluster."""

from dataclasses import replace

import pytest

from slurm_fraction.core.request import SubmittedFraction
from slurm_fraction.core.sizes import parse_mib
from slurm_fraction.planner.hold import HOLD_SECONDS
from slurm_fraction.slurm.gres import Gres
from slurm_fraction.slurm.jobs.queue import QueuedJob
from slurm_fraction.slurm.jobs.submit_check import Refusal
from slurm_fraction.slurm.nodes.listing import parse_node
from slurm_fraction.slurm.nodes.node_gpus import NodeGpu, parse_node_gpus
from slurm_fraction.slurm.nodes.partitions import Partition
from slurm_fraction.usage.status import inside
from slurm_fraction.usage.status.gpus import GpuStatus, JobOnGpu, Site, gpus_of
from slurm_fraction.usage.status.offers import LargestFraction, accepted, rooms
from slurm_fraction.usage.status.waiting import explain

GIB = 1024
SITE = Site(256, GIB, {})
GRES = "gpu:h100:2(S:0),gpu:h100_sm:1(S:1),shard:h100:620(S:0),shard:h100_sm:310(S:1),bandwidth:no_consume:4G"
WHOLE = "gpu:h100:1(IDX:0),gpu:h100_sm:0(IDX:N/A)"


@pytest.mark.parametrize(
    ("used", "taken"),
    [
        (f"{WHOLE},shard:h100:1(IDX:1),shard:h100_sm:0(IDX:N/A)", [None, None, None]),
        (f"{WHOLE},shard:h100:80(0/310,80/310),shard:h100_sm:0(0/310)", [0, 80, 0]),
        (f"{WHOLE},shard:h100:80(-/310,80/310),shard:h100_sm:0(0/310)", [0, 80, 0]),
    ],
    ids=["22.05", "24.11", "26.05"],
)
def test_each_releases_spelling_of_shards_in_use(used, taken):
    assert parse_node_gpus(GRES, used) == (
        NodeGpu(0, "h100", 310, taken[0], whole=True),
        NodeGpu(1, "h100", 310, taken[1], whole=False),
        NodeGpu(2, "h100_sm", 310, taken[2], whole=False),
    )


def test_untyped_gpus_and_mig_devices():
    untyped = parse_node_gpus("gpu:2,shard:1K", "gpu:(null):0(IDX:N/A),shard:(null):8(8/512,0/512)")
    assert untyped == (NodeGpu(0, None, 512, 8, False), NodeGpu(1, None, 512, 0, False))
    mixed = parse_node_gpus(
        "gpu:1g.10gb:2,gpu:a100:1,shard:a100:310", "gpu:1g.10gb:1(IDX:0),shard:a100:4(4/310)"
    )
    assert mixed == (NodeGpu(2, "a100", 310, 4, False),)


def node(state="MIXED", used="shard:h100:2(IDX:0-1)", taken=120, cpus=2):
    return parse_node(
        f"NodeName=n1\n CPUAlloc={cpus} CPUTot=8\n Gres=gpu:h100:2,shard:h100:620\n GresUsed={used}\n"
        f" RealMemory=100 AllocMem=2\n State={state} Weight=1\n Partitions=gpu\n"
        f" CfgTRES=cpu=8,gres/shard=620\n AllocTRES=cpu=2,gres/shard={taken}\n Reason=State=IDLE soon"
    )


def test_hidden_jobs_on_an_old_release_make_free_memory_a_lower_bound():
    own = {("n1", 0): [JobOnGpu("1", "alice", "a", 20 * GIB, "timeslice", own=True)]}
    assert [(gpu.free_mib, gpu.exact) for gpu in gpus_of(node(), own, SITE)] == [
        (48640, False),
        (69120, False),
    ]
    alone = node(used="gpu:h100:1(IDX:1),shard:h100:1(IDX:0)")
    assert [(gpu.free_mib, gpu.exact) for gpu in gpus_of(alone, own, SITE)] == [(48640, True), (0, True)]


def test_hidden_jobs_leave_one_gpu_at_least_the_mean_free():
    gpus = gpus_of(node(used="shard:h100:0(IDX:N/A)", taken=401), {}, SITE)
    assert [gpu.free_mib for gpu in gpus] == [0, 0]
    assert rooms(gpus, {"gpu": Partition(True, True)}, SITE) == [
        LargestFraction("gpu", "timeslice", 109 * 256, "n1", None)
    ]


@pytest.mark.parametrize("limit", [0, 3, 4, 5, 160, 309])
def test_a_limit_is_found_exactly_and_cheaply_in_further_partitions(limit):
    asked = []

    def trial(options):
        asked.append(options[1])
        size = parse_mib(options[2].split(":")[1].split(",")[0])
        return Refusal("QOSMaxGRESPerUser", is_limit=True) if size > limit * 256 else None

    found = [LargestFraction(name, "timeslice", 79360, "n1", 0) for name in "ab"]
    offers, notes = accepted(found, dict.fromkeys("ab", Partition(False, True)), SITE, trial)
    assert [room.mib for room in offers] == [limit * 256] * (2 if limit >= 4 else 0)
    assert "QOSMaxGRESPerUser" in notes[0]
    assert asked.count("b") <= 3


@pytest.mark.parametrize(
    ("how", "mib"),
    [({}, 79360), ({"state": "IDLE+POWERED_DOWN"}, 79360), ({"state": "MIXED+DRAIN"}, 0), ({"cpus": 8}, 0)],
)
def test_there_is_room_only_on_a_node_that_takes_jobs(how, mib):
    gpus = gpus_of(node(used="shard:h100:120(120/310,0/310)", **how), {}, SITE)
    assert [room.mib for room in rooms(gpus, {"gpu": Partition(default=True, up=True)}, SITE)] == [mib]


def test_under_the_planner_only_an_empty_gpu_serves_both_modes():
    site = Site(256, GIB, {("n1", "h100"): "any"})
    held = {("n1", 0): [JobOnGpu("1", "alice", "a", 20 * GIB, "sm", own=True)]}
    gpus = gpus_of(node(used="shard:h100:80(80/310,0/310)"), held, site)
    assert [gpu.mode for gpu in gpus] == ["sm", "any"]


GPU = GpuStatus("n1", 0, "h100", "h100", "timeslice", 79360, 15 * GIB, True, False, None, ("gpu",), ())
ROOMY = replace(GPU, index=1, free_mib=30 * GIB)
JOB = QueuedJob(
    *(9, "9", "PENDING", "Resources", 1000, "alice", "a", ("gpu",), "small", "", "afterok:8"),
    *((("node", Gres.parse("shard:80")),), "", SubmittedFraction(20480), None, None),
)


@pytest.mark.parametrize(
    ("job", "other", "why"),
    [
        ({}, GPU, "the most that is free is 15G, on n1 GPU 0. The 30G free in all is spread over GPUs"),
        ({}, replace(ROOMY, mode="sm"), "the most that is free is 15G"),
        ({}, replace(ROOMY, partitions=("other",)), "the most that is free is 15G"),
        ({}, replace(ROOMY, closed="drain"), "n1 GPU 1 has room, but its node takes no job (drain)"),
        ({}, ROOMY, "n1 GPU 1 has room, so it waits for something else"),
        ({"reason": "Priority"}, ROOMY, "jobs of higher priority go first"),
        (
            {"submitted": SubmittedFraction(20480, gpus=2)},
            ROOMY,
            "each of 2 timeslice GPUs, and only 1",
        ),
        ({"reason": "QOSMaxGRESPerUser"}, ROOMY, "A limit on GPU memory (gres/shard) of QOS small"),
        ({"reason": "Dependency"}, ROOMY, "It depends on afterok:8"),
        ({"reason": "BeginTime", "eligible_time": HOLD_SECONDS}, ROOMY, "it waits for the planner"),
        ({"reason": "BeginTime", "eligible_time": 86400 * 9}, ROOMY, "It may not begin before 1970-01"),
        ({"reason": "Novel"}, ROOMY, "Slurm's reason is Novel"),
    ],
)
def test_why_a_job_waits(job, other, why):
    assert why in explain([replace(JOB, **job)], [GPU, other], now=0)[0].why


@pytest.mark.parametrize(
    ("nodes", "why"), [(1, "too few nodes have room on 2 of their GPUs"), (2, "has room")]
)
def test_room_for_several_gpus_counts_only_on_one_node(nodes, why):
    job = replace(JOB, nodes=nodes, submitted=SubmittedFraction(20480, gpus=2))
    assert why in explain([job], [ROOMY, replace(ROOMY, node="n2")], now=0)[0].why


def test_a_drained_gpu_is_unfit_and_keeps_its_count():
    gpus = parse_node_gpus("gpu:3,shard:930", "gpu:0(IDX:N/A),shard:305(d300/310,d/310,5/310)")
    assert [(gpu.shards_taken, bool(gpu.unfit)) for gpu in gpus] == [(300, True), (0, True), (5, False)]


def test_a_fraction_behind_whole_gpu_jobs_is_not_told_to_shrink():
    (wait,) = explain([JOB], [replace(GPU, free_mib=0, whole=True)], 0)
    assert "whole-GPU jobs hold them all" in wait.why
    assert wait.advice == "Wait: a smaller size would not start sooner."


def test_inside_a_smaller_step_the_sizes_are_the_jobs():
    step = {"SLURM_FRACTION_REQUEST_MIB": "6144", "SLURM_FRACTION_LIMIT_MIB": "6144"}
    (told,) = inside.look({**step, "SLURM_FRACTION_JOB_SIZE": "20480:40960"}).fractions
    assert (told.req_mib, told.limit_mib) == (20480, 40960)
