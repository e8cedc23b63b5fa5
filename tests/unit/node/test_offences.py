"""Whose processes must go, and that none escapes the count."""

import os
import threading
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from slurm_fraction.core.config import Config
from slurm_fraction.core.processes import Process
from slurm_fraction.core.request import Level, Request
from slurm_fraction.node import gpus
from slurm_fraction.node.accounting.part import Run
from slurm_fraction.node.job import Job, Layout, Share
from slurm_fraction.node.ledger import Ledger
from slurm_fraction.node.offences import Offence, excess_clients, is_second
from slurm_fraction.node.sampler import Holding, Sampler
from slurm_fraction.node.sharing.v3 import V3Backend
from slurm_fraction.nvidia.daemon import Daemon


def job(number=1, gib=10, layout=Layout.NONE):
    share = Share(0, "GPU-a", "", gib * 1024, gib * 1024, 80 * 1024)
    return Job(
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
    assert not any(offence.is_own_fault or offence.starved for offence in found)


def test_clients_that_are_being_stopped_count_first():
    hog = holding(1, 10, 48)
    (offence,) = excess_clients([hog, holding(2, 2, 0)], "GPU-a", 48, hog.processes[:1])
    assert offence.processes == hog.processes[:1]


def test_filling_the_server_under_a_neighbour_is_an_offence():
    neighbour = holding(2, 10, 1)
    (offence,) = excess_clients([holding(1, 10, 47, grew=True), neighbour], "GPU-a", 48, ())
    assert (offence.is_own_fault, offence.starved) == (True, [neighbour.job])


@pytest.mark.parametrize(
    ("first", "own_fault", "second"),
    [([], True, False), ([7, 8], True, False), ([7], False, False), ([7], True, True)],
)
def test_an_offence_lasts_until_its_processes_are_gone(first, own_fault, second):
    offender = job()
    offender.first_offenders = first
    assert is_second(Offence(offender, [], "", is_own_fault=own_fault), still_there={8, 9}) is second


def test_a_process_is_still_counted_after_its_job_was_admitted_again(tmp_path):
    device = MagicMock(uuid="GPU-a", processes=lambda: {os.getpid(): 30000}, sm_use=lambda since: None)
    with closing(Ledger(tmp_path)) as ledger:
        sampler = Sampler(device, ledger, SimpleNamespace(job_of=lambda process: 1), MagicMock(), 0.5)
        for entry in (job(), job()):
            ledger.add(entry)
            assert sampler.sample().holdings[1].mib == 30000
            entry.ending = True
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
    node = gpus.Gpus(None, "n1")
    monkeypatch.setattr(gpus, "conf_stamp", object)
    monkeypatch.setattr(gpus, "gpu_files", lambda *_: ["known"])
    node.files()

    def read_again(stuck):
        monkeypatch.setattr(gpus, "gpu_files", stuck)
        node.files()

    assert while_stuck_in(read_again, node.files) == ["known"]


def test_asking_after_a_silent_daemon_holds_up_no_epilog(tmp_path, monkeypatch):
    (tmp_path / "mps3").mkdir()
    plain = job(layout=Layout.PLAIN)
    backend = V3Backend(tmp_path, Config(), SimpleNamespace(jobs=lambda: [plain], running=list), None)

    def tidy(stuck):
        monkeypatch.setattr(Daemon, "kill_if_silent", stuck)
        backend.tidy()

    while_stuck_in(tidy, lambda: backend.remove(plain))
