"""Simulated GPUs, and the contexts that processes have on them."""

from __future__ import annotations

import collections
import random
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from slurm_fraction.core.sizes import MIB
from slurm_fraction.simulator.accounts import Account, Accounts
from slurm_fraction.simulator.settings import Settings
from slurm_fraction.simulator.timeslicer import Timeslicer

NAME = "NVIDIA H100 80GB HBM3 (simulated)"
CAPABILITY = (9, 0)
SM_COUNT = 132
SMS_PER_CHUNK = 8
CONTEXT_BYTES = 448 * MIB
#: The part of a context that NVML counts and an MPS limit does not. No figure is known: it is made up.
UNCOUNTED_MIB = 96
SERVER_BYTES = 30 * MIB
PAGE_BYTES = 2 * MIB
HISTORY_SIZE = 4000
#: NVML's codes for the compute mode.
DEFAULT, PROHIBITED, EXCLUSIVE_PROCESS = 0, 2, 3


class CudaProcess(Protocol):
    """What a GPU knows of a process that has a context on it."""

    pid: int
    job: int | None
    error: int
    thread_pct: float
    pinned: dict[Gpu, int]
    contexts: dict[Gpu, Context]

    @property
    def owner_pid(self) -> int: ...

    @property
    def server(self) -> object: ...


@dataclass(eq=False)
class Budget:
    """One cgroup's limits on one GPU, and what is charged to them. A `hard` of None is no limit."""

    soft: int = 0
    hard: int | None = None
    used: int = 0

    @property
    def limited(self) -> bool:
        return self.soft > 0 or self.hard is not None


@dataclass(eq=False)
class Context:
    """What one CUDA process has on one GPU."""

    client: CudaProcess
    gpu: Gpu
    #: `primary`, or `created` by cuCtxCreate.
    kind: str = "primary"
    #: Address to the bytes that the process asked for.
    lengths: dict[int, int] = field(default_factory=dict)
    #: Address to size and the budgets that were charged. The context's own cost is at address 0.
    blocks: dict[int, tuple[int, list[Budget]]] = field(default_factory=dict)
    references: int = 1
    peak: int = 0
    #: The work of all its kernels so far, in nanoseconds.
    launched: int = 0
    #: When a kernel was last seen to end. Infinite while one runs.
    worked_until: float = float("-inf")
    started: float = field(default_factory=time.time)
    ended: float | None = None
    #: The account of its process or its MPS server, if accounting mode was on when the context was made.
    account: Account | None = None

    @property
    def used(self) -> int:
        return sum(size for size, _ in self.blocks.values())

    @property
    def busy(self) -> bool:
        # This bridges the gaps between one kernel and the next.
        return not self.client.error and time.monotonic() - self.worked_until < 1

    def charge(self, address: int, size: int, budgets: list[Budget]) -> None:
        self.blocks[address] = size, budgets
        for budget in budgets:
            budget.used += size
        self.peak = max(self.peak, self.used)
        self.update_account()

    def update_account(self) -> None:
        if account := self.account:
            together = sum(context.used for context in self.gpu.contexts if context.account is account)
            account.peak = max(account.peak, together + SERVER_BYTES * (account.holder is not self.client))

    def free(self, address: int) -> None:
        size, budgets = self.blocks.pop(address)
        for budget in budgets:
            budget.used -= size

    def destroy(self) -> None:
        for address in list(self.blocks):
            self.free(address)
        self.ended = time.time()
        self.gpu.timeslicer.cancel(time.monotonic_ns(), self)
        self.gpu.contexts.remove(self)
        self.gpu.accounts.close(self.client.pid)
        del self.client.contexts[self.gpu]


@dataclass(eq=False)
class Gpu:
    node: str
    handle: int
    slurm_index: int
    minor: int
    bus: int
    uuid: str
    total: int
    compute_mode: int = DEFAULT
    capability: Sequence[int] = CAPABILITY
    persistent: bool = True
    mig: bool = False
    accounting: bool = False
    accounts: Accounts = field(default_factory=Accounts)
    lost: bool = False
    hung: bool = False
    contexts: list[Context] = field(default_factory=list)
    timeslicer: Timeslicer = field(default_factory=Timeslicer)
    #: The pids of the MPS servers that have this GPU open, and graphics processes with their bytes.
    servers: list[int] = field(default_factory=list)
    graphics: dict[int, int] = field(default_factory=dict)
    history: collections.deque[Context] = field(
        default_factory=lambda: collections.deque(maxlen=HISTORY_SIZE)
    )
    events: collections.deque[dict[str, Any]] = field(
        default_factory=lambda: collections.deque(maxlen=HISTORY_SIZE)
    )
    mixed_modes: bool = False
    peak_guaranteed: int = 0

    @property
    def bus_id(self) -> str:
        return f"00000000:{self.bus:02X}:00.0"

    @property
    def reserved(self) -> int:
        """What the driver keeps for itself: 512 MiB of 80 GiB."""
        return self.total // 160 // MIB * MIB

    @property
    def used(self) -> int:
        held = sum(context.used for context in self.contexts)
        return held + SERVER_BYTES * len(self.servers) + sum(self.graphics.values())

    @property
    def free(self) -> int:
        return max(0, self.total - self.reserved - self.used)

    def admits(self, pid: int) -> bool:
        """Whether the compute mode lets this process in. An MPS server counts once for all its clients."""
        others = {*self.servers, *(context.client.owner_pid for context in self.contexts)} - {pid}
        return self.compute_mode == DEFAULT or (self.compute_mode == EXCLUSIVE_PROCESS and not others)

    def note(self, event: str, client: CudaProcess, **detail: object) -> None:
        self.events.append(
            {"event": event, "time": time.time(), "pid": client.pid, "job": client.job, **detail}
        )

    def watch_modes(self) -> None:
        """Remember if work that shares an MPS server between jobs ever met work outside that server."""
        clients = [context.client for context in self.contexts]
        for server in {client.server for client in clients if client.server}:
            inside = [client for client in clients if client.server is server]
            shared = len({client.job for client in inside}) > 1 or any(c.thread_pct < 100 for c in inside)
            self.mixed_modes |= shared and len(inside) < len(clients)


def make_gpus(settings: Settings) -> dict[str, list[Gpu]]:
    """Each node's GPUs in NVML's order, which is by bus and the reverse of Slurm's."""
    chance = random.Random(settings.seed)
    nodes: dict[str, list[Gpu]] = {}
    for number, node in enumerate(settings.nodes):
        nodes[node] = [
            Gpu(
                node=node,
                handle=number * settings.gpus + index + 1,
                slurm_index=settings.minors.index(minor),
                minor=minor,
                bus=0x18 + 3 * index,
                uuid=f"GPU-{uuid.UUID(int=chance.getrandbits(128))}",
                total=settings.memory_mib * MIB,
            )
            for index, minor in enumerate(reversed(settings.minors))
        ]
    return nodes


def find(name: str, gpus: list[Gpu]) -> Gpu | None:
    """The GPU that an ordinal, a UUID or the start of one names."""
    if name.isascii() and name.isdigit():
        return gpus[int(name)] if int(name) < len(gpus) else None
    matches = [gpu for gpu in gpus if name.startswith("GPU-") and gpu.uuid.startswith(name)]
    return matches[0] if len(matches) == 1 else None


def select(names: str | None, gpus: list[Gpu]) -> list[Gpu]:
    """Apply `CUDA_VISIBLE_DEVICES`: the list ends, without an error, at its first invalid entry."""
    if names is None:
        return list(gpus)
    chosen: list[Gpu] = []
    for name in names.split(","):
        gpu = find(name.strip(), gpus)
        if gpu is None:
            break
        if gpu in chosen:
            return []
        chosen.append(gpu)
    return chosen
