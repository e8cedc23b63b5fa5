"""The nodes' protocol in virtual time, at sizes and in orders that a real Slurm cannot be made to show."""

import heapq
import itertools
import random
from dataclasses import replace

import pytest
from support.parts import part, run

from slurm_fraction.core.record import earlier_runs_in, record_in
from slurm_fraction.core.request import Level
from slurm_fraction.node.publish.delivery import Delivery
from slurm_fraction.node.publish.fields import trusted_records
from slurm_fraction.node.publish.tally import Tally
from slurm_fraction.node.state.part import End
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.db.accounting import COMMENT_FIELDS, Accounting, JobRow, Write, batches

ROW = JobRow(7, "7", "1000", "COMPLETED", 900, 1000, 2000, 1, dict.fromkeys(COMMENT_FIELDS, ""))


def parts_of(count):
    nodes = [f"n{number}" for number in range(count)]
    return [
        part(run(nodes=nodes), node, peak_mib=1000 + number, avg_mib=2 * number, sm_pct=number % 2 * 50)
        for number, node in enumerate(nodes)
    ]


class Play:
    """Runs nodes until they are done. A write lands on the job's newest row, `latency()` after its read.

    `rows` and `arrivals` say when each row appears and each part reaches its spool. With `commit`, writes
    queue for the row and each holds it that long. A read takes 0.1 s.
    """

    def __init__(self, parts, latency, rows=((0, ROW),), arrivals=None, field="AdminComment", commit=0):
        self.rows = [replace(row, comments=dict(row.comments)) for _, row in rows]
        self.reads, self.writes = 0, []
        db = Accounting(SlurmClient())
        nodes = [Delivery(each, db, field, at) for each, at in zip(parts, arrivals or itertools.repeat(0))]
        events = sorted((node.due, number, None) for number, node in enumerate(nodes))
        row_is_free = 0
        while events:
            now, number, write = heapq.heappop(events)
            assert now < 3600
            present = [row for row, (since, _) in zip(self.rows, rows) if since <= now]
            if write:
                present[-1].comments.update(write.comments)
                self.writes.append((now, present[-1].comments["SystemComment"]))
                nodes[number].wrote(now, landed=present[-1].submit == write.row.submit)
                write = None
            else:
                self.reads += 1
                write = nodes[number].step(
                    [replace(row, comments=dict(row.comments)) for row in present], now
                )
            if write:
                row_is_free = max(row_is_free, now + latency()) + commit
                lands = row_is_free if commit else now + latency()
                heapq.heappush(events, (lands, number, write))
            elif not nodes[number].finished:
                heapq.heappush(events, (max(nodes[number].due, now + 0.1), number, None))
        self.texts = [text for _, text in self.writes]


def test_one_node_writes_once_and_checks_its_write():
    play = Play(parts_of(1), lambda: 0.3)
    assert (play.reads, len(play.writes)) == (2, 1)
    assert play.rows[0].comments == {
        "AdminComment": play.texts[0],
        "SystemComment": play.texts[0],
        "Comment": "",
    }


@pytest.mark.parametrize("field", ["AdminComment", "SystemComment"])
@pytest.mark.parametrize("seed", range(40))
def test_writes_that_land_late_and_erase_each_other_still_end_in_the_whole_record(seed, field):
    random.seed(seed)
    play = Play(parts_of(6), lambda: random.choice([0.05, 0.3, 0.7, 3, 14]), field=field)
    assert record_in(play.rows[0].comments[field])[2:9] == (6, 20480, 20480, 1005, 5, 25, "ok")
    assert {text for text in play.texts if record_in(text).peak_mib is not None} == {play.texts[-1]}


@pytest.mark.parametrize("seed", range(5))
def test_the_record_of_a_hundred_nodes_is_whole_within_twenty_virtual_seconds(seed):
    random.seed(seed)
    play = Play(parts_of(100), lambda: random.uniform(0.1, 0.3), commit=0.07)
    last_write, text = play.writes[-1]
    assert record_in(text)[2:9] == (100, 20480, 20480, 1099, 99, 25, "ok")
    assert last_write < 20
    assert len(text) < 160
    assert len(play.writes) < 2 * 100
    assert not any("end=lost" in text for text in play.texts)


def test_a_large_run_whose_first_nodes_are_silent_keeps_every_other_part():
    random.seed(0)
    record = record_in(Play(parts_of(40)[1:], lambda: 0.2, commit=0.07).rows[0].comments["SystemComment"])
    assert (record.end, record.number("seen_gpus")) == ("lost", 39)


def test_a_silent_node_makes_the_record_say_lost_and_claim_no_figure():
    random.seed(0)
    record = record_in(Play(parts_of(4)[:3], lambda: 0.3).rows[0].comments["AdminComment"])
    assert record[2:9] == (4, 20480, 20480, None, None, None, "lost")
    assert (record.text("seen"), record.number("seen_peak_mib")) == ("7", 1002)


@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize("seed", range(40))
def test_every_run_of_a_requeued_job_is_kept_and_no_row_shows_anothers(seed, nodes):
    random.seed(seed)
    starts = list(itertools.accumulate(random.choice([1, 2, 3, 20]) for _ in range(6)))
    parts, arrivals, rows = [], [], []
    for restarts, (start, end) in enumerate(zip(starts, starts[1:])):
        rows.append((start, replace(ROW, submit=start, start=start, end=end)))
        for each in parts_of(nodes):
            of = replace(each.run, start_time=start, submit_time=start, restart_count=restarts)
            parts.append(replace(each, run=of, peak_mib=restarts))
            arrivals.append(start + 0.5)
    play = Play(parts, lambda: random.choice([0.05, 0.3, 0.7, 3]), rows, arrivals)
    kept = {(r.run, r.peak_mib, r.gpus) for row in play.rows for r in trusted_records(row.comments) if r.end}
    assert kept == {((start, at), at, nodes) for at, start in enumerate(starts[:-1])}
    assert {record_in(play.rows[-1].comments[field]).peak_mib for field in COMMENT_FIELDS[:2]} == {4}


def test_a_run_whose_start_slurm_has_erased_gets_its_record():
    rows = [
        (0, replace(ROW, state="REQUEUED", start=None)),
        (0, replace(ROW, submit=2000, start=None, end=None)),
    ]
    _, later = Play([part(replace(run(), submit_time=900), peak_mib=5000)], lambda: 0.3, rows).rows
    assert [record.peak_mib for record in earlier_runs_in(later.comments["SystemComment"])] == [5000]


def test_an_earlier_run_is_carried_by_the_newest_row():
    first, second = part(peak_mib=5000), part(replace(run(start_time=3000), restart_count=1), peak_mib=2000)
    rows = [(0, replace(ROW, state="REQUEUED")), (0, replace(ROW, submit=2000, start=3000, end=4000))]
    earlier, later = Play([first, second], lambda: 0.3, rows, [0, 100]).rows
    assert earlier.comments == ROW.comments
    assert [record.peak_mib for record in earlier_runs_in(later.comments["SystemComment"])] == [5000]
    assert later.comments["AdminComment"] == str(record_in(later.comments["SystemComment"]))


@pytest.mark.parametrize("seen_each", ["1.0.0", "1.0.0,1.3.50", "1.0,1.2.50", "x"])
def test_an_unfinished_record_that_does_not_add_up_is_not_merged(seen_each):
    a, b, c = parts_of(3)
    text = str(Tally.of_part(a).merged(Tally.of_part(b)).record(a))
    assert Tally.of_record(record_in(text), c)
    assert not Tally.of_record(record_in(text.replace("1.0.0,1.2.50", seen_each)), c)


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


@pytest.mark.parametrize(
    ("counts", "merged"),
    [((0, 0, 0), "0"), ((0, None, 0), "na"), ((None, 3, 1), "3"), ((None, 0, None), "na")],
)
def test_no_refusal_is_known_only_when_every_node_knows_of_none(counts, merged):
    parts = [replace(each, refusals=count) for each, count in zip(parts_of(3), counts)]
    for first, second, third in itertools.permutations(parts):
        unfinished = Tally.of_part(first).merged(Tally.of_part(second)).record(first)
        assert unfinished.refusals != 0
        whole = Tally.of_record(unfinished, third).merged(Tally.of_part(third)).record(third)
        assert whole.text("refusals") == merged


def test_the_node_that_requeued_a_run_outweighs_one_that_could_not():
    a, b = parts_of(2)
    a, b = replace(a, retry_mib=8192, after_refusal_s=30), replace(b, no_retry="slurm", after_refusal_s=2)
    for first, second in ((a, b), (b, a)):
        record = Tally.of_record(Tally.of_part(first).record(first), second).merged(Tally.of_part(second))
        assert record.record(a).extra.endswith(";after_refusal_s=2;retry_mib=8192")


def test_one_unsure_peak_leaves_a_lower_bound_and_one_refusal_marks_the_run():
    a, b, c = parts_of(3)
    parts = [replace(a, peak_mib=None, seen_mib=700), replace(b, oom=True), c]
    for first, *rest in itertools.permutations(parts):
        record = Tally.of_part(first).record(first)
        for each in rest:
            record = Tally.of_record(record, each).merged(Tally.of_part(each)).record(each)
        assert (record.peak_mib, record.number("seen_mib"), record.text("oom")) == (None, 1002, "1")


@pytest.mark.parametrize(("factors", "merged"), [((1, 2.35, 1.2), 2.35), ((1, None, 3), None)])
def test_a_run_is_as_slow_as_its_slowest_node_and_says_so_only_when_all_have_told(factors, merged):
    parts = [replace(each, slowdown=factor) for each, factor in zip(parts_of(3), factors)]
    for first, *rest in itertools.permutations(parts):
        record = Tally.of_part(first).record(first)
        for each in rest:
            assert record.slowdown is None
            record = Tally.of_record(record_in(str(record)), each).merged(Tally.of_part(each)).record(each)
        assert record.slowdown == merged
        assert Tally.of_record(record, first).record(first) == record


def test_two_runs_that_start_in_one_second_each_keep_to_their_own_row():
    first = part(replace(run(), submit_time=900), peak_mib=5000)
    second = part(replace(run(), submit_time=1000, restart_count=1), peak_mib=2000)
    rows = [
        replace(ROW, state="REQUEUED", end=1000, comments=dict(ROW.comments), sluid="sA"),
        replace(ROW, submit=1000, comments=dict(ROW.comments), sluid="sB"),
    ]
    db = Accounting(SlurmClient())
    earlier, later = (Delivery(each, db, "AdminComment", 0) for each in (first, second))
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


@pytest.mark.parametrize(("working", "written"), [(6, "6.00"), (2.1, None)])
def test_the_slowest_gpu_work_of_any_node_is_recorded_where_it_says_more(working, written):
    first, second = (replace(each, slowdown=2) for each in parts_of(2))
    first = replace(first, working_slowdown=working)
    stored = Tally.of_record(Tally.of_part(first).record(first), second)
    assert stored.merged(Tally.of_part(second)).record(second).text("working_slowdown") == written


@pytest.mark.parametrize(
    ("figures", "bound"),
    [
        ({"peak_mib": 2000, "bound_mib": 2000}, 6016),
        ({"peak_mib": 7000, "bound_mib": 7100}, 7100),
        pytest.param({"peak_mib": 7000}, 7576, id="an earlier release's peak, with its tolerance"),
        ({"peak_mib": None, "seen_mib": 900, "bound_mib": 9000}, 9000),
        ({"peak_mib": None, "seen_mib": 900}, None),
    ],
)
def test_a_bound_takes_a_peak_or_a_bound_from_every_node(figures, bound):
    a, b, c = parts_of(3)
    parts = [replace(a, peak_mib=None, seen_mib=4544, bound_mib=6016), replace(b, **figures), c]
    for first, *rest in itertools.permutations(parts):
        record = Tally.of_part(first).record(first)
        for each in rest:
            assert record.bound_mib is None
            record = Tally.of_record(record_in(str(record)), each).merged(Tally.of_part(each)).record(each)
        assert (record.peak_mib, record.bound_mib) == (None, bound)
        assert Tally.of_record(record, first).record(first) == record


def test_a_record_with_a_peak_has_no_bound():
    known = part(bound_mib=7700)
    assert "bound_mib" not in str(Tally.of_part(known).record(known))


@pytest.mark.parametrize("text", ["two words", "line\nexit", "a'b", 'a"b', "tab\t", "x" * 4096])
def test_text_that_sacctmgr_could_misread_in_its_input_is_written_alone(text):
    plain, odd = (Write(ROW, ("jobid=1",), {"Comment": each}) for each in ("sf1:a=1;b=2,3", text))
    assert batches([plain, odd, plain]) == [[plain, plain], [odd]]


@pytest.mark.parametrize(("length", "sizes"), [(900, [4, 4, 1]), (10, [5, 4])])
def test_a_batch_fits_into_one_write_to_a_pipe_and_is_soon_done(length, sizes):
    groups = batches([Write(ROW, ("jobid=1",), {"Comment": "x" * length})] * 9)
    assert list(map(len, groups)) == sizes


def test_a_part_waits_for_later_ones_only_briefly_and_never_if_other_nodes_write_too():
    def next_reads(nodes):
        delivery = Delivery(part(run(1, nodes=nodes), "n1"), Accounting(SlurmClient()), "AdminComment", 0)
        return [delivery.next_read(last_arrival) for last_arrival in (0, 1.5, 60)]

    assert next_reads(["n1"]) == [1, 2.5, 3]
    assert max(next_reads(["n1", "n2"])) < 1.1
