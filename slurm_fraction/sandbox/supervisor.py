"""The parent of a sandbox's daemons, in the place of systemd.

It adopts every orphan, so that nothing a job leaves behind escapes `down`. Like a unit with
`KillMode=process`, it signals and restarts only a service's main process.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from slurm_fraction.core import text_file
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.processes import Process
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.sandbox.layout import Sandbox
from slurm_fraction.sandbox.members import kill_members, own_lineage

NAME = "supervisor"
_PR_SET_CHILD_SUBREAPER = 36
#: As `RestartSec` in the agent's unit.
_RESTART_SECONDS = 1


@dataclass(frozen=True)
class Service:
    name: str
    argv: list[str]
    env: dict[str, str]
    restart: bool = False


class NotRunning(FractionError):
    """The sandbox has no supervisor."""


def launch(sandbox: Sandbox, keep_open: Sequence[int], owner: int | None) -> None:
    """Start the supervisor. It holds `keep_open` for life, and takes the sandbox down if `owner` ends."""
    with socket.socket(socket.AF_UNIX) as listener, sandbox.log(NAME).open("ab") as log:
        listener.bind(str(_address(sandbox)))
        listener.listen(64)
        subprocess.run(
            [sandbox.python, "-I", "-m", __name__, str(sandbox.root), str(owner or 0)],
            stdin=listener.fileno(),
            stdout=log,
            stderr=log,
            env={"LD_PRELOAD": str(sandbox.preload)},
            cwd="/",
            pass_fds=keep_open,
            start_new_session=True,
            check=False,
        )


def start(sandbox: Sandbox, service: Service) -> None:
    """Start a service, unless it runs already."""
    _ask(sandbox, op="start", service=asdict(service))


def running(sandbox: Sandbox) -> dict[str, int]:
    """Return the pid of each service that runs."""
    return _ask(sandbox, op="list")


def stop(sandbox: Sandbox, name: str, number: int = signal.SIGTERM, grace: float = 30) -> None:
    """End a service for good, with SIGKILL if `number` has not done it after `grace` seconds."""
    for attempt, seconds in ((number, grace), (signal.SIGKILL, 60)):
        _ask(sandbox, op="stop", name=name, signal=attempt)
        if wait_until(lambda: name not in running(sandbox), seconds):
            return
    raise FractionError(f"{name} does not end")


def dismiss(sandbox: Sandbox) -> None:
    """Have the supervisor end everything, and then itself. A caller inside the sandbox is spared."""
    _ask(sandbox, op="end", spare=[process.pid for process in own_lineage()])


def _address(sandbox: Sandbox) -> Path:
    return sandbox.private / "supervisor.sock"


def _ask(sandbox: Sandbox, **message: Any) -> dict[str, int]:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(30)
            connection.connect(str(_address(sandbox)))
            connection.sendall(json.dumps(message).encode() + b"\n")
            with connection.makefile() as reader:
                reply = json.loads(reader.readline())
    except (OSError, ValueError):
        raise NotRunning(f"the sandbox in {sandbox.root} is not running") from None
    if "error" in reply:
        raise FractionError(reply["error"])
    pids: dict[str, int] = reply["running"]
    return pids


class _Supervisor:
    def __init__(self, sandbox: Sandbox, owner: Process | None) -> None:
        self._sandbox = sandbox
        self._owner = owner
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._restartable: dict[str, Service] = {}
        self._due: dict[str, float] = {}
        self._ending = False
        self._spared: list[int] = []

    def run(self, listener: socket.socket) -> None:
        wakeup, ring = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(ring, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_ending", True))
        try:
            while self._wanted():
                ready = select.select([listener.fileno(), wakeup], [], [], 0.05 if self._due else 1)[0]
                if wakeup in ready:
                    os.read(wakeup, 4096)
                self._reap()
                for name in [name for name, due in self._due.items() if due <= time.monotonic()]:
                    self._due[name] += _RESTART_SECONDS
                    with contextlib.suppress(OSError):
                        self._start(self._restartable[name])
                if listener.fileno() in ready:
                    with contextlib.suppress(OSError, ValueError), listener.accept()[0] as connection:
                        self._answer(connection)
        finally:
            # The simulated driver goes last, or its clients would fill the logs with its absence.
            driver = [child.pid for name, child in self._children.items() if name == "driver"]
            kill_members(self._sandbox.preload, but=self._spared + driver)
            for pid in driver:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            self._reap()
            shutil.rmtree(self._sandbox.sockets, ignore_errors=True)

    def _wanted(self) -> bool:
        """Once its directory is deleted nobody could take the sandbox down, so it goes by itself."""
        orphaned = self._owner is not None and not self._owner.alive()
        return not self._ending and not orphaned and self._sandbox.preload.exists()

    def _answer(self, connection: socket.socket) -> None:
        connection.settimeout(10)
        with connection.makefile() as reader:
            message = json.loads(reader.readline())
        reply: dict[str, Any] = {}
        if message["op"] == "start":
            try:
                self._start(Service(**message["service"]))
            except OSError as error:
                reply["error"] = f"cannot start {message['service']['name']}: {error}"
        elif message["op"] == "stop":
            self._stop(message["name"], message["signal"])
        elif message["op"] == "end":
            self._ending, self._spared = True, message["spare"]
        reply["running"] = {name: child.pid for name, child in self._children.items()}
        connection.sendall(json.dumps(reply).encode() + b"\n")

    def _start(self, service: Service) -> None:
        name = service.name
        if name not in self._children:
            with self._sandbox.output(name).open("ab") as log:
                self._children[name] = subprocess.Popen(
                    service.argv,
                    env=service.env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            _write_pid(self._sandbox.pid_file(name), self._children[name].pid)
        self._due.pop(name, None)
        if service.restart:
            self._restartable[name] = service

    def _stop(self, name: str, number: int) -> None:
        self._restartable.pop(name, None)
        self._due.pop(name, None)
        if name in self._children:
            # Until it is reaped, a child's pid can be no other process's.
            os.kill(self._children[name].pid, number)
            os.kill(self._children[name].pid, signal.SIGCONT)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for name in [name for name, child in self._children.items() if child.pid == ended[0]]:
                    status = self._children.pop(name).returncode = os.waitstatus_to_exitcode(ended[1])
                    print(f"{time.strftime('%H:%M:%S')} {name} ended with status {status}", flush=True)
                    if name in self._restartable:
                        self._due[name] = time.monotonic() + _RESTART_SECONDS


def _write_pid(path: Path, pid: int) -> None:
    text_file.replace(path, f"{pid}\n")


def _main(root: str, owner_pid: str) -> None:
    sandbox, owner = Sandbox.open(Path(root)), Process.find(int(owner_pid))
    if os.fork():
        os._exit(0)
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")
    # A shell ignores these for a command in the background, and every job would inherit that.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    _write_pid(sandbox.pid_file(NAME), os.getpid())
    _Supervisor(sandbox, owner).run(socket.socket(fileno=0))


if __name__ == "__main__":
    _main(*sys.argv[1:])
