"""The FIFOs between the agent and its two clients, etc/ask_agent and node/hook.py."""

import errno
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.cluster import wait_for

from slurm_fraction.core import resources
from slurm_fraction.core.errors import FractionError
from slurm_fraction.node import hook
from slurm_fraction.node.hooks.fifos import FifoServer, HookRequest
from slurm_fraction.node.runtime import inotify

REQUEST = HookRequest(job_id=7, uid=1000, gpus="", node="n1")


@pytest.fixture
def run_dir(public_tmp, monkeypatch):
    """It has the socket of an agent whose queue users have filled."""
    monkeypatch.setattr(hook, "_GREETING_TIMEOUT", 120)
    (public_tmp / "hooks").mkdir()
    path = str(public_tmp / "agent.sock")
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as user:
        listener.bind(path)
        listener.listen(0)
        user.connect(path)
        yield public_tmp


def from_python(run_dir):
    return hook.ask_agent(str(run_dir), "admit", "n1", 7, 1000)


def from_shell(run_dir):
    env = {"SLURM_JOB_ID": "7", "SLURM_JOB_UID": "1000", "SLURMD_NODENAME": "n1"}
    argv = ["/bin/bash", resources.shipped("etc") / "ask_agent", "admit", run_dir]
    return subprocess.run(argv, env=env).returncode == 0


def no_inotify():
    raise OSError(errno.EMFILE, "Too many open files")


@pytest.mark.parametrize("ask", [from_python, from_shell])
@pytest.mark.parametrize("has_inotify", [True, False])
def test_a_hook_is_served_whatever_users_do_to_the_socket(run_dir, monkeypatch, ask, has_inotify):
    if not has_inotify:
        monkeypatch.setattr(inotify, "Inotify", no_inotify)
    served = []
    FifoServer(run_dir / "hooks", {"admit": served.append}).start()
    wait_for(lambda: ask(run_dir), "an answer within the shell's half second")
    assert served[-1] == REQUEST
    assert not list(run_dir.glob("hooks/*"))


def test_a_request_that_is_older_than_the_agent_is_served_once(run_dir):
    served = []
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(from_python, run_dir)
        wait_for(lambda: list(run_dir.glob("hooks/*")), "the request")
        FifoServer(run_dir / "hooks", {"admit": served.append}).start()
        assert asking.result()
    assert served == [REQUEST]


@pytest.mark.parametrize("ask", [from_python, from_shell])
def test_a_request_that_fails_is_not_taken_for_done(run_dir, caplog, ask):
    def fail(request):
        raise FractionError("no such luck")

    FifoServer(run_dir / "hooks", {"admit": fail}).start()
    assert not ask(run_dir)
    wait_for(lambda: "no such luck" in caplog.text or ask(run_dir), "the failure to be logged")


@pytest.mark.parametrize("ask", [from_python, from_shell])
def test_a_hook_gives_up_on_a_frozen_agent_and_leaves_no_request(run_dir, monkeypatch, ask):
    monkeypatch.setattr(hook, "_GREETING_TIMEOUT", 0.01)
    assert not ask(run_dir)
    assert not list(run_dir.glob("hooks/*"))


def test_python_leaves_no_request_for_an_agent_that_is_down(run_dir):
    served = []
    FifoServer(run_dir / "hooks", {"admit": served.append}).start()
    (run_dir / "agent.sock").unlink()
    assert not from_python(run_dir)
    assert not served
