"""MPS daemons, servers and clients: what both protocols share. `c/tools.c` gives them their processes."""

from __future__ import annotations

import contextlib
import datetime
import re
import secrets
import socket
import time
from dataclasses import dataclass, field

from slurm_fraction.simulator import hardware, processes, wire
from slurm_fraction.simulator.hardware import Context, Gpu
from slurm_fraction.simulator.monitor import Monitor, Peer
from slurm_fraction.simulator.settings import Settings

NO_DEVICE, NOT_PERMITTED, CONNECTION_FAILED, RPC_FAILURE = 100, 800, 805, 806
NOT_READY, TOO_MANY_CLIENTS, TERMINATED = 807, 808, 810
FAULTS = {"illegal_address": 700, "assert": 710, "trap": 719}
#: The default's length is not published; 2 ms is our guess.
SLICE_MS = {"default": 2, "short": 10, "medium": 20, "long": 50}
LISTEN, CLOSE, SPAWN, LOG, READY, EXIT = range(1, 7)


class Registry(Monitor):
    """Every MPS process of the simulated nodes."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.daemons: list[Daemon] = []
        self.sockets: dict[str, ControlSocket] = {}
        self.servers: dict[str, Server] = {}


def max_clients(world: Registry) -> int:
    return 60 if world.settings.branch >= 580 else 48


def parse_size(text: str) -> int | None:
    """Read a size as the vendor does: MiB, unless a G follows the digits. So `1.5G` is 1 MiB."""
    match = re.match(r"([0-9]+)(.?)", text)
    if not match:
        return None
    return int(match[1]) << (30 if match[2] in ("g", "G") else 20) or None


def parse_percentage(text: str) -> float | None:
    match = re.match(r"[0-9]+(\.[0-9]*)?", text)
    return float(match[0]) if match and 0 < float(match[0]) <= 100 else None


def parse_limits(text: str, gpus: list[Gpu]) -> dict[Gpu, int] | None:
    """Read `CUDA_MPS_PINNED_DEVICE_MEM_LIMIT`. None if it names a GPU that is not there."""
    limits = {}
    for entry in filter(None, text.split(",")):
        name, _, value = entry.partition("=")
        gpu, size = hardware.find(name.strip(), gpus), parse_size(value)
        if gpu is None:
            return None
        if size:
            limits[gpu] = size
    return limits


@dataclass(eq=False)
class Partition:
    name: str
    gpu: Gpu
    chunks: int
    include_remainder: bool = False
    shareable: bool = False
    max_chunks: str = "-"
    id: str = field(default_factory=lambda: secrets.token_hex(18))

    @property
    def sm_count(self) -> int:
        remainder = hardware.SM_COUNT % hardware.SMS_PER_CHUNK if self.include_remainder else 0
        return self.chunks * hardware.SMS_PER_CHUNK + remainder


@dataclass(eq=False)
class Namespace:
    """A group of a server's clients, with the limits that each of them gets. v2 has only `default`."""

    name: str
    pinned: dict[Gpu, int] = field(default_factory=dict)
    thread_pct: float | None = None
    priority: str | None = None
    partitions: dict[Gpu, Partition] = field(default_factory=dict)


@dataclass(eq=False)
class Server:
    daemon: Daemon
    name: str
    uid: int
    gpus: list[Gpu]
    namespaces: dict[str, Namespace] = field(default_factory=lambda: {"default": Namespace("default")})
    partitions: list[Partition] = field(default_factory=list)
    clients: list[Client] = field(default_factory=list)
    timeslice_pct: int | None = None
    locality_domains: bool = False
    key: str = field(default_factory=secrets.token_hex)
    pid: int = 0
    line: socket.socket | None = None
    ended: bool = False
    #: It takes no new client, and ends with its last one.
    draining: bool = False
    wedged: bool = False
    #: Until this monotonic time it is listed, but takes neither clients nor limits.
    ready_at: float = 0

    @property
    def initializing(self) -> bool:
        return time.monotonic() < self.ready_at

    @property
    def faulted(self) -> bool:
        return any(client.error in (FAULTS["illegal_address"], FAULTS["trap"]) for client in self.clients)

    @property
    def answers(self) -> bool:
        return self.ended or not (
            self.wedged or self.initializing or processes.state_and_parent(self.pid)[0] == "T"
        )

    def directory(self, namespace: str | None = None) -> str:
        return "/".join(filter(None, (self.daemon.directory, self.name, namespace)))

    def log(self, text: str) -> None:
        where = self.name if self.daemon.protocol == 3 else ""
        self.daemon.order(LOG, where, "server.log", _stamped("Server", self.pid, text))

    def drain(self) -> None:
        self.draining = True
        if not self.clients:
            self.end(0)

    def end(self, status: int) -> None:
        if self.ended:
            return
        self.ended = True
        for client in self.clients:
            client.end(RPC_FAILURE)
        for gpu in self.gpus:
            if self.pid in gpu.servers:
                gpu.servers.remove(self.pid)
                gpu.accounts.close(self.pid)
        if self.line:
            with contextlib.suppress(OSError):
                self.line.shutdown(socket.SHUT_RDWR)
        self.daemon.forget(self, status)


@dataclass(eq=False)
class ControlSocket:
    """A control socket. The main one belongs to no server."""

    daemon: Daemon
    directory: str
    server: Server | None = None
    namespace: str = "default"


@dataclass(eq=False)
class Client:
    """A process that has initialised CUDA, with or without MPS."""

    pid: int
    uid: int
    job: int | None
    gpus: list[Gpu]
    daemon: Daemon | None = None
    server: Server | None = None
    namespace: Namespace | None = None
    pinned: dict[Gpu, int] = field(default_factory=dict)
    thread_pct: float = 100
    partitions: dict[Gpu, Partition] = field(default_factory=dict)
    contexts: dict[Gpu, Context] = field(default_factory=dict)
    #: Once set, every later call fails with it.
    error: int = 0

    @property
    def owner_pid(self) -> int:
        """The process that the GPU's scheduler sees."""
        return self.server.pid if self.server else self.pid

    @property
    def slice_ns(self) -> int:
        """The longest turn that the GPU's scheduler gives it."""
        if self.server is None:
            return SLICE_MS["default"] * 1_000_000
        return SLICE_MS[self.server.daemon.policy["timeslice"]] * 10_000 * (self.server.timeslice_pct or 100)

    def sm_count(self, gpu: Gpu) -> int:
        if gpu in self.partitions:
            return self.partitions[gpu].sm_count
        return max(2, int(hardware.SM_COUNT * self.thread_pct / 100) // 2 * 2)

    def end(self, error: int) -> None:
        """Take away its memory. The process lives on."""
        self.error = self.error or error
        for context in list(self.contexts.values()):
            context.destroy()
        if self.server:
            self.server.clients = [client for client in self.server.clients if client is not self]
            if self.server.draining:
                self.server.drain()

    def fault(self, kind: str) -> None:
        """Spread a GPU fault as far as it reaches. Those it hits keep their memory until they exit."""
        hit = [self]
        if self.server and kind != "assert":
            self.server.log(f"Client {self.pid} triggered a fatal GPU error")
            hit += [
                other
                for other in self.server.clients
                for gpu in self.contexts.keys() & other.contexts.keys()
                if kind == "trap" or other.partitions.get(gpu) is self.partitions.get(gpu)
            ]
        for client in hit:
            client.error = client.error or FAULTS[kind]


class Daemon:
    def __init__(
        self,
        world: Registry,
        peer: Peer,
        node: str,
        gpus: list[Gpu],
        directory: str,
        protocol: int,
        multiuser: bool,
    ) -> None:
        self.world, self.peer = world, peer
        self.directory, self.protocol, self.multiuser = directory.rstrip("/"), protocol, multiuser
        self.node, self.gpus = node, gpus
        self.servers: dict[str, Server] = {}
        #: v2's defaults for servers yet to start: limits by the name they were given under, and threads.
        self.default_limits: dict[str, int] = {}
        self.default_pct = parse_percentage(peer.env.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "")) or 100.0
        self.default_priority = "0"
        self.inherited_limits = parse_limits(peer.env.get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", ""), self.gpus)
        self.switches = {"memacct": True, "context-share": True, "default_socket": True}
        self.switches.update(audit_log=False, force_polling=False)
        self.policy = {"timeslice": "default", "timeslice-yield-level": "unset"}
        self.quitting = self.dead = self.failed = False
        self.orders = self.obeyed = 0

    @property
    def evicts(self) -> bool:
        stopped = processes.state_and_parent(self.peer.pid)[0] == "T"
        return self.protocol == 3 and self.switches["memacct"] and not self.dead and not stopped

    def order(self, code: int, *arguments: object) -> None:
        """Have the daemon's process do something."""
        self.orders += 1
        if not self.dead:
            with contextlib.suppress(OSError):
                wire.send(self.peer.line, code, wire.fields(*arguments))

    def settle(self, peer: Peer) -> None:
        """Wait until every order so far has been carried out."""
        orders = self.orders
        self.world.wait(peer, lambda: self.dead or self.obeyed >= orders)

    def log(self, text: str) -> None:
        self.order(LOG, "", "control.log", _stamped("Control", self.peer.pid, text))

    def open(self, control: ControlSocket) -> None:
        token = secrets.token_hex(16)
        self.world.sockets[token] = control
        self.order(LISTEN, control.directory, token)

    def close(self, server: Server, namespace: str | None = None) -> None:
        for token, control in reversed(list(self.world.sockets.items())):
            if control.server is server and namespace in (None, control.namespace):
                del self.world.sockets[token]
                self.order(CLOSE, control.directory)

    def start(self, server: Server) -> None:
        """Begin to start a server. It has a pid, or has ended, a moment later."""
        self.servers[server.name] = self.world.servers[server.key] = server
        if self.protocol == 3:
            self.open(ControlSocket(self, server.directory(), server))
            for name in server.namespaces:
                self.open(ControlSocket(self, server.directory(name), server, name))
        self.order(SPAWN, server.key, server.uid)

    def start_for(self, uid: int) -> Server:
        """Begin to start the server that a client of the main socket gets."""
        server = Server(self, f"uid_{uid}", uid, self.gpus)
        default = server.namespaces["default"]
        default.thread_pct = self.default_pct
        default.pinned.update(self.inherited_limits or {})
        for name, size in self.default_limits.items():
            if gpu := hardware.find(name, self.gpus):
                default.pinned[gpu] = size
        self.start(server)
        return server

    def forget(self, server: Server, status: int) -> None:
        del self.servers[server.name], self.world.servers[server.key]
        self.failed |= bool(status) and self.quitting
        self.close(server)
        self.log(f"Server {server.pid} exited with status {status}")
        if self.quitting and not self.servers:
            self.order(EXIT)

    def quit(self, force: bool) -> None:
        if not self.quitting and not self.servers:
            self.order(EXIT)
        self.quitting = True
        for server in list(self.servers.values()):
            if force:
                server.end(0)
            else:
                server.drain()

    def died(self) -> None:
        """Its servers carry on for as long as they have clients."""
        self.dead = True
        self.world.daemons.remove(self)
        self.world.sockets = {
            token: control for token, control in self.world.sockets.items() if control.daemon is not self
        }
        for server in list(self.servers.values()):
            server.drain()


def _stamped(role: str, pid: int, text: str) -> str:
    return f"[{datetime.datetime.now().isoformat(' ', 'milliseconds')} {role} {pid}] {text}"
