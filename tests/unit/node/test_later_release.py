"""After a rollback, the spool and the ledger hold keys and values that only a later release knows."""

import json
import sqlite3
from contextlib import closing
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.agent_parts import open_ledger
from support.parts import part, run

from slurm_fraction.core.config import Config
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.record import record_in
from slurm_fraction.core.request import Level, Request
from slurm_fraction.node.mps.supervisor import Supervisor
from slurm_fraction.node.publish.exclusions import Exclusions
from slurm_fraction.node.publish.tally import Tally
from slurm_fraction.node.runtime.background import Background
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.state.entry import Layout, LedgerEntry, Server, Share
from slurm_fraction.node.state.part import End
from slurm_fraction.node.state.series import Point, Series
from slurm_fraction.node.state.spool import Spool
from slurm_fraction.node.state.usage import Usage

values = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
quickly = settings(derandomize=True, max_examples=15, deadline=None, database=None)


def with_new_keys(stored, value):
    """In every object, at every depth."""
    if isinstance(stored, dict):
        return {**{key: with_new_keys(inner, value) for key, inner in stored.items()}, "later": value}
    return [with_new_keys(item, value) for item in stored] if isinstance(stored, list) else stored


def spooled(directory, change, *parts):
    for each in parts:
        Spool(directory).add(each)
    for path in directory.glob("spool/*"):
        path.write_text(change(path.read_text()))
    return Spool(directory).parts()


@quickly
@given(value=values)
def test_a_part_with_unknown_keys_is_read(tmp_path_factory, value):
    def change(text):
        return json.dumps(with_new_keys(json.loads(text), value))

    assert spooled(tmp_path_factory.mktemp("state"), change, part()) == [part()]


@pytest.mark.parametrize(("key", "ours"), [("mode", "timeslice"), ("cap", "hard"), ("end", "ok")])
def test_an_unknown_value_reaches_the_record_of_two_nodes(tmp_path, key, ours):
    both = run(nodes=("n1", "n2"))
    parts = part(both, "n1"), part(both, "n2")
    first, second = spooled(tmp_path, lambda text: text.replace(f'"{ours}"', '"new_word"'), *parts)
    shown = record_in(str(Tally.of_part(first).record(first)))
    whole = record_in(str(Tally.of_record(shown, second).merged(Tally.of_part(second)).record(second)))
    assert (getattr(whole, key), whole.gpus, whole.peak_mib) == ("new_word", 2, 7680)
    assert len(Tally.of_record(whole, first).nodes) == 2


def test_a_file_of_a_later_format_waits_under_its_name(tmp_path):
    assert spooled(tmp_path, lambda text: text.replace('"version": 1', '"version": 2'), part()) == []
    assert spooled(tmp_path, lambda text: text.replace('"version": 2', '"version": 1')) == [part()]


def test_a_file_that_an_earlier_release_set_aside_is_read(tmp_path):
    Spool(tmp_path).add(part())
    (path,) = tmp_path.glob("spool/*")
    path.rename(path.with_suffix(".unreadable"))
    assert Spool(tmp_path).parts() == [part()]


def test_an_unknown_file_among_the_exclusions_is_passed_over(tmp_path):
    (tmp_path / "exclusions").mkdir()
    for name in ("7", "7.json"):
        (tmp_path / "exclusions" / name).touch()
    assert Exclusions(None, tmp_path, "n1", Background(Clock())).older_than(-60) == [7]


def stored_entry():
    usage = Usage(peak_mib=9000, accounted=True, series=Series(points=[Point(9000)]))
    share = Share(0, "GPU-a", "/dev/nvidia0", 10240, 10240, 79360, usage)
    entry = LedgerEntry(run(), 1001, Request(), Level.WATCHED, Layout.OWN_DAEMON, [share], "b", 1.0)
    return json.loads(json.dumps(asdict(entry)))


def taken_over(directory, stored):
    """The entry as an agent reads it, and its row once that agent has saved it."""
    with open_ledger(directory):
        pass
    with closing(sqlite3.connect(directory / "ledger.sqlite", isolation_level=None)) as db:
        db.execute("INSERT INTO jobs VALUES (7, ?)", [json.dumps(stored)])
        with open_ledger(directory) as ledger:
            (job,) = ledger.running()
            ledger.save(job)
        return job, json.loads(db.execute("SELECT job FROM jobs").fetchone()[0])


@quickly
@given(value=values)
def test_an_entry_keeps_its_unknown_keys(tmp_path_factory, value):
    stored = with_new_keys(stored_entry(), value)
    assert taken_over(tmp_path_factory.mktemp("state"), stored)[1] == stored


@pytest.mark.parametrize("ours", ["timeslice", "watched", "own_daemon", "ok"])
def test_an_entry_keeps_its_unknown_values_and_its_figures(tmp_path, ours):
    stored = json.loads(json.dumps(stored_entry()).replace(f'"{ours}"', '"new_word"'))
    job, saved = taken_over(tmp_path, stored)
    assert saved == stored != stored_entry()
    Spool(tmp_path).add(job.part("n1"))
    assert [each.peak_mib for each in Spool(tmp_path).parts()] == [9000]


def test_a_job_in_an_unknown_phase_holds_its_share(tmp_path):
    job, _ = taken_over(tmp_path, {**stored_entry(), "phase": "paused"})
    assert (job.active, job.end) == (True, End.OK)


def test_an_unknown_layout_is_left_alone_and_starts_no_job(tmp_path):
    job, _ = taken_over(tmp_path, {**stored_entry(), "layout": "new_word"})
    supervisor = Supervisor(tmp_path / "run", Config(), None, Clock())
    supervisor.ensure(job, started=True)
    assert supervisor.in_need_of_repair([job]) == []
    with pytest.raises(FractionError, match="later release"):
        supervisor.ensure(job, started=False)


@pytest.mark.parametrize(
    ("stored", "layout", "servers"),
    [("plain", Layout.NONE, []), ("gpu_server", Layout.GPU_SERVER, [Server("0", ("GPU-a",))])],
)
def test_an_entry_of_an_earlier_release_keeps_its_way_to_the_gpu(tmp_path, stored, layout, servers):
    entry = {key: value for key, value in stored_entry().items() if key not in ("servers", "turn_pct")}
    job, _ = taken_over(tmp_path, {**entry, "layout": stored})
    assert (job.layout, job.servers) == (layout, servers)
