"""Checks of what a memory limit counts and shows. See `runner.CHECKS` for what each claims."""

from __future__ import annotations

from pathlib import Path

from slurm_fraction.node.limit.burst import TOLERANCE_MIB
from slurm_fraction.node.limit.verdict import LIMITED_TOLERANCE_MIB
from slurm_fraction.nvidia.client import Client
from slurm_fraction.nvidia.trial import CONTEXT_MIB
from slurm_fraction.site.selftest.bench import LIMIT_MIB, MANAGED_MIB, STEP_LIMIT_MIB, Bench, Failed, require
from slurm_fraction.site.selftest.mps_checks import require_limit


def excess_when_full(bench: Bench, client: Client, tolerance_mib: int = LIMITED_TOLERANCE_MIB) -> str:
    held = require_limit(client)
    if not (seen := bench.device.processes().get(client.pid)):
        raise Failed("NVML does not say what the process holds")
    found = f"NVML counts {seen} MiB ({seen - LIMIT_MIB:+}) once {held} are allocated under {LIMIT_MIB}"
    require(seen <= LIMIT_MIB + tolerance_mib, found)
    return found


def full(bench: Bench) -> str:
    client = bench.client(bench.mps2().daemon.pipe_dir)
    client.info()
    if client.pid in bench.device.mps_clients():
        return excess_when_full(bench, client)
    return f"{excess_when_full(bench, client, TOLERANCE_MIB)}; it lists no MPS client"


def variable(bench: Bench) -> str:
    limit = {"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": f"0={LIMIT_MIB}M"}
    pipes = bench.mps2(None, multiuser=bench.features.multiuser).daemon.pipe_dir
    return f"got {require_limit(bench.client(pipes, env=limit))} of {LIMIT_MIB} MiB"


def step(bench: Bench) -> str:
    limit = {"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": f"0={STEP_LIMIT_MIB}M"}
    user, pipes = bench.user, bench.mps2(multiuser=bench.features.multiuser).daemon.pipe_dir
    held = require_limit(bench.client(pipes, user=user, env=limit), STEP_LIMIT_MIB)
    return f"got {held} of {STEP_LIMIT_MIB} MiB, where the daemon allows {LIMIT_MIB}"


def live_server(bench: Bench) -> str:
    mps = bench.mps2(None)
    bench.client(mps.daemon.pipe_dir).info()
    require(mps.servers(), "the process did not become a client")
    mps.limit_running_servers([LIMIT_MIB])
    require_limit(bench.client(mps.daemon.pipe_dir))
    return f"it shows {mps.server_limit(mps.servers()[0], 0)}"


def asynchronous(bench: Bench) -> str:
    return f"got {require_limit(bench.client(bench.mps2().daemon.pipe_dir), allocator='async')} MiB"


def virtual(bench: Bench) -> str:
    return f"got {require_limit(bench.client(bench.mps2().daemon.pipe_dir), allocator='virtual')} MiB"


def managed_past_limit(bench: Bench, client: Client) -> str:
    """Say whether managed memory gets past the client's limit, which must be `MANAGED_MIB`."""
    client.info()
    if not client.takes(MANAGED_MIB, "managed"):
        return "no"
    shown = bench.device.processes().get(client.pid) or 0
    return f"yes: it got {MANAGED_MIB} MiB beside its context under {MANAGED_MIB}, and NVML shows {shown}"


def managed(bench: Bench) -> str:
    return managed_past_limit(bench, bench.client(bench.mps2(MANAGED_MIB).daemon.pipe_dir))


def shown(bench: Bench) -> str:
    info = bench.client(bench.mps2().daemon.pipe_dir).info()
    found = f"free is {info.free_mib} MiB and total {info.total_mib} under a limit of {LIMIT_MIB}"
    # SLURM_FRACTION_SHARE assumes that the total is the whole GPU's.
    require(LIMIT_MIB - CONTEXT_MIB <= info.free_mib <= LIMIT_MIB < info.total_mib, found)
    return found


def require_first_device(bench: Bench, pipes: Path) -> str:
    found = bench.client(pipes, env={"CUDA_VISIBLE_DEVICES": "0"}).info().uuid
    require(found == bench.device.uuid, f"device 0 is {found}")
    return f"NVML's index is {bench.device.index}"


def number(bench: Bench) -> str:
    return require_first_device(bench, bench.mps2().daemon.pipe_dir)
