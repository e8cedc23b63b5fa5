"""Finding out whether the driver takes borrowed memory back on a GPU. The trial fills that GPU.

A lender must get its guarantee at the first try: once from another MPS server, and once from another
namespace of the borrower's own. The borrower must get an error, and the daemon's log must name it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path

from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.nvidia.cgroups import Hierarchy
from slurm_fraction.nvidia.client import Client
from slurm_fraction.nvidia.cuda import CLIENT_TERMINATED
from slurm_fraction.nvidia.mps3 import Mps3
from slurm_fraction.nvidia.nvml import Device, Limit
from slurm_fraction.nvidia.trial import CONTEXT_MIB, client_of

#: Well within the time for which a whole-GPU job waits for a trial to leave.
_TIMEOUT = 10.0
_LOG_TIMEOUT = 2.0


class GpuWanted(Exception):
    """The trial stopped early because a job needs the GPU, so it has no result."""


def try_eviction(
    scratch: Path, cgroups: Hierarchy, parent: Path, device: Device, is_wanted: Callable[[], bool]
) -> None:
    """Raise unless a lender gets its guarantee at the first try, from another server and from its own.

    The daemon is one of its own, in `scratch`. The clients get cgroups below `parent`, as jobs do.
    """
    mps = Mps3(scratch)

    def give_way() -> None:
        if is_wanted():
            raise GpuWanted

    def cgroup(role: str, soft_mib: int) -> Path:
        path = parent / f"slurm-fraction-{role}-{device.minor}"
        path.mkdir(exist_ok=True)
        stack.callback(cgroups.clear, path, [device])
        cgroups.limit(path, device, Limit(soft_mib, device.usable_mib))
        return path

    def client(path: Path, server: str, namespace: str) -> Client:
        started = client_of(mps.namespace_dir(server, namespace), device.uuid, timeout=_TIMEOUT)
        stack.callback(started.close)
        cgroups.move(started.pid, path)
        return started

    def contend(borrower: Client, lender: Client, where: str) -> None:
        give_way()
        borrower.takes(borrower.info().free_mib - CONTEXT_MIB // 4)
        borrower.fill(device.usable_mib)
        give_way()
        if not lender.takes(CONTEXT_MIB):
            raise FractionError(f"a client was refused its guarantee, with a borrower {where}")
        if borrower.error() != CLIENT_TERMINATED:
            raise FractionError(f"the driver did not end a borrower {where}")
        # Nothing else tells the agent that a job was evicted.
        if not wait_until(lambda: mps.daemon.logged_eviction(borrower.pid), _LOG_TIMEOUT):
            raise FractionError("the MPS daemon's log does not name the process that it evicted")

    with contextlib.ExitStack() as stack:
        mps.stop()
        scratch.mkdir(mode=0o700)
        stack.callback(mps.stop)
        mps.start(uuids=[device.uuid])
        for server in ("own", "shared"):
            give_way()
            mps.create_server(server, [device.uuid])
        mps.ensure_namespace("shared", "second", None, None)
        borrowing, lending = cgroup("borrower", CONTEXT_MIB), cgroup("lender", 4 * CONTEXT_MIB)
        cgroups.expose_borrowers(borrowing)
        borrowers = [client(borrowing, "shared", "default") for _ in range(2)]
        apart, beside = client(lending, "own", "default"), client(lending, "shared", "second")
        # One lender has its context already. The other must get even that from a full GPU.
        apart.info()
        contend(borrowers[0], apart, "on another MPS server")
        contend(borrowers[1], beside, "in another namespace")
