"""The daemons of a sandbox: how each is started, and how to tell that it is ready."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import os
import shlex
import socket
from collections.abc import Callable
from pathlib import Path

from slurm_fraction.core import commands
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.sandbox import host, supervisor
from slurm_fraction.sandbox.layout import Sandbox, extend
from slurm_fraction.sandbox.site_files import CLUSTER
from slurm_fraction.sandbox.supervisor import Service
from slurm_fraction.simulator import SimulatedDriver
from slurm_fraction.slurm.client import SlurmClient
from slurm_fraction.slurm.nodes import node_entry

#: Far more than a start takes. Only a daemon that hangs without ending makes anyone wait this long.
READY_SECONDS = 180

# The database is thrown away with the sandbox, so it is small and never waits for the disk.
_DATABASE_TUNING = [
    "--innodb-buffer-pool-size=64M",
    "--innodb-log-file-size=8M",
    "--innodb-autoextend-increment=4",
    "--innodb-flush-log-at-trx-commit=0",
    "--innodb-doublewrite=0",
    "--innodb-file-per-table=0",
    "--innodb-use-native-aio=0",
    "--innodb-stats-persistent=0",
    "--innodb-lock-wait-timeout=900",
    "--debug-no-sync",
]
#: The files that mariadb-install-db has made, for any further sandbox that this process starts.
_empty_database: dict[Path, bytes] = {}


def environment(sandbox: Sandbox, node: str | None = None) -> dict[str, str]:
    """A daemon's whole environment. Nothing of the caller's is in it."""
    slurm = [os.path.dirname(host.program(name)) for name in ("scontrol", "slurmd")]
    system = host.SYSTEM_PATH.split(":")
    path = ":".join([*(directory for directory in slurm if directory not in system), *system])
    return extend({"PATH": path, "LANG": "C.UTF-8"}, sandbox.variables(node))


def _plain_environment(sandbox: Sandbox) -> dict[str, str]:
    """For what starts before the simulated driver."""
    return environment(dataclasses.replace(sandbox, driver_environment={}))


def _database_options(sandbox: Sandbox) -> list[str]:
    user = ["--user=root"] if os.geteuid() == 0 else []
    places = [f"--datadir={sandbox.root}/state/mariadb", f"--tmpdir={sandbox.private}"]
    return ["--no-defaults", *places, *user, *_DATABASE_TUNING]


def create_database(sandbox: Sandbox) -> None:
    data = sandbox.root / "state" / "mariadb"
    if _empty_database:
        data.mkdir(0o700)
        for name, content in _empty_database.items():
            (data / name).parent.mkdir(exist_ok=True)
            (data / name).write_bytes(content)
    else:
        argv = [host.program("mariadb-install-db"), *_database_options(sandbox), "--skip-test-db", "--force"]
        commands.run(argv, timeout=READY_SECONDS, env=_plain_environment(sandbox))
        files = [path for path in data.rglob("*") if path.is_file()]
        _empty_database.update({path.relative_to(data): path.read_bytes() for path in files})
    # slurmdbd could create it, but the client library of MariaDB 11.8.9 is useless after a failed connect.
    (data / CLUSTER).mkdir()


def define(sandbox: Sandbox, name: str) -> Service:
    """Return driver, munged, mariadb, slurmdbd, slurmctld, planner, slurmd-NODE or agent-NODE."""
    kind, _, node = name.partition("-")
    early = kind in ("driver", "munged", "mariadb", "slurmdbd")
    env = _plain_environment(sandbox) if early else environment(sandbox, node or None)
    database = f"{sandbox.private}/mariadb.sock"
    if kind in ("agent", "planner"):
        program = ["slurm_fraction.node"] if kind == "agent" else ["slurm_fraction", kind]
        argv = [sandbox.python, "-I", "-m", *program, "--config", str(sandbox.installed_yaml)]
        return Service(name, [*argv, "--node", node] if node else argv, env, restart=True)
    if kind == "driver":
        [command] = SimulatedDriver(sandbox.driver_dir).commands()
        return Service(name, [sandbox.python, "-I", *command[1:]], env)
    if kind == "munged":
        argv = [host.program(kind), "--foreground", "--force", f"--socket={sandbox.sockets}/munge.sock"]
        argv += [f"--key-file={sandbox.etc}/munge.key", f"--pid-file={sandbox.private}/munged.pid"]
        argv += [f"--seed-file={sandbox.private}/munged.seed", "--origin=127.0.0.1"]
    elif kind == "mariadb":
        # Only the sandbox's owner can reach the socket, so there are no accounts.
        argv = [host.program("mariadbd"), *_database_options(sandbox), f"--socket={database}"]
        argv += ["--skip-networking", "--skip-grant-tables"]
        # On by default from MariaDB 11.6, where slurmdbd then dies when two writes meet.
        argv += ["--loose-innodb-snapshot-isolation=OFF"]
    elif kind == "slurmd":
        argv = [host.program(kind), "-D", "-N", node]
        if (stepd := Path(argv[0]).with_name("slurmstepd")).exists():
            argv += ["-d", str(stepd)]
        argv = [*_own_view(sandbox, node), *argv]
    else:
        argv = [host.program(kind), "-D"]
    return Service(name, argv, env)


def _own_view(sandbox: Sandbox, node: str) -> list[str]:
    """A prefix under which every node's `run_dir` shows this node's, as one path does on real nodes."""
    others = [str(sandbox.run_dir(name)) for name in sandbox.options.node_names if name != node]
    if not (others and host.can_unshare_mounts()):
        return []
    own = str(sandbox.run_dir(node))
    script = [
        ["mkdir", "-p", "-m755", own, *others],
        *(["mount", "-n", "-B", own, other] for other in others),
    ]
    text = " && ".join([*map(shlex.join, script), 'exec "$@"'])
    return [host.program("unshare"), "--mount", "--propagation=slave", "sh", "-c", text, "sh"]


def start(sandbox: Sandbox, *names: str) -> None:
    """Start these services together, and wait until each answers."""
    for name in names:
        supervisor.start(sandbox, define(sandbox, name))
    for name in names:
        wait(sandbox, name, _probe(sandbox, name))


def wait(sandbox: Sandbox, name: str, ready: Callable[[], bool]) -> None:
    def settled() -> bool:
        if name not in supervisor.running(sandbox):
            raise FractionError(f"{name} ended instead of starting. {log_tail(sandbox, name)}")
        return ready()

    if not wait_until(settled, READY_SECONDS):
        raise FractionError(f"{name} was not ready after {READY_SECONDS} s. {log_tail(sandbox, name)}")


def wait_for_nodes(sandbox: Sandbox) -> None:
    """Wait until slurmctld has heard from every slurmd, and has accepted it."""

    class Inside(SlurmClient):
        def environment(self) -> dict[str, str]:
            return environment(sandbox)

    def registered(node: str) -> bool:
        state = reason = ""
        with contextlib.suppress(commands.CommandError):
            if entry := node_entry.from_sinfo(Inside(), node):
                state, reason = entry.short_state, entry.reason
        if state.startswith(("drain", "drng", "inval")):
            raise FractionError(f"Slurm rejects {node}: {reason}. {log_tail(sandbox, 'slurmctld')}")
        if "slurmctld" not in supervisor.running(sandbox):
            raise FractionError(f"slurmctld ended. {log_tail(sandbox, 'slurmctld')}")
        return state in ("idle", "mix", "alloc")

    for node in sandbox.options.node_names:
        wait(sandbox, f"slurmd-{node}", functools.partial(registered, node))


def log_tail(sandbox: Sandbox, name: str, lines: int = 15) -> str:
    path = sandbox.output(name)
    text = path.read_text(errors="replace") if path.exists() else ""
    return "\n".join([f"The end of {path}:", *(f"  {line}" for line in text.splitlines()[-lines:])])


def _probe(sandbox: Sandbox, name: str) -> Callable[[], bool]:
    kind, _, node = name.partition("-")
    sockets = {
        "munged": sandbox.sockets / "munge.sock",
        "mariadb": sandbox.private / "mariadb.sock",
        "agent": sandbox.run_dir(node) / "agent.sock",
    }
    if kind in sockets:
        return lambda: _answers(sockets[kind], b'{"op": "ping"}\n' if kind == "agent" else b"")
    if kind == "driver":
        return lambda: _driver_answers(sandbox)
    if kind == "planner":
        return lambda: name in supervisor.running(sandbox)
    port = sandbox.ports[node or kind]
    return lambda: _listens(port)


def _answers(path: Path, question: bytes) -> bool:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(10)
        try:
            connection.connect(str(path))
            return not question or bool(connection.send(question) and connection.recv(4096))
        except OSError:
            return False


def _driver_answers(sandbox: Sandbox) -> bool:
    try:
        SimulatedDriver(sandbox.driver_dir).wait_ready(0)
    except FractionError:
        return False
    return True


def _listens(port: int) -> bool:
    """Connecting would leave an error in the daemon's log. Only a listener makes this bind fail."""
    with socket.socket() as rival:
        rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            rival.bind(("127.0.0.1", port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False
