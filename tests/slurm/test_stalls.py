"""Limits hold while the agent's disk or log stalls, and systemd hears of an agent that hangs."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import node, sites
from support.cluster import PATIENCE
from support.node import Console, ledger_ids

from slurm_fraction.core.processes import Process
from slurm_fraction.sandbox import services


class FaultyAgent:
    """Its log is a pipe, and its notices to systemd come to the test."""

    def __init__(self, c, stack):
        self.faults = c.dir / "faults"
        self.faults.mkdir()
        self.systemd = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self.systemd.bind(str(c.dir / "notify"))
        program = [sys.executable, Path(node.__file__).with_name("faulty_agent.py"), self.faults]
        env = {**services.environment(c.sandbox, "n1"), "NOTIFY_SOCKET": str(c.dir / "notify")}
        arguments = ["--config", c.sandbox.installed_yaml, "--node=n1"]
        log = stack.enter_context(c.sandbox.log("agent-n1").open("a"))
        self.journal = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log))
        self.process = stack.enter_context(
            subprocess.Popen([*program, *arguments], env=env, stderr=self.journal.stdin)
        )
        stack.callback(self.process.terminate)
        assert self.next_notice() == "READY=1"

    def next_notice(self, timeout=PATIENCE):
        self.systemd.settimeout(timeout)
        with contextlib.suppress(socket.timeout):
            return self.systemd.recv(100).decode()

    def forget_notices(self):
        while self.next_notice(0.01):
            pass

    @contextlib.contextmanager
    def fault(self, name):
        (self.faults / name).touch()
        try:
            yield
        finally:
            (self.faults / name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def stalled_journal(self):
        self.journal.send_signal(signal.SIGSTOP)
        # A description of its own, since the agent's must go on blocking.
        pipe = os.open(f"/proc/self/fd/{self.journal.stdin.fileno()}", os.O_WRONLY | os.O_NONBLOCK)
        try:
            with contextlib.suppress(BlockingIOError):
                while True:
                    os.write(pipe, b"\n")
            yield
        finally:
            os.close(pipe)
            self.journal.send_signal(signal.SIGCONT)


@pytest.fixture(scope="module")
def c(make_module_cluster):
    cluster = make_module_cluster(driver=580, nodes=1, gpus=1)
    cluster.retire("agent-n1")
    return cluster


@pytest.fixture(scope="module")
def started_agent(c):
    with contextlib.ExitStack() as stack:
        yield FaultyAgent(c, stack)


@pytest.fixture
def agent(started_agent):
    # A socket holds only a few notices, and the agent would wait for room.
    started_agent.forget_notices()
    return started_agent


def pass_the_limit(c, job):
    """Each process keeps to the job's 10G, so only the watchdog can stop them."""
    pids = [job.start_holding("2G"), job.start_holding("3G"), job.start_offending("7G")]
    c.wait_for(lambda: not all(map(Process.find, pids)), "the watchdog to stop the job's processes")


def test_a_stalled_disk_and_log_stop_no_watchdog_and_lose_no_record(c, agent):
    job = Console(c, "--gres=gpu_mem:10G")
    with agent.fault("disk"), agent.stalled_journal():
        late = c.popen("srun", "--gres=gpu_mem:5G", "echo", "ran")
        pass_the_limit(c, job)
        agent.forget_notices()
        # A restart would hang on that disk, and leave the node without any watchdog.
        assert agent.next_notice() == "WATCHDOG=1"
        output, errors = late.communicate(timeout=PATIENCE)
        assert late.returncode
        assert "ran" not in output.split()
        assert re.search(r"a write to \S+ has not ended", output + errors)
        assert "state-dir" in sites.errors(c, "slurm-fraction", "check", "--node=n1")
    assert job.record()["end"] == "over_limit"
    c.wait_for(lambda: ledger_ids(c) == [])
    assert "stopping its GPU processes" in c.log("agent-n1")


@pytest.mark.parametrize("fault", ["kill", "thread"])
def test_a_stop_that_fails_is_tried_again(c, agent, fault):
    job = Console(c, "--gres=gpu_mem:10G")
    with agent.fault(fault):
        pids = [job.start_holding("7G"), job.start_offending("7G")]
        c.wait_for(lambda: not (agent.faults / fault).exists(), "the fault to strike")
        c.wait_for(lambda: not any(map(Process.find, pids)), "the watchdog to try again")
    assert job.record()["end"] == "over_limit"


def test_systemd_hears_nothing_while_one_watchdog_hangs(c, agent):
    unit = (c.etc / "fraction" / "slurm-fraction-agent.service").read_text()
    assert {"WatchdogSec=60", "Restart=always"} <= set(unit.splitlines())
    Console(c, "--gres=gpu_mem:10G")
    with agent.fault("watchdog"):
        # On a busy machine an earlier sample may have taken so long that it counted as a hang.
        before = len(c.log("agent-n1"))
        c.wait_for(lambda: "the agent hangs in the watchdog of GPU-" in c.log("agent-n1")[before:])
        agent.forget_notices()
        c.wait_for(lambda: c.log("agent-n1")[before:].count("the agent hangs") > 1)
        assert agent.next_notice(0.01) is None
    assert agent.next_notice() == "WATCHDOG=1"
