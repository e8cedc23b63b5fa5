"""Whose processes must go, and that none escapes the count."""

import os
import threading
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from support.agent_parts import open_ledger, part

from slurm_fraction.core.config import Config
from slurm_fraction.core.processes import Process
from slurm_fraction.core.request import Level, Request
from slurm_fraction.node.limit.burst import NO_LOAN
from slurm_fraction.node.limit.verdict import Violation, excess_clients, excess_memory, is_second
from slurm_fraction.node.limit.watchdog import Watchdog
from slurm_fraction.node.measure.sample import Holding, Sample
from slurm_fraction.node.measure.sampler import Sampler
from slurm_fraction.node.mps.v3 import V3Backend
from slurm_fraction.node.runtime.settings import Settings
from slurm_fraction.node.state import gpus
from slurm_fraction.node.state.entry import Layout, LedgerEntry, Share
from slurm_fraction.node.state.part import End, Run
from slurm_fraction.node.state.phase import Phase
from slurm_fraction.nvidia.daemon import Daemon


def job(number=1, gib=10, layout=Layout.NONE):
    share = Share(0, "GPU-a", "", gib * 1024, gib * 1024, 80 * 1024)
    return LedgerEntry(
        Run(number, str(number), 1, 0, ("n1",)), 1001, Request(), Level.WATCHED, layout, [share], "b", 0
    )


def holding(number, gib, count, grew=False):
    return Holding(
        job(number, gib), [Process(1000 * number + n, n, 1, 1, "") for n in range(count)], grew=grew
    )


@pytest.mark.parametrize(
    ("jobs", "taken"),
    [
        pytest.param([(10, 48)], {}, id="alone"),
        pytest.param([(10, 39), (60, 1)], {}, id="slots are plentiful"),
        pytest.param([(10, 42), (10, 6)], {}, id="the neighbour has its share"),
        pytest.param([(10, 48), (60, 0)], {0: 8}, id="a large newcomer"),
        pytest.param([(10, 48), (2, 0)], {0: 1}, id="a small newcomer"),
        pytest.param([(10, 25), (10, 23), (10, 0)], {0: 4, 1: 2}, id="two borrowers"),
        pytest.param([(40, 24), (10, 24), (30, 0)], {1: 8}, id="only the borrower"),
    ],
)
def test_client_slots_are_taken_back_only_when_a_neighbour_lacks_them(jobs, taken):
    holdings = [holding(number, *shape) for number, shape in enumerate(jobs)]
    found = excess_clients(holdings, "GPU-a", 48, ())
    assert {o.job.id: o.processes for o in found} == {n: holdings[n].processes[-c:] for n, c in taken.items()}
    assert not any(violation.is_own_fault or violation.starved for violation in found)


@pytest.mark.parametrize(
    ("over_mib", "processes", "under_mps", "stopped"),
    [
        (32, 1, False, False),
        (33, 1, False, True),
        (1024, 1, True, False),
        (1025, 1, True, True),
        (33, 2, True, True),
    ],
)
def test_only_a_lone_mps_client_may_be_over_by_a_context(over_mib, processes, under_mps, stopped):
    held = holding(1, 10, processes)
    held.mib = 10240 + over_mib
    found = excess_memory([held], "GPU-a", 60000, [process.pid for process in held.processes] * under_mps)
    assert [violation.end for violation in found] == [End.OVER_LIMIT] * stopped


def test_a_borrower_goes_when_a_neighbour_is_promised_its_memory():
    borrower, neighbour = holding(1, 10, 1, grew=True), holding(2, 60, 1)
    borrower.job.shares[0].limit_mib, borrower.mib = 40960, 30720
    assert excess_memory([borrower], "GPU-a", 51200, ()) == []
    neighbour.job.enter(Phase.LIMITED)
    (found,) = excess_memory([borrower, neighbour], "GPU-a", 51200, ())
    assert (found.job, found.end, found.starved) == (borrower.job, End.EVICTED, [neighbour.job])


def test_any_use_of_another_gpu_is_over_the_limit():
    (found,) = excess_memory([holding(1, 10, 1)], "GPU-b", 80000, ())
    assert (found.end, found.reason) == (End.OVER_LIMIT, "it used GPU-b, which was not allocated to it")


def test_clients_that_are_being_stopped_count_first():
    hog = holding(1, 10, 48)
    (violation,) = excess_clients([hog, holding(2, 2, 0)], "GPU-a", 48, hog.processes[:1])
    assert violation.processes == hog.processes[:1]


def test_filling_the_server_under_a_neighbour_is_a_violation():
    neighbour = holding(2, 10, 1)
    (violation,) = excess_clients([holding(1, 10, 47, grew=True), neighbour], "GPU-a", 48, ())
    assert (violation.is_own_fault, violation.starved) == (True, [neighbour.job])


@pytest.mark.parametrize(
    ("first", "own_fault", "second"),
    [([], True, False), ([7, 8], True, False), ([7], False, False), ([7], True, True)],
)
def test_a_violation_lasts_until_its_processes_are_gone(first, own_fault, second):
    offender = job()
    offender.first_violators = first
    assert is_second(Violation(offender, [], "", is_own_fault=own_fault), still_there={8, 9}) is second


def test_a_process_is_still_counted_after_its_job_was_admitted_again(tmp_path):
    device = MagicMock(uuid="GPU-a", processes=lambda: {os.getpid(): 30000}, sm_use=lambda since: None)
    with open_ledger(tmp_path) as ledger:
        steps = SimpleNamespace(job_of=lambda process: 1)
        sampler = part(Sampler, device=device, ledger=ledger, steps=steps, settings=Settings(Config(), "n1"))
        for entry in (job(), job()):
            ledger.add(entry)
            assert sampler.sample().holdings[1].mib == 30000
            entry.enter(Phase.ENDING)
            ledger.drop(entry)


def while_stuck_in(start, call):
    """Run `start(stuck)` on a thread, and `call` while that thread is inside `stuck`."""
    entered, released, late = threading.Event(), threading.Event(), []

    def stuck(*_):
        entered.set()
        late.append(not released.wait(20))

    thread = threading.Thread(target=start, args=(stuck,))
    thread.start()
    assert entered.wait(60)
    result = call()
    released.set()
    thread.join()
    assert late == [False]
    return result


def test_a_slow_slurmd_holds_up_only_the_caller_that_asked_it(monkeypatch):
    node = gpus.GpuFiles(None, "n1")
    monkeypatch.setattr(gpus, "conf_stamp", lambda: "old")
    monkeypatch.setattr(gpus, "gpu_files", lambda *_: ["known"])
    node.current()

    def read_again(stuck):
        monkeypatch.setattr(gpus, "conf_stamp", lambda: "new")
        monkeypatch.setattr(gpus, "gpu_files", stuck)
        node.current()

    assert while_stuck_in(read_again, node.current) == ["known"]


def test_asking_after_a_silent_daemon_holds_up_no_epilog(tmp_path, monkeypatch):
    (tmp_path / "mps3").mkdir()
    ended = job(layout=Layout.OWN_SERVER)
    backend = V3Backend(tmp_path, Config(), SimpleNamespace(jobs=lambda: [ended], running=list), None)

    def maintain(stuck):
        monkeypatch.setattr(Daemon, "kill_if_silent", stuck)
        backend.maintain()

    while_stuck_in(maintain, lambda: backend.remove(ended))


@pytest.mark.parametrize("has_neighbour", [True, False])
def test_the_servers_of_a_dead_daemon_are_killed_only_with_their_last_job(
    tmp_path, monkeypatch, has_neighbour
):
    (tmp_path / "mps3").mkdir()
    ended, neighbour = job(1, layout=Layout.OWN_SERVER), job(2, layout=Layout.OWN_SERVER)
    neighbour.admitted_at = 100
    ledger = SimpleNamespace(running=lambda: [neighbour] if has_neighbour else [])
    monkeypatch.setattr(Daemon, "kill", kill := MagicMock())
    backend, own_server = V3Backend(tmp_path, Config(), ledger, None), MagicMock()
    backend._server_processes[backend._server(ended)], ended.phase = own_server, Phase.ENDING
    backend.remove(ended)
    assert (kill.called, own_server.kill.called) == (not has_neighbour, True)


@pytest.mark.parametrize("still_on_gpu", [False, True])
def test_a_full_client_that_exits_just_after_a_sample_is_not_over_its_limit(still_on_gpu):
    full = holding(1, 10, 1)
    full.mib = 10 * 1024 + 96
    listed = {full.processes[0].pid: full.mib} if still_on_gpu else {}
    device = SimpleNamespace(usable_mib=80 * 1024, mps_clients=set, processes=lambda: listed)
    lending = SimpleNamespace(loan=lambda uuid: NO_LOAN)
    watchdog = part(Watchdog, gpus=SimpleNamespace(device=lambda uuid: device), lending=lending)
    found = watchdog._memory_violations("GPU-a", Sample({1: full}, full.mib))
    assert [violation.end for violation in found] == ([End.OVER_LIMIT] if still_on_gpu else [])
