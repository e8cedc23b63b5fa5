"""All simulated state, and the processes that call on it."""

from __future__ import annotations

import select
import socket
import struct
import threading
from collections.abc import Callable
from os import geteuid
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from slurm_fraction.simulator import hardware, limits, seats
from slurm_fraction.simulator.cgroups import HOST_ROOT, OUTSIDE, Cgroup, HostTree, Tree
from slurm_fraction.simulator.hardware import Gpu
from slurm_fraction.simulator.settings import NODE_VARIABLE, Settings

if TYPE_CHECKING:
    from slurm_fraction.simulator.mps import Client, Daemon, Door, Server
    from slurm_fraction.simulator.slurm_steps import Job

#: Takes the world, the caller and the request's arguments. Returns the reply's text, or None for no reply.
Operation = Callable[..., "str | None"]
OPERATIONS: dict[str, Operation] = {}
_Function = TypeVar("_Function", bound=Operation)


def operation(name: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        OPERATIONS[name] = function
        return function

    return register


class Peer:
    """The process at the other end of one line."""

    def __init__(self, line: socket.socket) -> None:
        self.line = line
        credentials = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.pid, self.uid, _ = (int(number) for number in struct.unpack("iII", credentials))
        self.env: dict[str, str] = {}
        self.client: Client | None = None
        self.daemon: Daemon | None = None

    @property
    def privileged(self) -> bool:
        """Whoever runs the simulator is root on its nodes."""
        return self.uid in (0, geteuid())

    @property
    def gone(self) -> bool:
        poll = select.poll()
        poll.register(self.line, select.POLLRDHUP)
        return bool(poll.poll(0))


class World:
    def __init__(self, root: Path, settings: Settings) -> None:
        self.settings = settings
        #: Held by whoever reads or changes anything here.
        self.changed = threading.Condition()
        self.gpus = hardware.make_gpus(settings)
        self.host_tree = HostTree(HOST_ROOT, "", settings.backend) if settings.real_cgroups else None
        self.trees = {
            node: self.host_tree or Tree(root / "cgroup" / node, node, settings.backend)
            for node in settings.nodes
        }
        self.backend = limits.Dmem() if settings.backend == "dmem" else limits.Misc()
        self.seating = seats.Seating(settings.seed)
        self.jobs: dict[tuple[str, int], Job] = {}
        self.clients: list[Client] = []
        self.daemons: list[Daemon] = []
        self.doors: dict[str, Door] = {}
        self.servers: dict[str, Server] = {}
        self.unloaded: set[str] = set()
        self.rigged = False
        self.credits_clients = False
        self.constrain_devices = True
        self.unsafe_kill = "harmless"
        self.version = settings.version
        self.server_start_seconds = 0.0
        self.uncounted_mib = hardware.UNCOUNTED_MIB
        self.waiting: set[Peer] = set()
        self.calls = 0
        self.cpu_seconds = 0.0
        self._farewells: dict[int, Callable[[], None]] = {}
        self._lines = select.poll()

    def on_hangup(self, peer: Peer, farewell: Callable[[], None]) -> None:
        self._farewells[peer.line.fileno()] = farewell
        self._lines.register(peer.line, select.POLLRDHUP)

    def hung_up(self, descriptor: int) -> None:
        farewell = self._farewells.pop(descriptor, None)
        if farewell:
            self._lines.unregister(descriptor)
            farewell()
            self.changed.notify_all()

    def reap(self) -> None:
        """Notice every death now, so that no request meets a dead process's memory."""
        for descriptor, _ in self._lines.poll(0):
            self.hung_up(descriptor)

    def wait(self, peer: Peer, condition: Callable[[], object]) -> None:
        """Keep a caller waiting, for ever if need be, while the others are served."""
        while not condition():
            self.waiting.add(peer)
            self.changed.wait(0.1)
            self.waiting.discard(peer)
            if peer.gone:
                raise ConnectionResetError("the caller hung up")
            self.reap()

    def node_of(self, pid: int, env: dict[str, str] | None = None) -> str:
        """A job's node, else the one that the process or its nearest ancestor names, else the first."""
        seat = self.seating.of(pid)
        if seat:
            return seat.node
        named = (env or {}).get(NODE_VARIABLE)
        while named is None and pid > 1 and len(self.gpus) > 1:
            named = (
                f"\0{seats.proc_text(pid, 'environ')}".partition(f"\0{NODE_VARIABLE}=")[2].split("\0")[0]
                or None
            )
            pid = seats.state_and_parent(pid)[1]
        return named if named and named in self.gpus else self.settings.nodes[0]

    def loaded_for(self, peer: Peer) -> bool:
        return not self.unloaded or self.node_of(peer.pid, peer.env) not in self.unloaded

    def gpus_of(self, peer: Peer) -> list[Gpu]:
        """The GPUs whose device files the caller may open, in NVML's order."""
        seat, node = self.seating.of(peer.pid), self.node_of(peer.pid, peer.env)
        if node in self.unloaded:
            return []
        if seat is None or seat.gpus is None or not self.constrain_devices:
            return list(self.gpus[node])
        return [gpu for gpu in self.gpus[node] if gpu in seat.gpus]

    def cgroup_of(self, pid: int, node: str) -> Cgroup:
        if self.host_tree:
            return self.host_tree.of(pid)
        seat = self.seating.of(pid)
        if seat and seat.cgroup and not seat.cgroup.removed:
            return seat.cgroup
        root = self.trees[node].root
        return root.children.get(OUTSIDE, root)

    def budgets(self, pid: int, gpu: Gpu) -> list[hardware.Budget]:
        """The cgroup limits that bind this process on this GPU."""
        if not self.settings.has_v3 or gpu.mig:
            return []
        return self.backend.charged(self.cgroup_of(pid, gpu.node), gpu)
