"""The ledger, a job's figures, and the choice of whom to evict."""

import json
import sqlite3
from contextlib import closing

import pytest
from support.agent_parts import open_ledger

from slurm_fraction.core.request import Level, Mode, Request
from slurm_fraction.node.limit import burst
from slurm_fraction.node.state.entry import Layout, LedgerEntry, Share
from slurm_fraction.node.state.ledger import LedgerError
from slurm_fraction.node.state.part import End, Run
from slurm_fraction.node.state.phase import ForbiddenTransition, Phase
from slurm_fraction.node.state.usage import Usage
from slurm_fraction.nvidia.mps2 import shows_size
from slurm_fraction.nvidia.nvml import Limit

#: An entry as format 1 stores it. Every later release must still read this.
FORMAT_1 = {
    "run": {"job_id": 7, "address": "5_2", "start_time": 1000, "restart_count": 1, "nodes": ["n1", "n2"]},
    "uid": 1001,
    "request": {"mode": "sm", "burst_mib": 40960, "sm_max_pct": 25, "weight": None},
    "level": "hard",
    "layout": "gpu_server",
    "shares": [
        {
            "index": 1,
            "uuid": "GPU-a",
            "device_file": "/dev/nvidia3",
            "mib": 20480,
            "limit_mib": 40960,
            "gpu_mib": 79360,
            "usage": {
                "peak_mib": 9000,
                "seconds": 10.0,
                "mib_seconds": 60000.0,
                "sm_seconds": 0,
                "sm_pct_seconds": 0,
                "incomplete": False,
            },
        }
    ],
    "boot_id": "b",
    "admitted_at": 1001.5,
    "cgroup": "/sys/fs/cgroup/system.slice/slurmstepd.scope/job_7",
    "sm_partition": None,
    "end": "evicted",
    "ending": False,
    "refused": False,
}


def job(number=1, *usages):
    shares = [Share(i, f"GPU-{i}", "", 10240, 10240, 79360, u) for i, u in enumerate(usages or [Usage()])]
    run = Run(number, str(number), 1, 0, ("n1",))
    return LedgerEntry(
        run, 1001, Request(), Level.WATCHED, Layout.OWN_DAEMON, shares, "b", admitted_at=number
    )


def execute(directory, statement, *values):
    with closing(sqlite3.connect(directory / "ledger.sqlite")) as db, db:
        db.execute(statement, values)


def test_a_ledger_of_format_1_opens_whole(tmp_path):
    execute(tmp_path, "CREATE TABLE jobs (id INTEGER PRIMARY KEY, job TEXT NOT NULL)")
    execute(tmp_path, "PRAGMA user_version = 1")
    execute(tmp_path, "INSERT INTO jobs VALUES (7, ?)", json.dumps(FORMAT_1))
    with open_ledger(tmp_path) as ledger:
        part = ledger.get(7).part("n1")
        assert ledger.unallocated_mib("GPU-a") == 79360 - 20480
    assert (part.run.address, part.request.mode, part.end) == ("5_2", Mode.SM, End.EVICTED)
    assert (part.req_mib, part.limit_mib, part.seen_mib, part.avg_mib) == (20480, 40960, 9000, 6000)
    assert part.slowdown is None


@pytest.mark.parametrize(
    ("flags", "phase"),
    [({}, "admitted"), ({"ending": True}, "ending"), ({"ending": True, "refused": True}, "refused")],
)
def test_the_flags_of_format_1_become_a_phase_and_unknown_fields_are_passed_over(flags, phase):
    assert LedgerEntry.from_stored({**FORMAT_1, **flags, "of_a_later_release": 1}).phase is Phase(phase)


@pytest.mark.parametrize(
    "phases",
    [
        "admitted",
        "released",
        "limited refused",
        "limited admitted ending limited",
        "refused ending",
        "ending released admitted",
    ],
)
def test_a_forbidden_transition_is_an_error_and_changes_nothing(phases):
    entry = job()
    *allowed, forbidden = map(Phase, phases.split())
    for phase in allowed:
        entry.enter(phase)
    with pytest.raises(ForbiddenTransition, match=f"to {forbidden.value}$"):
        entry.enter(forbidden)
    assert entry.phase is [Phase.ADMITTED, *allowed][-1]


def test_a_damaged_entry_costs_only_itself(tmp_path):
    with open_ledger(tmp_path) as ledger:
        ledger.add(job(1))
        ledger.add(job(2))
    execute(tmp_path, "UPDATE jobs SET job = '{}' WHERE id = 1")
    with open_ledger(tmp_path) as ledger:
        assert [kept.id for kept in ledger.jobs()] == [2]


def test_a_later_releases_ledger_is_left_alone(tmp_path):
    execute(tmp_path, "PRAGMA user_version = 2")
    with pytest.raises(LedgerError, match="later release"), open_ledger(tmp_path):
        pass


def test_a_late_save_does_not_bring_a_dropped_job_back(tmp_path):
    with open_ledger(tmp_path) as ledger:
        ledger.add(gone := job())
        ledger.drop(gone)
        ledger.save(gone)
    with open_ledger(tmp_path) as ledger:
        assert not ledger.jobs()


@pytest.mark.parametrize(
    ("usages", "figures"),
    [
        ([Usage()], (None, None, None)),
        ([Usage(seconds=5)], (None, None, None)),
        ([Usage(seconds=5, accounted=True)], (0, 0, 0)),
        ([Usage(seconds=5, accounted=True, most_mib=500)], (None, None, None)),
        ([Usage(800, 4, 2000)], (None, 500, None)),
        ([Usage(800, 4, 2000, accounted=True)], (800, 500, None)),
        ([Usage(800, 4, 2000, 4, 240, accounted=True), Usage(seconds=4, accounted=True)], (800, 250, 30)),
        ([Usage(800, 4, 2000, 4, 240, accounted=True), Usage()], (None, None, None)),
        ([Usage(800, 4, 0, 4, 0, accounted=True)], (800, None, None)),
        ([Usage(800, 4, 0, 4, 40, accounted=True)], (800, None, 10)),
    ],
    ids=[
        *("never sampled", "nothing sampled", "idle", "idle beside an unseen process"),
        *("samples alone", "samples and accounts", "two GPUs", "one GPU unseen"),
        *("accounts alone", "accounts and SM use"),
    ],
)
def test_what_was_not_measured_is_not_zero(usages, figures):
    part = job(1, *usages).part("n1")
    assert (part.peak_mib, part.avg_mib, part.sm_pct) == figures


@pytest.mark.parametrize(
    ("unallocated", "evicted"), [(6000, []), (5000, [3]), (2000, [3, 2]), (0, [3, 2, 1])]
)
def test_the_newest_borrowers_go_first_and_no_more_than_needed(unallocated, evicted):
    borrowed = {job(number): mib for number, mib in [(2, 1000), (1, 2000), (3, 3000)]}
    assert [entry.id for entry in burst.evictions(borrowed, unallocated)] == evicted


def test_a_small_borrower_is_spared_where_an_older_one_must_go_anyway():
    assert [entry.id for entry in burst.evictions({job(1): 50000, job(2): 208}, 28000)] == [1]


@pytest.mark.parametrize(("unallocated", "hard_mib"), [(0, 10140), (4096, 14236), (60000, 20380)])
def test_a_burst_reaches_only_what_is_guaranteed_to_nobody(unallocated, hard_mib):
    share = Share(0, "GPU-0", "", 10240, 20480, 79360, spare_mib=50, overhead_mib=150)
    assert burst.cgroup_limit(share, unallocated, 0) == Limit(10140, hard_mib)


@pytest.mark.parametrize(
    ("shown", "mib", "same"),
    [
        ("900M", 900, True),
        ("1G", 1536, True),
        ("19G", 20479, True),
        ("19G", 20480, False),
        ("1M", 1536, False),
    ]
    + [(junk, 900, False) for junk in ("", "0G", "-", 'Unknown command "x"')],
)
def test_a_limit_is_read_back_as_mps_rounds_it(shown, mib, same):
    assert shows_size(shown, mib) is same


@pytest.mark.parametrize(("free_mib", "evicted"), [(-9000, []), (0, [2])])
def test_a_sample_of_both_sides_of_the_drivers_eviction_costs_no_other_borrower_its_memory(free_mib, evicted):
    held = {job(1): 50000, job(2): 20000}
    uuid = job(1).uuids[0]
    borrowed = {entry: mib - entry.share(uuid).mib for entry, mib in held.items()}
    lendable = burst.loan(held, uuid, free_mib, frozen=False).total_mib
    assert [entry.id for entry in burst.evictions(borrowed, lendable)] == evicted
