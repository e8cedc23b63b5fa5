"""What MPS and NVML say, word for word, while one client has filled its limit. Nothing is judged here."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import pynvml

from gpu_kit.host import raw
from gpu_kit.results import report
from slurm_fraction.nvidia import trial
from slurm_fraction.nvidia.daemon import CONTROL, MpsMissing
from slurm_fraction.nvidia.mps2 import Mps2
from slurm_fraction.nvidia.nvml import Driver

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


def run(work: Path) -> None:
    device, mps = Driver().devices()[0], Mps2(work / "replies")
    env = {**os.environ, "CUDA_MPS_PIPE_DIRECTORY": str(mps.daemon.pipe_dir)}
    with contextlib.ExitStack() as stack:
        stack.callback(mps.stop)
        try:
            mps.start([device.uuid], multiuser=False)
        except MpsMissing as error:
            report("replies", "skip", str(error))
            return
        stack.callback(lambda: report("replies.daemon_log", "note", "", log=mps.daemon.log_tail(200)))
        mps.limit_clients([_LIMIT_MIB])
        client = stack.enter_context(contextlib.closing(trial.client_of(mps.daemon.pipe_dir, device.uuid)))
        held, [server] = client.fill(2 * _LIMIT_MIB), mps.servers()
        replies = [raw([CONTROL], env, f"{line.format(server=server)}\n") for line in _QUESTIONS]
        replies += [raw([CONTROL, "-p", "3", "server", "list", "--format=csv"], env), raw(["nvidia-smi"])]
        report(
            "replies.mps", "note", f"client {client.pid} holds {held} of {_LIMIT_MIB} MiB", replies=replies
        )
        handle = pynvml.nvmlDeviceGetHandleByIndex(device.index)
        lists: dict[str, object] = {}
        for kind in ("Compute", "MPSCompute", "Graphics"):
            try:
                listed = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses")(handle)
                lists[kind] = {process.pid: process.usedGpuMemory for process in listed}
            except pynvml.NVMLError as error:
                lists[kind] = str(error)
        shm = sorted(os.listdir("/dev/shm")) if os.path.isdir("/dev/shm") else None
        report("replies.nvml", "note", f"the server is {server}", bytes_by_pid=lists, dev_shm=shm)
