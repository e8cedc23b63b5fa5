"""A seeded history of jobs and faults on one node."""

import contextlib
import logging
import random
import tempfile
from pathlib import Path

import pytest

from slurm_fraction.core.request import Mode, Request
from support.one_process import promises
from support.one_process.gpus import GPU_MIB
from support.one_process.node import Node
from support.one_process.slurmctld import Job

EVENTS = {"submit": 8, "use": 3, "end": 3, "cancel": 1, "requeue": 4, "fail": 2, "overreach": 2, "reload": 1}
FAULTS = {
    "crash": 4,
    "restart": 2,
    "freeze": 2,
    "kill_mps": 2,
    "fail_mps": 2,
    "lose_slurmctld": 2,
    "slow_slurmctld": 1,
    "stall_disk": 1,
}


class History:
    """`EVENTS` and `FAULTS` name its methods, with how often each is chosen."""

    def __init__(self, node, chance):
        self.node, self.slurm, self.chance = node, node.slurm, chance
        #: The faults that last, and when each is over.
        self._faults = {}
        node.start_agent()

    def note(self, text):
        self.node.lines.append(f"{self.node.clock.monotonic():8.2f} -- {text}")

    def happen(self, event):
        self.note(event)
        getattr(self, event)()
        self._start_waiting_jobs()
        self.wait(self.chance.choice([0.01, 0.05, 0.3, 1, 4]) * self.chance.random())

    def wait(self, seconds, until=lambda: False):
        self.node.clock.run(seconds, lambda: promises.check_after_each_turn(self.node), until)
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
        self._faults[name] = self.node.clock.monotonic() + self.chance.choice([0, 0, 1, 12]), mend
        self._trouble(name, self.slurm.holding())

    def crash(self):
        self._faults.pop("frozen", None)
        self._trouble("unwatched", (run for run in self.slurm.holding() if run.is_working and run.is_on))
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

    def slow_slurmctld(self):
        self.slurm.delay = 6
        self._fault("slow", lambda: setattr(self.slurm, "delay", 0.02))

    def stall_disk(self):
        if agent := self.node.agent:
            agent.ledger._disk.start(lambda: self.node.clock.wait_for(lambda: "disk" not in self._faults))
            self._fault("disk", lambda: None)

    def finish(self):
        """Let every fault pass and every job end, and check what is left."""
        while self._faults:
            self.wait(1)
        self.kill_mps()
        self.wait(10)
        promises.check_after_repairs(self.node)
        for run in self.slurm.holding():
            run.orders.append("end")
        self.wait(120, until=lambda: not self.slurm.holding())
        self.node.reload(sample_interval=60)
        # A job whose epilog was missed is asked about after two minutes, and again after eight.
        for _ in range(200):
            self.wait(10)
            if not promises.leftovers(self.node):
                break
        promises.check_at_the_end(self.node, self.runs())

    def runs(self):
        return [run for job in self.slurm.jobs.values() for run in job.runs]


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
        # Each history has only some kinds of fault, since a fault excuses what it may have caused.
        kinds = {**EVENTS, **{name: FAULTS[name] for name in h.chance.sample(list(FAULTS), seed % 5)}}
        for event in h.chance.choices(list(kinds), list(kinds.values()), k=40):
            h.happen(event)
        h.finish()
        return h
