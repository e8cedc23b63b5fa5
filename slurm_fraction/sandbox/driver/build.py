"""Compiling the stand-ins."""

from __future__ import annotations

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from slurm_fraction import commands
from slurm_fraction.errors import FractionError
from slurm_fraction.sandbox.driver.settings import Settings

CGROUP_PRELOAD = "lib/libsimulated-cgroups.so"
SPANK_PLUGIN = "lib/simulated_cgroups.so"

_SOURCES = Path(__file__).with_name("c")
_LIBRARY = ("-shared", "-fPIC")


def stand_ins(root: Path, settings: Settings) -> None:
    """Build the vendor's libraries and programs, and the stand-in for the kernel's cgroup files."""
    limits = ("-DMEMORY_LIMITS",) if settings.has_v3 else ()
    targets = [
        ("tools.c", root / "bin/nvidia-cuda-mps-control", ()),
        ("nvml.c", root / "lib/libnvidia-ml.so.1", (*_LIBRARY, "-Wl,-soname,libnvidia-ml.so.1", *limits)),
        ("cuda.c", root / "lib/libcuda.so.1", (*_LIBRARY, "-Wl,-soname,libcuda.so.1")),
        ("cgroupfs.c", root / CGROUP_PRELOAD, _LIBRARY),
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda target: _compile(*target), targets))
    smi = root / "bin/nvidia-smi"
    smi.unlink(missing_ok=True)
    smi.symlink_to("nvidia-cuda-mps-control")


def spank_plugin(root: Path) -> Path:
    """Build the plugin for the installed Slurm, which loads only plugins that carry its own release."""
    slurmd = shutil.which("slurmd", path=f"{os.environ.get('PATH', '')}:/usr/local/sbin:/usr/sbin")
    if slurmd is None:
        raise FractionError("slurmd is not installed: run `make setup`")
    banner = commands.run([slurmd, "-V"], timeout=60).stdout
    release = re.search(r"(\d+)\.(\d+)\.(\d+)", banner)
    if release is None:
        raise FractionError(f"cannot tell Slurm's release from {banner!r}")
    major, minor, micro = map(int, release.groups())
    _compile(
        "spank.c", root / SPANK_PLUGIN, (*_LIBRARY, f"-DSLURM_VERSION={major << 16 | minor << 8 | micro}")
    )
    return root / SPANK_PLUGIN


def _compile(source: str, output: Path, flags: tuple[str, ...]) -> None:
    if shutil.which("cc") is None:
        raise FractionError("the simulated driver needs a C compiler named cc: install gcc and libc6-dev")
    argv = ["cc", "-O0", "-pipe", "-pthread", *flags, "-o", str(output), str(_SOURCES / source), "-ldl"]
    commands.run(argv, timeout=300)
    output.chmod(0o755)
