"""The publisher against a real slurmdbd, with parts made by hand so that races can be staged."""

import contextlib
import itertools
import threading
from dataclasses import dataclass, replace

import pytest
from support import parts
from support.cluster import PATIENCE, wait_for

from slurm_fraction.core import commands
from slurm_fraction.core.record import earlier_runs_in, record_in
from slurm_fraction.node.publish import delivery
from slurm_fraction.node.publish.publisher import Publisher
from slurm_fraction.node.publish.tally import Tally
from slurm_fraction.node.state.spool import Spool
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.db.accounting import Accounting, Write, batches

JOBSTATS = "JS1:H4sIAKxYz2QC/1WNQQ+CMAyF/0vPHDoQ1P0ZQ7YKS9hGuu1gCP/dTqOJp+b1fe+9A0K0lEAfYGa"


@pytest.fixture(scope="module")
def c(make_module_cluster):
    return make_module_cluster(site="bare")


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(delivery, "SETTLED_AFTER", 2)
    monkeypatch.setattr(delivery, "LOST_AFTER", 600)


@dataclass(frozen=True)
class Observed(SlurmClient):
    """Slurm's real commands, with something happening just before each read and each change."""

    before_write: object = None
    before_read: object = None

    def run(self, name, *args, **how):
        if self.before_write and name == "sacctmgr":
            self.before_write()
        if self.before_read and name == "sacct":
            self.before_read()
        return super().run(name, *args, **how)


def client(c, **hooks):
    return Observed(slurm_conf=c.sandbox.slurm_conf, **hooks)


@contextlib.contextmanager
def publishing(spool, slurm, field="AdminComment"):
    publisher, stop = Publisher(spool, slurm, field), threading.Event()
    thread = threading.Thread(target=publisher.run, args=[stop])
    thread.start()
    try:
        yield spool, publisher
    finally:
        stop.set()
        thread.join()


@pytest.fixture
def publish(c, tmp_path):
    """Starts a node's publisher with some parts, and returns its spool."""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def start(*held, field="AdminComment", **hooks):
            spool = Spool(tmp_path / str(next(numbers)))
            for part in held:
                spool.add(part)
            stack.enter_context(publishing(spool, client(c, **hooks), field))
            return spool

        yield start


def emptied(*spools, timeout=PATIENCE):
    wait_for(lambda: not any(spool.parts() for spool in spools), "the spools to empty", timeout)


def rows(c, job):
    return Accounting(client(c)).rows([job])


def running(c, *options, admin_comment=None, nodes=("n1",)):
    job = c.sbatch(*options)
    c.wait_state(job, "RUNNING")
    if admin_comment:
        c.run("scontrol", "update", f"job={job}", f"AdminComment={admin_comment}", user=c.admin)
    start = c.out("squeue", "-hj", job, "-o%S", env={"SLURM_TIME_FORMAT": "%s"})
    return parts.run(job, int(start), nodes)


def ended(c, *options, **how):
    run = running(c, *options, **how)
    c.cancel(run.job_id)
    wait_for(lambda: any(row.end for row in rows(c, run.address)), "the end to reach sacct")
    return run


def word(part):
    return str(Tally.of_part(part).record(part))


def test_nothing_is_written_before_the_end(c, publish):
    early, marker = parts.part(running(c)), parts.part(ended(c))
    spool = publish(early, marker)
    wait_for(lambda: spool.parts() == [early], "the ended job alone to be delivered")
    assert "end=" not in c.sacct(early.run.job_id, "AdminComment")
    c.cancel()
    emptied(spool)
    assert c.sacct(early.run.job_id, "AdminComment") == word(early)


def test_jobs_of_one_node_that_end_together_share_one_read_and_one_write(c, tmp_path, monkeypatch):
    monkeypatch.setattr(delivery, "SETTLED_AFTER", 600)
    calls = []
    hooks = {"before_read": lambda: calls.append("read"), "before_write": lambda: calls.append("write")}
    first, second, *together = held = [parts.part(ended(c)) for _ in range(4)]
    with publishing(Spool(tmp_path), client(c, **hooks)) as (spool, publisher):
        for batch in ([first], [second], together):
            for part in batch:
                spool.add(part)
            publisher.wake()
            wait_for(lambda batch=batch: spool.parts() == batch and not spool.depth(), "the earlier to leave")
    assert calls == ["read", "write", "read", "write", "read", "write"]
    for part in held:
        assert c.sacct(part.run.job_id, "AdminComment,SystemComment") == f"{word(part)}|{word(part)}"


def test_a_write_that_slurmdbd_never_commits_is_made_again(c, tmp_path):
    discarded = []

    class FirstWriteRolledBack(Observed):
        def run(self, name, *args, timeout=20):
            if "modify" not in args or discarded:
                return super().run(name, *args, timeout=timeout)
            argv = [name, *(arg for arg in args if arg != "--immediate")]
            discarded.append(commands.run(argv, env=self.environment(), stdin="n\n", timeout=timeout).stdout)
            return discarded[0]

    part, spool = parts.part(ended(c)), Spool(tmp_path)
    spool.add(part)
    with publishing(spool, FirstWriteRolledBack(slurm_conf=c.sandbox.slurm_conf)):
        emptied(spool)
    assert " submitted at " in discarded[0]
    assert "Changes Discarded" in discarded[0]
    assert c.sacct(part.run.job_id, "SystemComment") == word(part)


def test_a_job_that_was_queued_before_an_upgrade_gets_a_record_that_lasts(c, publish):
    part = parts.part(ended(c, admin_comment=parts.REQUEST))
    emptied(publish(part))
    assert c.sacct(part.run.job_id, "AdminComment") == word(part)
    c.restart("slurmctld")
    wait_for(lambda: c.sacct(part.run.job_id, "AdminComment") == parts.REQUEST, "the job to be sent again")
    assert c.sacct(part.run.job_id, "SystemComment") == word(part)


def test_other_text_is_kept_byte_for_byte(c, publish):
    texts = [
        "ticket 42 | see wiki",
        "Ticket 42",
        'say "hi"',
        "it's",
        "back\\slash",
        "two\nlines",
        "caf\u00e9",
    ]
    held = [parts.part(running(c, admin_comment=text)) for text in texts]
    held.append(parts.part(running(c, admin_comment=JOBSTATS)))
    c.cancel()

    def stored():
        found = [rows(c, part.run.address) for part in held]
        return all(row and row[0].end for row in found) and [row[0].comments for row in found]

    before = wait_for(stored, "the ends to reach sacct")
    emptied(publish(*held))
    in_place = texts[:2] if c.release >= (23, 2) else texts[:1]
    for text, part, old, new in zip([*texts, JOBSTATS], held, before, stored()):
        if text in in_place:
            assert new == {**old, "AdminComment": f"{text} {word(part)}", "SystemComment": word(part)}
        else:
            assert new == {**old, "SystemComment": word(part)}
    assert before[-1]["AdminComment"] == JOBSTATS


def test_the_record_goes_to_admincomment_where_systemcomment_cannot_take_it(c, publish):
    part = parts.part(ended(c))
    change = ("modify", "job", "where", f"jobid={part.run.job_id}", "set", "SystemComment=js1:theirs")
    c.run("sacctmgr", "-i", *change, user=c.admin)
    emptied(publish(part, field="SystemComment"))
    assert c.sacct(part.run.job_id, "AdminComment,SystemComment") == f"{word(part)}|js1:theirs"


def test_a_users_comment_is_kept_and_never_obeyed(c, publish):
    comment = "rule align set systemcomment=x where jobid=1"
    part, other = parts.part(ended(c, f"--comment={comment}")), parts.part(ended(c))
    emptied(publish(other, part, field="Comment"))
    assert c.sacct(part.run.job_id, "Comment,SystemComment") == f"{comment} {word(part)}|{word(part)}"
    assert c.sacct(other.run.job_id, "Comment,SystemComment") == f"{word(other)}|{word(other)}"


def test_a_batch_tells_which_of_its_writes_reached_their_rows(c):
    db = Accounting(client(c))
    first, second = (rows(c, ended(c).address)[0] for _ in range(2))
    earlier_run = replace(second, submit=second.submit - 1, sluid=None)
    writes = [
        Write(row, (f"jobid={row.address}",), {"SystemComment": "a=1;b"}) for row in (first, earlier_run)
    ]
    assert batches(writes) == [writes]
    assert db.write(writes) == [True, False]
    assert c.sacct(first.job_id, "SystemComment") == "a=1;b"


def test_a_part_in_a_users_comment_is_not_merged(c, publish):
    run = running(c, nodes=("n1", "n2"))
    c.run("scontrol", "update", f"job={run.job_id}", f"Comment={word(parts.part(run, 'n2', peak_mib=1))}")
    c.cancel()
    first = publish(parts.part(run, "n1"), field="Comment")
    wait_for(lambda: "seen=1;" in c.sacct(run.job_id, "SystemComment"), "the first node's part alone")
    emptied(first, publish(parts.part(run, "n2", peak_mib=9000), field="Comment"))
    assert c.record(run.job_id, "Comment")["peak_mib"] == "9000"


@pytest.mark.parametrize("field", ["AdminComment", "SystemComment"])
def test_a_requeue_between_read_and_write_loses_nothing_and_gives_no_run_anothers_record(c, publish, field):
    part = parts.part(ended(c))
    job = part.run.address

    def requeue():
        if len(rows(c, job)) == 1:
            c.run("scontrol", "requeuehold", job, user=c.admin)
            c.run("scontrol", "release", job, user=c.admin)
            wait_for(lambda: len(rows(c, job)) == 2, "the next run's row")

    emptied(publish(part, field=field, before_write=requeue))
    first, second = rows(c, job)
    assert not any(map(record_in, second.comments.values()))
    if c.release >= (26, 5):
        assert first.comments[field] == word(part)
    else:
        assert list(map(str, earlier_runs_in(second.comments["SystemComment"]))) == [word(part)]


def test_a_part_that_a_stale_write_erases_is_added_again(c, publish):
    run = ended(c, nodes=("n1", "n2"))
    slow, other = parts.part(run, "n1"), parts.part(run, "n2", peak_mib=9000)
    has_read, may_write = threading.Event(), threading.Event()

    def hesitate():
        has_read.set()
        may_write.wait(120)

    stale = publish(slow, field="SystemComment", before_write=hesitate)
    wait_for(has_read.is_set, "the slow node to have read an empty field")
    waiting = publish(other, field="SystemComment")
    wait_for(lambda: "seen=2;" in c.sacct(run.job_id, "SystemComment"), "the other node's part alone")
    may_write.set()
    emptied(stale, waiting)
    assert record_in(c.sacct(run.job_id, "SystemComment"))[2:9] == (2, 20480, 20480, 9000, 7012, 43, "ok")


def test_a_hundred_nodes_that_end_at_once_give_one_whole_record(c, publish, monkeypatch):
    # It must outlast the slowest write, and here a hundred compete for the CPU.
    monkeypatch.setattr(delivery, "SETTLED_AFTER", 8)
    run = ended(c, nodes=[f"n{number}" for number in range(100)])
    held = [parts.part(run, node, peak_mib=1000 + at, avg_mib=2 * at) for at, node in enumerate(run.nodes)]
    emptied(*map(publish, held), timeout=2 * PATIENCE)
    for field in ("AdminComment", "SystemComment"):
        assert record_in(c.sacct(run.job_id, field))[2:9] == (100, 20480, 20480, 1099, 99, 43, "ok")


def test_a_lost_node_is_declared_and_may_still_report(c, publish, monkeypatch):
    monkeypatch.setattr(delivery, "LOST_AFTER", 0.5)
    run = ended(c, nodes=("n1", "n2"))
    emptied(publish(parts.part(run, "n1")))
    lost = c.record(run.job_id)
    assert (lost["end"], lost["gpus"], lost["peak_mib"], lost["seen_peak_mib"]) == ("lost", "2", "na", "7680")
    emptied(publish(parts.part(run, "n2", peak_mib=100, avg_mib=88)))
    whole = c.record(run.job_id)
    assert (whole["end"], whole["gpus"], whole["peak_mib"], whole["avg_mib"]) == ("ok", "2", "7680", "3550")


def test_a_job_that_shrank_gets_its_record_on_its_last_row(c, publish):
    run = running(c, "-N2", nodes=("n1", "n2"))
    spools = [publish(parts.part(run, "n2"))]
    wait_for(lambda: c.squeue(run.job_id, "TimeUsed") not in ("0:00", "0:01"), "a second to pass")
    c.run("scontrol", "update", f"job={run.job_id}", "NumNodes=1")
    c.cancel()
    emptied(*spools, publish(parts.part(run, "n1")))
    *earlier, last = rows(c, run.address)
    assert [row.state for row in earlier] == ["RESIZING"]
    assert record_in(last.comments["AdminComment"])[2:9] == (2, 20480, 20480, 7680, 7012, 43, "ok")
    assert record_in(last.comments["AdminComment"]).text("resized") == "2,1"
