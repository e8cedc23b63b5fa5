"""The v2 stand-in against what the vendor's r550 program says on a host without a GPU.

Every test runs on the stand-in. To run them on the real program too, unpack Debian 13's `nvidia-cuda-mps`
with `dpkg -x` and set REAL_MPS_CONTROL to the path of its `usr/bin/nvidia-cuda-mps-control`.
"""

import os
import signal
import stat
import subprocess
from pathlib import Path

import pytest
from support.cluster import PATIENCE, wait_for
from support.rig import CONTROL, needs_root

BRANCH = 550
NO_DAEMON = (1, "", "Cannot find MPS control daemon process\n")
UUID = "GPU-21c761ae-adaa-5c51-389c-02aeb9d6ce39"
#: In this order, on one daemon.
REPLIES = [
    ("get_server_list", ""),
    ("get_client_list 9999999", "Server 9999999 not found\n"),
    ("get_client_list", "Server 0 not found\n"),
    ("get_client_list abc", "Server 0 not found\n"),
    ("get_server_status 9999999", "Server 9999999 not found\n"),
    ("get_server_status", "A server PID is required\n"),
    ("ps", "Server not found\n"),
    ("ps -p 9999999", "Server 9999999 not found\nServer 9999999 not found\n\n"),
    ("get_device_client_list", ""),
    ("get_device_client_list 9999999", "Server 9999999 not found\n"),
    ("shutdown_server 9999999 -f", "Server 9999999 not found\n"),
    ("start_server", "A user id (UID) is required to start a new server\n"),
    ("get_default_active_thread_percentage", "100.0\n"),
    ("set_default_active_thread_percentage 25", "25.0\n"),
    ("set_default_active_thread_percentage 0", "25.0\n"),
    ("set_default_active_thread_percentage 150", "25.0\n"),
    ("set_default_active_thread_percentage abc", "25.0\n"),
    ("set_default_active_thread_percentage 33.35", "33.4\n"),
    ("set_active_thread_percentage 9999999 10", "Server 9999999 not found\n"),
    ("get_active_thread_percentage 9999999", "Server 9999999 not found\n"),
    ("set_device_pinned_mem_limit 9999999 0 1G", "Server 9999999 not found\n"),
    ("get_device_pinned_mem_limit 9999999 0", "Server 9999999 not found\n"),
    ("get_default_device_pinned_mem_limit 0", ""),
    ("set_default_device_pinned_mem_limit", ""),
    ("terminate_client 9999999 1", "Server 9999999 not found\nServer 9999999 not found!\n1\n"),
    ("get_default_client_priority", "0\n"),
    ("set_default_client_priority 2", "Invalid priority value - must be 0 or 1!\n"),
    ("set_default_client_priority 1", ""),
    ("get_default_client_priority", "1\n"),
    ("frob 1 2", 'Unknown command "frob"\n'),
    ("", 'Unknown command ""\n'),
    (f"start_server -uid {os.geteuid()}", ""),
]
#: Device, size as set, and size as read back.
SIZES = [
    *(("0", "900M", "900M"), ("0", "1536M", "1G"), ("0", "20479M", "19G"), ("0", "20g", "20G")),
    *(("0", "3GB", "3G"), ("0", "4096", "4G"), ("0", "1.5G", "1M"), ("0", "0M", ""), ("0", "2048K", "2G")),
    *(("0", "1T", "1M"), ("0", "junk", ""), ("31", "5G", "5G"), ("32", "5G", ""), (UUID, "7G", "")),
]
SLOW_LISTEN = b"""
#include <sys/syscall.h>
#include <unistd.h>
int listen(int fd, int backlog) { usleep(500000); return syscall(SYS_listen, fd, backlog); }
"""


class Program:
    def __init__(self, path, env, pipes):
        self.path, self.pipes = path, pipes
        self.env = {**env, "CUDA_MPS_LOG_DIRECTORY": str(pipes.parent), "CUDA_VISIBLE_DEVICES": ""}

    def environment(self):
        return {**self.env, "CUDA_MPS_PIPE_DIRECTORY": str(self.pipes)}

    def __call__(self, *flags, say=None, user=None):
        done = subprocess.run(
            [self.path, *flags],
            input="" if say is None else f"{say}\n",
            env=self.environment(),
            user=user,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        return done.returncode, done.stdout, done.stderr

    def files(self):
        return {path.name: stat.filemode(path.stat().st_mode) for path in self.pipes.iterdir()}


@pytest.fixture(params=["stand-in", "real"])
def program(request, rig, public_tmp):
    if request.param == "stand-in":
        made = Program(rig.driver.bin_dir / CONTROL, rig.env(), public_tmp / "p")
    elif real := os.environ.get("REAL_MPS_CONTROL"):
        made = Program(real, {"PATH": f"{Path(real).parents[1]}/sbin:/usr/bin:/bin"}, public_tmp / "p")
    else:
        pytest.skip("REAL_MPS_CONTROL is not set")
    yield made
    made(say="quit")


def test_commands_get_the_vendors_replies_and_always_exit_0(program):
    assert program("-d") == (0, "", "")
    assert [(command, program(say=command)) for command, _ in REPLIES] == [
        (command, (0, reply, "")) for command, reply in REPLIES
    ]


def test_sizes_are_read_and_shown_as_the_vendor_does(program):
    program("-d")
    for device, size, shown in SIZES:
        assert program(say=f"set_default_device_pinned_mem_limit {device} {size}") == (0, "", "")
        assert program(say=f"get_default_device_pinned_mem_limit {device}")[1].strip() == shown, size


def test_a_limit_in_the_daemons_environment_reads_back_empty(program):
    program.env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] = "0=2G"
    program("-d")
    assert program(say="get_default_device_pinned_mem_limit 0") == (0, "", "")


def test_unknown_flags_start_nothing(program):
    assert program(say="get_server_list") == NO_DAEMON
    for flags in (
        ["-v"],
        ["-p", "3"],
        ["-S"],
        ["-multiuser-server"],
        ["-d", "-multiuser-server"],
        ["-f", "-p", "3"],
    ):
        assert program(*flags) == NO_DAEMON, flags
    assert program("-h")[0] == 0
    assert program(say="get_server_list") == NO_DAEMON


def test_the_pipe_directory_is_open_to_all_and_its_sockets_outlive_the_daemon(program):
    program("-d")
    assert program("-d") == (1, "An instance of this daemon is already running\n", "")
    lasting = {"control": "srw-rw-rw-", "control_lock": "-rw-rw-rw-", "control_privileged": "srwxr-xr-x"}
    assert stat.filemode(program.pipes.stat().st_mode) == "drwxrwxrwx"
    assert program.files() == {**lasting, "log": "prwxrwxrwx", f"{CONTROL}.pid": "-rw-rw-rw-"}
    assert program(say="quit") == (0, "", "")
    wait_for(lambda: program.files() == lasting, "the daemon to tidy up")
    wait_for(lambda: program(say="get_server_list") == NO_DAEMON, "the daemon to go")
    wait_for(lambda: program("-d") == (0, "", ""), "a restart")


def test_the_foreground_daemon_outlives_its_input_and_dies_of_sigterm(program):
    with subprocess.Popen(
        [program.path, "-f"], stdin=subprocess.DEVNULL, env=program.environment()
    ) as daemon:
        try:
            wait_for(lambda: program(say="get_default_client_priority")[1] == "0\n", "the daemon")
        finally:
            daemon.terminate()
    assert daemon.returncode == -signal.SIGTERM
    assert f"{CONTROL}.pid" in program.files()


def test_the_daemon_takes_commands_as_soon_as_its_control_socket_exists(program, public_tmp):
    """A busy host can hold the daemon up between binding a socket and listening on it."""
    library = public_tmp / "slow_listen.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, "-xc", "-"], input=SLOW_LISTEN, check=True)
    env = {**program.environment(), "LD_PRELOAD": str(library)}
    with subprocess.Popen([program.path, "-f"], stdin=subprocess.DEVNULL, env=env) as daemon:
        try:
            wait_for((program.pipes / "control").exists, "the control socket")
            assert program(say="get_default_client_priority") == (0, "0\n", "")
        finally:
            daemon.terminate()


def test_a_pipe_directory_of_88_characters_fails_in_silence(program):
    top = program.pipes.parent
    program.pipes = Path(f"{top}/".ljust(88, "x"))
    assert program("-d") == (1, "", "")
    program.pipes = Path(f"{top}/".ljust(87, "x"))
    assert program("-d") == (0, "", "")


@needs_root
def test_another_user_may_read_settings_but_not_change_them(program):
    program("-d")
    refusal = "Insufficient privileges for UID 4242. "
    settings = "Control deamon settings can only be modified by the user started it or by the root user.\n"
    for command, reply in [
        ("set_default_device_pinned_mem_limit 0 1G", refusal + settings),
        ("set_default_active_thread_percentage 50", refusal + settings),
        ("get_default_active_thread_percentage", "100.0\n"),
        ("start_server -uid 0", refusal + "Only the root user may start server for another user.\n"),
        ("quit", "Not enough privilege to execute quit command\n"),
    ]:
        assert program(say=command, user=4242) == (0, reply, "")
