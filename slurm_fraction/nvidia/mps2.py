"""MPS v2. A rejected command exits 0 and complains on stdout, so every setting is read back."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from slurm_fraction.core.processes import Process
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.nvidia.daemon import COMMAND_TIMEOUT, Daemon, MpsError

#: The daemon lists a server as soon as it has a process, and says nothing of one that has failed.
_START_TIMEOUT = 3.0


def shows_size(shown: str, mib: int) -> bool:
    """Whether a size that MPS printed stands for `mib`. It rounds down to its unit: 1536M shows as 1G."""
    match = re.fullmatch(r"(\d+) ?([KMG])B?", shown.strip(), re.IGNORECASE)
    if not match:
        return False
    unit_kib = 1 << 10 * "KMG".index(match[2].upper())
    return int(match[1]) == mib * 1024 // unit_kib > 0


class Mps2:
    def __init__(self, directory: Path) -> None:
        self.daemon = Daemon(directory)

    def _ask(self, command: str, timeout: float = 15) -> str:
        return self.daemon.command(stdin=f"{command}\n", timeout=timeout)

    def start(self, uuids: Sequence[str], multiuser: bool) -> None:
        """Without `multiuser` the server runs as its first client's user, and other users wait."""
        self.daemon.start(["-multiuser-server"] if multiuser else [], uuids)

    def stop(self) -> None:
        self.daemon.stop(stdin="quit -t 2\n")

    def servers(self) -> list[int]:
        return [int(word) for word in self._ask("get_server_list").split() if word.isdigit()]

    def ensure_server(self) -> Process:
        """Start a multi-user daemon's server without waiting for a client. An idle one stays up."""
        if not (servers := self.servers()):
            self._ask("start_server -uid 0")
            wait_until(self.servers, _START_TIMEOUT)
            servers = self.servers()
        if not (servers and (process := Process.find(servers[0]))):
            raise MpsError(f"the MPS server did not start. The log ends: {self.daemon.log_tail()}")
        return process

    def limit_clients(self, limits_mib: Sequence[int]) -> None:
        """Limit each client's memory on the daemon's GPUs, in their order."""
        for ordinal, mib in enumerate(limits_mib):
            # By ordinal and in whole MiB: a UUID is dropped in silence, and 1.5G is read as 1M.
            complaint = self._ask(f"set_default_device_pinned_mem_limit {ordinal} {mib}M")
            shown = self._ask(f"get_default_device_pinned_mem_limit {ordinal}")
            if not shows_size(shown, mib):
                raise MpsError(f"MPS did not take a limit of {mib}M: it shows {shown or complaint!r}")

    def limit_running_servers(self, limits_mib: Sequence[int]) -> None:
        """A default reaches only later servers. A waiting client can start one before it is set."""
        for server in self.servers():
            for ordinal, mib in enumerate(limits_mib):
                self._limit_server(server, ordinal, mib)

    def _limit_server(self, server: int, ordinal: int, mib: int) -> None:
        def settled() -> bool:
            self._ask(f"set_device_pinned_mem_limit {server} {ordinal} {mib}M")
            return shows_size(self.server_limit(server, ordinal), mib) or server not in self.servers()

        # A server that is still starting shows no limit, and r535 has no command that says so.
        if not wait_until(settled, COMMAND_TIMEOUT):
            raise MpsError(f"MPS server {server} did not take a limit of {mib}M")

    def server_limit(self, server: int, ordinal: int) -> str:
        return self._ask(f"get_device_pinned_mem_limit {server} {ordinal}")

    def server_status(self, server: int) -> str:
        return self._ask(f"get_server_status {server}")

    def faulted(self) -> bool:
        return any("FAULT" in self.server_status(pid).upper() for pid in self.servers())

    def clients(self) -> dict[int, int]:
        """Each client's pid, with its server's."""
        return {
            int(word): server
            for server in self.servers()
            for word in self._ask(f"get_client_list {server}").splitlines()
            if word.strip().isdigit()
        }

    def terminate(self, server: int, client: int, timeout: float) -> None:
        """End a client's work on the GPU, so that killing it cannot harm the server."""
        reply = self._ask(f"terminate_client {server} {client}", timeout)
        if reply.split()[-1:] != ["0"]:
            raise MpsError(f"MPS did not end client {client}: {reply}")
