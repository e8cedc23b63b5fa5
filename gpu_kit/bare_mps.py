"""Each framework fills a limit under an MPS daemon of its own. No fault of Slurm's or the agent's matters."""

from __future__ import annotations

import contextlib
import sys
from functools import partial

from gpu_kit import filling, frameworks, mps, programs, questions
from gpu_kit.frameworks import Framework
from gpu_kit.launch import Bare, workload
from gpu_kit.results import attempt_together, report
from gpu_kit.step import Step
from slurm_fraction.nvidia.nvml import Device
from slurm_fraction.sandbox import interpreter


def run(step: Step) -> None:
    device, fills = mps.first_gpu(), {}
    # All four fill their limits at once, and the GPU itself must not be what refuses them.
    limit_mib = device.usable_mib // 5 // 256 * 256
    for framework in (frameworks.PROBE, *(frameworks.find(step.work, name) for name in frameworks.NAMES)):
        name = f"bare_mps.{framework.name}"
        if framework.obstacle:
            report(name, "skip", framework.obstacle)
        else:
            fills[name] = partial(_fill, step, name, framework, device, limit_mib)
    attempt_together(fills)


def _fill(step: Step, name: str, framework: Framework, device: Device, limit_mib: int) -> None:
    python = interpreter.provide(step.work / "python") if framework is frameworks.PROBE else sys.executable
    argv = workload(step, framework.name, "fill", limit_mib, python=python)
    cuda_log = programs.home(step.work, framework.user) / f"{name}.cuda.log"
    with mps.daemon(step, framework.name, device, limit_mib) as daemon:
        env = {
            "CUDA_MPS_PIPE_DIRECTORY": str(daemon.daemon.pipe_dir),
            "CUDA_VISIBLE_DEVICES": device.uuid,
            "CUDA_LOG_FILE": str(cuda_log),
        }
        with contextlib.closing(Bare(step, name, argv, framework.user, env)) as launch:
            filling.judge(f"{name}.limit", launch, limit_mib)
    questions.report_cuda_log(f"{name}.cuda_log", cuda_log, refused="out_of_memory" in launch.said())
