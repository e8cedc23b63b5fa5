"""An MPS control daemon as a process: starting it, finding it again, commanding it and ending it."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from slurm_fraction.core import commands
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.proc_files import read_proc
from slurm_fraction.core.processes import Process
from slurm_fraction.core.waiting import wait_until

CONTROL = "nvidia-cuda-mps-control"
SERVER = "nvidia-cuda-mps-server"
COMMAND_TIMEOUT = 15.0

#: With a longer path for its pipe directory, the daemon exits without a message.
LONGEST_PIPE_DIR = 87
_LARGEST_LOG = 4 << 20
_LOG_END = 64 << 10
_SERVER_FAILURE = re.compile(r"(?i)exited with status [1-9]|failed to start")

# The daemon's own pid file is writable by anyone. This shell records its identity and then becomes the
# daemon, so there is no moment at which a crash of ours leaves a daemon that cannot be found.
_LAUNCHER = 'IFS= read -r stat </proc/$$/stat && printf "%s\\n" "$stat" >>"$0" && exec "$@"'

#: Our own children, kept so that they are reaped. A daemon that an earlier agent started is init's.
_children: dict[int, subprocess.Popen[bytes]] = {}


class MpsError(FractionError):
    """MPS refused something, or did not do what it accepted."""


class MpsMissing(MpsError):
    """The MPS programs are not installed."""


class MpsStartError(MpsError):
    """The daemon exited as it started, as it does on a flag that its driver lacks."""


def _end_of(log: Path) -> str:
    """Read a log's end, but no link or FIFO: before driver 555 the job's user runs the server."""
    with contextlib.suppress(OSError):
        handle = os.open(log, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            start = max(0, os.fstat(handle).st_size - _LOG_END)
            return os.pread(handle, _LOG_END, start).decode(errors="replace")
        finally:
            os.close(handle)
    return ""


class Daemon:
    """The daemon whose files are in `directory`. It is found through them, so it outlives its starter."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.pipe_dir = directory / "pipe"
        self.log_dir = directory / "log"
        self.output = self.log_dir / "daemon.log"
        self._identities = directory / "processes"

    def _environment(self) -> dict[str, str]:
        env = {name: value for name, value in os.environ.items() if not name.startswith(("CUDA_", "NOTIFY_"))}
        return {
            **env,
            "CUDA_MPS_PIPE_DIRECTORY": str(self.pipe_dir),
            "CUDA_MPS_LOG_DIRECTORY": str(self.log_dir),
        }

    def _generations(self) -> list[Process]:
        """Every daemon ever started here, oldest first."""
        try:
            lines = self._identities.read_text().splitlines()
        except FileNotFoundError:
            return []
        return [process for line in lines if (process := Process.from_stat(line))]

    def process(self) -> Process | None:
        """The running daemon, if there is one."""
        generations = self._generations()
        for past in generations:
            if past.pid in _children and _children[past.pid].poll() is not None:
                _children.pop(past.pid, None)
        return generations[-1] if generations and generations[-1].alive() else None

    def started_at(self) -> float:
        """The Unix time of the last start."""
        return self._identities.stat().st_mtime

    def start(self, flags: Sequence[str], uuids: Sequence[str] | None) -> None:
        """Start it on the given GPUs, which it numbers from 0, or on all of them."""
        if len(bytes(self.pipe_dir)) > LONGEST_PIPE_DIR:
            raise MpsError(f"{self.pipe_dir} is too long for MPS; choose a shorter paths.run_dir")
        program = shutil.which(CONTROL)
        if not program:
            raise MpsMissing(f"{CONTROL} is not on PATH; install the driver's MPS programs")
        # Left to itself the daemon would make the pipe directory writable by anyone.
        for directory in (self.directory, self.pipe_dir, self.log_dir):
            directory.mkdir(mode=0o755, exist_ok=True)
        socket, stdin = self.pipe_dir / "control", self.directory / "stdin"
        socket.unlink(missing_ok=True)
        with contextlib.suppress(FileExistsError):
            os.mkfifo(stdin, 0o600)
        env = self._environment()
        if uuids is not None:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
        # Some releases exit at the end of their input. A FIFO that is open both ways has no end.
        with open(stdin, "r+b", buffering=0) as endless, open(self.output, "ab") as log:
            child = subprocess.Popen(
                ["/bin/sh", "-c", _LAUNCHER, str(self._identities), program, "-f", *flags],
                stdin=endless,
                stdout=log,
                stderr=log,
                env=env,
                cwd="/",
                start_new_session=True,
            )
        _children[child.pid] = child
        if not wait_until(lambda: child.poll() is not None or socket.exists(), COMMAND_TIMEOUT):
            self.kill()
            raise MpsError(f"{CONTROL} opened no socket in {COMMAND_TIMEOUT:g} s")
        if child.poll() is not None:
            _children.pop(child.pid, None)
            said = self.log_tail(1)
            raise MpsStartError(f"{CONTROL} {' '.join(flags)} exited {child.returncode} at its start: {said}")

    def close_pid_file(self) -> None:
        """The daemon makes its pid file writable by anyone, who could then fill the node's /run."""
        with contextlib.suppress(FileNotFoundError):
            (self.pipe_dir / f"{CONTROL}.pid").chmod(0o644)

    def command(self, *args: str, stdin: str = "", timeout: float = COMMAND_TIMEOUT) -> str:
        done = commands.run([CONTROL, *args], stdin=stdin, env=self._environment(), timeout=timeout)
        return done.stdout.strip()

    def owns(self, process: Process) -> bool:
        """Whether the process is this daemon or one of its servers, which can outlive it."""
        for daemon in self._generations():
            if process.session == daemon.pid and process.started >= daemon.started:
                # The session id alone could be that of a later process with the daemon's pid.
                return process == daemon or f"={self.pipe_dir}" in read_proc(process.pid, "environ")
        return False

    def kill(self, spare_running: bool = False) -> None:
        """Kill the daemon and its servers, or with `spare_running` only what earlier daemons left."""
        running = self.process() if spare_running else None
        sessions = {daemon.pid for daemon in self._generations() if daemon != running}
        if sessions:
            victims = list(filter(self.owns, Process.in_sessions(sessions)))
            for victim in victims:
                victim.kill()
            wait_until(lambda: not any(victim.alive() for victim in victims), 5)
            self.process()

    def kill_if_silent(self, question: Callable[[], object]) -> None:
        """Kill a daemon that lets a question time out twice. Its servers go on serving their clients."""
        daemon = self.process()
        for _ in range(2 if daemon else 0):
            with contextlib.suppress(commands.CommandTimeout):
                question()
                return
        if daemon:
            daemon.kill()

    def stop(self, *quit_args: str, stdin: str = "") -> None:
        """Ask it to quit, kill what remains, and remove its files."""
        running = self.process()
        clean = False
        if running:
            with contextlib.suppress(commands.CommandError):
                self.command(*quit_args, stdin=stdin, timeout=5)
                clean = wait_until(lambda: not self.process(), 2)
        if not clean or len(self._generations()) > 1:
            self.kill()
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.directory)

    def _logs(self) -> list[Path]:
        return [*self.log_dir.glob("*.log"), *self.log_dir.glob("*/*.log")]

    def log_tail(self, lines: int = 8) -> str:
        """The end of the daemon's output, on one line. In the foreground it keeps no other log."""
        return " | ".join(_end_of(self.output).splitlines()[-lines:])

    def lost_a_server(self) -> bool:
        """Whether the recent output tells of a server that failed."""
        return bool(_SERVER_FAILURE.search(_end_of(self.output)))

    def logged_eviction(self, pid: int) -> bool:
        """Whether the recent log ties an eviction to this pid. The wording is not documented."""
        mention = re.compile(rf"(?im)^(?=.*evict).*\b{pid}\b")
        return any(mention.search(_end_of(path)) for path in self._logs())

    def trim_logs(self) -> None:
        """The daemon logs every command and never rotates, and its logs are in memory."""
        # The daemon's job may end meanwhile, and its directory go with it.
        with contextlib.suppress(FileNotFoundError):
            for path in self._logs():
                if path.lstat().st_blocks * 512 > _LARGEST_LOG:
                    os.truncate(path, 0)
