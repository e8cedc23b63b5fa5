"""The vices of the simulated MPS. Enforcement that passes against a friendlier one would prove nothing."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.cluster import wait_for
from support.rig import CONTROL, COUNTED_MIB, MEMORY_MIB, Rig, needs_root

from slurm_fraction.core.processes import Process
from slurm_fraction.simulator import SimulatedDriver

BRANCH = 620
V3 = ("-p", "3", "-m")


@pytest.fixture
def limited(rig):
    daemon = rig.daemon()
    rig.v2(daemon, "set_default_device_pinned_mem_limit 0 4096M")
    return daemon


@pytest.fixture
def v3(rig):
    """A daemon with the server `s` and its namespaces `a` and `b`."""
    daemon = rig.daemon(*V3)
    for command in ("server create s", "namespace create a --server=s", "namespace create b --server=s"):
        assert rig.v3(daemon, command) == ""
    wait_for(lambda: rig.v3(daemon, "server get s status") == "Ready", "the server")
    return daemon


def alive(pid):
    return any(process.pid == pid and process.alive() for process in Process.all())


def assert_waits_for(rig, client, release):
    """The client's first call returns only after `release`."""
    with ThreadPoolExecutor() as pool:
        first_call = pool.submit(client.error)
        wait_for(lambda: first_call.done() or client.pid in rig.driver.state()["waiting"], "the call")
        # Starting a server is a short wait too. This gives that kind the time to end.
        rig.client(CUDA_VISIBLE_DEVICES=rig.uuids[1]).info()
        waited = not first_call.done()
        release()
        assert waited
        return first_call.result()


def test_a_limit_counts_each_process_alone_and_its_context(rig, limited):
    first, second = rig.client(limited.pipes), rig.client(limited.pipes)
    assert (first.info().total_mib, first.info().free_mib) == (MEMORY_MIB, 4096 - COUNTED_MIB)
    assert not first.takes(4096)
    assert first.takes(3000)
    assert second.takes(3000)


def test_a_new_default_misses_the_running_server(rig, limited):
    rig.client(limited.pipes).info()
    rig.v2(limited, "set_default_device_pinned_mem_limit 0 1024M")
    assert rig.client(limited.pipes).takes(3000)


def test_a_wrong_pipe_directory_or_an_absent_gpu_silently_lifts_the_limit(rig, limited):
    assert rig.client(f"{limited.pipes}x").takes(8000)
    assert rig.client(limited.pipes, CUDA_MPS_PINNED_DEVICE_MEM_LIMIT="0=1G,1=1G").takes(8000)


def test_ordinals_count_the_daemons_gpus(rig, limited):
    assert rig.client(limited.pipes, CUDA_VISIBLE_DEVICES="1").error() == 100
    assert rig.client(limited.pipes, CUDA_VISIBLE_DEVICES="0").info().uuid == rig.uuids[0]


def test_a_daemon_without_a_gpu_starts_and_then_fails_its_clients(rig):
    daemon = rig.daemon(CUDA_VISIBLE_DEVICES="GPU-none")
    assert rig.client(daemon.pipes).error() == 805
    assert any("no CUDA-capable device" in line for line in daemon.stdout)
    assert not list(daemon.pipes.parent.glob("*.log"))


def test_a_client_is_in_both_process_lists_and_its_server_gets_the_credit(rig, limited):
    client = rig.client(limited.pipes)
    client.work()
    server = int(rig.v2(limited, "get_server_list"))
    lists = "[sorted(p.pid for p in nvmlDeviceGet{}RunningProcesses(h))]".format
    assert rig.nvml(f"{lists('Compute')} + {lists('MPSCompute')}") == [
        sorted([server, client.pid]),
        [client.pid],
    ]
    samples = "[s.pid for s in nvmlDeviceGetProcessUtilization(h, 0) if s.pid]"
    wait_for(lambda: rig.nvml(samples) == [server], "the server's sample")


@needs_root
def test_an_ordinary_client_can_only_lower_its_limit(rig, limited):
    assert not rig.client(limited.pipes, uid=4201, CUDA_MPS_PINNED_DEVICE_MEM_LIMIT="0=9G").takes(5000)
    assert not rig.client(limited.pipes, uid=4201, CUDA_MPS_PINNED_DEVICE_MEM_LIMIT="0=1G").takes(1024)


@needs_root
def test_a_second_user_waits_for_a_single_user_server(rig, limited):
    first = rig.client(limited.pipes, uid=4201)
    first.info()
    assert "Uid:\t4201\t" in Path(f"/proc/{rig.v2(limited, 'get_server_list')}/status").read_text()
    assert assert_waits_for(rig, rig.client(limited.pipes, uid=4202), first.close) is None
    assert [server["uid"] for server in rig.gpu()["servers"]] == [4202]


@needs_root
def test_the_owner_of_a_server_can_raise_its_limit(rig, limited):
    rig.client(limited.pipes, uid=4201).info()
    rig.v2(limited, f"set_device_pinned_mem_limit {rig.v2(limited, 'get_server_list')} 0 9G", user=4201)
    assert rig.client(limited.pipes, uid=4201).takes(8000)


@needs_root
def test_v3_without_multiuser_refuses_other_users(rig):
    daemon = rig.daemon("-p", "3")
    rig.v3(daemon, "server create s")
    assert rig.client(daemon.pipes / "s", uid=4201).error() == 800


def test_quit_waits_for_the_last_client(rig, limited):
    client = rig.client(limited.pipes)
    client.info()
    quitting = rig.popen("sh", "-c", f"echo quit | {CONTROL}", pipes=limited.pipes)
    wait_for(lambda: rig.client(limited.pipes).error() == 805, "new clients to be turned away")
    assert (quitting.poll(), client.error()) == (None, None)
    client.close()
    assert (quitting.wait(), limited.wait()) == (0, 0)


def test_a_server_outlives_its_daemon_and_its_death_ends_its_clients(rig, limited):
    client = rig.client(limited.pipes)
    client.info()
    server = int(rig.v2(limited, "get_server_list"))
    limited.kill()
    limited.wait()
    assert client.error() is None
    assert rig.client(limited.pipes).takes(8000)
    os.kill(server, signal.SIGKILL)
    wait_for(lambda: client.error() == 806, "the client to notice")


def test_a_stopped_daemon_keeps_its_callers_waiting(rig, limited):
    limited.send_signal(signal.SIGSTOP)
    wait_for(lambda: ") T " in Path(f"/proc/{limited.pid}/stat").read_text(), "the daemon to stop")
    assert rig.run("timeout", "0.5", CONTROL, pipes=limited.pipes, check=False).returncode == 124
    limited.send_signal(signal.SIGCONT)
    assert rig.v2(limited, "get_default_client_priority") == "0"


def test_mps_ends_with_the_simulator(public_tmp):
    driver = SimulatedDriver.install(public_tmp, branch=580, nodes=["n1"], gpus=1, memory_mib=8192)
    with contextlib.ExitStack() as outlasting:
        with driver.running():
            rig = outlasting.enter_context(Rig(driver))
            daemon = rig.daemon()
            rig.v2(daemon, f"start_server -uid {os.geteuid()}")
            server = int(rig.v2(daemon, "get_server_list"))
            assert alive(server)
        daemon.wait()
        wait_for(lambda: not alive(server), "the server to end")


@pytest.mark.parametrize(
    ("kind", "errors"),
    [("illegal_address", [700, 700, None]), ("trap", [719, 719, None]), ("assert", [710, None, None])],
)
def test_a_fault_reaches_the_servers_other_clients_and_nobody_else(rig, v3, kind, errors):
    clients = [rig.client(v3.pipes / "s/a"), rig.client(v3.pipes / "s/b"), rig.client()]
    for client in clients:
        client.info()
    rig.driver.inject_fault(clients[0].pid, kind)
    assert [client.error() for client in clients] == errors
    assert rig.client(v3.pipes / "s/a").error() == (None if kind == "assert" else 807)
    clients[0].close()
    clients[1].close()
    assert rig.client(v3.pipes / "s/a").error() is None


def test_a_partition_contains_an_illegal_address(rig, v3):
    for name in "ab":
        assert "sm-count=16" in rig.v3(v3, f"sm-partition create {name} --server=s --device=0 --chunks=2")
        assert rig.v3(v3, f"namespace set {name} --server=s --device=0 --sm-partition={name}") == ""
    first, second = rig.client(v3.pipes / "s/a"), rig.client(v3.pipes / "s/b")
    assert [first.info().sm_count, second.info().sm_count] == [16, 16]
    rig.driver.inject_fault(first.pid)
    assert [first.error(), second.error()] == [700, None]


def test_killing_a_busy_client_can_wedge_a_server_that_still_says_ready(rig, v3):
    rig.driver.set_unsafe_kill("wedge")
    rig.callback(rig.driver.set_unsafe_kill, "harmless")
    drained, killed = rig.client(v3.pipes / "s/a"), rig.client(v3.pipes / "s/a")
    drained.work()
    rig.v3(v3, f"client terminate {drained.pid}")
    assert drained.error() == 810
    drained.close()
    assert not rig.gpu()["servers"][0]["wedged"]
    killed.work()
    killed.close()
    assert rig.gpu()["servers"][0]["wedged"]
    assert rig.v3(v3, "server get s status") == "Ready"
    assert assert_waits_for(rig, rig.client(v3.pipes / "s/b"), lambda: rig.v3(v3, "server delete s")) == 805


def test_a_servers_limits_bind_only_its_default_namespace(rig, v3):
    rig.v3(v3, "server set s --pinned-memory-limit=2G --active-thread-percentage=25")
    bound, free = rig.client(v3.pipes / "s"), rig.client(v3.pipes / "s/a")
    assert (bound.info().sm_count, bound.takes(2048)) == (32, False)
    assert (free.info().sm_count, free.takes(8000)) == (132, True)


def test_a_namespace_with_a_client_can_be_neither_set_nor_deleted(rig, v3):
    client = rig.client(v3.pipes / "s/a")
    client.info()
    row = rig.v3(v3, "client list --format=csv,noheader").split(",")
    assert row[:4] == [str(client.pid), "s", rig.uuids[0], "s/a (1)"]
    for command in ("create a", "set a --active-thread-percentage=10", "delete a", "create A"):
        assert rig.v3(v3, f"namespace {command} --server=s").startswith("Error: ")
    assert rig.v3(v3, "namespace delete a --server=s --force") == ""
    assert client.error() == 810
    assert not (v3.pipes / "s/a").exists()


def test_a_server_for_an_absent_gpu_is_created_and_vanishes(rig):
    daemon = rig.daemon(*V3)
    assert rig.v3(daemon, "server create s --allowed-devices=GPU-none") == ""
    wait_for(lambda: not rig.v3(daemon, "server list --format=csv,noheader"), "the server to vanish")
    wait_for(lambda: not (daemon.pipes / "s").exists(), "its socket to go")
    assert rig.client(daemon.pipes / "s").takes(8000)


def test_weights_divide_the_time_and_the_policy_is_fixed_once_a_server_exists(rig, v3):
    assert "while a server exists" in rig.v3(v3, "compute-policy set --timeslice=long")
    rig.v3(v3, "server create t")
    rig.v3(v3, "server set t --timeslice-pct=50")
    for server in "st":
        # One long kernel keeps the GPU busy even while a loaded host starves the client.
        rig.client(v3.pipes / server).launch(600)
    assert [row.split(",")[-1] for row in rig.v3(v3, "server list --format=csv,noheader").split()] == [
        "unset",
        "50",
    ]
    shares = "[s.smUtil for s in nvmlDeviceGetProcessUtilization(h, int(1e6 * (time.time() - 2))) if s.pid]"
    wait_for(lambda: rig.nvml(shares) == [66, 33], "the weighted samples")


def test_r615_lacks_what_r620_adds(make_rig):
    rig = make_rig(branch=615)
    daemon = rig.daemon(*V3)
    rig.v3(daemon, "server create s")
    for command in (
        "compute-policy get timeslice",
        "server set s --timeslice-pct=50",
        "memacct set force_polling=true",
        "sm-partition create p --server=s --device=0 --chunks=1 --shareable=true",
    ):
        assert rig.v3(daemon, command).startswith("Error: unknown"), command
    rig.client(daemon.pipes / "s").info()
    assert "active clients" in rig.v3(daemon, "sm-partition create p --server=s --device=0 --chunks=1")


def test_the_configuration_file_is_applied_and_the_daemon_ends_with_its_input(rig, public_tmp):
    file = public_tmp / "mps.toml"
    file.write_text(
        '[features.context-share]\ndefault_socket = "off"\n'
        '[servers.s.namespaces.a]\nactive_thread_percentage = "50"\n'
    )
    daemon = rig.daemon(*V3, "-a", file)
    assert rig.v3(daemon, "namespace get a s active-thread-percentage") == "50.00"
    rig.client(daemon.pipes).info()
    assert rig.gpu()["processes"][0]["server"] is None
    daemon.stdin.close()
    assert daemon.wait() == 0


@pytest.mark.parametrize(
    "text", ["[servers.s]\nfrob = 'x'", "[servers.s]\nactive_thread_percentage = 5", "= ="]
)
def test_a_bad_configuration_file_starts_nothing(rig, public_tmp, text):
    (public_tmp / "mps.toml").write_text(text)
    daemon = rig.daemon(*V3, "-a", public_tmp / "mps.toml")
    assert daemon.wait() == 1
    assert daemon.stderr.read().startswith("Error: ")


def test_the_state_remembers_when_both_modes_met(make_rig):
    rig = make_rig()
    shared = rig.daemon("-multiuser-server")
    for job in (1, 2):
        rig.client(shared.pipes, job=job).info()
    assert not rig.gpu()["mixed_modes"]
    plain = rig.client(job=3)
    plain.info()
    plain.close()
    assert rig.gpu()["mixed_modes"]


@needs_root
def test_r535_lets_any_user_change_roots_default_limit(make_rig):
    rig = make_rig(branch=535)
    daemon = rig.daemon()
    rig.v2(daemon, "set_default_device_pinned_mem_limit 0 70G", user=4242)
    assert rig.v2(daemon, "get_default_device_pinned_mem_limit 0") == "70G"


def test_early_r535_garbles_every_process_but_the_first(make_rig):
    rig = make_rig(branch=535)
    rig.driver.set_version("535.54.03")
    clients = [rig.client(), rig.client()]
    assert all(client.takes(100) for client in clients)
    first, second = rig.nvml("[p.pid for p in nvmlDeviceGetComputeRunningProcesses(h)]")
    assert (first, second != clients[1].pid) == (clients[0].pid, True)


def test_r580_skips_flags_that_it_does_not_know_and_stays_v2(make_rig):
    rig = make_rig(branch=580)
    assert rig.daemon("-M", "-p", "3").poll() is None
    [daemon] = rig.driver.state()["nodes"]["n1"]["daemons"]
    assert (daemon["protocol"], daemon["multiuser"]) == (2, True)


def test_a_starting_server_takes_no_limit(make_rig):
    rig = make_rig(branch=580)
    rig.driver.set_server_start(600)
    daemon = rig.daemon()
    rig.v2(daemon, f"start_server -uid {os.getuid()}")
    server = rig.v2(daemon, "get_server_list")
    rig.v2(daemon, f"set_device_pinned_mem_limit {server} 0 4G")
    assert rig.v2(daemon, f"get_server_status {server}") == "INITIALIZING"
    assert rig.v2(daemon, f"get_device_pinned_mem_limit {server} 0") == ""
