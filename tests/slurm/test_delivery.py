"""The publisher against a real slurmdbd, with parts made by hand so that races can be staged."""

import contextlib
import itertools
import threading
import time
from dataclasses import dataclass, replace

import pytest
from support import parts
from support.cluster import wait_for

from slurm_fraction.accounting.delivery import Timing
from slurm_fraction.accounting.publish import Publisher
from slurm_fraction.accounting.spool import Spool
from slurm_fraction.accounting.tally import Tally
from slurm_fraction.record import record_in
from slurm_fraction.site.cluster import Cluster
from slurm_fraction.slurm.accounting import Accounting

QUICK = Timing(beat=0.1, pause=0.1, turn=0.2, lost_after=600, watch=0.3, watch_beat=0.2, longest_guard=0)
JOBSTATS = "JS1:H4sIAKxYz2QC/1WNQQ+CMAyF/0vPHDoQ1P0ZQ7YKS9hGuu1gCP/dTqOJp+b1fe+9A0K0lEAfYGa"


@pytest.fixture(scope="module")
def c(make_module_cluster):
    return make_module_cluster(site="bare", slurm_conf="MinJobAge=20")


@dataclass(frozen=True)
class Interrupted(Cluster):
    """Slurm's real commands, with something happening just before each change."""

    before_write: object = None

    def run(self, name, *args, timeout=20):
        if self.before_write and "modify" in args:
            self.before_write()
        return super().run(name, *args, timeout=timeout)


def client(c, before_write=None):
    return Interrupted(slurm_conf=c.sandbox.slurm_conf, before_write=before_write)


@pytest.fixture
def publish(c, tmp_path):
    """Starts a node's publisher with some parts, and returns its spool."""
    numbers, stop = itertools.count(), threading.Event()
    with contextlib.ExitStack() as stack:

        def start(*held, field="AdminComment", timing=QUICK, before_write=None):
            spool = Spool(tmp_path / str(next(numbers)))
            for part in held:
                spool.add(part)
            thread = threading.Thread(
                target=Publisher(spool, client(c, before_write), field, timing).run, args=[stop]
            )
            thread.start()
            stack.callback(thread.join)
            return spool

        yield start
        stop.set()


def emptied(*spools):
    wait_for(lambda: not any(spool.parts() for spool in spools), "the spools to empty")


def rows(c, job):
    return Accounting(client(c)).rows([job])


def running(c, *options, admin_comment=parts.REQUEST, nodes=("n1",)):
    job = c.sbatch(*options)
    c.wait_state(job, "RUNNING")
    c.run("scontrol", "update", f"job={job}", f"AdminComment={admin_comment}", user=c.admin)
    start = c.out("squeue", "-hj", job, "-o%S", env={"SLURM_TIME_FORMAT": "%s"})
    return parts.run(job, int(start), nodes)


def ended(c, *options, **how):
    run = running(c, *options, **how)
    c.cancel(run.job_id)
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


def test_a_restart_of_slurmctld_erases_neither_the_record_nor_jobstats_value(c, publish):
    plain, shared = parts.part(ended(c)), parts.part(ended(c))
    timing, writes = replace(QUICK, guard_beat=0.2, longest_guard=600, purge_margin=2), []
    spools = [
        publish(plain, timing=timing, before_write=lambda: writes.append(1)),
        publish(shared, timing=timing, field="SystemComment"),
    ]
    wait_for(lambda: not c.sacct(shared.run.job_id, "AdminComment") and c.record(plain.run.job_id))
    c.record(shared.run.job_id, "SystemComment")
    theirs = JOBSTATS.lower()
    Accounting(client(c)).write([f"jobid={shared.run.job_id}"], {"AdminComment": theirs})
    time.sleep(2)  # For the publisher to see it.

    before = len(writes)
    c.restart("slurmctld")
    emptied(*spools)
    assert len(writes) > before, "slurmctld overwrote nothing, so this proved nothing"
    assert c.sacct(plain.run.job_id, "AdminComment") == word(plain)
    assert c.sacct(shared.run.job_id, "AdminComment") == theirs
    assert c.sacct(shared.run.job_id, "SystemComment") == word(shared)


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
    held = [parts.part(running(c, admin_comment=f"{text} {parts.REQUEST}")) for text in texts]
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
            assert new == {**old, "AdminComment": f"{text} {word(part)}"}
        else:
            assert new == {**old, "SystemComment": word(part)}
    assert before[-1]["AdminComment"] == JOBSTATS


def test_a_record_that_jobstats_replaces_moves_to_systemcomment(c, publish):
    part = parts.part(ended(c))
    publish(part, timing=Timing(watch=600, watch_beat=0.2))
    c.record(part.run.job_id)
    c.run(
        "sacctmgr",
        "-i",
        "modify",
        "job",
        "where",
        f"jobid={part.run.job_id}",
        "set",
        f"AdminComment={JOBSTATS}",
        user=c.admin,
    )
    theirs = c.sacct(part.run.job_id, "AdminComment")
    assert c.record(part.run.job_id, "SystemComment")["peak_mib"] == "7680"
    assert c.sacct(part.run.job_id, "AdminComment") == theirs


@pytest.mark.parametrize(("before", "after"), [(parts.REQUEST, ""), (f"note {parts.REQUEST}", "note")])
def test_with_systemcomment_the_request_is_cleared(c, publish, before, after):
    part = parts.part(ended(c, admin_comment=before))
    emptied(publish(part, field="SystemComment"))
    assert c.sacct(part.run.job_id, "AdminComment,SystemComment") == f"{after}|{word(part)}"


def test_a_users_comment_is_kept_and_never_obeyed(c, publish):
    comment = "rule align set systemcomment=x where jobid=1"
    part = parts.part(ended(c, f"--comment={comment}"))
    emptied(publish(part, field="Comment"))
    assert c.sacct(part.run.job_id, "Comment,SystemComment") == f"{comment} {word(part)}|{word(part)}"


def test_a_part_in_a_users_comment_is_not_merged(c, publish):
    run = running(c, nodes=("n1", "n2"))
    c.run("scontrol", "update", f"job={run.job_id}", f"Comment={word(parts.part(run, 'n2', peak_mib=1))}")
    c.cancel()
    first = publish(parts.part(run, "n1"), field="Comment")
    wait_for(lambda: "seen=1;" in c.sacct(run.job_id, "SystemComment"), "the first node's part alone")
    emptied(first, publish(parts.part(run, "n2", peak_mib=9000), field="Comment"))
    assert c.record(run.job_id, "Comment")["peak_mib"] == "9000"


@pytest.mark.parametrize("field", ["AdminComment", "SystemComment"])
def test_a_requeue_between_read_and_write_leaves_the_next_run_clean(c, publish, field):
    part = parts.part(ended(c))
    job = part.run.address

    def requeue():
        if len(rows(c, job)) == 1:
            c.run("scontrol", "requeuehold", job, user=c.admin)
            c.run("scontrol", "release", job, user=c.admin)
            wait_for(lambda: len(rows(c, job)) == 2, "the next run's row")

    emptied(publish(part, field=field, before_write=requeue))
    first, second = rows(c, job)
    assert "end=" not in " ".join(second.comments.values())
    assert (first.comments[field] == word(part)) == (c.release >= (26, 5))


def test_a_stale_write_over_the_whole_record_is_undone(c, publish):
    run = ended(c, nodes=("n1", "n2"))
    stale, other = parts.part(run, "n1"), parts.part(run, "n2", peak_mib=9000)
    watching = publish(other, timing=Timing(turn=0.1, watch=600, watch_beat=0.2))
    emptied(publish(stale))
    wait_for(lambda: watching.depth() == 0, "both nodes to have seen the whole record")
    whole = c.sacct(run.job_id, "AdminComment")
    Accounting(client(c)).write(
        [f"jobid={run.job_id}"], {"AdminComment": str(Tally.of_part(other).record(other))}
    )
    assert record_in(whole).peak_mib == 9000
    wait_for(lambda: c.sacct(run.job_id, "AdminComment") == whole, "the whole record to be back")


def test_a_lost_node_is_declared_and_may_still_report(c, publish):
    run = ended(c, nodes=("n1", "n2"))
    emptied(publish(parts.part(run, "n1"), timing=replace(QUICK, lost_after=0.5)))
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
