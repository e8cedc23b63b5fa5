"""MPS v3 (driver r615 on). It reports success for things that then fail, so every setting is read back.

Each command starts a program, and a job waits for all of them. The methods therefore act first where that is
harmless, and list what exists only after a command has failed.
"""

from __future__ import annotations

import contextlib
import csv
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from slurm_fraction.core.commands import CommandError, CommandTimeout
from slurm_fraction.core.config import SmPartition
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.nvidia.daemon import COMMAND_TIMEOUT, Daemon, MpsError
from slurm_fraction.nvidia.mps2 import shows_size

_SETTINGS = """\
schema_version = "1.0"

[features.context-share]
enabled = true
# A client of the main socket must not get a server with no limits.
default_socket = "off"

[features.memacct]
enabled = true
audit_log = true
"""

_TRUE = ("true", "on", "enabled", "yes", "1")
_LONGEST_ROW = 4096


def _confirm(setting: str, shown: str, holds: bool) -> None:
    if not holds:
        raise MpsError(f"MPS did not take {setting}: it shows {shown!r}")


def _is_number(shown: str, number: int) -> bool:
    return re.fullmatch(rf"{number}(\.0*)?%?", shown) is not None


def rows_in(reply: str) -> list[list[str]]:
    """Parse CSV one line at a time, since a quote in one process's name must not hide the next processes."""
    lines = (line[:_LONGEST_ROW].replace("\0", "") for line in reply.split("\n"))
    return [next(csv.reader([line], skipinitialspace=True)) for line in lines if line]


class ServerState(NamedTuple):
    #: 0 until the server has a process.
    pid: int
    #: `Ready` when the server takes clients.
    status: str


class Mps3:
    def __init__(self, directory: Path) -> None:
        self.daemon = Daemon(directory)

    def _ask(self, *args: str, timeout: float = COMMAND_TIMEOUT) -> str:
        return self.daemon.command("-p", "3", *args, timeout=timeout)

    def _rows(self, *args: str, timeout: float = COMMAND_TIMEOUT) -> list[list[str]]:
        # The table format cuts pids short.
        return rows_in(self._ask(*args, "--format=csv,noheader", timeout=timeout))

    def _change(self, *args: str, is_done: Callable[[], object]) -> None:
        """Run a command that fails if it is repeated. Its failure counts only if the work is not done."""
        try:
            self._ask(*args)
        except CommandError as error:
            if isinstance(error, CommandTimeout) or not is_done():
                raise

    def start(self, force_polling: bool = False, uuids: Sequence[str] | None = None) -> None:
        settings = self.daemon.directory / "mps.toml"
        settings.parent.mkdir(mode=0o755, exist_ok=True)
        settings.write_text(_SETTINGS + ("force_polling = true\n" if force_polling else ""))
        self.daemon.start(["-p", "3", "-m", "-a", str(settings)], uuids)

    def stop(self) -> None:
        self.daemon.stop("-p", "3", "-q")

    def answers(self) -> bool:
        """Whether the daemon speaks v3. An older one may have skipped the flags that it did not know."""
        # The manual does not say whether an empty list has its header, so there are two questions.
        for question, answer in (
            ("server list --format=csv", "name,uid,pid"),
            ("memacct describe", "audit"),
        ):
            with contextlib.suppress(CommandError):
                if answer in self._ask(*question.split()).lower().replace(", ", ","):
                    return True
        return False

    def confirm_polling(self) -> None:
        shown = self._ask("memacct", "describe")
        found = re.search(r"force.polling\W+(\w+)", shown, re.IGNORECASE)
        _confirm("force_polling", shown, bool(found and found[1].lower() in _TRUE))

    def timeslice(self) -> str | None:
        """The base length of a time slice. None where the driver cannot weight them (before r620)."""
        try:
            shown = self._ask("compute-policy", "get", "timeslice")
            return shown if re.fullmatch(r"\w+", shown) else None
        except CommandTimeout:
            raise
        except CommandError:
            return None

    def set_timeslice(self, length: str) -> None:
        """MPS allows this only while no server exists."""
        self._ask("compute-policy", "set", f"--timeslice={length}")
        shown = self.timeslice()
        _confirm(f"timeslice {length}", str(shown), shown == length)

    def servers(self) -> dict[str, ServerState]:
        """Every server, by its name."""
        rows = (row for row in self._rows("server", "list") if len(row) > 3)
        return {row[0]: ServerState(int(row[2]) if row[2].isdecimal() else 0, row[3]) for row in rows}

    def find_server(self, server: str) -> ServerState | None:
        """Every server has a directory, so a name without one costs no command."""
        return self.servers().get(server) if (self.daemon.pipe_dir / server).exists() else None

    def create_server(self, server: str, uuids: Sequence[str], locality_domains: bool = False) -> ServerState:
        """Create a server, and wait until it takes clients."""
        options = ["--uid=0", f"--allowed-devices={','.join(uuids)}"]
        if locality_domains:
            options.append("--locality-domains=true")
        self._change("server", "create", server, *options, is_done=lambda: server in self.servers())
        state = None

        def has_settled() -> bool:
            nonlocal state
            state = self.servers().get(server)
            return state is None or state.status == "Ready"

        wait_until(has_settled, COMMAND_TIMEOUT)
        # A server that cannot use its GPU exits, and its would-be clients then run with no limit.
        if not state or state.status != "Ready":
            raise MpsError(f"MPS server {server} did not start: it is {state.status if state else 'gone'}")
        if locality_domains:
            shown = self._ask("server", "get", server, "locality-domains")
            _confirm("locality domains", shown, shown.lower() in _TRUE)
        return state

    def delete_server(self, server: str) -> None:
        self._change("server", "delete", server, "--force", is_done=lambda: server not in self.servers())

    def weigh_server(self, server: str, percent: int) -> None:
        """Scale the server's time slice."""
        self._ask("server", "set", server, f"--timeslice-pct={percent}")
        shown = self._ask("server", "get", server, "timeslice-pct")
        _confirm(f"a time slice of {percent}%", shown, _is_number(shown, percent))

    def ensure_turn(self, server: str, percent: int, *, is_new: bool = False) -> int:
        """Scale the server's time slice unless it has clients, and return the percentage in force.

        MPS refuses a slice that is too short and does not say what the shortest is, so we double ours.
        """
        if not is_new:
            shown = re.match(r"\d+", self._ask("server", "get", server, "timeslice-pct"))
            in_force = int(shown[0]) if shown else 100
            # A client that came just now would make MPS refuse even the value that is in force.
            if in_force == percent or self.has_clients(server):
                return in_force
        while True:
            try:
                self.weigh_server(server, percent)
                return percent
            except CommandError as error:
                if isinstance(error, CommandTimeout) or percent == 100:
                    raise
                percent = min(100, 2 * percent)

    def ensure_partitions(
        self, server: str, uuid: str, partitions: Sequence[SmPartition]
    ) -> list[SmPartition]:
        """Create the partitions and return their real sizes: one may get the chunks that the others leave."""
        made = []
        for partition in partitions:
            if partition.include_remainder:
                spare = self._chunks(server, uuid) - sum(each.chunks for each in partitions)
                chunks, most = partition.chunks + max(0, spare), partition.max_chunks
                most = max(most, chunks) if isinstance(most, int) else most
                partition = replace(partition, chunks=chunks, max_chunks=most)
            self.ensure_partition(server, uuid, partition)
            made.append(partition)
        return made

    def _chunks(self, server: str, uuid: str) -> int:
        rows = self._rows("device", "list", f"--server={server}")
        for row in rows:
            if uuid in row[3:4] and "".join(row[6:7]).isdecimal():
                return int(row[6])
        raise MpsError(f"MPS does not show how many chunks {uuid} has: it lists {rows}")

    def ensure_partition(self, server: str, uuid: str, partition: SmPartition) -> None:
        """MPS creates a partition only while the GPU has no client."""
        where = (f"--server={server}", f"--device={uuid}")

        def listed() -> list[str]:
            rows = self._rows("sm-partition", "list", *where, "--all")
            return next((row for row in rows if partition.name in row[2:3]), [])

        if not (row := listed()):
            options = [f"--chunks={partition.chunks}", f"--shareable={str(partition.shareable).lower()}"]
            if partition.include_remainder:
                options.append("--include-remainder=true")
            if partition.max_chunks is not None:
                options.append(f"--max-chunks={partition.max_chunks}")
            self._ask("sm-partition", "create", partition.name, *where, *options)
            row = listed()
        holds = (
            len(row) == 11
            and row[3] == str(partition.chunks)
            and (row[5].lower() in _TRUE) == partition.include_remainder
            and (row[6].lower() in _TRUE) == partition.shareable
            and (partition.max_chunks is None or row[7] == str(partition.max_chunks))
        )
        _confirm(f"SM partition {partition.name}", ",".join(row), holds)

    def namespace_dir(self, server: str, namespace: str) -> Path:
        """The pipe directory of the namespace's clients."""
        return self.daemon.pipe_dir / server / namespace

    def namespaces(self, server: str) -> list[str]:
        return [row[0] for row in self._rows("namespace", "list", f"--server={server}")]

    def ensure_namespace(self, server: str, namespace: str, sm_pct: int | None, mib: int | None) -> None:
        """Create or complete a namespace. A named one inherits none of its server's limits."""

        def exists() -> bool:
            return namespace in self.namespaces(server)

        def shown(field: str) -> str:
            return self._ask("namespace", "get", namespace, server, field)

        # A directory may be left by a server that has died, so only its absence settles the question.
        if is_new := not (self.namespace_dir(server, namespace).exists() and exists()):
            self._change("namespace", "create", namespace, f"--server={server}", is_done=exists)
        for field, value, unit, holds in (
            ("active-thread-percentage", sm_pct, "", _is_number),
            ("pinned-memory-limit", mib, "M", shows_size),
        ):
            # Setting fails while a client is attached, so a value that is already right is left alone.
            if value is not None and (is_new or not holds(shown(field), value)):
                self._ask("namespace", "set", namespace, f"--server={server}", f"--{field}={value}{unit}")
                found = shown(field)
                _confirm(f"{field} {value}{unit}", found, holds(found, value))

    def bind_partition(self, server: str, namespace: str, uuid: str, partition: str) -> None:
        def bound() -> str:
            return self._ask("namespace", "get", namespace, server, "sm-partitions")

        if f"{uuid}:{partition}" not in bound().split():
            binding = (f"--server={server}", f"--device={uuid}", f"--sm-partition={partition}")
            self._ask("namespace", "set", namespace, *binding)
            shown = bound()
            _confirm(f"SM partition {partition}", shown, f"{uuid}:{partition}" in shown.split())

    def delete_namespace(self, server: str, namespace: str) -> None:
        """Does nothing if the namespace or its server is gone."""
        command = ("namespace", "delete", namespace, f"--server={server}", "--force")
        self._change(
            *command, is_done=lambda: server not in self.servers() or namespace not in self.namespaces(server)
        )

    def _clients(self, server: str) -> list[list[str]]:
        return [row for row in self._rows("client", "list", f"--server={server}") if row[0].isdecimal()]

    def all_clients(self, timeout: float) -> set[int]:
        return {int(row[0]) for row in self._rows("client", "list", timeout=timeout) if row[0].isdecimal()}

    def has_clients(self, server: str) -> bool:
        return bool(self._clients(server))

    def clients(self, server: str, namespace: str) -> list[int]:
        # The namespace column is a bare name in the manual, and `server/name (0)` on r615.
        column = re.compile(rf"({server}/)?{namespace}( \(\d+\))?")
        return [int(row[0]) for row in self._clients(server) if any(map(column.fullmatch, row[3:4]))]

    def terminate(self, client: int, timeout: float) -> None:
        """End a client's work on the GPU, so that killing it cannot harm the server."""
        self._ask("client", "terminate", str(client), timeout=timeout)
