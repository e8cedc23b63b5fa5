"""Files, processes and replies that a user controls are read in a bounded time and size."""

import os
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest

from slurm_fraction.core import agent_client, hostlist, proc_files, processes
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.processes import Process
from slurm_fraction.node import hook
from slurm_fraction.node.hooks import server
from slurm_fraction.nvidia import cgroups
from slurm_fraction.nvidia.daemon import Daemon
from slurm_fraction.nvidia.mps3 import Mps3
from slurm_fraction.planner.live import snapshot
from slurm_fraction.planner.live.decide import Switches, decide
from slurm_fraction.planner.live.setbacks import Setbacks
from slurm_fraction.slurm.gres import Gres
from slurm_fraction.slurm.jobs import queue
from slurm_fraction.slurm.jobs.gres_detail import Allocation
from slurm_fraction.slurm.local import steps


@pytest.fixture
def held_up(monkeypatch):
    """Every process is another user's, and its `stat` blocks. Yields the pids of the reads that began."""
    began, released, read = [], threading.Event(), proc_files._read

    def blocking(pid, name):
        if name == "stat":
            began.append(pid)
            released.wait()
        return read(pid, name)

    monkeypatch.setattr(proc_files, "_read", blocking)
    monkeypatch.setattr(proc_files, "real_uid", lambda pid: os.getuid() + 1)
    monkeypatch.setattr(proc_files, "_TURN", 0.001)
    monkeypatch.setattr(proc_files, "_stuck", {})
    yield began
    released.set()


def test_a_users_processes_cost_one_wait_and_one_thread_each(held_up, monkeypatch):
    turns, join = [], threading.Thread.join
    monkeypatch.setattr(threading.Thread, "join", lambda thread, turn: turns.append(join(thread, turn)))
    assert [Process.find(pid) for pid in (1, 2, 3) * 5] == [None] * 15
    assert len(turns) == proc_files._TURNS + 2
    assert len(proc_files._stuck) == 3


def test_a_search_for_our_processes_reads_no_file_that_others_can_hold_up(held_up):
    assert list(Process.in_sessions({-1})) == []
    steps.jobs_with_steps()
    assert {proc_files.read_proc(pid, "comm") for pid in held_up} <= {"slurmstepd\n", ""}


def test_a_huge_environment_is_cut_short():
    env = {f"V{number}": "x" * 100_000 for number in range(12)}
    with subprocess.Popen(["/bin/sh", "-c", "echo; read x"], env=env, stdin=-1, stdout=-1) as child:
        child.stdout.readline()
        assert len(proc_files.read_proc(child.pid, "environ")) == 1 << 20


def test_a_chain_of_processes_is_followed_only_so_far(monkeypatch):
    monkeypatch.setattr(Process, "find", staticmethod(lambda pid: Process(pid, 0, pid - 1, 0, "sh")))
    assert len(list(Process.find(100_000).lineage())) == processes._MOST_ANCESTORS + 1


def test_a_tree_of_cgroups_is_walked_from_below_and_only_so_far(tmp_path, monkeypatch):
    (tmp_path / "cgroup.controllers").write_text("misc")
    chain = [tmp_path.joinpath(*"a" * depth) for depth in range(20)]
    for cgroup in chain:
        cgroup.mkdir(exist_ok=True)
        (cgroup / "cgroup.subtree_control").write_text("misc")
    switched = []
    monkeypatch.setattr(cgroups, "_switch", lambda cgroup, _: switched.append(cgroup))
    cgroups.Hierarchy(tmp_path).enable_down_to(tmp_path)
    assert switched == chain[::-1]
    monkeypatch.setattr(cgroups, "_MOST_CGROUPS", 10)
    with pytest.raises(cgroups.CgroupError, match="more than 10 cgroups"):
        cgroups.Hierarchy(tmp_path).enable_down_to(tmp_path)


def test_an_mps_log_that_is_a_fifo_a_link_or_huge(tmp_path):
    daemon = Daemon(tmp_path)
    daemon.log_dir.mkdir()
    os.mkfifo(daemon.log_dir / "fifo.log")
    (tmp_path / "other").write_text("evicted 8\n" * 500_000)
    (daemon.log_dir / "link.log").symlink_to(tmp_path / "other")
    with (daemon.log_dir / "huge.log").open("w") as file:
        file.seek(1 << 40)
        file.write("\nevicted 7\n")
    assert [daemon.logged_eviction(pid) for pid in (7, 8)] == [True, False]
    daemon.trim_logs()
    assert (tmp_path / "other").stat().st_size


@pytest.mark.parametrize("name", ['"', "x" * 200_000, "\0", "\n²,a,b,j7"], ids=range(4))
def test_one_clients_name_hides_no_other_client(tmp_path, monkeypatch, name):
    monkeypatch.setattr(Daemon, "command", lambda *_, **__: f"11,0,g0,j7,{name}\n12,0,g0,j7,python")
    assert Mps3(tmp_path).clients("g0", "j7") == [11, 12]


@pytest.mark.parametrize(
    "text", ["x" * 1000 + "[1-100000]", "n" + "[1-100000]" * 10_000], ids=["wide", "many"]
)
def test_a_host_list_stands_for_a_limited_text(text):
    with pytest.raises(FractionError, match="stands for more than"):
        hostlist.expand(text)


def test_a_huge_host_list_is_not_searched():
    with pytest.raises(FractionError, match="longer than"):
        hostlist.expand("x" * (2 << 20))


def queued(**fields):
    asked = (("node", Gres.parse("gpu:1")),)
    job = queue.QueuedJob(7, "7", "PENDING", "", 0, "", "", ("gpu",), "", "", "", asked, "mem=1G", "", 0, 0)
    return replace(job, **fields)


@pytest.mark.parametrize(
    "fields", [{"excluded_nodes": "n[1-999999]"}, {"required_nodes": "n[+1]"}, {"tres": "mem=1.95P"}], ids=str
)
def test_a_job_that_the_planner_cannot_read_only_waits(fields):
    jobs = (snapshot.entry(queued(**fields), {}, True, snapshot.PassCache()),)
    (decision,) = decide(snapshot.Snapshot(0, (), jobs), Switches(True, True, True, 1000, 256), Setbacks())
    assert (decision.action, decision.reason.partition(":")[0]) == ("wait", "its request cannot be read")


def test_the_planner_pays_once_for_a_long_node_list_and_for_a_look_up(monkeypatch):
    lookups, expansions, expand = [], [], hostlist.expand
    jobs = [queued(excluded_nodes=",".join(["n[1-100]"] * 1000)), queued(id=8, state="RUNNING")]
    jobs.append(queued(id=9, excluded_nodes="n[1-999999]"))

    def allocations(_, wanted):
        lookups.extend(wanted)
        return {job: Allocation({}, {"n1": (0,)}) for job in wanted}

    monkeypatch.setattr(queue, "jobs", lambda *_, **__: jobs)
    monkeypatch.setattr(queue, "allocations", allocations)
    monkeypatch.setattr(hostlist, "expand", lambda text: expansions.append(text) or expand(text))
    monkeypatch.setattr(snapshot.listing, "with_shards", lambda *_: [])
    monkeypatch.setattr(
        snapshot, "partitions", SimpleNamespace(reservations=lambda _: (), closed=lambda _: ())
    )
    known = snapshot.PassCache()
    for restarts in (0, 0, 0, 1):
        jobs[1] = replace(jobs[1], restarts=restarts)
        seen = snapshot.read(None, known, counts_ram=False, site_factors=False)
        assert (seen.jobs[0].excluded_nodes, list(seen.allocations)) == ("n[1-100]", [8])
    assert (lookups, len(list(filter(None, expansions)))) == ([8, 8], 2)


def test_a_task_waits_for_its_turn_in_a_full_queue(public_tmp):
    path = str(public_tmp / "full.sock")
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        listener, hog = (stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(2))
        listener.bind(path)
        listener.listen(0)
        hog.connect(path)
        asking = pool.submit(hook.exchange, path, b"{}", 60)
        threading.Event().wait(0.1)
        assert not asking.done()
        stack.enter_context(listener.accept()[0])
        stack.enter_context(listener.accept()[0]).sendall(b"{}\n")
        assert asking.result() == b"{}"


def test_a_users_failed_requests_fill_no_log(public_tmp, monkeypatch, caplog):
    def refuse(*_):
        raise FractionError("this process is in no job")

    monkeypatch.setattr(server, "is_privileged", lambda uid: False)
    server.SocketServer(public_tmp / "agent.sock", {"check_in": refuse}, for_root={}).start()
    assert agent_client.ask(public_tmp / "agent.sock", "check_in", 60)["error"] == "this process is in no job"
    assert not caplog.records
