"""What NVML answers."""

from __future__ import annotations

import struct
import time

from slurm_fraction.simulator import accounts, hardware
from slurm_fraction.simulator.cgroups import Cgroup
from slurm_fraction.simulator.hardware import Gpu
from slurm_fraction.simulator.limits import INVALID_ARGUMENT, NOT_FOUND, NOT_SUPPORTED
from slurm_fraction.simulator.monitor import Peer
from slurm_fraction.simulator.timeslicer import SECOND
from slurm_fraction.simulator.wire import Refusal, fields
from slurm_fraction.simulator.world import World, operation

NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST, OPERATING_SYSTEM = 4, 9, 15, 17
NO_LIMIT = 2**64 - 1


def _visible(world: World, peer: Peer) -> list[Gpu]:
    if not world.loaded_for(peer):
        raise Refusal(DRIVER_NOT_LOADED)
    return world.gpus_of(peer)


def responsive(world: World, peer: Peer, gpu: Gpu) -> Gpu:
    world.wait(peer, lambda: not gpu.hung)
    if gpu.lost:
        raise Refusal(GPU_IS_LOST)
    return gpu


def _gpu(world: World, peer: Peer, handle: str) -> Gpu:
    for gpu in _visible(world, peer):
        if gpu.handle == int(handle):
            return responsive(world, peer, gpu)
    raise Refusal(INVALID_ARGUMENT)


def _changeable(world: World, peer: Peer, handle: str) -> Gpu:
    if not peer.privileged:
        raise Refusal(NO_PERMISSION)
    return _gpu(world, peer, handle)


@operation("nvml.init")
@operation("nvml.count")
def _count(world: World, peer: Peer) -> str:
    return str(len(_visible(world, peer)))


@operation("nvml.version")
def _version(world: World, peer: Peer) -> str:
    return world.version


@operation("nvml.by_index")
def _by_index(world: World, peer: Peer, index: str) -> str:
    gpu = hardware.find(index, _visible(world, peer))
    if gpu is None:
        raise Refusal(INVALID_ARGUMENT)
    return str(responsive(world, peer, gpu).handle)


@operation("nvml.by_uuid")
def _by_uuid(world: World, peer: Peer, uuid: str) -> str:
    for gpu in _visible(world, peer):
        if gpu.uuid == uuid:
            return str(responsive(world, peer, gpu).handle)
    raise Refusal(NOT_FOUND)


@operation("nvml.by_bus_id")
def _by_bus_id(world: World, peer: Peer, bus_id: str) -> str:
    for gpu in _visible(world, peer):
        # The domain may have four digits or eight.
        if gpu.bus_id == bus_id.upper().zfill(len(gpu.bus_id)):
            return str(responsive(world, peer, gpu).handle)
    raise Refusal(NOT_FOUND)


def as_percent(share: float) -> int:
    """Rounded down, and 99 for a GPU that never rests."""
    return min(99, int(100 * share))


def utilization(gpu: Gpu) -> int:
    """The share of the last second in which any kernel ran, however few SMs it had."""
    now = time.monotonic_ns()
    return as_percent(sum(gpu.timeslicer.had(now - SECOND, now).values()))


@operation("nvml.fact")
def _fact(world: World, peer: Peer, handle: str, name: str) -> str:
    gpu = _gpu(world, peer, handle)
    if name == "utilization":
        if gpu.mig:
            raise Refusal(NOT_SUPPORTED)
        return fields(utilization(gpu), 0)
    if name == "index":
        return str(world.gpus_of(peer).index(gpu))
    facts = {
        "uuid": gpu.uuid,
        "name": hardware.NAME,
        "minor": gpu.minor,
        "bus": gpu.bus,
        "compute_mode": gpu.compute_mode,
        "persistence": int(gpu.persistent),
        "accounting": int(gpu.accounting),
        "accounting_size": accounts.REPORTED_SIZE,
        "mig": int(gpu.mig),
        "capability": fields(*gpu.capability),
    }
    return str(facts[name])


@operation("nvml.set_compute_mode")
def set_compute_mode(world: World, peer: Peer, handle: str, mode: str) -> str:
    if int(mode) not in (hardware.DEFAULT, hardware.PROHIBITED, hardware.EXCLUSIVE_PROCESS):
        raise Refusal(INVALID_ARGUMENT)
    _changeable(world, peer, handle).compute_mode = int(mode)
    return ""


@operation("nvml.set_accounting")
def _set_accounting(world: World, peer: Peer, handle: str, on: str) -> str:
    gpu = _changeable(world, peer, handle)
    gpu.accounting = on != "0"
    if not gpu.accounting:
        gpu.accounts.running.clear()
    return ""


@operation("nvml.memory")
def _memory(world: World, peer: Peer, handle: str) -> str:
    gpu = _gpu(world, peer, handle)
    return fields(gpu.total, gpu.free, gpu.total - gpu.free)


def memory_seen(world: World, pid: int, gpu: Gpu) -> tuple[int, int, int, int]:
    """Total, reserved, free and used, as the limit on the process's own cgroup makes them look."""
    budget = next(iter(world.budgets(pid, gpu)), None)
    if budget is None or budget.hard is None:
        return gpu.total, gpu.reserved, gpu.free, gpu.used
    return budget.hard, 0, max(0, min(budget.hard - budget.used, gpu.free)), budget.used


@operation("nvml.memory_v2")
def _memory_v2(world: World, peer: Peer, handle: str) -> str:
    return fields(*memory_seen(world, peer.pid, _gpu(world, peer, handle)))


@operation("nvml.processes")
def _processes(world: World, peer: Peer, handle: str, kind: str) -> str:
    gpu = _gpu(world, peer, handle)
    clients = {context.client.pid: context.used for context in gpu.contexts if context.client.server}
    # A client is in both lists, so adding them up counts it twice.
    compute = dict.fromkeys(gpu.servers, hardware.SERVER_BYTES)
    compute.update((context.client.pid, context.used) for context in gpu.contexts)
    listed = list({"Compute": compute, "MPSCompute": clients, "Graphics": gpu.graphics}[kind].items())
    if [int(part) for part in world.version.split(".")[:2]] < [535, 104]:
        # These releases write longer records than their callers read.
        written = b"".join(struct.pack("I4xQqQ", pid, used, -1, 0) for pid, used in listed)
        listed = [struct.unpack_from("I4xQ", written, 24 * at) for at in range(len(listed))]
    return fields(len(listed), *(number for pair in listed for number in pair))


@operation("nvml.samples")
def _samples(world: World, peer: Peer, handle: str, since: str) -> str:
    gpu, now = _gpu(world, peer, handle), time.time_ns() // 1000
    if gpu.mig:
        raise Refusal(NOT_SUPPORTED)
    # A client's work is credited to its server.
    clock = time.monotonic_ns()
    shares = gpu.timeslicer.had(clock - 1000 * (now - int(since)), clock) if int(since) < now else {}
    if not shares:
        raise Refusal(NOT_FOUND)
    rows = [(pid, now, as_percent(share)) for pid, share in shares.items()]
    # The vendor's buffer also holds entries that mean nothing.
    rows.append((0, 0, 2**32 - 1))
    return fields(len(rows), *(number for row in rows for number in row))


def _accounts(world: World, peer: Peer, handle: str) -> accounts.Accounts:
    gpu = _gpu(world, peer, handle)
    if not gpu.accounting:
        raise Refusal(NOT_SUPPORTED)
    return gpu.accounts


@operation("nvml.accounted")
def _accounted(world: World, peer: Peer, handle: str) -> str:
    kept = _accounts(world, peer, handle)
    hides_ended = world.in_pid_namespace and world.settings.branch >= 570
    pids = [*(() if hides_ended else kept.ended), *kept.running]
    return fields(len(pids), *pids)


@operation("nvml.account")
def _account(world: World, peer: Peer, handle: str, pid: str) -> str:
    account = _accounts(world, peer, handle).find(int(pid))
    if not account:
        raise Refusal(NOT_FOUND)
    seconds = (account.ended or time.time()) - account.started
    return fields(
        min(100, int(100 * account.launched / SECOND / max(seconds, 0.05))),
        account.peak,
        int(1000 * seconds) if account.ended else 0,
        int(account.started * 1e6),
        int(not account.ended),
    )


def _limitable(world: World, gpu: Gpu, path: str) -> Cgroup:
    group = world.trees[gpu.node].find(path) if path.startswith("/") else None
    if gpu.mig:
        raise Refusal(NOT_SUPPORTED)
    if group is None:
        raise Refusal(OPERATING_SYSTEM)
    return group


@operation("nvml.set_limits")
def set_limits(world: World, peer: Peer, handle: str, path: str, soft: str, hard: str) -> str:
    gpu = _changeable(world, peer, handle)
    group = _limitable(world, gpu, path)
    floor, ceiling = (gpu.total if int(size) == NO_LIMIT else int(size) for size in (soft, hard))
    if not floor <= ceiling <= gpu.total:
        raise Refusal(INVALID_ARGUMENT)
    world.backend.set(group, gpu, floor, None if int(hard) == NO_LIMIT else ceiling)
    gpu.peak_guaranteed = max(gpu.peak_guaranteed, guaranteed(world, gpu))
    return ""


def guaranteed(world: World, gpu: Gpu) -> int:
    """The sum of the soft limits that bind the processes now on this GPU."""
    shown = (world.budgets(context.client.pid, gpu)[:1] for context in gpu.contexts)
    return sum(budget.soft for budget in {budget for budgets in shown for budget in budgets})


@operation("nvml.get_limits")
def get_limits(world: World, peer: Peer, handle: str, path: str) -> str:
    gpu = _gpu(world, peer, handle)
    budget = world.backend.shown(_limitable(world, gpu, path), gpu)
    if budget is None:
        raise Refusal(NOT_SUPPORTED)
    return fields(budget.soft, NO_LIMIT if budget.hard is None else budget.hard, budget.used)
