"""All simulated state, and the processes that call on it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar
from weakref import WeakKeyDictionary

from slurm_fraction.simulator import hardware, limits, processes
from slurm_fraction.simulator.cgroups import HOST_ROOT, OUTSIDE, Cgroup, HostTree, Tree
from slurm_fraction.simulator.hardware import Gpu
from slurm_fraction.simulator.monitor import Peer
from slurm_fraction.simulator.mps import Client, Registry
from slurm_fraction.simulator.settings import NODE_VARIABLE, Settings

#: Takes the world, the caller and the request's arguments. Returns the reply's text, or None for no reply.
Operation = Callable[..., "str | None"]
OPERATIONS: dict[str, Operation] = {}
_Function = TypeVar("_Function", bound=Operation)


def operation(name: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        OPERATIONS[name] = function
        return function

    return register


@dataclass
class NodeJob:
    """A job on one node. It exists from its first step's start to its last step's end."""

    steps: list[str] = field(default_factory=list)
    #: Every GPU that one of its tasks has been given.
    gpus: list[Gpu] = field(default_factory=list)


class World(Registry):
    def __init__(self, root: Path, settings: Settings) -> None:
        super().__init__(settings)
        self.gpus = hardware.make_gpus(settings)
        self.host_tree = HostTree(HOST_ROOT, "", settings.backend) if settings.real_cgroups else None
        self.trees = {
            node: self.host_tree or Tree(root / "cgroup" / node, node, settings.backend)
            for node in settings.nodes
        }
        self.backend = limits.Dmem() if settings.backend == "dmem" else limits.Misc()
        self.memberships = processes.Memberships(settings.seed)
        self.jobs: dict[tuple[str, int], NodeJob] = {}
        self.clients: list[Client] = []
        self.client_of: WeakKeyDictionary[Peer, Client] = WeakKeyDictionary()
        self.unloaded: set[str] = set()
        self.rigged = False
        self.credits_clients = False
        self.in_pid_namespace = False
        self.logs_errors = True
        self.constrain_devices = True
        self.unsafe_kill = "harmless"
        self.version = settings.version
        self.server_start_seconds = 0.0
        self.uncounted_mib = hardware.UNCOUNTED_MIB

    def node_of(self, pid: int, env: dict[str, str] | None = None) -> str:
        """A job's node, else the one that the process or its nearest ancestor names, else the first."""
        membership = self.memberships.of(pid)
        if membership:
            return membership.node
        named = (env or {}).get(NODE_VARIABLE)
        while named is None and pid > 1 and len(self.gpus) > 1:
            named = (
                f"\0{processes.proc_text(pid, 'environ')}".partition(f"\0{NODE_VARIABLE}=")[2].split("\0")[0]
                or None
            )
            pid = processes.state_and_parent(pid)[1]
        return named if named and named in self.gpus else self.settings.nodes[0]

    def loaded_for(self, peer: Peer) -> bool:
        return not self.unloaded or self.node_of(peer.pid, peer.env) not in self.unloaded

    def gpus_of(self, peer: Peer) -> list[Gpu]:
        """The GPUs whose device files the caller may open, in NVML's order."""
        membership, node = self.memberships.of(peer.pid), self.node_of(peer.pid, peer.env)
        if node in self.unloaded:
            return []
        if membership is None or membership.gpus is None or not self.constrain_devices:
            return list(self.gpus[node])
        return [gpu for gpu in self.gpus[node] if gpu in membership.gpus]

    def usable(self, peer: Peer) -> list[Gpu]:
        return [gpu for gpu in self.gpus_of(peer) if not gpu.mig and not gpu.lost]

    def cgroup_of(self, pid: int, node: str) -> Cgroup:
        if self.host_tree:
            return self.host_tree.of(pid)
        membership = self.memberships.of(pid)
        if membership and membership.cgroup and not membership.cgroup.removed:
            return membership.cgroup
        root = self.trees[node].root
        return root.children.get(OUTSIDE, root)

    def budgets(self, pid: int, gpu: Gpu) -> list[hardware.Budget]:
        """The cgroup limits that bind this process on this GPU."""
        if not self.settings.has_v3 or gpu.mig:
            return []
        return self.backend.charged(self.cgroup_of(pid, gpu.node), gpu)
