"""An MPS daemon and its clients on the first GPU, with no Slurm and no agent."""

from __future__ import annotations

import contextlib
import os
import pwd
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gpu_kit.step import Step
from slurm_fraction.core.errors import FractionError
from slurm_fraction.nvidia import trial
from slurm_fraction.nvidia.client import Client
from slurm_fraction.nvidia.mps2 import Mps2
from slurm_fraction.nvidia.nvml import Device, Driver


def first_gpu() -> Device:
    """The GPU that the sandboxes use too."""
    if not (devices := Driver().devices()):
        raise FractionError("NVML shows no GPU that answers")
    return min(devices, key=lambda device: device.minor)


def new_directory(step: Step, name: str) -> Path:
    """The logs of a daemon in such a directory are kept."""
    directory = Path(tempfile.mkdtemp(prefix=f"mps-{name}-", dir=step.work))
    directory.chmod(0o755)
    return directory


@contextlib.contextmanager
def daemon(
    step: Step, name: str, device: Device, limit_mib: int, *, multiuser: bool = True
) -> Iterator[Mps2]:
    """By default it is started as the agent starts a job's, with `-multiuser-server`."""
    mps = Mps2(new_directory(step, name))
    try:
        mps.start([device.uuid], multiuser)
        mps.limit_clients([limit_mib])
        yield mps
    finally:
        mps.stop()


def client(
    device: Device, pipe_dir: Path, user: str = "root", timeout: float = trial.TIMEOUT, **variables: str
) -> contextlib.closing[Client]:
    """It runs without MPS if no daemon has `pipe_dir`."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
    env.update(CUDA_MPS_PIPE_DIRECTORY=str(pipe_dir), CUDA_VISIBLE_DEVICES=device.uuid, **variables)
    return contextlib.closing(Client(env, pwd.getpwnam(user), timeout=timeout))
