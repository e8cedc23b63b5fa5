"""The commands of MPS v2. A rejected one prints its complaint on stdout and still exits 0."""

from __future__ import annotations

import inspect
import os
import time
from collections.abc import Callable

from slurm_fraction.simulator import hardware, mps, processes
from slurm_fraction.simulator.monitor import Peer
from slurm_fraction.simulator.mps import Daemon, Server
from slurm_fraction.simulator.wire import Refusal

_MOST_DEVICES = 32


class _Complaint(Exception):
    pass


def run(daemon: Daemon, peer: Peer, words: list[str]) -> str:
    name, *arguments = words
    command: Callable[..., str] | None = getattr(_Commands(daemon, peer), name, None)
    absent = name == "get_server_status" and daemon.world.settings.branch < 550
    if command is None or name.startswith("_") or absent:
        return f'Unknown command "{name}"\n'
    try:
        reply = command(*arguments[: len(inspect.signature(command).parameters)])
    except _Complaint as complaint:
        reply = str(complaint)
    return reply and f"{reply}\n"


def _shown_size(size: int | None) -> str:
    """From 1 GiB on, the vendor drops everything but whole GiB."""
    if not size:
        return ""
    return f"{size >> 30}G" if size >> 30 else f"{size >> 20}M"


class _Commands:
    """Each public method is the command of its name."""

    def __init__(self, daemon: Daemon, peer: Peer) -> None:
        self._daemon, self._peer = daemon, peer

    def _servers(self) -> list[Server]:
        return [server for server in self._daemon.servers.values() if server.pid]

    def _server(self, pid: str) -> Server:
        for server in self._servers():
            if str(server.pid) == pid:
                return server
        raise _Complaint(f"Server {pid if pid.isdecimal() else 0} not found")

    def _require(self, uid: int, rule: str) -> None:
        if self._peer.uid not in (0, uid) and self._daemon.world.settings.branch >= 550:
            raise _Complaint(f"Insufficient privileges for UID {self._peer.uid}. {rule}")

    def _own_server(self, pid: str, deed: str = "change settings for") -> Server:
        server = self._server(pid)
        self._require(server.uid, f"Only the root user may {deed} another user's server.")
        return server

    def _require_owner(self) -> None:
        # The spelling is the vendor's.
        rule = "Control deamon settings can only be modified by the user started it or by the root user."
        self._require(self._daemon.peer.uid, rule)

    def get_server_list(self) -> str:
        return "\n".join(str(server.pid) for server in self._servers())

    def get_client_list(self, pid: str = "") -> str:
        return "\n".join(str(client.pid) for client in self._server(pid).clients)

    def get_server_status(self, pid: str = "") -> str:
        if not pid:
            return "A server PID is required"
        server = self._server(pid)
        return "INITIALIZING" if server.initializing else "FAULT" if server.faulted else "ACTIVE"

    def ps(self, flag: str = "", pid: str = "") -> str:
        if not self._servers():
            return f"Server {pid} not found\n" * 2 if pid else "Server not found"
        rows = [("PID", "ID", "SERVER", "DEVICE", "NAMESPACE", "COMMAND")]
        namespace = str(os.stat("/proc/self/ns/pid").st_ino)
        for server in self._servers():
            for number, client in enumerate(server.clients):
                who = (str(client.pid), str(number), str(server.pid))
                if pid in ("", str(client.pid)):
                    command = processes.command_line(client.pid).partition(" ")[0]
                    rows += [(*who, gpu.uuid[:17], namespace, command) for gpu in client.contexts]
        return "\n".join("{:<10}{:<5}{:<10}{:<20}{:<14}{}".format(*row) for row in rows)

    def get_device_client_list(self, pid: str = "") -> str:
        servers = [self._server(pid)] if pid else self._servers()
        return "\n".join(
            f"{gpu.uuid} {server.pid} {client.pid}"
            for server in servers
            for client in server.clients
            for gpu in client.contexts
        )

    def start_server(self, flag: str = "", uid: str = "") -> str:
        daemon = self._daemon
        if flag != "-uid" or not uid.isdecimal():
            return "A user id (UID) is required to start a new server"
        self._require(int(uid), "Only the root user may start server for another user.")
        if not daemon.servers and not daemon.quitting:
            server = daemon.start_for(daemon.peer.uid if daemon.multiuser else int(uid))
            daemon.world.wait(self._peer, lambda: server.pid or server.ended)
        return ""

    def shutdown_server(self, pid: str = "", flag: str = "") -> str:
        server = self._own_server(pid, "shutdown")
        if flag == "-f":
            server.end(0)
        else:
            server.drain()
        return ""

    def set_default_active_thread_percentage(self, value: str = "") -> str:
        self._require_owner()
        self._daemon.default_pct = mps.parse_percentage(value) or self._daemon.default_pct
        return self.get_default_active_thread_percentage()

    def get_default_active_thread_percentage(self) -> str:
        return f"{self._daemon.default_pct:.1f}"

    def set_active_thread_percentage(self, pid: str = "", value: str = "") -> str:
        default = self._own_server(pid).namespaces["default"]
        default.thread_pct = mps.parse_percentage(value) or default.thread_pct
        return self.get_active_thread_percentage(pid)

    def get_active_thread_percentage(self, pid: str = "") -> str:
        return f"{self._server(pid).namespaces['default'].thread_pct:.1f}"

    def set_default_device_pinned_mem_limit(self, device: str = "", value: str = "") -> str:
        self._require_owner()
        self._daemon.default_limits.pop(device, None)
        if size := mps.parse_size(value):
            self._daemon.default_limits[device] = size
        return ""

    def get_default_device_pinned_mem_limit(self, device: str = "") -> str:
        known = device.isdecimal() and int(device) < _MOST_DEVICES
        return _shown_size(self._daemon.default_limits.get(device)) if known else ""

    def set_device_pinned_mem_limit(self, pid: str = "", device: str = "", value: str = "") -> str:
        server = self._own_server(pid)
        gpu, size = hardware.find(device, server.gpus), mps.parse_size(value)
        if gpu and size and not server.initializing:
            server.namespaces["default"].pinned[gpu] = size
        return ""

    def get_device_pinned_mem_limit(self, pid: str = "", device: str = "") -> str:
        server = self._server(pid)
        gpu = hardware.find(device, server.gpus)
        return (
            _shown_size(server.namespaces["default"].pinned.get(gpu))
            if gpu and not server.initializing
            else ""
        )

    def set_default_client_priority(self, value: str = "") -> str:
        self._require_owner()
        if value not in ("0", "1"):
            return "Invalid priority value - must be 0 or 1!"
        self._daemon.default_priority = value
        return ""

    def get_default_client_priority(self) -> str:
        return self._daemon.default_priority

    def terminate_client(self, pid: str = "", client_pid: str = "") -> str:
        if pid not in self.get_server_list().split():
            return f"Server {pid or 0} not found\nServer {pid or 0} not found!\n1"
        server = self._own_server(pid, "terminate clients on")
        self._daemon.world.wait(self._peer, lambda: server.answers)
        for client in server.clients:
            if str(client.pid) == client_pid:
                client.end(mps.TERMINATED)
                return "0"
        return "1"

    def quit(self, flag: str = "", seconds: str = "") -> str:
        """Wait for the last client, which may be for ever, unless `-t` sets a limit."""
        daemon = self._daemon
        if self._peer.uid not in (0, daemon.peer.uid):
            return "Not enough privilege to execute quit command"
        daemon.quit(force=False)
        deadline = time.monotonic() + (int(seconds) if flag == "-t" and seconds.isdecimal() else float("inf"))
        daemon.world.wait(self._peer, lambda: daemon.dead or time.monotonic() >= deadline)
        daemon.quit(force=True)
        daemon.world.wait(self._peer, lambda: daemon.dead)
        if daemon.failed:
            raise Refusal(1)
        return ""
