"""Jobs' whole lives under random faults, with the promises checked after each turn of each thread.

Each seed is one history. `JOB_LIFE_SEEDS=2000` tries more of them. A failure shows the events and the log.
"""

import contextlib
import logging
import os
import random
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.one_process.gpus import GPU_MIB
from support.one_process.node import Node
from support.one_process.slurmctld import Job

from slurm_fraction.core.request import Mode, Request
from slurm_fraction.node.admit.separation import Separation
from slurm_fraction.node.admit.trials import Trials
from slurm_fraction.node.agent.arrivals import Arrivals
from slurm_fraction.node.limit.enforcer import Enforcer
from slurm_fraction.node.state.jobdir import ENV
from slurm_fraction.node.state.part import End

SEEDS = int(os.environ.get("JOB_LIFE_SEEDS", "50"))
EVENTS = {
    "submit": 8,
    "use": 3,
    "end": 3,
    "cancel": 1,
    "requeue": 4,
    "fail": 2,
    "overreach": 1,
    "crash": 2,
    "freeze": 1,
    "reload": 1,
    "restart": 1,
    "kill_mps": 1,
    "fail_mps": 1,
    "lose_slurmctld": 1,
}


class Broken(AssertionError):
    """A promise does not hold."""


def promise(holds, broken):
    if not holds:
        raise Broken(broken)


class History:
    """`EVENTS` names its methods, with how often each is chosen."""

    def __init__(self, node, chance):
        self.node, self.slurm, self.chance = node, node.slurm, chance
        #: The faults that last, and when each is over.
        self._faults = {}
        self._checked = set()
        node.start_agent()

    def note(self, text):
        self.node.lines.append(f"{self.node.clock.monotonic():8.2f} -- {text}")

    def happen(self, event):
        self.note(event)
        getattr(self, event)()
        self._start_waiting_jobs()
        self.wait(self.chance.choice([0.01, 0.05, 0.3, 1, 4]) * self.chance.random())

    def wait(self, seconds, until=lambda: False):
        self.node.clock.run(seconds, self.check, until)
        for fault, (over_at, mend) in list(self._faults.items()):
            if self.node.clock.monotonic() >= over_at:
                self.note(f"{fault} is over")
                del self._faults[fault]
                mend()

    # What users and Slurm do

    def submit(self):
        mode = self.chance.choice([Mode.TIMESLICE, Mode.TIMESLICE, Mode.SM, None, None])
        request = mode and Request(mode, retries=2, most_mib=GPU_MIB)
        job = Job(len(self.slurm.jobs) + 1, request, 10240 if mode else GPU_MIB)
        self.slurm.jobs[job.id] = job

    def _start_waiting_jobs(self):
        for job in self.slurm.jobs.values():
            gpu = self.chance.randrange(2)
            if job.state != "PENDING" or job.eligible_at > self.node.clock.now() or self.slurm.is_down:
                continue
            if self.slurm.fits(job, gpu):
                self._start(job, gpu)
            elif self.chance.random() < 0.04 and (job.request or self._has_only_fractions(gpu)):
                # Slurm before 23.11.5 can put a job on a GPU that another has.
                self._start(job, gpu)
                self._trouble("misplaced", (run for run in self.slurm.holding() if run.gpu == gpu))

    def _start(self, job, gpu):
        run = self.slurm.allocate(job, gpu)
        run.troubles.update(self._faults)
        if job.restart_count and self.chance.random() < 0.5:
            run.troubles.add("no prolog")
        if self.chance.random() < 0.3:
            run.troubles.add("no epilog")
        self.note(f"{run} starts on GPU {gpu}: {job.request and job.request.mode}, {run.troubles}")
        self.node.launch(run, "no prolog" in run.troubles, "no epilog" in run.troubles)

    @staticmethod
    def _trouble(name, runs):
        for run in runs:
            run.troubles.add(name)

    def _has_only_fractions(self, gpu):
        return all(run.job.request for run in self.slurm.holding() if run.gpu == gpu)

    def _some_run(self):
        runs = [run for run in self.slurm.holding() if run.is_on]
        return self.chance.sample(runs, min(1, len(runs)))

    def _order(self, *orders):
        for run in self._some_run():
            run.orders += orders

    def use(self):
        self._order("use")

    def end(self):
        self._order("use", "end")

    def fail(self):
        self._order("fail")

    def overreach(self):
        self._order("overreach", "overreach")

    def cancel(self):
        for run in self._some_run():
            run.troubles.add("stopped")
            self.slurm.end(run.job)

    def requeue(self):
        for run in self._some_run():
            run.troubles.add("stopped")
            self.slurm.end(run.job, requeue=True)

    # What goes wrong

    def _fault(self, name, mend):
        """The fault lasts a moment, or longer than a hook waits."""
        self._faults[name] = self.node.clock.monotonic() + self.chance.choice([0, 0, 1, 10]), mend
        self._trouble(name, self.slurm.holding())

    def crash(self):
        self._faults.pop("frozen", None)
        self.node.kill_agent()
        self._fault("agent", self.node.start_agent)

    def freeze(self):
        program = self.node.program
        program.is_frozen = True
        self._fault("frozen", lambda: setattr(program, "is_frozen", False))

    def reload(self):
        self.node.reload(sample_interval=self.chance.choice([1, 2]))

    def restart(self):
        """A setting changes that needs a fresh start."""
        assert not self.node.reload(max_gpu_sm=self.node.config.max_gpu_sm - 1)
        self.node.ask_agent_to_stop()
        self.wait(0.5)
        self.crash()

    def kill_mps(self):
        for run in self._some_run():
            if daemon := self.node.mps.daemons.get(run.job.id):
                run.troubles.add("mps")
                daemon.kill()

    def fail_mps(self):
        """One failure is no excuse for a refusal. A job that is just starting may have had one already."""
        self.node.mps.fails_once = all(run.has_worked for run in self.slurm.holding())

    def lose_slurmctld(self):
        self.slurm.is_down = True
        self._fault("slurmctld", lambda: setattr(self.slurm, "is_down", False))

    # The promises of docs/architecture.md

    def check(self):
        promise(not self.node.bugs, "the agent has logged a bug")
        working = [run for run in self.slurm.holding() if run.is_working and run.is_on]
        for run in working:
            if run.job.request:
                self._check_fraction(run, [other for other in working if other.gpu == run.gpu])
            elif not self._was_never_seen(run):
                promise(not self.node.driver.gpus[run.gpu].trial_client, f"2: {run} met a trial client")

    @staticmethod
    def _was_never_seen(whole):
        """docs/reference/failures.md admits that such a whole-GPU job runs without a claim."""
        no_agent = whole.troubles & {"agent", "frozen"}
        return "slurmctld" in whole.troubles or ("no prolog" in whole.troubles and no_agent)

    def _check_fraction(self, run, on_its_gpu):
        node, job = self.node, run.job
        if run not in self._checked:
            self._checked.add(run)
            told = (node.directories.of(job.id).path / ENV).read_text()
            promise(f"_REQUEST_MIB={run.mib}\n" in told, f"3: {run} was told another size")
        promise(node.mps.limits.get(job.id) == run.mib, f"3: {run} runs without its limit in MPS")
        if node.has_caps:
            cap = node.kernel.caps.get(node.kernel.cgroup(job.id), {}).get(f"GPU-{run.gpu}")
            promise(cap and cap.hard_mib == run.mib, f"3: {run} runs without its cap")
        for other in on_its_gpu:
            if other.job.request:
                promise(other.job.request.mode is job.request.mode, f"4: {run} shares with {other}")
            else:
                promise(self._was_never_seen(other), f"2: {run} shares with the whole-GPU {other}")

    def finish(self):
        """Let every fault pass and every job end, and check what is left."""
        while self._faults:
            self.wait(1)
        self.wait(3)
        for run in self.slurm.holding():
            run.orders.append("end")
        self.wait(120, until=lambda: not self.slurm.holding())
        self.node.reload(sample_interval=60)
        # A job whose epilog was missed is asked about after two minutes, and again after eight.
        for _ in range(200):
            self.wait(10)
            if not self._leftovers():
                break
        promise(not self._leftovers(), f"left behind: {self._leftovers()}")
        parts = {(part.run.job_id, part.run.restart_count): part for part in self.node.agent.spool.parts()}
        for run in self.runs():
            self._check_outcome(run, parts.get((run.job.id, run.restart_count)))

    def runs(self):
        return [run for job in self.slurm.jobs.values() for run in job.runs]

    def _leftovers(self):
        node = self.node
        files = [*node.paths.run_dir.glob("*/*"), *node.paths.state_dir.glob("[or]*/*")]
        return [
            *self.slurm.holding(),
            *node.agent.ledger.jobs(),
            *node.mps.daemons,
            *node.kernel.caps,
            *files,
        ]

    def _check_outcome(self, run, part):
        job, is_untroubled = run.job, run.troubles <= {"no prolog", "no epilog"}
        promise(run.has_worked or not is_untroubled, f"5: {run} was refused for no reason")
        if not run.has_worked or not (job.request or is_untroubled):
            return
        promise(part, f"6: {run} has no record")
        promise(part.req_mib == run.mib, f"6: the record of {run} has another size")
        if job.request:
            promise(part.peak_mib in (None, run.peak_mib), f"9: {run} has a wrong peak, {part.peak_mib}")
        if job.request and is_untroubled and run.exit_status and run.mib < 4 * 10240:
            promise(job.restart_count > run.restart_count, f"{run} was not retried")
            promise(part.retry_mib == 2 * run.mib, f"the record of {run} does not tell of its retry")


@contextlib.contextmanager
def history(seed):
    chance, log = random.Random(seed), logging.getLogger("slurm_fraction")
    # A file system in memory makes the spool's fsync free, and the path short enough for MPS.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        node = Node(patch, Path(directory), chance, has_caps=seed % 2 == 1)
        for name, value in {"handlers": [node], "propagate": False}.items():
            patch.setattr(log, name, value)
        log.setLevel(logging.INFO)
        try:
            yield History(node, chance)
        except AssertionError:
            print(f"seed {seed}", *node.lines, sep="\n")
            raise
        finally:
            log.setLevel(logging.NOTSET)
            node.kill_agent()
            node.clock.kill(node.slurmd)


def live(seed):
    with history(seed) as h:
        for event in h.chance.choices(list(EVENTS), list(EVENTS.values()), k=40):
            h.happen(event)
        h.finish()
        return h


def test_one_job_from_its_prolog_to_its_record():
    with history(seed=1) as h:
        node, phases = h.node, []
        job = h.slurm.jobs[1] = Job(1, Request(), 10240)
        run = h.slurm.allocate(job, gpu=0)
        run.orders += ["use", "end"]
        node.launch(run, skips_prolog=False, skips_epilog=False)
        h.wait(5, until=lambda: node.agent and node.agent.ledger.get(1))
        entry = node.agent.ledger.get(1)
        node.clock.run(10, lambda: phases.append(entry.phase.value))
        (part,) = node.agent.spool.parts()
    assert list(dict.fromkeys(phases)) == ["admitted", "limited", "ending", "released"]
    assert (part.level.value, part.req_mib, part.peak_mib, part.end) == ("hard", 10240, 5120, End.OK)


def test_a_whole_gpu_job_checks_in_although_a_look_up_has_renewed_its_claim():
    with history(seed=0) as h:
        node, job = h.node, Job(1, None, GPU_MIB)
        h.slurm.jobs[1] = job
        node.launch(h.slurm.allocate(job, gpu=0), skips_prolog=False, skips_epilog=True)
        h.wait(5)
        h.requeue()
        h.wait(1)
        run = h.slurm.allocate(job, gpu=1)
        node.agent.fractions.reconcile_soon(1)
        h.wait(1)
        node.launch(run, skips_prolog=True, skips_epilog=False)
        h.finish()
        assert [part.run.restart_count for part in node.agent.spool.parts()] == [0, 1]


def test_the_promises_hold_in_every_history():
    troubles, log = set(), ""
    for seed in range(SEEDS):
        ended = live(seed)
        troubles.update(*(run.troubles for run in ended.runs() if run.has_worked))
        log += "\n".join(ended.node.lines)
    # The histories must go on reaching each fault and each outcome.
    assert troubles == {
        "agent",
        "frozen",
        "misplaced",
        "mps",
        "no epilog",
        "no prolog",
        "slurmctld",
        "stopped",
    }
    for outcome in ("is requeued with", "refused:", "end=lost", "cannot decide", "a second violation"):
        assert outcome in log


def test_a_history_repeats_itself():
    first, second = ([line for line in live(3).node.lines if "--" in line] for _ in range(2))
    assert first == second


def blind_to_claims(post_init):
    def build(trials):
        post_init(trials)
        trials.claims = SimpleNamespace(on=lambda *_: set(), marking_trial=trials.claims.marking_trial)

    return build


def give_up(enforcer, job, arrived_at, error):
    raise error


#: The races that the soak has found on real Slurm: how to take each one's fix out, and what then breaks.
RACES = {
    "a run goes on under the admission of the run before it": (
        (Arrivals, "_replace_earlier_run", lambda *_: None),
        "[36]: ",
    ),
    "a whole-GPU job starts while a trial client is on its GPU": (
        (Separation, "wait_for_trials", lambda *_: None),
        "met a trial client",
    ),
    "the survey tries a GPU that a whole-GPU job has": (
        (Trials, "__post_init__", blind_to_claims(Trials.__post_init__)),
        "met a trial client",
    ),
    "a fraction is admitted to a GPU that a whole-GPU job has": (
        (Separation, "require_unclaimed", lambda *_: None),
        "2: ",
    ),
    "MPS dies during an admission": ((Enforcer, "_prepare_mps_again", give_up), "refused for no reason"),
}


@pytest.mark.parametrize("race", RACES)
def test_a_race_is_found_once_its_fix_is_taken_out(monkeypatch, race):
    patch, symptom = RACES[race]
    monkeypatch.setattr(*patch)
    with pytest.raises(Broken, match=symptom):
        list(map(live, range(200)))
