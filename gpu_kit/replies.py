"""What MPS and NVML say, word for word, while one client has filled its limit. Nothing is judged here."""

from __future__ import annotations

import os

import pynvml

from gpu_kit import mps
from gpu_kit.programs import USERS, raw
from gpu_kit.results import attempt, report
from gpu_kit.step import Step
from slurm_fraction.nvidia.daemon import CONTROL
from slurm_fraction.nvidia.mps2 import Mps2
from slurm_fraction.nvidia.nvml import Device

_LIMIT_MIB = 3584
_QUESTIONS = (
    "get_default_device_pinned_mem_limit 0",
    "get_server_list",
    "get_server_status {server}",
    "get_client_list {server}",
    "get_device_pinned_mem_limit {server} 0",
    "get_device_client_list",
    "ps",
    "no_such_command",
)


def run(step: Step) -> None:
    """The agent starts its daemons with `-multiuser-server`, and without it only on older drivers."""
    device = mps.first_gpu()
    for name, multiuser in (("replies", True), ("replies.single_user", False)):
        with attempt(name), mps.daemon(step, name, device, _LIMIT_MIB, multiuser=multiuser) as daemon:
            with mps.client(device, daemon.daemon.pipe_dir, USERS[0]) as client:
                detail = f"client {client.pid} holds {client.fill(2 * _LIMIT_MIB)} of {_LIMIT_MIB} MiB"
                report(f"{name}.mps", "note", detail, multiuser=multiuser, replies=_mps_replies(daemon))
                lists, shm = _nvml_lists(device), raw(["ls", "-l", "/dev/shm"])
                report(
                    f"{name}.nvml",
                    "note",
                    f"the servers are {daemon.servers()}",
                    bytes_by_pid=lists,
                    dev_shm=shm,
                )
            report(f"{name}.daemon_log", "note", "", log=daemon.daemon.log_tail(200))


def _mps_replies(daemon: Mps2) -> list[dict[str, object]]:
    env = {**os.environ, "CUDA_MPS_PIPE_DIRECTORY": str(daemon.daemon.pipe_dir)}
    # If the list of servers was not understood, the raw replies are needed all the more.
    server = next(iter(daemon.servers()), 0)
    replies = [raw([CONTROL], env, f"{line.format(server=server)}\n") for line in _QUESTIONS]
    return [*replies, raw([CONTROL, "-p", "3", "server", "list", "--format=csv"], env), raw(["nvidia-smi"])]


def _nvml_lists(device: Device) -> dict[str, object]:
    handle = pynvml.nvmlDeviceGetHandleByIndex(device.index)
    lists: dict[str, object] = {}
    for kind in ("Compute", "MPSCompute", "Graphics"):
        try:
            listed = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses")(handle)
            lists[kind] = {process.pid: process.usedGpuMemory for process in listed}
        except pynvml.NVMLError as error:
            lists[kind] = str(error)
    return lists
