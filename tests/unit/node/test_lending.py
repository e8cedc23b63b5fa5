"""No job is refused memory within its guarantee, whatever its neighbours borrow.

The agent's real watchdog, lending, caps and admission run against the simulator's own allocation and
eviction. The promise does not cover a job that has itself left MPS, nor the moments of `Host.in_a_window`.
"""

import itertools
import random
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from slurm_fraction.core.config import Config
from slurm_fraction.core.request import Level, Request
from slurm_fraction.core.sizes import MIB
from slurm_fraction.node.limit import burst, lending
from slurm_fraction.node.limit.caps import Caps
from slurm_fraction.node.limit.enforcer import Enforcer
from slurm_fraction.node.limit.loan_notices import LoanNotices
from slurm_fraction.node.limit.stopper import Stopper
from slurm_fraction.node.limit.watchdog import Watchdog
from slurm_fraction.node.measure.sample import Holding, Sample
from slurm_fraction.node.runtime.clock import Clock
from slurm_fraction.node.runtime.settings import Settings
from slurm_fraction.node.state.entry import Layout, LedgerEntry, Share, unallocated_mib
from slurm_fraction.node.state.part import End, Run
from slurm_fraction.node.state.phase import Phase
from slurm_fraction.nvidia.cgroups import CgroupError
from slurm_fraction.nvidia.nvml import NO_LIMIT, Limit
from slurm_fraction.simulator import cuda_calls, limits
from slurm_fraction.simulator.cgroups import Cgroup
from slurm_fraction.simulator.hardware import Context, Gpu
from slurm_fraction.simulator.mps import TERMINATED, Client
from slurm_fraction.simulator.wire import Refusal

UUID, GPU_MIB, GIB = "GPU-a", 79 * 1024, 1024
KINDS = {
    "usual": (Level.HARD, Layout.OWN_SERVER),
    "without MPS": (Level.HARD, Layout.NONE),
    "watched": (Level.WATCHED, Layout.OWN_SERVER),
}


class Broken(AssertionError):
    """The property does not hold."""


@dataclass(eq=False)
class Process:
    pid: int
    job: LedgerEntry
    context: Context
    started: float

    def alive(self):
        return self.context.ended is None

    def start_time(self):
        return self.started


class Daemon:
    """As the simulator's driver sees it, and as the agent does."""

    def __init__(self, host):
        self.host, self.lives, self.switches = host, True, {"audit_log": True}
        self.directory = self

    @property
    def evicts(self):
        return self.lives and self.host.driver_evicts

    def log(self, line):
        self.host.evicted.add(int(line.split()[3]))

    def alive(self):
        return self.lives

    def process(self):
        return self if self.lives else None

    def all_clients(self, timeout):
        return {p.pid for p in self.host.processes() if p.context.client.daemon is self}


class Cgroups:
    def __init__(self, controller, gpu):
        self.gpu, self.backend = gpu, limits.Dmem() if controller == "dmem" else limits.Misc()
        self.top = Cgroup(Path("top"), Cgroup(Path("/"), None, 0), 1, {controller})

    def of(self, name):
        made = Cgroup(Path(name), self.top, 2 + len(self.top.children), self.top.controllers)
        return self.top.children.setdefault(str(name), made)

    def shown(self, name):
        budget = self.backend.own(self.of(name), self.gpu)
        return Limit(budget.soft // MIB, budget.hard // MIB) if budget and budget.hard else NO_LIMIT

    def limit(self, name, device, limit):
        before, hard = self.shown(name), limit.hard_mib and limit.hard_mib * MIB
        try:
            self.backend.set(self.of(name), self.gpu, limit.soft_mib * MIB, hard)
        except Refusal:
            raise CgroupError("it holds more") from None
        return before

    def reserve_at_top(self, size):
        if budget := self.backend.own(self.top, self.gpu):
            budget.soft = size

    def expose_borrowers(self, name):
        self.reserve_at_top(0)


class Host:
    """One GPU with its jobs and its agent."""

    def __init__(self, patch, controller="misc", driver_evicts=True, **config):
        self.gpu = Gpu("n1", 1, 0, 0, 0, UUID, 80 * GIB * MIB)
        self.cgroups, self.daemon = Cgroups(controller, self.gpu), Daemon(self)
        self.driver_evicts, self.evicted, self.stops = driver_evicts, set(), []
        self.jobs, self._processes, self._held, self._numbers = [], {}, {}, itertools.count(1)
        self.now = self.sampled_at = self.failed_at = self.borrowed_at = 0
        self.left_mps = set()
        patch.setattr(lending, "Mps3", lambda daemon: daemon)
        self.clock = Clock()
        self.clock.now = self.clock.monotonic = lambda: self.now
        self.world = SimpleNamespace(
            rigged=False,
            uncounted_mib=0,
            backend=self.cgroups.backend,
            cgroup_of=lambda pid, node: self.cgroups.of(str(self._processes[pid].job.id)),
            budgets=lambda pid, gpu: self.cgroups.backend.charged(self.world.cgroup_of(pid, ""), gpu),
        )
        device = SimpleNamespace(
            usable_mib=self.gpu.free // MIB,
            limit=self.cgroups.shown,
            processes=lambda: {process.pid: 0 for process in self.processes()},
            mps_clients=set,
        )
        self.settings = Settings(replace(Config(), **config), "n1")
        self.gpus = SimpleNamespace(device=lambda uuid: device)
        self.ledger = SimpleNamespace(
            running_on=lambda uuid: list(self.jobs),
            save_soon=lambda job: None,
            unallocated_mib=lambda uuid: unallocated_mib(self.jobs, uuid),
        )
        self.mps = SimpleNamespace(
            backend=lambda job: SimpleNamespace(daemon=lambda job: self.daemon),
            in_need_of_repair=lambda jobs: [] if self.daemon.lives else jobs,
            evicted_by_driver=self.evicted.__contains__,
        )
        self.restart_agent()

    def restart_agent(self):
        ledger, gpus, clock = self.ledger, self.gpus, self.clock
        loans = lending.Lending(self.settings, ledger, gpus, self.cgroups, self.mps, clock)
        self.caps = Caps(ledger, gpus, self.cgroups, None, None, loans, clock)
        notices = SimpleNamespace(send=lambda *_: None)
        stopper = Stopper(ledger, self.mps, notices, None, None, clock)
        stopper.stop = self._stop
        sampler = SimpleNamespace(sample=self._measure, latest=Sample())
        samplers = SimpleNamespace(of=lambda uuid: sampler, get=lambda uuid: sampler)
        loan_notices = LoanNotices(ledger, self.mps, stopper, notices)
        self.watchdog = Watchdog(None, gpus, samplers, loans, self.caps, stopper, loan_notices, *[None] * 4)
        self.enforcer = Enforcer(None, ledger, *[None] * 6, self.watchdog, None, None, None, clock)
        self.sample()

    def processes(self, job=None):
        return [p for p in self._processes.values() if p.alive() and job in (None, p.job)]

    def held(self, job):
        return sum(process.context.used for process in self.processes(job)) // MIB

    def _measure(self, closing, settle):
        before, self._held = self._held, {job: self.held(job) for job in self.jobs}
        holdings = {
            job.id: Holding(job, self.processes(job), mib, mib > before.get(job, mib))
            for job, mib in self._held.items()
        }
        return Sample(holdings, self.gpu.used // MIB)

    def _stop(self, violation, sample):
        if self.held(violation.job) <= violation.job.shares[0].mib:
            raise Broken(f"job {violation.job.id} was ended within its size")
        self.stops.append(violation)
        self.free(violation.job)

    def sample(self):
        """The agent looks, ends whom it must, and sees that they have gone."""
        self.now += 2
        for _ in range(2):
            self.watchdog.look(UUID)
        self.sampled_at = self.now
        self.now += 1

    def admit(self, gib, limit_gib=0, kind="usual", start=True):
        mib = min(gib * GIB, GPU_MIB - sum(job.shares[0].mib for job in self.jobs))
        if not mib:
            return None
        number, limit_mib = next(self._numbers), max(mib, limit_gib * GIB * (kind != "watched"))
        share = Share(0, UUID, "", mib, limit_mib, GPU_MIB, driver_evicts=self.driver_evicts)
        request = Request(burst_mib=limit_mib if limit_mib > mib else None)
        job = LedgerEntry(Run(number, "", 1, 0, ()), 1, request, *KINDS[kind], [share], "", self.now)
        self.jobs.append(job)
        self.enforcer._reclaim(UUID)
        if self.gpu.free // MIB < min(mib, 1024) - burst.TOLERANCE_MIB:
            raise Broken(f"the MPS server of job {job.id} and its trial client have no room")
        self.replace_daemon()
        if start:
            self.start(job)
        return job

    def start(self, job):
        if job.phase is Phase.ADMITTED:
            job.cgroup = str(job.id) if job.level is Level.HARD else None
            self.caps.apply(job)
            job.enter(Phase.LIMITED)

    def end(self, job):
        self.free(job)
        self.jobs.remove(job)
        self.cgroups.limit(str(job.id), None, NO_LIMIT)
        self.caps.adjust_borrowers(UUID)

    def free(self, job):
        for process in self.processes(job):
            process.context.client.end(TERMINATED)

    def take(self, job, mib, process="new"):
        """Return whether the job got it. `process` is `new`, `old` or `outside`."""
        self.start(job)
        owner = next(iter(self.processes(job)), None) if process == "old" else None
        if not owner:
            joins = process != "outside" and job.layout is not Layout.NONE and self.daemon.lives
            client = Client(next(self._numbers), 1, job.id, [self.gpu], self.daemon if joins else None)
            context = client.contexts[self.gpu] = Context(client, self.gpu)
            self.gpu.contexts.append(context)
            owner = self._processes[client.pid] = Process(client.pid, job, context, self.now)
        if process == "outside":
            self.left_mps.add(job)
        is_guaranteed = self.held(job) + mib <= job.shares[0].mib
        try:
            cuda_calls._charge(self.world, owner.context, next(self._numbers), mib * MIB)
        except Refusal:
            if is_guaranteed and job not in self.left_mps and not self.in_a_window(owner):
                raise Broken(f"job {job.id} was refused {mib} MiB within its guarantee") from None
            return False
        if not is_guaranteed:
            self.borrowed_at = self.now
        return True

    def in_a_window(self, asking):
        """What docs/reference/isolation.md admits. Each lasts only until the agent's next sample."""

        def is_outside(process):
            return process.context.client.daemon is not self.daemon or not self.daemon.evicts

        borrowers = [job for job in self.jobs if self.held(job) > job.shares[0].mib]
        theirs = [process for job in borrowers for process in self.processes(job)]
        has_failed = self.failed_at > self.sampled_at
        has_just_left = any(
            p.job in self.left_mps and is_outside(p) and p.started > self.sampled_at for p in theirs
        )
        # Each of several borrowers may take all that is guaranteed to nobody, loan or not.
        have_collided = len(borrowers) > 1 and self.borrowed_at > self.sampled_at
        cannot_evict = asking.job.level is Level.WATCHED or any(map(is_outside, [asking, *theirs]))
        return has_failed or has_just_left or (have_collided and (cannot_evict or self._lost_a_cap()))

    def _lost_a_cap(self):
        return any(job.cgroup and not self.cgroups.shown(job.cgroup).soft_mib for job in self.jobs)

    def ask(self, job, process):
        """For the rest of its guarantee."""
        if (rest := job.shares[0].mib - self.held(job)) > 0:
            self.take(job, rest, process)

    def borrow(self, job, process):
        """As much as CUDA says is free."""
        self.start(job)
        hard_mib = self.cgroups.shown(str(job.id)).hard_mib or 0
        if (mib := min(hard_mib - self.held(job), self.gpu.free // MIB)) > 0:
            self.take(job, mib, process)

    def kill_daemon(self):
        self.daemon.lives, self.failed_at = False, self.now

    def replace_daemon(self):
        self.daemon = self.daemon if self.daemon.lives else Daemon(self)

    def leak_reservation(self):
        self.cgroups.reserve_at_top(200 * GIB * MIB)
        self.failed_at = self.now

    def lose_guarantee(self, job):
        if job.cgroup:
            self.cgroups.limit(job.cgroup, None, replace(self.cgroups.shown(job.cgroup), soft_mib=0))
            self.failed_at = self.now


def random_event(chance):
    """A method of `Host` and its arguments. A job is given by its position."""
    job, process = chance.randrange(4), chance.choice(["new", "old", "old", "outside"])
    sizes = chance.choice([2, 20, 57]), chance.choice([0, 40, 79])
    return chance.choice(
        [
            ("admit", *sizes, random_kind(chance), chance.random() < 0.5),
            ("ask", job, process),
            ("borrow", job, process),
            ("borrow", 0, process),
            (chance.choice(["free", "end", "lose_guarantee"]), job),
            (chance.choice(["kill_daemon", "replace_daemon", "leak_reservation", "restart_agent"]),),
        ]
    )


def random_kind(chance):
    return chance.choice(["usual", "usual", "usual", *KINDS])


def live(chance, patch):
    host = Host(patch, chance.choice(["misc", "dmem"]), driver_evicts=chance.random() < 0.75)
    host.admit(20, 79)
    host.admit(chance.choice([20, 57]), chance.choice([0, 60]), random_kind(chance))
    host.sample()
    for _ in range(chance.randint(2, 20)):
        name, *arguments = random_event(chance)
        if name != "admit" and arguments:
            if not host.jobs:
                continue
            arguments[0] = host.jobs[arguments[0] % len(host.jobs)]
        getattr(host, name)(*arguments)
        if chance.random() < 0.5:
            host.sample()
    host.sample()
    for job in host.jobs[::-1]:
        host.ask(job, "old")


def check(histories):
    for seed in range(histories):
        with pytest.MonkeyPatch.context() as patch:
            live(random.Random(seed), patch)


def test_no_job_is_refused_its_guarantee():
    check(400)


def suit_without(**facts):
    real = lending._suit

    def suit(jobs, uuid):
        shares = {"driver_evicts": True} if not facts else {}
        return real([replace(j, shares=[replace(j.shares[0], **shares)], **facts) for j in jobs], uuid)

    return suit


GUARDS = {
    "the trial": (lending, "_suit", suit_without()),
    "the level and the layout": (lending, "_suit", suit_without(level=Level.HARD, layout=Layout.OWN_SERVER)),
    "processes outside MPS": (lending.Lending, "_is_outside", lambda *_: False),
    "the daemon's death": (Daemon, "process", lambda self: self),
    "lost guarantees": (lending.Lending, "_confirm_cap", lambda self, *_: self.cgroups.expose_borrowers("")),
    "leaked reservations": (Cgroups, "expose_borrowers", lambda *_: None),
    "room for a server": (burst, "ROOM_MIB", -1024),
    "moving the caps": (Caps, "adjust_borrowers", lambda *_: None),
    "the agent's evictions": (burst, "evictions", lambda *_: []),
}


@pytest.mark.parametrize("guard", GUARDS)
def test_the_guarantee_breaks_without_each_guard(monkeypatch, guard):
    monkeypatch.setattr(*GUARDS[guard])
    if guard == "the level and the layout":
        # It would otherwise stand in for the level, since a watched job has no cap to read.
        monkeypatch.setattr(lending.Lending, "_confirm_cap", lambda *_: None)
    with pytest.raises(Broken):
        check(3000)


@pytest.fixture
def host(monkeypatch):
    return Host(monkeypatch)


def full_gpu(host):
    return host.admit(57), host.admit(20, 60)


def test_a_borrower_gets_idle_memory_at_once_and_only_the_driver_takes_it_back(host):
    lender, borrower = full_gpu(host)
    assert host.take(borrower, 50 * GIB)
    host.sample()
    host.restart_agent()
    assert host.take(borrower, 5 * GIB, "old")
    assert host.take(lender, 57 * GIB)
    host.sample()
    assert (borrower.end, lender.end, host.stops) == (End.EVICTED, End.OK, [])


def test_a_borrower_is_refused_what_its_neighbour_already_uses(host):
    lender, borrower = full_gpu(host)
    host.take(lender, 40 * GIB)
    host.sample()
    assert [host.take(borrower, gib * GIB) for gib in (39, 37)] == [False, True]
    host.sample()
    assert host.stops == []


def test_a_site_can_turn_lending_off(monkeypatch):
    host = Host(monkeypatch, lend_idle_memory=False)
    _, borrower = full_gpu(host)
    assert [host.take(borrower, gib * GIB) for gib in (23, 22)] == [False, True]


def test_the_window_of_a_borrower_outside_mps_opens_once_and_is_its_fault(host):
    lender, borrower = full_gpu(host)
    host.sample()
    assert host.take(borrower, 50 * GIB, "outside")
    assert not host.take(lender, 57 * GIB)
    host.sample()
    assert [(stop.job, stop.is_own_fault, stop.starved) for stop in host.stops] == [
        (borrower, True, [lender])
    ]
    host.restart_agent()
    assert not host.take(borrower, 50 * GIB, "outside")
    assert host.take(lender, 57 * GIB)


def test_a_dead_daemon_is_nobodys_fault_and_the_next_one_lends_again(host):
    lender, borrower = full_gpu(host)
    host.take(borrower, 50 * GIB)
    host.kill_daemon()
    host.sample()
    assert [(stop.job, stop.is_own_fault, stop.starved) for stop in host.stops] == [
        (borrower, False, [lender])
    ]
    host.replace_daemon()
    host.sample()
    assert host.take(borrower, 50 * GIB)
