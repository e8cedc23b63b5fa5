"""Running a trial client on a GPU. Only a real CUDA client shows that an MPS server can start there."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from slurm_fraction.nvidia import error_log
from slurm_fraction.nvidia.client import STEP_MIB, Client, ClientError
from slurm_fraction.nvidia.daemon import MpsError
from slurm_fraction.nvidia.mps2 import Mps2
from slurm_fraction.nvidia.nvml import Device, NvmlError

#: The most that a CUDA context takes. It is also the trial's limit.
CONTEXT_MIB = 1024
#: The most memory that an MPS server holds in published outputs of nvidia-smi.
SERVER_MIB = 60
#: This wait is long, so that a slow answer is not taken for a missing one.
TIMEOUT = 20.0


@dataclass(frozen=True)
class Trial:
    """What NVML showed while one client had filled its MPS limit."""

    server_mib: int = 0
    #: By how much the client's memory, as NVML showed it, was above its limit.
    excess_mib: int = 0
    listed_as_client: bool = False
    #: Whose account had the client's memory, if accounting mode was on.
    credited: Literal["client", "server"] | None = None
    #: Whether the memory that it was refused showed in its `CUDA_LOG_FILE`.
    logs_refusals: bool = False


def client_of(pipe_dir: Path, uuid: str, timeout: float = TIMEOUT, **variables: str) -> Client:
    env = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
    env.update(CUDA_MPS_PIPE_DIRECTORY=str(pipe_dir), CUDA_VISIBLE_DEVICES=uuid, **variables)
    return Client(env, timeout=timeout)


@contextlib.contextmanager
def _logging_client(scratch: Path, pipe_dir: Path, uuid: str) -> Iterator[tuple[Client, Path]]:
    log = scratch / "cuda.log"
    log.write_bytes(b"")
    with contextlib.closing(client_of(pipe_dir, uuid, TIMEOUT, **{error_log.VARIABLE: str(log)})) as client:
        yield client, log


def _shows_a_refusal(log: Path) -> bool:
    return error_log.count_refusals(log.read_bytes()) > 0


def _credited(
    device: Device, client: int, server: int, mib: int | None, began: float
) -> Literal["client", "server"] | None:
    with contextlib.suppress(NvmlError):
        # An older account under either pid is another process's.
        accounts = {pid: account for pid, account in device.accounts().items() if account.start >= began}
        enough = {pid for pid, account in accounts.items() if mib and account.peak_mib > mib / 2}
        return "client" if client in enough else "server" if server in enough else None
    return None


def without_mps(scratch: Path, device: Device) -> Trial:
    scratch.mkdir(mode=0o700, exist_ok=True)
    try:
        with _logging_client(scratch, scratch, device.uuid) as (client, log):
            client.takes(2 * device.total_mib)
            return Trial(logs_refusals=_shows_a_refusal(log))
    finally:
        shutil.rmtree(scratch)


def under_mps(scratch: Path, device: Device, multiuser: bool) -> Trial:
    """Start a daemon in `scratch`, fill a limit with one client, and leave nothing behind."""
    mps, began = Mps2(scratch), time.time()
    mps.stop()
    # A user who reached this daemon could hold up the trial, and with it the GPU's fractions.
    scratch.mkdir(mode=0o700)
    try:
        mps.start([device.uuid], multiuser)
        mps.limit_clients([CONTEXT_MIB])
        with _logging_client(scratch, mps.daemon.pipe_dir, device.uuid) as (client, log):
            client.fill(2 * CONTEXT_MIB + STEP_MIB)
            if not (servers := mps.servers()):
                raise ClientError("it did not reach MPS")
            held = device.processes()
            excess = max(0, (held.get(client.pid) or 0) - CONTEXT_MIB)
            credited = _credited(device, client.pid, servers[0], held.get(client.pid), began)
            server_mib, is_listed = held.get(servers[0]) or SERVER_MIB, client.pid in device.mps_clients()
            return Trial(server_mib, excess, is_listed, credited, _shows_a_refusal(log))
    except ClientError as error:
        raise MpsError(f"{error}. The MPS daemon's log ends: {mps.daemon.log_tail()}") from None
    finally:
        mps.stop()
