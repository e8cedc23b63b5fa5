"""Checks of how servers share a GPU and take over from each other. See `runner.CHECKS` for the claims."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from pathlib import Path

from slurm_fraction.core.config import SmPartition
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.nvidia.client import Client
from slurm_fraction.nvidia.cuda import ILLEGAL_ADDRESS
from slurm_fraction.nvidia.daemon import COMMAND_TIMEOUT
from slurm_fraction.nvidia.mps3 import Mps3
from slurm_fraction.site.selftest.bench import Bench, require

#: For how long the kernel that is timed needs the GPU.
_WORK_SECONDS = 0.2
_CROWD = 4


def _ready(client: Client) -> Client:
    """Have a client create its context and compile the kernel, so that neither is timed."""
    client.launch(0.001)
    require(client.error() is None, "a process could not run a kernel")
    return client


def _slowdown(timed: Client, others: Sequence[Client]) -> float:
    """How many times as long a kernel takes while these processes have work."""
    for other in others:
        other.launch(6 * _WORK_SECONDS)
    began = time.monotonic()
    timed.launch(_WORK_SECONDS)
    failure, seconds = timed.error(), time.monotonic() - began
    require(not any([failure, *(other.error() for other in others)]), "a kernel failed")
    return seconds / _WORK_SECONDS


def _own_server(mps: Mps3, uuid: str, name: str, sm_pct: int | None = None) -> Path:
    mps.create_server(name, [uuid])
    mps.ensure_namespace(name, name, sm_pct, None)
    return mps.namespace_dir(name, name)


def _two_jobs(bench: Bench) -> list[Path]:
    """The pipe directories of two `timeslice` jobs."""
    if not bench.features.v3:
        return [bench.mps2().daemon.pipe_dir for _ in range(2)]
    mps = bench.mps3()
    return [_own_server(mps, bench.device.uuid, name) for name in ("j1", "j2")]


def turns(bench: Bench) -> str:
    single, crowded = _two_jobs(bench)
    timed, crowd = _ready(bench.client(single)), [_ready(bench.client(crowded)) for _ in range(_CROWD)]
    # The factor is 2 if each job gets a turn, and 5 if each process does. A busy host can only raise it, so a
    # high factor is measured again.
    for _ in range(3):
        if (factor := _slowdown(timed, crowd)) < 3.5:
            break
    found = f"a kernel took {factor:.1f} times as long beside a job of {_CROWD} processes"
    require(factor < 3.5, found)
    return found


def weights(bench: Bench) -> str:
    mps = bench.mps3(weights=True)
    mps.set_timeslice("long")
    pipes = [_own_server(mps, bench.device.uuid, name) for name in ("light", "heavy")]
    shortest = mps.ensure_turn("light", 1)
    mps.weigh_server("heavy", min(100, 4 * shortest))
    light, heavy = (_ready(bench.client(each)) for each in pipes)
    # The factor is 5 if the turns are in the ratio 1 to 4, and 2 if they are equal.
    factor = _slowdown(light, [heavy])
    found = f"with {shortest}% of a slice, a kernel took {factor:.1f} times as long beside 4 times that"
    require(factor > 3.5, found)
    return found


def remainder(bench: Bench) -> str:
    mps, uuid = bench.mps3(weights=True), bench.device.uuid
    mps.create_server("s", [uuid])
    wanted = [SmPartition("one", chunks=1), SmPartition("rest", chunks=1, include_remainder=True)]
    counts = []
    for partition in mps.ensure_partitions("s", uuid, wanted):
        mps.ensure_namespace("s", partition.name, None, None)
        mps.bind_partition("s", partition.name, uuid, partition.name)
        counts.append(bench.client(mps.namespace_dir("s", partition.name)).info().sm_count)
    whole = bench.client().info().sm_count
    found = f"the partitions have {counts[0]} and {counts[1]} of {whole} SMs"
    require(sum(counts) == whole, found)
    return found


def link(bench: Bench) -> str:
    """Each server has an SM ceiling of its own, which shows whose client a process is."""
    way, clients = bench.new_path(), []
    bench.callback(way.unlink, missing_ok=True)
    for percent in (25, 50):
        if bench.features.v3:
            pipes = _own_server(bench.mps3(), bench.device.uuid, "j1", percent)
        else:
            daemon = bench.mps2().daemon
            daemon.command(stdin=f"set_default_active_thread_percentage {percent}\n")
            pipes = daemon.pipe_dir
        way.unlink(missing_ok=True)
        way.symlink_to(os.path.relpath(pipes, way.parent))
        clients.append(bench.client(way))
        clients[-1].info()
    # Any user can read /proc/net/unix, and the name of a job's link holds the job's id.
    require(
        f"{way}/" not in Path("/proc/net/unix").read_text(errors="replace"), "a socket has the link's name"
    )
    first, second, whole = (client.info().sm_count for client in (*clients, bench.client()))
    require(first < second < whole, f"ceilings of 25% and 50% left {first} and {second} of {whole} SMs")
    return ""


def fault(bench: Bench) -> str:
    first, second = _two_jobs(bench)
    victim, bystander = bench.client(first), bench.client(second)
    bystander.info()
    victim.fault()
    require((code := victim.error()) == ILLEGAL_ADDRESS, f"an illegal address gave CUDA error {code or 0}")
    require((code := bystander.error()) is None, f"another server's client got CUDA error {code}")
    require((code := bench.client(second).error()) is None, f"another server refused a client with {code}")
    meanwhile = bench.client(first).error()
    victim.close()
    recovered = wait_until(lambda: bench.client(first).error() is None, COMMAND_TIMEOUT)
    require(recovered, "the server took no client once the faulty one had left")
    return f"until the faulty client left, a new one got CUDA error {meanwhile or 0}"
