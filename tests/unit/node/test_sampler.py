"""What the sampler makes of processes that it never met, and of a driver that changes as it is read."""

import math
import os
import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import pynvml
import pytest
from support.agent_parts import part
from support.parts import run

from slurm_fraction.core.config import Config
from slurm_fraction.core.request import Level, Request
from slurm_fraction.node.measure import sampler
from slurm_fraction.node.measure.owners import identify
from slurm_fraction.node.runtime.settings import Settings
from slurm_fraction.node.state.entry import Layout, LedgerEntry, Server, Share
from slurm_fraction.node.state.phase import Phase
from slurm_fraction.node.state.usage import Usage
from slurm_fraction.nvidia import nvml
from slurm_fraction.nvidia.nvml import Account

UNMET = 99


class Sampled:
    """A job that was admitted at 100, and has been seen to hold 20G."""

    def __init__(self, level):
        self.now, self.usage = 100, Usage(20928, 1, 20928, accounted=True)
        shares = [Share(0, "GPU-a", "", 40000, 40000, 80000, self.usage)]
        self.job = LedgerEntry(run(1), 0, Request(), level, Layout.NONE, shares, "", 100, phase=Phase.LIMITED)
        self.device = MagicMock(uuid="GPU-a", processes=dict, used_bytes=lambda: 0, sm_use=lambda since: {})
        self.device.accounts = lambda: {1: Account(1120, 1, 2)}
        self.sampler = part(
            sampler.Sampler,
            device=self.device,
            settings=Settings(Config(), "n1"),
            observed=MagicMock(on=lambda uuid: [self.job] if self.job.is_whole else []),
            ledger=MagicMock(running_on=lambda uuid: [] if self.job.is_whole else [self.job]),
            mps=MagicMock(trial_clients=[]),
            clock=SimpleNamespace(now=lambda: self.now),
        )


@pytest.mark.parametrize(
    ("level", "began", "busy", "sm_pct"),
    [
        pytest.param(Level.NONE, 100.2, 12, 12, id="a whole GPU's own"),
        pytest.param(Level.NONE, 100.95, 12, 0, id="the next job's"),
        pytest.param(Level.NONE, None, 12, None, id="without an account"),
        pytest.param(Level.WATCHED, 100.2, 12, None, id="perhaps a fraction's"),
        pytest.param(Level.WATCHED, 100.2, 0, 0, id="too little to matter"),
    ],
)
def test_the_work_of_an_unmet_process_in_the_last_sample(level, began, busy, sm_pct):
    s = Sampled(level)
    s.now, s.job.ended_at = 101, 100.9 if s.job.is_whole else None
    s.device.sm_use = lambda since: {UNMET: busy}
    s.device.accounts = lambda: {UNMET: Account(20928, began, began + 0.04)} if began else {}
    s.sampler.sample(s.job)
    assert s.job.part("n1").sm_pct == sm_pct


def test_a_whole_gpu_job_that_runs_and_ends_during_a_stalled_sample_keeps_its_peak():
    s = Sampled(Level.NONE)
    s.job.shares[0].usage = Usage(accounted=True)

    def stall():
        s.now, s.job.ended_at, s.device.processes = 103, 102, dict
        s.device.accounts = lambda: {UNMET: Account(20928, 101, 101.5)}
        return {}

    s.now, s.device.processes = 100.5, stall
    s.sampler.sample()
    s.sampler.sample()
    assert s.job.part("n1").peak_mib == 20928


@pytest.mark.parametrize(("is_ours", "whole_mib"), [(True, 0), (False, 30)])
def test_a_server_that_starts_beside_a_whole_gpu_job_hides_no_later_jobs_peak(
    monkeypatch, is_ours, whole_mib
):
    s = Sampled(Level.NONE)
    s.job.shares[0].usage = Usage(accounted=True)
    server = MagicMock(real_uid=os.getuid, start_time=lambda: 100.5)
    server.name = "nvidia-cuda-mps"
    monkeypatch.setattr(sampler.Process, "find", lambda pid: server)
    s.sampler.steps.job_of = s.sampler.ledger.get = lambda _: None
    s.sampler.mps.serves_only = lambda *_: False
    s.sampler.ledger.servers_on = lambda uuid: {Server("x1", ("GPU-a", "GPU-b"))} if is_ours else set()
    s.now, s.job.ended_at, s.device.processes = 101, 101, lambda: {7: 30}
    s.sampler.sample()

    # The next job on the GPU is a client of that server, and is too short for a sample.
    shares = [Share(0, "GPU-a", "", 20480, 20480, 80000, Usage(accounted=True, alone=True))]
    short = LedgerEntry(run(2), 0, Request(), Level.HARD, Layout.GPU_SERVER, shares, "", 102)
    s.sampler.ledger.running_on = lambda uuid: [short]
    s.now, s.device.accounts = 103, lambda: {1: Account(1120, 1, 2), 7: Account(19934, 102.5, math.inf)}
    s.sampler.sample(short)
    assert (s.job.shares[0].usage.peak_mib, short.part("n1").peak_mib) == (whole_mib, 19904)


@pytest.mark.parametrize(("started", "is_the_jobs"), [(100.5, True), (50, False)])
def test_a_users_process_outside_any_job_is_not_given_to_a_later_fraction(started, is_the_jobs):
    job = Sampled(Level.WATCHED).job
    job.uid, job.run = 4101, replace(job.run, start_time=99)
    process = MagicMock(real_uid=lambda: 4101, start_time=lambda: started)
    steps, mps = MagicMock(job_of=lambda _: None), MagicMock(serves_only=lambda *_: False)
    owner = identify(process, [job], steps, MagicMock(), mps)
    assert (owner.job is job, owner.is_doubtful) == (is_the_jobs, not is_the_jobs)


def test_a_look_during_a_sample_is_not_taken_for_a_clock_that_was_set_back(monkeypatch):
    s = Sampled(Level.WATCHED)
    s.sampler.has_news()
    watchdog = threading.Thread(target=s.sampler.has_news)

    def let_the_watchdog_in(*_, **__):
        s.now += 0.1
        watchdog.start()
        watchdog.join(0.2)

    monkeypatch.setattr(s.sampler, "_follow_processes", let_the_watchdog_in)
    s.sampler.sample()
    watchdog.join()
    assert s.usage.accounted
    s.now -= 0.05
    monkeypatch.setattr(s.sampler, "_follow_processes", lambda *_, **__: None)
    s.sampler.sample()
    assert not s.usage.accounted


def test_accounts_are_read_again_if_the_oldest_is_dropped_after_the_listing(monkeypatch):
    def stats(handle, pid):
        if pid == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return SimpleNamespace(maxMemoryUsage=pid << 20, startTime=1e6, time=1e3, isRunning=False)

    listings = iter([[1, 2], [2, 3]])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetAccountingPids", lambda handle: next(listings))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetAccountingStats", stats)
    monkeypatch.setattr(nvml.Device, "_identify", lambda device: setattr(device, "_handle", None))
    assert nvml.Device(0, lambda what, call: call()).accounts() == {2: Account(2, 1, 2), 3: Account(3, 1, 2)}


def test_a_wary_watchdog_rests_only_while_no_job_has_a_process_on_the_gpu():
    s = Sampled(Level.WATCHED)
    assert [s.sampler.has_news(wary=True) for _ in range(5)] == [True, True, True, False, False]
    s.sampler._owners[UNMET] = MagicMock(is_server=False)
    assert all(s.sampler.has_news(wary=True) for _ in range(5))
    assert not s.sampler.has_news()
