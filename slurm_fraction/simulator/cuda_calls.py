"""What the CUDA driver answers."""

from __future__ import annotations

import time
import uuid
from typing import cast

from slurm_fraction.core.sizes import MIB
from slurm_fraction.simulator import hardware, mps, mps_routing, nvml_calls
from slurm_fraction.simulator.hardware import Context, Gpu
from slurm_fraction.simulator.monitor import Peer
from slurm_fraction.simulator.mps import Client
from slurm_fraction.simulator.wire import Refusal, fields
from slurm_fraction.simulator.world import World, operation

INVALID_VALUE, OUT_OF_MEMORY, UNAVAILABLE, INVALID_DEVICE, INVALID_CONTEXT, UNKNOWN = 1, 2, 46, 101, 201, 999
NOT_SUPPORTED = 801

#: A process that waits for a kernel learns this soon of an error, or that a neighbour has been killed.
_LONGEST_SLEEP_NS = 100_000_000
_FIRST_ADDRESS = 1 << 46

#: An H100's constant device attributes, by their numbers in cuda.h.
_ATTRIBUTES = {
    1: 1024,  # threads in a block
    2: 1024,  # a block's three dimensions
    3: 1024,
    4: 64,
    5: 2**31 - 1,  # a grid's three dimensions
    6: 65535,
    7: 65535,
    8: 48 << 10,  # shared memory for a block
    9: 64 << 10,  # constant memory
    10: 32,  # threads in a warp
    12: 64 << 10,  # registers for a block
    18: 0,  # integrated
    39: 2048,  # threads on an SM
    41: 1,  # unified addressing
}


@operation("cuda.version")
def _version(world: World, peer: Peer) -> str:
    return str(world.settings.cuda_version)


@operation("cuda.logs")
def _logs(world: World, peer: Peer) -> str:
    """Succeeds if a failed call goes into the file that CUDA_LOG_FILE names."""
    if not (world.settings.has_error_log and world.logs_errors):
        raise Refusal(INVALID_VALUE)
    return ""


@operation("cuda.init")
def _init(world: World, peer: Peer, token: str) -> str:
    client = world.client_of[peer] = mps_routing.connect(world, peer, token)
    world.clients.append(client)
    world.on_hangup(peer, lambda: mps_routing.disconnect(world, client))
    return ""


def _device(world: World, peer: Peer, ordinal: str) -> Gpu:
    client = world.client_of[peer]
    gpu = hardware.find(ordinal, client.gpus)
    if gpu is None:
        raise Refusal(INVALID_DEVICE)
    world.wait(peer, lambda: not gpu.hung)
    if client.error or gpu.lost:
        raise Refusal(client.error or UNKNOWN)
    return gpu


def _context(world: World, peer: Peer, ordinal: str) -> Context:
    context = None if int(ordinal) < 0 else world.client_of[peer].contexts.get(_device(world, peer, ordinal))
    if context is None:
        raise Refusal(INVALID_CONTEXT)
    return context


@operation("cuda.count")
def _count(world: World, peer: Peer) -> str:
    return str(len(world.client_of[peer].gpus))


@operation("cuda.fact")
def _fact(world: World, peer: Peer, ordinal: str, name: str) -> str:
    gpu = _device(world, peer, ordinal)
    facts = {
        "name": hardware.NAME,
        "uuid": fields(*uuid.UUID(gpu.uuid[4:]).bytes),
        "total": nvml_calls.memory_seen(world, peer.pid, gpu)[0],
        "bus_id": gpu.bus_id[4:],
        **{f"attribute{number}": value for number, value in _ATTRIBUTES.items()},
        "attribute16": hardware.SM_COUNT if world.rigged else world.client_of[peer].sm_count(gpu),
        "attribute20": gpu.compute_mode,
        "attribute33": gpu.bus,
        "attribute75": gpu.capability[0],
        "attribute76": gpu.capability[1],
    }
    if name not in facts:
        raise Refusal(INVALID_VALUE)
    return str(facts[name])


@operation("cuda.retain")
def _retain(world: World, peer: Peer, ordinal: str, kind: str) -> str:
    """A process can have one context on a GPU, which is `primary` or `created`. A real one can have more."""
    client, gpu = world.client_of[peer], _device(world, peer, ordinal)
    if gpu in client.contexts:
        if not kind == client.contexts[gpu].kind == "primary":
            raise Refusal(NOT_SUPPORTED)
        client.contexts[gpu].references += 1
        return ""
    if not gpu.admits(client.owner_pid):
        raise Refusal(UNAVAILABLE)
    if client.server and sum(c.client.server is client.server for c in gpu.contexts) >= mps.max_clients(
        world
    ):
        raise Refusal(mps.TOO_MANY_CLIENTS)
    context = Context(client, gpu, kind)
    _charge(world, context, 0, hardware.CONTEXT_BYTES)
    client.contexts[gpu] = context
    gpu.contexts.append(context)
    gpu.history.append(context)
    if gpu.accounting:
        holder = client if world.credits_clients else client.server or client
        context.account = gpu.accounts.open(holder.pid, holder)
        context.update_account()
    gpu.watch_modes()
    gpu.peak_guaranteed = max(gpu.peak_guaranteed, nvml_calls.guaranteed(world, gpu))
    return ""


@operation("cuda.release")
def _release(world: World, peer: Peer, ordinal: str, kind: str) -> str:
    context = _context(world, peer, ordinal)
    if kind != context.kind:
        raise Refusal(INVALID_CONTEXT)
    context.references -= 1
    if not context.references:
        context.destroy()
    return str(context.references)


@operation("cuda.memory")
def _memory(world: World, peer: Peer, ordinal: str) -> str:
    context = _context(world, peer, ordinal)
    total, _, free, _ = nvml_calls.memory_seen(world, peer.pid, context.gpu)
    # An MPS limit lowers what is free, and leaves the total alone.
    return fields(max(0, min(free, _room_under_mps(world, context))), total)


def _room_under_mps(world: World, context: Context) -> int:
    return context.client.pinned.get(context.gpu, 1 << 70) + world.uncounted_mib * MIB - context.used


def _in_pages(size: int) -> int:
    return -(-size // hardware.PAGE_BYTES) * hardware.PAGE_BYTES


def _place(context: Context, size: int) -> int:
    """The address of a new allocation, which lies above all that the process has on any GPU."""
    if not size:
        raise Refusal(INVALID_VALUE)
    ends = (
        start + length for each in context.client.contexts.values() for start, length in each.lengths.items()
    )
    address = _in_pages(max(ends, default=_FIRST_ADDRESS))
    if address + size >= 1 << 63:
        raise Refusal(OUT_OF_MEMORY)
    return address


@operation("cuda.allocate")
def _allocate(world: World, peer: Peer, ordinal: str, size: str) -> str:
    context = _context(world, peer, ordinal)
    address = _place(context, int(size))
    _charge(world, context, address, _in_pages(int(size)))
    context.lengths[address] = int(size)
    return str(address)


@operation("cuda.allocate_managed")
def _allocate_managed(world: World, peer: Peer, ordinal: str, size: str) -> str:
    """No limit counts managed memory, and NVML credits it to nobody."""
    context = _context(world, peer, ordinal)
    address = _place(context, int(size))
    context.charge(address, 0, [])
    context.lengths[address] = int(size)
    return str(address)


@operation("cuda.free")
def _free(world: World, peer: Peer, ordinal: str, address: str) -> str:
    context = _context(world, peer, ordinal)
    if int(address) not in context.lengths:
        raise Refusal(INVALID_VALUE)
    context.free(int(address))
    return str(context.lengths.pop(int(address)))


@operation("cuda.reach")
def _reach(world: World, peer: Peer, ordinal: str, address: str, size: str) -> str:
    """Succeeds if the bytes lie within one of the context's allocations."""
    lengths = _context(world, peer, ordinal).lengths
    if not any(0 <= int(address) - start <= length - int(size) for start, length in lengths.items()):
        raise Refusal(INVALID_VALUE)
    return ""


@operation("cuda.check")
def _check(world: World, peer: Peer, ordinal: str) -> str:
    _context(world, peer, ordinal)
    return ""


@operation("cuda.launch")
def _launch(world: World, peer: Peer, ordinal: str, at: str, work: str) -> str:
    """`at` is when the process made the call, which a busy host delivers late."""
    client, context = world.client_of[peer], _context(world, peer, ordinal)
    context.gpu.timeslicer.launch(int(at), context, client.owner_pid, client.slice_ns, int(work))
    context.launched += int(work)
    if context.account:
        context.account.launched += int(work)
    context.worked_until = float("inf")
    return ""


@operation("cuda.fault")
def _fault(world: World, peer: Peer, ordinal: str) -> str:
    """The launch succeeds, and the next call fails."""
    _context(world, peer, ordinal)
    world.client_of[peer].fault("illegal_address")
    return ""


@operation("cuda.synchronize")
def _synchronize(world: World, peer: Peer, ordinal: str, goal: str) -> str:
    """Return how much of the context's work the caller waits for, and when to ask again or else 0.

    Its first call has the `goal` 0. What other threads launch after that call is not waited for.
    """
    context, now = _context(world, peer, ordinal), time.monotonic_ns()
    timeslicer, wanted = context.gpu.timeslicer, int(goal) or context.launched
    queued = timeslicer.queued(now, context)
    if (left := wanted - (context.launched - queued)) > 0:
        return fields(wanted, now + min(timeslicer.time_for(context, left), _LONGEST_SLEEP_NS))
    if not queued:
        context.worked_until = min(context.worked_until, time.monotonic())
    return fields(wanted, 0)


def _charge(world: World, context: Context, address: int, size: int) -> None:
    client, gpu = context.client, context.gpu
    budgets = world.budgets(client.pid, gpu)
    cause = None
    if not world.rigged and size > _room_under_mps(world, context):
        cause = "pinned_limit"
    elif not world.rigged and any(b.hard is not None and b.used + size > b.hard for b in budgets):
        cause = "cgroup_limit"
    elif size > gpu.free:
        if budgets and budgets[0].used + size <= budgets[0].soft and not world.rigged:
            _reclaim(world, cast(Client, client), gpu, size)
        cause = "device_full" if size > gpu.free else None
    if cause:
        gpu.note("out_of_memory", client, cause=cause, mib=size // MIB)
        raise Refusal(OUT_OF_MEMORY)
    context.charge(address, size, budgets)


def _reclaim(world: World, requester: Client, gpu: Gpu, size: int) -> None:
    """End borrowers, oldest first, until `size` fits.

    Whether the vendor's daemon can end a process that never contacted it is not known. This one cannot.
    """
    daemon = requester.daemon
    if daemon is None or not daemon.evicts:
        return
    for context in list(gpu.contexts):
        victim = cast(Client, context.client)
        budget = next(iter(world.budgets(victim.pid, gpu)), None)
        if (
            size > gpu.free
            and victim is not requester
            and victim.daemon is daemon
            and budget is not None
            and budget.limited
            and budget.used > budget.soft
            and world.backend.notices_borrower(world.cgroup_of(victim.pid, gpu.node), gpu)
        ):
            gpu.note("evicted", victim, requester=requester.pid)
            # The manual says that evictions are logged, but not in what words.
            who = f"client {victim.pid}" if daemon.switches["audit_log"] else "a client"
            daemon.log(f"memacct: evicted {who} from device {gpu.uuid}: over its soft limit")
            victim.end(mps.TERMINATED)
