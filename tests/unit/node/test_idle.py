"""When the idle guard takes a job for idle, and the series that a record carries."""

import contextlib
import functools
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.parts import run

from slurm_fraction.core import config_file
from slurm_fraction.core.config import Idle
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.request import Level, Mode, Request
from slurm_fraction.node.measure import idle_guard
from slurm_fraction.node.measure.idle_time import IdleTime, Look, Seen
from slurm_fraction.node.state.entry import Layout, LedgerEntry, Share
from slurm_fraction.node.state.series import MOST_POINTS, Point, Series
from slurm_fraction.nvidia.nvml import Account, NvmlError


@pytest.mark.parametrize(
    ("look", "is_idle"),
    [
        (Look(set(), True), True),
        (Look({2}, False), True),
        (Look({1}, True), False),
        (Look({2, None}, False), False),
        # The GPU works, and NVML does not say for whom.
        (Look(set(), False), False),
        (Look(None, False), False),
        (Look(None, True), True),
    ],
)
def test_only_a_measurement_shows_idleness(look, is_idle):
    assert look.shows_idle(1) is is_idle


IDLE = Idle(100, 200, exempt_qos=("course",), exempt_partitions=("serve",), max_claim=7200)
TRIAL, SERVER, OWN, NEIGHBOUR, UNSEEN = 3, 5, 11, 22, 99


def connected(pid, uid):
    return f"[2026-05-31 23:48:21.671 Control 4] NEW CLIENT {pid} from user {uid}: Server already exists\n"


class Gpu:
    """NVML for a GPU that job 1 shares with job 2. Neither works until a test says so."""

    def __init__(self, uuid):
        self.uuid, self.busy, self.has_accounts, self.fails, self.is_sampled = uuid, {}, True, False, True
        self.seen = {OWN: Seen(1, 2048), NEIGHBOUR: Seen(2, 2048)}
        self.kept = dict.fromkeys(self.seen, Account(2048, 0, math.inf))
        self.kept[TRIAL] = Account(1120, 0, 1)

    def sm_use(self, since):
        if self.fails:
            raise NvmlError("the GPU is lost")
        busy, self.busy = self.busy, {}
        return busy

    def busy_pct(self):
        return 0

    def keeps_accounts(self):
        return self.has_accounts

    def accounts(self):
        return dict(self.kept)


class Watched:
    """Job 1 under the guard, on a clock of its own. It stands for the settings, MPS and Slurm."""

    def __init__(self, monkeypatch, gpus=1, **job):
        self.now, self.unix_offset, self.suspended_s = 0.0, 1e9, 0
        self.state, self.slurm_is_down, self.cancel_fails = "RUNNING", False, False
        self.notices, self.cancelled_at, self.questions = [], None, 0
        self.gpus = [Gpu(f"GPU-{index}") for index in range(gpus)]
        self.gpu = self.gpus[-1]
        shares = [Share(0, gpu.uuid, "", 4096, 4096, 81920) for gpu in self.gpus]
        usual = LedgerEntry(run(1), 0, Request(), Level.HARD, Layout.NONE, shares, "", 0, partition="gpu")
        self.job = replace(usual, **job)
        self.config = SimpleNamespace(idle=IDLE)
        self.log = None
        self.ledger = SimpleNamespace(running=lambda: [self.job], save=lambda job: None)
        self.client = None
        self.partition = self.job.partition
        self.clock = SimpleNamespace(
            monotonic=lambda: self.now, now=lambda: self.now + self.unix_offset, sleep=lambda seconds: None
        )
        self.idle_time = IdleTime(self, self.clock)
        monkeypatch.setattr(idle_guard.standing, "find", self._find)

    def _find(self, client, job_id):
        self.questions += 1
        if self.slurm_is_down:
            raise FractionError("slurmctld is down")
        fields = {"state": self.state, "suspended_s": int(self.suspended_s), "partition": self.partition}
        return SimpleNamespace(restart_count=0, qos=self.job.qos, **fields)

    def client_log(self, job):
        return self.log

    def is_trial_client(self, pid):
        return pid == TRIAL

    def under_mps(self, log, text=None):
        self.log, self.gpu.seen[SERVER] = log, Seen(1, 30, is_server=True)
        log.write_text(text or connected(OWN, 1000))
        return self

    def start(self, name, task):
        with contextlib.suppress(FractionError):
            task()

    def notify(self, job_id, message):
        self.notices.append((self.now, message))

    def cancel(self, address):
        if self.cancel_fails:
            raise FractionError("slurmctld is down")
        self.cancelled_at = self.now

    def wait(self, seconds):
        """Samples come twice a second, and the guard's round every two."""
        for _ in range(2 * seconds):
            self.now += 0.5
            self.suspended_s += 0.5 if self.state == "SUSPENDED" else 0
            for gpu in self.gpus:
                if gpu.is_sampled:
                    self.idle_time.see(gpu, [self.job], gpu.seen, 0.5)
            if self.now % 2 == 0 and not self.cancelled_at:
                self._guard().check()
        return self

    def warning(self):
        return self._guard().warning(self.job)

    def _guard(self):
        return idle_guard.IdleGuard(self, self.ledger, self.idle_time, self, self, self.clock)


@pytest.fixture
def watched(monkeypatch):
    return functools.partial(Watched, monkeypatch)


def about(seconds):
    """Never early, and late by at most a few looks and rounds."""
    return pytest.approx(seconds + 4, abs=4)


def test_an_idle_job_is_warned_and_then_cancelled(watched):
    w = watched().wait(90)
    assert (w.warning(), w.questions) == ((None, None), 0)
    idle_s, cancel_in_s = w.wait(60).warning()
    assert (150 - idle_s, cancel_in_s) == (about(0), about(50))
    (warned_at, warning), _ = w.wait(100).notices
    assert (warned_at, w.cancelled_at, w.job.idle_s, w.job.end) == (
        about(100),
        about(200),
        about(200),
        "idle",
    )
    assert warning.endswith(
        "cancelled in 100 s. If it needs to idle, submit it with gpu_idle:HOURS in its --gres next time"
    )


@pytest.mark.parametrize(
    "job",
    [{"qos": "Course"}, {"partition": "serve"}, {"run": run(1, nodes="ab")}, {"run": run(1, address="1+0")}],
)
def test_some_jobs_are_left_alone(watched, job):
    assert watched(**job).wait(300).notices == []


@pytest.mark.parametrize(("hours", "seconds", "may_claim_more"), [(1, 3800, True), (9, 7400, False)])
def test_a_claim_adds_to_both_times_up_to_the_sites_most(watched, hours, seconds, may_claim_more):
    w = watched(request=Request(idle_hours=hours)).wait(seconds + 20)
    assert (w.notices[0][0], w.cancelled_at) == (about(seconds - 100), about(seconds))
    assert ("gpu_idle" in w.notices[0][1]) is may_claim_more


def for_a_while(w, name, value, seconds):
    before = getattr(w.gpu, name)
    setattr(w.gpu, name, value)
    w.wait(seconds)
    setattr(w.gpu, name, before)


WORK_OR_DOUBT = {
    "a kernel": lambda w: w.gpu.busy.update({OWN: 40}),
    "kernels that round to 0%": lambda w: w.gpu.busy.update({OWN: 0}),
    "a kernel of a process that no sample met": lambda w: w.gpu.busy.update({UNSEEN: 3}),
    "a process comes": lambda w: w.gpu.seen.update({12: Seen(1, 500)}),
    "a process goes": lambda w: w.gpu.seen.pop(OWN),
    "memory changes": lambda w: w.gpu.seen.update({OWN: Seen(1, 2046)}),
    "memory changes between samples": lambda w: w.gpu.kept.update({OWN: Account(3000, 0, math.inf)}),
    "memory is not told": lambda w: for_a_while(w, "seen", {**w.gpu.seen, OWN: Seen(1, None)}, 1),
    "a process between samples": lambda w: w.gpu.kept.update({UNSEEN: Account(500, 1, 2)}),
    "a context of a process that had left": lambda w: w.gpu.kept.update({TRIAL: Account(1120, 0, 190)}),
    "a process in no known job comes": lambda w: w.gpu.seen.update({12: Seen(None, 500)}),
    "NVML fails": lambda w: for_a_while(w, "fails", True, 2),
    "the accounts fail": lambda w: for_a_while(w, "has_accounts", False, 2),
    "no samples": lambda w: for_a_while(w, "is_sampled", False, 8),
    "the agent is frozen": lambda w: setattr(w, "now", w.now + 60),
    "the agent restarts": lambda w: setattr(w, "idle_time", IdleTime(w, w.clock)),
    "the clock steps ahead": lambda w: setattr(w, "unix_offset", w.unix_offset + 3),
    "the clock steps back": lambda w: setattr(w, "unix_offset", w.unix_offset - 3600),
}


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize("event", WORK_OR_DOUBT)
def test_work_or_doubt_on_any_gpu_starts_the_time_again(watched, event, gpus):
    w = watched(gpus).wait(190)
    WORK_OR_DOUBT[event](w)
    since = w.now
    assert w.wait(4).warning() == (None, None)
    assert w.wait(220).cancelled_at == about(since + 200)
    assert len(w.notices) == 3


@pytest.mark.parametrize(("mode", "is_cancelled"), [(Mode.TIMESLICE, True), (Mode.SM, False)])
def test_a_neighbours_work_spares_a_job_only_where_nvml_cannot_tell_them_apart(watched, mode, is_cancelled):
    w = watched(request=Request(mode=mode))
    for pid in range(100, 130):
        w.gpu.seen[pid], w.gpu.kept[pid], w.gpu.busy = Seen(2, pid), Account(pid, 0, math.inf), {pid: 90}
        w.wait(5)
        del w.gpu.seen[pid]
        w.wait(1)
        w.gpu.kept[pid] = Account(pid, 0, 1)
        w.wait(4)
    assert bool(w.cancelled_at) is is_cancelled


@pytest.mark.parametrize("has_a_process", [True, False])
def test_a_shared_servers_work_may_be_that_of_a_client_that_no_sample_met(watched, has_a_process):
    w = watched(request=Request(mode=Mode.SM))
    w.gpu.seen[5] = Seen(None, 30, is_server=True)
    if not has_a_process:
        del w.gpu.seen[OWN]
    for _ in range(30):
        w.gpu.busy = {5: 50}
        w.wait(10)
    assert w.notices == []


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize(
    ("pid", "uid", "is_work"),
    [
        (UNSEEN, 1000, True),
        (UNSEEN, 0, True),
        (UNSEEN, 1001, False),
        (NEIGHBOUR, 1000, False),
        (TRIAL, 0, False),
    ],
    ids=["its user's", "root's", "another user's", "a neighbour's", "the agent's"],
)
def test_a_client_that_only_the_daemons_log_shows(watched, tmp_path, gpus, pid, uid, is_work):
    w = watched(gpus, uid=1000).under_mps(tmp_path / "log").wait(190)
    with w.log.open("a", buffering=1) as log:
        for piece in (connected(pid, uid)[:45], connected(pid, uid)[45:]):
            print(piece, end="", file=log, flush=True)
            w.wait(2)
    assert w.wait(220).cancelled_at == about(392 if is_work else 200)


@pytest.mark.parametrize("text", ["", "x" * (9 << 20) + "\n"], ids=["emptied", "flooded"])
def test_a_log_that_may_have_lost_a_client_starts_the_time_again(watched, tmp_path, text):
    w = watched().under_mps(tmp_path / "log").wait(190)
    w.log.write_text(text)
    assert w.wait(220).cancelled_at == about(390)


@pytest.mark.parametrize(
    ("server_peak", "accounted", "is_cancelled"),
    [(2526, True, False), (30, False, False), (30, True, True), (None, False, True)],
    ids=["a server with an earlier peak", "no accounts under MPS", "a server with no peak", "no server"],
)
def test_where_neither_log_nor_accounts_would_show_a_client_the_guard_only_warns(
    watched, tmp_path, server_peak, accounted, is_cancelled
):
    w = watched().under_mps(tmp_path / "log", "a wording that is not known\n")
    w.job.shares[0].usage.accounted = accounted
    if server_peak:
        w.gpu.kept[SERVER] = Account(server_peak, 0, math.inf)
    else:
        del w.gpu.seen[SERVER]
    assert (len(w.wait(500).notices), w.cancelled_at) == ((2, about(200)) if is_cancelled else (1, None))


@pytest.mark.parametrize("after", [20, 98, 150, 198])
@pytest.mark.parametrize("seconds", [24, 3600])
def test_the_clock_pauses_while_a_job_is_suspended(watched, after, seconds):
    w = watched().wait(after)
    w.state = "SUSPENDED"
    w.wait(seconds).state = "RUNNING"
    # A suspended job is asked about only every 17 s, so its next step can be that much later.
    assert 200 <= w.wait(240).cancelled_at - seconds <= 226
    assert 200 <= w.job.idle_s <= 226
    assert w.questions <= 12 + seconds / 15


def test_a_late_warning_still_gives_all_the_time_that_it_names(watched):
    w = watched()
    w.slurm_is_down = True
    w.wait(500).slurm_is_down = False
    assert w.wait(120).cancelled_at == about(600)


def test_an_end_that_is_overdue_does_not_rest_on_old_looks(watched):
    w = watched().wait(150)
    w.slurm_is_down = True
    w.wait(100).gpu.is_sampled = False
    w.wait(10).slurm_is_down = False
    assert w.wait(300).cancelled_at is None


@pytest.mark.parametrize("before", [replace(IDLE, trial=True), Idle(100), Idle(100, 9000)])
def test_new_settings_bring_a_new_warning(watched, before):
    w = watched()
    w.config.idle = before
    w.wait(500).config.idle = IDLE
    assert w.wait(120).cancelled_at == about(600)
    assert "cancelled in 100 s" in w.notices[-2][1]


@pytest.mark.parametrize("has_accounts", [False, True], ids=["none", "only running ones"])
def test_without_accounts_a_short_process_is_unseen_so_the_guard_only_warns(watched, has_accounts):
    w = watched()
    w.gpu.has_accounts = has_accounts
    del w.gpu.kept[TRIAL]
    ((_, warning),) = w.wait(500).notices
    assert ("cancelled" in warning, w.warning()[1], w.cancelled_at) == (False, None, None)


def test_a_job_that_was_moved_to_an_exempt_partition_is_spared(watched):
    w = watched().wait(150)
    w.partition = "serve"
    assert (w.wait(200).cancelled_at, w.warning()) == (None, (None, None))


def test_a_job_that_could_not_be_cancelled_has_not_ended_idle(watched):
    w = watched()
    w.cancel_fails = True
    assert w.wait(220).job.end == "ok"


def test_its_settings(tmp_path):
    def load(text):
        (tmp_path / "f.yaml").write_text(text)
        return config_file.load(tmp_path / "f.yaml")

    assert load("idle: {warn_after: 30m, cancel_after: 2 H, exempt_qos: A}").idle == Idle(
        1800, 7200, False, ("a",)
    )
    assert (load("auto_size: 25%").auto_pct, load("auto_size: 8G").auto_mib) == (25, 8192)
    for text, cause in [
        ("{warn_after: 30}", "a duration such as"),
        ("{warn_after: 2h, cancel_after: 1h}", "longer"),
    ]:
        with pytest.raises(FractionError, match=cause):
            load(f"idle: {text}")


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.floats(0, 1e6), st.integers(1, 80000)), min_size=1).map(sorted))
def test_each_point_is_the_highest_sample_of_its_time(samples):
    series = Series()
    for at, mib in samples:
        series.add(at, Point(mib))
    assert len(series.points) <= MOST_POINTS
    assert [point.mib for point in series.points] == [
        max((mib for at, mib in samples if at // series.every_s == index), default=None)
        for index in range(len(series.points))
    ]


def test_a_gap_is_not_drawn_as_zero():
    series = Series()
    series.add(1, Point(501))
    series.add(5, Point(0))
    series.add_sm(2, 2, 40)
    assert series.keys(1000) == ";every_s=2;mem_series=51,na,0;sm_series=40,na,na"
