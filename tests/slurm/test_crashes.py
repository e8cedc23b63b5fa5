"""The agent is killed between any two steps of admitting and releasing jobs, and converges all the same."""

import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from support import node
from support.node import Console, attempt, ledger_ids, paths, wait_until_clean
from support.retries import wait_resized

from slurm_fraction.sandbox import services

#: More than any admission or release takes, so that some go through unharmed.
MOST_STEPS = 150


class MortalAgent:
    """Runs the agent in the sandbox's stead, and restarts it as systemd would."""

    def __init__(self, c):
        self._c = c
        self._fuse = c.dir / "fuse"
        self._leaving = False
        self._process = None
        self.deaths = 0
        c.stop("agent-n1")
        starts = c.log("agent-n1").count("is serving")
        self._keeper = threading.Thread(target=self._keep)
        self._keeper.start()
        # A prolog waits long enough for one start of the agent, but on a busy machine not for two.
        c.wait_for(lambda: c.log("agent-n1").count("is serving") > starts)

    def _keep(self):
        c = self._c
        program = [sys.executable, Path(node.__file__).with_name("mortal_agent.py"), self._fuse]
        arguments = ["--config", c.etc / "fraction" / "fraction.yaml", "--node", "n1"]
        with c.sandbox.log("agent-n1").open("a") as log:
            while not self._leaving:
                env = services.environment(c.sandbox, "n1")
                self._process = subprocess.Popen([*program, *arguments], env=env, stdout=log, stderr=log)
                self.deaths += self._process.wait() < 0

    def arm(self, step):
        self._c.write("fuse", str(step)).rename(self._fuse)

    def close(self):
        self._leaving = True
        while self._keeper.is_alive():
            self._process.terminate()
            self._keeper.join(1)


class Jobs:
    """Starts and ends jobs around a dying agent, and checks all that a user and an admin would see."""

    def __init__(self, c):
        self.c, self.agent = c, MortalAgent(c)
        self.running, self.ended = [], []

    def start(self, mode, step):
        self.agent.arm(step)
        job = Console(self.c, f"--gres=gpu_mem:10G,mode:{mode}")
        self.running.append(job)
        assert job.run(f"{attempt('7G')}; {attempt('12G')}").split() == ["7G=0", "12G=3"]

    def end(self, position, step):
        self.agent.arm(step)
        job = self.running.pop(position % len(self.running))
        job.finish()
        self.ended.append(job.job)
        self.c.wait_for(lambda: sorted(ledger_ids(self.c)) == sorted(int(j.job) for j in self.running))
        for other in self.running[:1]:
            assert other.run(attempt("12G")) == "12G=3"

    def settle(self):
        while self.running:
            self.end(0, MOST_STEPS * 10)
        for job in self.ended:
            assert self.c.record(job)["end"] == "ok"
        wait_until_clean(self.c)
        assert "drain" not in self.c.node_state("n1")
        assert "had lost its limit" not in self.c.log("agent-n1")


@pytest.fixture(params=[580, 615])
def jobs(request, make_cluster):
    jobs = Jobs(make_cluster(driver=request.param, nodes=1, sm_gpus=1, backend="dmem"))
    yield jobs
    jobs.agent.close()


@pytest.mark.slow
def test_any_sequence_of_crashes_converges(jobs):
    steps = st.integers(1, 30)

    class Machine(RuleBasedStateMachine):
        @precondition(lambda self: len(jobs.running) < 4)
        @rule(mode=st.sampled_from(["timeslice", "sm"]), step=steps)
        def admit(self, mode, step):
            jobs.start(mode, step)

        @precondition(lambda self: jobs.running)
        @rule(position=st.integers(0, 3), step=steps)
        def release(self, position, step):
            jobs.end(position, step)

        def teardown(self):
            while jobs.running:
                jobs.end(0, 1 + 3 * len(jobs.ended) % 14)

    # Each step takes a second or so on real Slurm, which rules out shrinking.
    quick = settings(
        max_examples=3,
        stateful_step_count=5,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Machine, settings=quick)
    jobs.settle()
    assert jobs.agent.deaths >= 3


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("mode", ["timeslice", "sm"])
def test_a_crash_at_every_step_converges(jobs, mode):
    for step in range(1, MOST_STEPS + 1):
        before = jobs.agent.deaths
        jobs.start(mode, step)
        jobs.end(0, step)
        if jobs.agent.deaths == before:
            break
    assert 10 < step < MOST_STEPS, "the last step was never passed"
    jobs.settle()


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("first_line", [":", "trap : EXIT"], ids=["while it runs", "from the epilog"])
def test_a_crash_at_every_step_of_a_retry_leaves_the_job_waiting_at_twice_its_size(make_cluster, first_line):
    c = make_cluster(driver=615, nodes=1, gpus=1)
    agent = MortalAgent(c)
    try:
        for step in range(1, MOST_STEPS + 1):
            before, wait = agent.deaths, f"until [ -e fail-{step} ]; do sleep 0.05; done"
            script = f"{first_line}; {attempt('5G')}; {wait}; exit 1"
            job = c.sbatch("--gres=gpu_mem:4G,gpu_retry:2", script=script)
            c.wait_output(job, "5G=3")
            agent.arm(step)
            c.write(f"fail-{step}", "")
            wait_resized(c, job, 1)
            c.wait_for(lambda: not list((paths(c).state_dir / "retries").glob("*.json")))
            assert "Held" not in c.squeue(job, "Reason")
            assert re.findall(r"(?:req_mib|retry)/(\d+)", c.squeue(job, "tres-per-socket")) == ["8192", "1"]
            comments = ["sacct", "-nDXP", f"--jobs={job}", "--format=SystemComment"]
            c.wait_for(lambda comments=comments: ";retry_mib=8192" in c.out(*comments, user=c.admin))
            c.cancel(job)
            if agent.deaths == before:
                break
        assert 10 < step < MOST_STEPS, "the last step was never passed"
    finally:
        agent.close()
