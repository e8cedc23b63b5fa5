"""What `report` tells a job to ask for next time."""

import re
from dataclasses import dataclass, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import parts
from support.reports import HEADER, record, row

from slurm_fraction.core.record import with_earlier_run
from slurm_fraction.core.sizes import parse_mib
from slurm_fraction.node.publish.tally import Tally
from slurm_fraction.node.state.part import End

GIB, GPU_MIB = 1024, 79360


@pytest.mark.parametrize(
    ("comment", "state", "gres", "reason"),
    [
        (record(peak=100), "COMPLETED", "gpu_mem:1G", "fits on more GPUs"),
        (record(peak=39000), "COMPLETED", "gpu_mem:40G", "a good fit"),
        (record(peak=0, sm=0), "COMPLETED", "no GPU", "never touched"),
        (record(peak=None), "COMPLETED", None, "may have used more"),
        (record(peak=None, seen_mib=1472), "COMPLETED", None, "at least 1.4G"),
        (record(peak=500), "FAILED", None, "did not complete"),
        (record(), "CANCELLED", "gpu_mem:11G", "fits on more GPUs"),
        (record(peak=40000), "FAILED", "gpu_mem:80G", "probably ran out"),
        (record(peak=None, seen_mib=40000), "FAILED", "gpu_mem:80G", "probably ran out"),
        (record(req=10240, peak=3520, oom=1), "COMPLETED", "gpu_mem:20G", "ran out of GPU memory"),
        (record(req=10240, peak=0, sm=0, oom=1), "COMPLETED", "gpu_mem:20G", "out of memory"),
        (record(req=10240, peak=None, oom=1), "FAILED", "gpu_mem:20G", "ran out of GPU memory"),
        (record(end="lost"), "NODE_FAIL", None, "A node was lost"),
        (record(peak=41000, end="over_limit"), "CANCELLED", "gpu_mem:80G", "passing its limit"),
        (record(peak=None, end="over_limit"), "CANCELLED", "gpu_mem:80G", "passing its limit"),
        (record(req=61440, peak=62000, end="over_limit"), "CANCELLED", "gpu_mem:80G", "passing its limit"),
        (record(8192, 20480, limit=40960, end="evicted"), "FAILED", "gpu_mem:23G,gpu_mem_limit:40G", "took"),
        (record(8192, None, limit=40960, end="evicted"), "FAILED", "gpu_mem:40G", "took"),
        (record(20480, 36250, limit=61440), "COMPLETED", "gpu_mem:41G,gpu_mem_limit:60G", "peak guaranteed"),
        (record(20480, 20000, limit=61440), "COMPLETED", "gpu_mem:23G,gpu_mem_limit:60G", "peak guaranteed"),
        (record(gpus=4, nodes=2, weight=2), "COMPLETED", "gpu:2,gpu_mem:11G,gpu_weight:2", "fits on more"),
        (record(mode="sm", sm_max=25), "TIMEOUT", "gpu_mem:11G,mode:sm,gpu_sm:25", "fits on more"),
        (record(mode="sm", gpus=4), "COMPLETED", "gpu:4,gpu_mem:11G,mode:sm", "share of the SMs shrinks"),
        (record(sm=5, slowdown=2), "COMPLETED", "gpu_mem:11G", "its turns on the GPU shrink"),
    ],
)
def test_what_to_ask_for_next_time(report, data, comment, state, gres, reason):
    lines = [HEADER, row(1, comment, state=state)]
    assert data(lines)["jobs"][0]["next_gres"] == gres
    text = " ".join(report(lines, "-j", "1").stdout.split())
    assert (gres or "Job 1") in text
    assert reason in text


def test_a_job_that_ran_out_is_not_idle_and_programs_can_tell(data):
    found = data([HEADER, row(1, record(peak=None, sm=0, seen_mib=300, oom=1))])
    (job,) = found["jobs"]
    assert (job["oom"], job["idle"], job["peak_mib"], job["seen_mib"]) == (True, False, None, 300)
    assert (found["total"]["oom_jobs"], found["total"]["idle_jobs"]) == (1, 0)


FIRST, SECOND = record(10240, 8192, run=1000), record(10240, 2048, run=5000, restarts=1)


@pytest.mark.parametrize(
    ("state", "first", "second", "gres"),
    [
        ("REQUEUED", FIRST, SECOND, "gpu_mem:10G"),
        ("COMPLETED", FIRST, SECOND, "gpu_mem:10G"),
        ("REQUEUED", "", with_earlier_run(str(SECOND), FIRST), "gpu_mem:10G"),
        ("REQUEUED", FIRST._replace(peak_mib=4096), SECOND, "gpu_mem:5G"),
        ("REQUEUED", FIRST.plus(oom=1), SECOND, "gpu_mem:20G"),
        ("REQUEUED", "", SECOND, None),
        ("NODE_FAIL", FIRST._replace(end="lost"), SECOND, None),
    ],
)
def test_advice_holds_for_every_run(data, state, first, second, gres):
    lines = [
        HEADER,
        row(1, first, state=state, times="900|1000|2000"),
        row(1, second, times="2000|5000|6000"),
    ]
    assert [job["next_gres"] for job in data(lines)["jobs"]] == [gres, gres]
    assert [job["next_gres"] for job in data(lines, "-s", "CD", "-S", "1970-01-01T01:00Z")["jobs"]] == [gres]


@pytest.mark.parametrize(
    ("other", "gres"),
    [
        (record(8192, 4096, limit=40960, run=1000), "gpu_mem:12G,gpu_mem_limit:40G"),
        (record(8192, None, limit=40960, run=1000, seen_mib=4096), "gpu_mem:40G"),
        ("", "gpu_mem:40G"),
    ],
)
def test_an_evicted_job_gets_its_limit_if_another_runs_peak_is_unknown(data, other, gres):
    evicted = record(8192, 10240, limit=40960, end="evicted", run=5000, restarts=1)
    lines = [
        HEADER,
        row(1, other, state="REQUEUED", times="900|1000|2000"),
        row(1, evicted, state="FAILED", times="2000|5000|6000"),
    ]
    assert [job["next_gres"] for job in data(lines)["jobs"]] == [gres, gres]


def test_a_run_that_is_not_in_the_file_leaves_no_advice(data):
    assert data([HEADER, row(1, SECOND)])["jobs"][0]["next_gres"] is None


@dataclass
class OnNode:
    """What one run really did on one node, and how much of it the agent could tell."""

    true_peak: int
    #: The highest sample, as a share of the true peak. Short peaks and gaps make it small.
    seen_pct: int
    refused: bool
    end: End

    def part(self, run, node, req, limit):
        seen = self.true_peak * self.seen_pct // 100
        # The agent's side of the bargain: a number only if the job cannot have used clearly more.
        close = self.seen_pct >= 90 or (seen and self.true_peak - seen <= 576)
        usage = {"peak_mib": seen} if close else {"peak_mib": None, "seen_mib": seen}
        sizes = {"req_mib": req, "limit_mib": limit, "gpu_mib": GPU_MIB}
        return parts.part(run, node, oom=self.refused, end=self.end, **usage, **sizes)


@st.composite
def jobs(draw):
    req = draw(st.integers(4, 240)) * 256
    limit = draw(st.just(req) | st.integers(req // 256, GPU_MIB // 256).map(lambda shards: shards * 256))
    on_node = st.builds(
        OnNode,
        true_peak=st.just(0) | st.integers(400, limit) | st.just(min(req + 256, limit)),
        seen_pct=st.sampled_from([100] * 12 + [90, 95, 50, 0]),
        refused=st.sampled_from([False] * 15 + [True]),
        end=st.sampled_from([End.OK] * 20 + [End.EVICTED, End.LOST]),
    )
    nodes = draw(st.integers(1, 2))
    runs = draw(st.lists(st.lists(on_node, min_size=nodes, max_size=nodes), min_size=1, max_size=3))
    fates = [
        draw(st.sampled_from(["own row"] * 3 + ["carried"] * 3 + ["lost", "not saved"])) for _ in runs[1:]
    ]
    return (
        req,
        limit,
        runs,
        fates,
        draw(st.sampled_from(["COMPLETED"] * 4 + ["FAILED", "TIMEOUT", "CANCELLED"])),
    )


def saved_rows(req, limit, runs, fates, last_state):
    lines, carried = [HEADER], ""
    for restarts, (on_nodes, fate) in enumerate(zip(runs, [*fates, "own row"])):
        start, names = 10000 * (restarts + 1), [f"n{at}" for at in range(len(on_nodes))]
        run = replace(parts.run(1, start, names), restart_count=restarts)
        first, *others = (truth.part(run, name, req, limit) for truth, name in zip(on_nodes, names))
        tally = Tally.of_part(first)
        for other in others:
            tally = tally.merged(Tally.of_part(other))
        word = tally.record(first)
        state = last_state if restarts == len(fates) else "REQUEUED"
        if fate != "not saved":
            comment = f"{carried} {word}" if fate == "own row" else carried
            lines.append(row(1, comment, state=state, times=f"{start - 5}|{start}|{start + 5000}"))
        carried = with_earlier_run("", word) if fate == "carried" else ""
    return lines


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(jobs())
def test_the_advised_size_holds_the_true_peak_or_there_is_no_advice(data, job):
    _, limit, runs, fates, state = job
    truths = [truth for on_nodes in runs for truth in on_nodes]
    (gres,) = {row["next_gres"] for row in data(saved_rows(*job))["jobs"]}
    all_on_record = set(fates) <= {"own row", "carried"}
    ordinary = all(truth.seen_pct >= 90 and truth.end is End.OK for truth in truths) and state == "COMPLETED"
    refused = any(truth.refused for truth in (truths if all_on_record else runs[-1]))
    if gres is None:
        assert not refused
        assert not (ordinary and all_on_record)
        return
    size = re.search(r"gpu_mem:([^,]+)", gres)
    advised = parse_mib(size[1]) if size else {"no GPU": 0, "gpu:1": GPU_MIB}[gres]
    assert advised >= max(truth.true_peak for truth in truths)
    assert not refused or advised > limit or advised == GPU_MIB
