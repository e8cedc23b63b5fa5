"""What the host is like, in its own words, before the other steps and after them."""

from __future__ import annotations

import os
import platform
import shutil
import sys
from pathlib import Path

from gpu_kit.programs import raw
from gpu_kit.results import attempt, report
from gpu_kit.step import Step
from slurm_fraction.nvidia.daemon import CONTROL, SERVER
from slurm_fraction.nvidia.nvml import Driver

_MODULE = "/proc/driver/nvidia/version"
_FILES = (
    "/etc/os-release",
    "/proc/cmdline",
    "/proc/mounts",
    "/proc/modules",
    "/proc/self/cgroup",
    "/proc/self/limits",
    "/sys/fs/cgroup/cgroup.controllers",
    "/proc/driver/nvidia/params",
)


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError as error:
        return f"not read: {error.strerror}"


def flavour(version: str) -> str:
    """Which of NVIDIA's two kernel modules wrote this text of /proc/driver/nvidia/version."""
    if not version.startswith("NVRM version"):
        return "unknown"
    return "open" if "Open Kernel Module" in version else "proprietary"


def _system(step: Step) -> None:
    detail = (
        f"Linux {platform.release()}, {' '.join(platform.libc_ver())}, Python {platform.python_version()}"
    )
    files = {path: _read(path) for path in _FILES}
    report(
        "host.system",
        "note",
        detail,
        work=str(step.work),
        python=sys.executable,
        cpus=os.cpu_count(),
        files=files,
    )
    version = _read(_MODULE)
    report("host.kernel_module", "note", flavour(version), version=version)


def _driver() -> None:
    driver = Driver()
    gpus = [f"{gpu.name}, {gpu.total_mib} MiB ({gpu.usable_mib} usable)" for gpu in driver.devices()]
    report("host.driver", "pass" if gpus else "fail", f"{driver.version()}: {'; '.join(gpus) or 'no GPU'}")


def _driver_files() -> None:
    """List the folders of the loaded NVML and of the driver's programs, and any MPS that is not on PATH."""
    loaded = [line.split()[-1] for line in _read("/proc/self/maps").splitlines() if "libnvidia-ml" in line]
    programs = filter(None, map(shutil.which, ("nvidia-smi", CONTROL)))
    folders = sorted({os.path.dirname(path) for path in (*loaded, *programs)})
    names = ["(", "-iname", "*nv*", "-o", "-iname", "*cuda*", ")"]
    replies = [
        raw(["find", "-H", *folders, "/dev", "-maxdepth", "1", *names, "-ls"]),
        raw(
            ["find", "/usr/local", "/opt", "/run", "-maxdepth", "4", "-name", "nvidia-cuda-mps-*", "-ls"],
            timeout=5,
        ),
    ]
    report("host.driver_files", "note", ", ".join(folders) or "no folder was found", replies=replies)


def _programs(step: Step) -> None:
    paths = {name: shutil.which(name) for name in ("nvidia-smi", CONTROL, SERVER, "slurmd")}
    missing = ", ".join(name for name, path in paths.items() if not path)
    env = {**os.environ, "CUDA_MPS_PIPE_DIRECTORY": str(step.work / "none")}
    questions = (["nvidia-smi"], ["nvidia-smi", "-q"], [CONTROL, "-h"], [CONTROL, "-v"], ["slurmd", "-V"])
    report(
        "host.programs",
        "fail" if missing else "pass",
        missing and f"{missing} cannot be found",
        paths=paths,
        replies=[raw(argv, env) for argv in questions],
    )


def before(step: Step) -> None:
    """What needs no driver comes first, since a call into the driver can hang."""
    with attempt("host.system"):
        _system(step)
    with attempt("host.driver"):
        _driver()
    with attempt("host.programs"):
        _programs(step)
    _driver_files()


def after(step: Step) -> None:
    """Whether the steps have harmed the GPU. The archive of logs has the whole of dmesg."""
    dmesg = raw(["dmesg"], timeout=3)
    if dmesg["exit"] == 0:
        lines = [line for line in dmesg["stdout"].splitlines() if "NVRM" in line]
        detail = (
            f"the driver has written {len(lines)} lines, {sum('Xid' in line for line in lines)} with an Xid"
        )
        report("after.dmesg", "note", detail, lines=lines[-200:])
    else:
        report("after.dmesg", "skip", f"dmesg cannot be read: {dmesg['stderr'].strip()}")
    reply = raw(["nvidia-smi"], timeout=step.left())
    answered = reply["exit"] == 0
    report(
        "after.gpu",
        "pass" if answered else "fail",
        "nvidia-smi answers" if answered else "nvidia-smi fails",
        reply=reply,
    )
