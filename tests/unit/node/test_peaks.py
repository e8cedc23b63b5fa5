"""The bounds that NVML's accounts give for a job's peak."""

import math
import random
import subprocess
import time
from types import SimpleNamespace

import pytest

from slurm_fraction.core.processes import Process
from slurm_fraction.core.request import Level, Request
from slurm_fraction.node.measure.peaks import Holder, Peaks
from slurm_fraction.node.state.entry import Layout, LedgerEntry, Share
from slurm_fraction.node.state.part import Run
from slurm_fraction.node.state.usage import Usage
from slurm_fraction.nvidia.nvml import Account, NvmlError

RUNNING = math.inf


def entry(number=1, layout=Layout.NONE, level=Level.WATCHED, limit_mib=40000, **usage):
    """A job that was admitted at 100."""
    share = Share(0, "GPU-a", "", limit_mib, limit_mib, 80000, Usage(**{"accounted": True, **usage}))
    job = LedgerEntry(Run(number, "", 0, 0, ()), 0, Request(), level, layout, [share], "", 100)
    job.cgroup = "/job" if level is Level.HARD else None
    return job


OTHER = entry(2)


class Gpu:
    """Its accounts by pid, among them that of the trial client, and one job's view of them."""

    def __init__(self, job=None, accounts=()):
        self.job, self.accounts, self.is_on = job or entry(), {1: Account(1120, 1, 2), **dict(accounts)}, True
        device = SimpleNamespace(uuid="GPU-a", keeps_accounts=lambda: self.is_on)
        device.accounts = lambda: self.list_accounts()
        self.peaks, self.trials = Peaks(device), {}

    def list_accounts(self):
        return dict(self.accounts)

    def add(self, pid, mib, start, end, holder=None):
        self.accounts[pid] = Account(mib, start, end)
        if holder:
            self.peaks.holders[pid] = holder

    def read(self, at, running=()):
        self.peaks.settle([self.job], running, at, [], self.trials)

    def peak(self, running=()):
        """What the record says, if the job ends now."""
        self.peaks.settle([self.job], running, 1000, [self.job], self.trials)
        return self.job.part("n1").peak_mib


def random_history(rng, whole):
    """Each process: whether it is the job's, whether a sample met it, its start, and its use each second."""
    history = []
    for _ in range(rng.choice([1, 2, 3, 6, 6, 400])):
        use = [rng.choice([448, 448, 2000, rng.randint(448, 9000)]) for _ in range(rng.randint(1, 6))]
        own = rng.random() < 0.6
        # Nothing else runs on a whole GPU in its job's time, from 100 to 140.
        start = rng.randint(101, 132) if own else rng.choice([90, 141] if whole else range(90, 142))
        history.append((own, rng.random() < 0.8, start, use))
    return history


def accounts_at(now, history):
    accounts = {
        pid: Account(max(use[: int(now - start) + 1]), start, end if end < now else RUNNING)
        for pid, (_, _, start, use) in enumerate(history, 10)
        if start < now and (end := start + len(use) - 0.5)
    }
    accounts[1] = Account(1120, 1, 2)
    ended = sorted((pid for pid in accounts if not accounts[pid].running), key=lambda pid: accounts[pid].end)
    return {pid: account for pid, account in accounts.items() if pid not in ended[:-128]}


@pytest.mark.parametrize("whole", [False, True], ids=["fraction", "whole GPU"])
def test_a_peak_that_is_given_is_within_5_percent_or_a_context_of_the_true_one(whole):
    rng, known, bounded = random.Random(15), 0, 0
    for _ in range(400):
        history, gpu = random_history(rng, whole), Gpu(entry(level=Level.NONE if whole else Level.WATCHED))
        own = [(start, use) for is_own, _, start, use in history if is_own]
        true = max(sum(use[t - start] for start, use in own if 0 <= t - start < len(use)) for t in range(150))
        for now in [*sorted(rng.sample(range(101, 140), rng.randint(0, 4))), 150]:
            gpu.accounts = accounts_at(now + 0.25, history)
            for pid, (is_own, met, _, _) in enumerate(history, 10):
                if met:
                    gpu.peaks.holders[pid] = Holder(gpu.job if is_own else OTHER)
            gpu.job.ended_at = 140 if whole and now == 150 else None
            gpu.read(now + 0.25)
        peak = gpu.peak()
        assert gpu.job.shares[0].usage.peak_mib <= true
        assert peak is None or true <= max(peak * 1.05, peak and peak + 576), history
        known += peak is not None
        if (bound := gpu.job.part("n1").bound_mib) is not None:
            assert true <= bound, history
            bounded += peak is None
    assert known > 200
    assert bounded > 20


@pytest.mark.parametrize(
    ("other", "bound"),
    [
        (Usage(2000, accounted=True, most_mib=2000), 6016),
        (Usage(7000, accounted=True, most_mib=7100), 7100),
        (Usage(8000, cap_mib=8192), 8576),
        (Usage(2000, most_mib=2000), None),
    ],
)
def test_a_bound_takes_a_peak_or_a_bound_on_every_gpu(other, bound):
    job = entry(peak_mib=4544, most_mib=6016)
    job.shares.append(Share(1, "GPU-b", "", 40000, 40000, 80000, other))
    assert (job.part("n1").peak_mib, job.part("n1").bound_mib) == (None, bound)


def test_a_server_that_is_credited_with_its_clients_counts_once_and_without_itself():
    gpu = Gpu(entry(layout=Layout.OWN_DAEMON, clients_have_accounts=True))
    gpu.add(7, 5030, 101, 109, Holder(gpu.job, 30))
    gpu.add(8, 3000, 102, 104, Holder(gpu.job))
    assert gpu.peak() == 5000


@pytest.mark.parametrize(
    "layout", [Layout.OWN_DAEMON, Layout.OWN_SERVER, Layout.GPU_DAEMON, Layout.GPU_SERVER]
)
@pytest.mark.parametrize(("sampled", "peak"), [(11136, None), (21376, 21376)])
def test_a_process_outside_mps_adds_to_a_server_that_is_credited_with_its_clients(layout, sampled, peak):
    gpu = Gpu(entry(layout=layout, peak_mib=sampled))
    is_own = layout in (Layout.OWN_DAEMON, Layout.OWN_SERVER)
    gpu.add(7, 8670, 101, RUNNING, Holder(gpu.job if is_own else None, 30))
    gpu.add(8, 12736, 102, 107, Holder(gpu.job))
    assert (gpu.peak([7]), gpu.job.shares[0].usage.most_mib) == (peak, 21376)


@pytest.mark.parametrize(
    ("first_end", "start", "peak"),
    [(103, 101, 9000), (103, 115, 9000), (RUNNING, 115, None)],
    ids=[
        "its account goes on",
        "it gets a new one",
        "the new one replaces one that was last read unfinished",
    ],
)
def test_a_process_that_comes_back_to_the_gpu(first_end, start, peak):
    gpu = Gpu()
    gpu.add(7, 2000, 101, first_end, Holder(gpu.job))
    gpu.read(110, [7] if first_end == RUNNING else [])
    gpu.add(7, 9000, start, 116)
    assert gpu.peak() == peak


@pytest.mark.parametrize(
    ("mib", "start", "end", "peak"),
    [
        pytest.param(3000, 90, 99, 3000, id="it ended before the job began"),
        pytest.param(3000, 99, 103, 3000, id="it began before the job"),
        pytest.param(9500, 102, 103, 3000, id="it held more than the cap"),
        pytest.param(448, 102, 103, 3000, id="it held only a context"),
        pytest.param(3000, 110, 111, 3000, id="it would not have raised the peak"),
        pytest.param(3000, 102, 103, None, id="it may be the job's"),
    ],
)
def test_a_process_that_no_sample_met(mib, start, end, peak):
    gpu = Gpu(entry(level=Level.HARD, limit_mib=8192))
    gpu.add(7, 3000, 101, 104, Holder(gpu.job))
    gpu.add(8, mib, start, end)
    assert gpu.peak() == peak


def test_an_unmet_process_is_added_only_to_what_the_job_had_held_by_then():
    gpu = Gpu()
    gpu.add(7, 1000, 101, RUNNING, Holder(gpu.job))
    gpu.add(8, 3000, 102, 103)
    gpu.read(110, [7])
    gpu.add(7, 6400, 101, 700)
    assert gpu.peak() == 6400


def test_a_new_agent_does_not_doubt_the_processes_that_the_last_one_had_placed():
    gpu = Gpu()
    gpu.add(7, 6400, 101, RUNNING, Holder(gpu.job))
    gpu.add(8, 3000, 102, 103, Holder(OTHER))
    gpu.read(110, [7])
    gpu = Gpu(gpu.job, gpu.accounts)
    gpu.add(7, 6400, 101, 700, Holder(gpu.job))
    assert gpu.peak() == 6400


@pytest.mark.parametrize(("sampled", "peak"), [(8000, 8000), (6400, None), (12000, None)])
def test_a_cap_bounds_a_peak_without_accounts(sampled, peak):
    assert Gpu(entry(level=Level.HARD, limit_mib=8192, accounted=False, peak_mib=sampled)).peak() == peak


@pytest.mark.parametrize("layout", [Layout.GPU_DAEMON, Layout.GPU_SERVER])
@pytest.mark.parametrize("met", [True, False], ids=["a known server", "one that died unseen"])
@pytest.mark.parametrize(("mark", "peak"), [(31198, None), (14814, None), (2526, 2496)])
def test_a_spike_can_hide_under_a_shared_servers_earlier_peak(layout, met, mark, peak):
    gpu = Gpu(entry(layout=layout, level=Level.HARD, limit_mib=20480, peak_mib=2496))
    gpu.add(7, mark, 50, RUNNING if met else 200, Holder(None, 30) if met else None)
    assert gpu.peak() == peak


@pytest.mark.parametrize(
    ("start", "alone", "trial", "peak"),
    [(101, True, False, 14784), (101, True, True, 13760), (101, False, False, None), (50, True, False, None)],
)
def test_a_shared_server_that_served_one_job_gives_its_peak(start, alone, trial, peak):
    gpu = Gpu(entry(layout=Layout.GPU_SERVER, alone=alone, peak_mib=2496))
    gpu.add(7, 14814, start, RUNNING, Holder(None, 30))
    gpu.trials = {9: Holder(None, None, 110, 130)} if trial else {}
    assert gpu.peak() == (None if trial else peak)
    assert gpu.job.shares[0].usage.peak_mib == (peak or 2496)


@pytest.mark.parametrize(
    ("count", "first_end", "read_at", "peak"),
    [(127, 102, None, 2496), (128, 102, None, None), (128, 90, None, 2496), (128, 102, 103, 2496)],
)
def test_the_driver_keeps_128_ended_accounts(count, first_end, read_at, peak):
    gpu = Gpu(entry(peak_mib=2496))
    gpu.add(7, 2496, 101, RUNNING, Holder(gpu.job))
    gpu.add(1, 448, 80, first_end, Holder(OTHER))
    if read_at:
        gpu.read(read_at, [7])
    for pid in range(1001, 1000 + count):
        gpu.add(pid, 448, 110, 111, Holder(OTHER))
    assert gpu.peak([7]) == peak


@pytest.mark.parametrize("sampled", [0, 2496])
def test_an_agent_that_is_shown_no_ended_account_trusts_none(sampled):
    gpu = Gpu(entry(peak_mib=sampled))
    gpu.accounts = {7: Account(sampled, 101, RUNNING)}
    gpu.peaks.holders[7] = Holder(gpu.job)
    assert gpu.peak([7]) is None


@pytest.mark.parametrize("fault", [None, "cleared", "turned off", "never opened"])
def test_accounts_that_may_have_lost_a_process(fault):
    gpu = Gpu(entry(peak_mib=2496))
    if fault != "never opened":
        gpu.add(7, 2496, 101, RUNNING, Holder(gpu.job))
    gpu.read(110, [7])
    if fault == "cleared":
        del gpu.accounts[1]
    gpu.is_on = fault != "turned off"
    assert gpu.peak([7]) == (None if fault else 2496)


@pytest.mark.parametrize(("level", "peak"), [(Level.WATCHED, 2496), (Level.NONE, None)])
def test_a_reading_that_fails(level, peak):
    def fail():
        raise NvmlError("lost")

    gpu = Gpu(entry(level=level))
    gpu.add(7, 2496, 101, 105, Holder(gpu.job))
    gpu.list_accounts = fail
    gpu.read(110)
    del gpu.list_accounts
    assert gpu.peak() == peak
    gpu.list_accounts = fail
    assert gpu.peak() is None


@pytest.mark.parametrize(("start", "peak"), [(99, 2496), (110, 61888), (121, 2496)])
def test_a_whole_gpu_job_gets_the_unmet_processes_of_its_own_time_only(start, peak):
    gpu = Gpu(entry(level=Level.NONE))
    gpu.job.ended_at = 120
    gpu.add(7, 2496, 101, 102)
    gpu.add(8, 61888, start, start + 1.5)
    assert gpu.peak() == peak


@pytest.mark.parametrize(("job_id", "peak"), [(1, 2496), (2, 0)])
def test_a_process_that_was_met_before_its_job_was_known(job_id, peak):
    gpu = Gpu(entry(level=Level.NONE))
    gpu.add(7, 2496, 101, 102, Holder(None, job_id=job_id))
    assert gpu.peak() == peak


def test_an_unseen_process_that_gets_an_old_pid_is_not_taken_for_the_old_one():
    gpu = Gpu()
    gpu.add(7, 900, 3, 4, Holder(OTHER, None, 2.5, 3.5))
    gpu.read(101)
    gpu.add(7, 39000, 102, 103)
    assert gpu.peak() is None


@pytest.mark.parametrize(("has_ended", "peak"), [(True, 4000), (False, None)])
def test_a_sampled_process_does_not_inherit_the_peak_of_its_pid(has_ended, peak):
    gpu = Gpu()
    gpu.add(7, 60000, 3, 4, Holder(gpu.job, None, 101, 103))
    gpu.read(103, [7])
    if has_ended:
        gpu.add(7, 4000, 102, 104)
    assert gpu.peak([] if has_ended else [7]) == peak


def test_a_process_that_was_hidden_by_its_pid_is_added_to_those_beside_it():
    gpu = Gpu()
    gpu.add(7, 60000, 3, 4, Holder(gpu.job, None, 101, 110))
    gpu.add(8, 3000, 103, 104, Holder(gpu.job))
    gpu.read(110, [7])
    gpu.add(7, 4000, 102, 120)
    assert gpu.peak() is None


@pytest.mark.parametrize(
    "holder", [Holder(None, 30, 101, 110), Holder(OTHER, 30, 2.5, 3.5)], ids=["placed", "not placed"]
)
def test_a_shared_server_that_is_hidden_by_its_pid_leaves_the_peak_unknown(holder):
    gpu = Gpu(entry(layout=Layout.GPU_DAEMON))
    gpu.add(7, 500, 3, 4, holder)
    assert gpu.peak(running=[7]) is None


def test_a_job_that_ended_before_the_present_ones_came_is_not_kept_in_memory():
    gpu = Gpu()
    gpu.add(7, 500, 3, 4, Holder(OTHER))
    gpu.add(8, 500, 3, 102, Holder(OTHER))
    assert (gpu.peak(), list(gpu.peaks.holders)) == (0, [8])


def test_a_job_does_not_get_the_peak_of_the_next_process_with_its_pid():
    gpu = Gpu()
    gpu.add(7, 30000, 200, 201, Holder(gpu.job, None, 101, 103))
    assert (gpu.peak(), gpu.job.part("n1").seen_mib) == (None, None)


@pytest.mark.parametrize(
    ("start", "holder", "peak"), [(102, None, 0), (200, None, None), (200, (199, 201), 4000)]
)
def test_a_trial_client_explains_only_its_own_account(start, holder, peak):
    gpu = Gpu()
    gpu.add(7, 4000, start, start + 1, holder and Holder(gpu.job, None, *holder))
    gpu.trials = {7: Holder(None, None, 101, 121)}
    assert gpu.peak() == peak


@pytest.mark.parametrize(("holder", "peak"), [(Holder(OTHER, None, 200, 202), 0), (None, None)])
def test_a_process_that_comes_just_after_a_sample_waits_for_the_next(holder, peak):
    gpu = Gpu()
    gpu.add(7, 9000, 200.01, RUNNING)
    gpu.read(200)
    gpu.add(7, 9000, 200.01, 203, holder)
    assert gpu.peak() == peak


def test_the_start_of_a_process_is_in_unix_time():
    before = time.time()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert before - 0.02 <= Process.find(child.pid).start_time() <= time.time()
