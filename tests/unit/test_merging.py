"""The nodes' protocol in virtual time, at sizes and in orders that a real Slurm cannot be made to show."""

import heapq
import itertools
import random
from dataclasses import replace

import pytest
from support.parts import REQUEST, part, run

from slurm_fraction.accounting.delivery import Delivery, Timing
from slurm_fraction.accounting.part import End
from slurm_fraction.accounting.tally import Tally
from slurm_fraction.record import record_in
from slurm_fraction.request import Level
from slurm_fraction.slurm.accounting import Accounting, JobRow
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.retention import Retention

ROW = JobRow(7, "7", "1000", "COMPLETED", 900, 1000, 2000, {})


def parts_of(count):
    nodes = [f"n{number}" for number in range(count)]
    return [
        part(run(nodes=nodes), node, peak_mib=1000 + number, avg_mib=2 * number, sm_pct=number % 2 * 50)
        for number, node in enumerate(nodes)
    ]


def play(parts, latency):
    """Run every node until it is done. A write lands `latency()` after its read. Return the texts written."""
    comments = {"AdminComment": REQUEST, "SystemComment": "", "Comment": ""}
    db, retention, timing = Accounting(SlurmClient()), Retention(SlurmClient(), 0), Timing(longest_guard=0)
    nodes = [Delivery(each, db, retention, "AdminComment", timing, 0) for each in parts]
    events = sorted((node.due, number, None) for number, node in enumerate(nodes))
    written = []
    while events:
        now, number, write = heapq.heappop(events)
        assert now < 3600
        if write:
            comments.update(write.comments)
            written.append(comments["AdminComment"])
            nodes[number].wrote(now)
            write = None
        else:
            write = nodes[number].step([replace(ROW, comments=dict(comments))], now)
        if not nodes[number].finished:
            heapq.heappush(events, (now + latency() if write else nodes[number].due, number, write))
    return written


@pytest.mark.parametrize("seed", range(40))
def test_writes_that_land_late_and_erase_each_other_still_end_in_the_whole_record(seed):
    random.seed(seed)
    written = play(parts_of(6), lambda: random.choice([0.05, 0.3, 0.7, 3, 14]))
    final = record_in(written[-1])
    assert final[2:9] == (6, 20480, 20480, 1005, 5, 25, "ok")
    assert {text for text in written if record_in(text).peak_mib is not None} == {written[-1]}


def test_hundreds_of_nodes_need_few_writes_and_a_short_record():
    random.seed(0)
    written = play(parts_of(400), lambda: random.uniform(0.1, 0.9))
    assert record_in(written[-1])[2:9] == (400, 20480, 20480, 1399, 399, 25, "ok")
    assert len(written[-1]) < 160
    assert max(map(len, written)) < 360
    assert len(written) < 2 * 400
    assert not any("end=lost" in text for text in written)


def test_a_silent_node_makes_the_record_say_lost_and_claim_no_figure():
    random.seed(0)
    record = record_in(play(parts_of(4)[:3], lambda: 0.3)[-1])
    assert record[2:9] == (4, 20480, 20480, None, None, None, "lost")
    assert (record.text("seen"), record.number("seen_peak_mib")) == ("7", 1002)


def test_the_order_of_merging_does_not_matter():
    a, b, c = parts_of(3)
    parts = [replace(a, gpus=2, end=End.OVER_LIMIT), replace(b, level=Level.WATCHED), replace(c, sm_pct=None)]
    records = set()
    for first, *rest in itertools.permutations(parts):
        record = Tally.of_part(first).record(first)
        for each in (*rest, first):
            record = Tally.of_record(record, each).merged(Tally.of_part(each)).record(each)
        records.add(record[1:9])
    assert records == {("watched", 4, 20480, 20480, 1002, 2, None, "over_limit")}


def test_one_unsure_peak_leaves_a_lower_bound_and_one_refusal_marks_the_run():
    a, b, c = parts_of(3)
    parts = [replace(a, peak_mib=None, seen_mib=700), replace(b, oom=True), c]
    for first, *rest in itertools.permutations(parts):
        record = Tally.of_part(first).record(first)
        for each in rest:
            record = Tally.of_record(record, each).merged(Tally.of_part(each)).record(each)
        assert (record.peak_mib, record.number("seen_mib"), record.text("oom")) == (None, 1002, "1")


def test_two_runs_that_start_in_one_second_each_keep_to_their_own_row():
    first = part(replace(run(), submit_time=900), peak_mib=5000)
    second = part(replace(run(), submit_time=1000, restart_count=1), peak_mib=2000)
    empty = {"AdminComment": REQUEST, "SystemComment": "", "Comment": ""}
    rows = [
        replace(ROW, state="REQUEUED", end=1000, comments=dict(empty), sluid="sA"),
        replace(ROW, submit=1000, comments=dict(empty), sluid="sB"),
    ]
    db, retention = Accounting(SlurmClient()), Retention(SlurmClient(), 0)
    earlier, later = (Delivery(each, db, retention, "AdminComment", Timing(), 0) for each in (first, second))
    assert later.step(rows[:1], 1) is None
    for delivery, row in zip((earlier, later), rows):
        write = delivery.step(rows, 2)
        assert write.target == (f"jobid={row.sluid}",)
        row.comments.update(write.comments)
    assert [record_in(row.comments["AdminComment"]).peak_mib for row in rows] == [5000, 2000]
    assert (earlier.step(rows, 3), later.step(rows, 3)) == (None, None)


@pytest.mark.parametrize("differing", [{"start_time": 500}, {"restart_count": 1}])
def test_another_runs_record_is_never_merged(differing):
    earlier = part(replace(run(nodes=("n1", "n2")), **differing))
    assert (
        Tally.of_record(Tally.of_part(earlier).record(earlier), part(run(nodes=("n1", "n2")), "n2")) is None
    )


@pytest.mark.parametrize(
    ("older", "target"),
    [
        (replace(ROW, submit=1, start=2, end=3), ("jobid=7",)),
        (replace(ROW, job_id=8, address="7_1", uid="2000"), ("jobid=7", "users=1000")),
        (replace(ROW, job_id=8, address="7+1"), None),
        (replace(ROW, job_id=70, address="70_1"), ("jobid=7",)),
    ],
)
def test_a_reused_id_never_reaches_an_older_job(older, target):
    assert Accounting(SlurmClient()).target(ROW, [older, ROW]) == target
