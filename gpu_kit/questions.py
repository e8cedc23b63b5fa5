"""Questions that no manual answers. Each result says what was seen, even if nothing was."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pynvml

from gpu_kit import mps, programs
from gpu_kit.programs import USERS
from gpu_kit.results import attempt, report
from gpu_kit.step import Step
from slurm_fraction.core.errors import FractionError
from slurm_fraction.core.waiting import wait_until
from slurm_fraction.nvidia.client import Client, ClientError, ClientHangs
from slurm_fraction.nvidia.daemon import COMMAND_TIMEOUT, CONTROL
from slurm_fraction.nvidia.mps2 import Mps2
from slurm_fraction.nvidia.nvml import Device
from slurm_fraction.site.selftest.mps_checks import drain

_LIMIT_MIB = 2048
#: After a process has ended, NVML is read at once and again after each of these pauses.
_PAUSES = (0, 1, 2)
#: A client of a server that is already running answers far sooner than this, unless it is made to wait.
_WAITING_SECONDS = 5.0


def report_cuda_log(name: str, path: Path, refused: bool) -> None:
    """Say whether the file that CUDA_LOG_FILE named shows a refusal of memory."""
    text = path.read_text(errors="replace") if path.exists() else None
    lines = (text or "").splitlines()
    refusals = [line for line in lines if "OUT_OF_MEMORY" in line]
    if not refused:
        detail = "unknown, since the program was refused no memory"
    elif text is None:
        detail = "the program was refused memory, and the driver wrote no file"
    elif refusals:
        detail = f"{len(refusals)} of the file's {len(lines)} lines show the refusal: {refusals[0]}"
    else:
        detail = f"the program was refused memory, and none of the file's {len(lines)} lines shows it"
    report(name, "note", detail, refused=refused, log=text and text[-20000:])


def _cuda_log(step: Step, name: str, device: Device, pipe_dir: Path, mib: int) -> None:
    path = programs.home(step.work, USERS[0]) / f"{name}.cuda.log"
    with mps.client(device, pipe_dir, USERS[0], CUDA_LOG_FILE=str(path)) as client:
        client.info()
        refused = not client.takes(mib)
    report_cuda_log(name, path, refused)


def _samples(device: Device, since: float) -> list[dict[str, int]] | str:
    """NVML's samples of SM use with nothing filtered out, or its error."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(device.index)
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, int(since * 1e6))
    except pynvml.NVMLError as error:
        return str(error)
    return [{"pid": each.pid, "time_us": each.timeStamp, "sm_pct": each.smUtil} for each in samples]


def _sm_use_after_end(name: str, device: Device, pipe_dir: Path, daemon: Mps2 | None) -> None:
    began = time.time()
    with mps.client(device, pipe_dir) as client:
        client.work()
        pids = {client.pid, *(daemon.servers() if daemon else ())}

        def credited(samples: list[dict[str, int]] | str) -> bool:
            return not isinstance(samples, str) and any(s["pid"] in pids and s["sm_pct"] for s in samples)

        wait_until(lambda: credited(_samples(device, began)), 5)
        running = _samples(device, began)
        if daemon:
            drain(daemon)
    ended, after = time.monotonic(), {}
    for pause in _PAUSES:
        time.sleep(pause)
        after[f"{time.monotonic() - ended:.0f} s"] = _samples(device, began)
    kept = [when for when, samples in after.items() if credited(samples)]
    if not credited(running):
        detail = "unknown, since NVML showed no SM use even while the process ran"
    elif kept:
        detail = f"NVML still showed the work {' and '.join(kept)} after the process had ended"
    else:
        detail = "NVML showed the work while the process ran, and nothing once it had ended"
    report(name, "note", detail, client=client.pid, pids=sorted(pids), running=running, after=after)


def _meet(client: Client) -> tuple[str, dict[str, Any]]:
    """What becomes of a client's first call."""
    try:
        info = client.info()
    except ClientHangs as error:
        return f"it waits: {error}", {}
    except ClientError as error:
        return f"it fails: {error}", {"code": error.code}
    return f"it runs, and sees {info.free_mib} of {info.total_mib} MiB free", asdict(info)


def _second_user(name: str, device: Device, pipe_dir: Path) -> None:
    """One user's client starts the server, and another user's arrives while the first is still there."""
    with mps.client(device, pipe_dir, USERS[0]) as first:
        first.info()
        with mps.client(device, pipe_dir, USERS[1], _WAITING_SECONDS) as second:
            detail, seen = _meet(second)
            env = {**os.environ, "CUDA_MPS_PIPE_DIRECTORY": str(pipe_dir)}
            report(
                name,
                "note",
                detail,
                seen=seen,
                pids={USERS[0]: first.pid, USERS[1]: second.pid},
                nvml_mps_clients=sorted(device.mps_clients()),
                ps=programs.raw([CONTROL], env, "ps\n", timeout=3),
            )


@contextlib.contextmanager
def _users_own_daemon(step: Step, device: Device) -> Iterator[Path]:
    """A daemon that a user has started by hand. Yields its pipe directory."""
    directory = mps.new_directory(step, "own")
    pipe_dir, log_dir = directory / "pipe", directory / "log"
    for path in (pipe_dir, log_dir):
        path.mkdir()
        shutil.chown(path, USERS[0])
    env = {
        **programs.user_environment(step.work, USERS[0]),
        "CUDA_VISIBLE_DEVICES": device.uuid,
        "CUDA_MPS_PIPE_DIRECTORY": str(pipe_dir),
        "CUDA_MPS_LOG_DIRECTORY": str(log_dir),
    }
    how = {"cwd": "/", **programs.identity(USERS[0])}
    with (log_dir / "daemon.log").open("wb") as log:
        # Some releases exit at the end of their input.
        process = subprocess.Popen(
            [CONTROL, "-f"], stdin=subprocess.PIPE, stdout=log, stderr=log, env=env, **how
        )
    try:
        if not wait_until((pipe_dir / "control").exists, COMMAND_TIMEOUT):
            raise FractionError(f"the daemon of {USERS[0]} opened no socket")
        yield pipe_dir
    finally:
        programs.raw([CONTROL], env, "quit -t 2\n", timeout=5, **how)
        process.kill()


def run(step: Step) -> None:
    """Those without MPS come first, since the host may lack its programs."""
    device, no_daemon = mps.first_gpu(), step.work / "none"
    with attempt(name := "questions.cuda_log.plain"):
        _cuda_log(step, name, device, no_daemon, 2 * device.total_mib)
    with attempt(name := "questions.sm_use_after_end.plain"):
        _sm_use_after_end(name, device, no_daemon, None)
    with attempt(name := "questions.cuda_log.mps"), mps.daemon(step, "log", device, _LIMIT_MIB) as daemon:
        _cuda_log(step, name, device, daemon.daemon.pipe_dir, 2 * _LIMIT_MIB)
    for kind, multiuser in (("multiuser_server", True), ("single_user_server", False)):
        name = f"questions.second_user.{kind}"
        with attempt(name), mps.daemon(step, kind, device, _LIMIT_MIB, multiuser=multiuser) as daemon:
            _second_user(name, device, daemon.daemon.pipe_dir)
    with (
        attempt(name := "questions.second_user.users_own_daemon"),
        _users_own_daemon(step, device) as pipe_dir,
    ):
        _second_user(name, device, pipe_dir)
    with (
        attempt(name := "questions.sm_use_after_end.mps"),
        mps.daemon(step, "use", device, _LIMIT_MIB) as daemon,
    ):
        _sm_use_after_end(name, device, daemon.daemon.pipe_dir, daemon)
