"""Compiling the stand-ins."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from slurm_fraction.simulator import compiler
from slurm_fraction.simulator.compiler import LIBRARY
from slurm_fraction.simulator.settings import Settings

CGROUP_PRELOAD = "lib/libsimulated-cgroups.so"
SPANK_PLUGIN = "lib/simulated_cgroups.so"

_SOURCES = Path(__file__).with_name("c")


def targets(memory_limits: bool) -> list[tuple[Path, str, tuple[str, ...]]]:
    """Source, output and flags of the vendor's libraries and programs, and of the kernel's stand-ins."""
    limits = ("-DMEMORY_LIMITS",) if memory_limits else ()
    return [
        (_SOURCES / "tools.c", "bin/nvidia-cuda-mps-control", ()),
        (_SOURCES / "nvml.c", "lib/libnvidia-ml.so.1", (*LIBRARY, "-Wl,-soname,libnvidia-ml.so.1", *limits)),
        (_SOURCES / "cuda.c", "lib/libcuda.so.1", (*LIBRARY, "-Wl,-soname,libcuda.so.1")),
        (_SOURCES / "cgroupfs.c", CGROUP_PRELOAD, LIBRARY),
        (_SOURCES / "devices.c", "lib/libsimulated-devices.so", LIBRARY),
    ]


def stand_ins(root: Path, settings: Settings) -> None:
    with ThreadPoolExecutor() as pool:
        builds = [
            pool.submit(compiler.build, source, root / output, flags)
            for source, output, flags in targets(settings.has_v3)
        ]
    for build in builds:
        build.result()
    for name in ("nvidia-smi", "nvidia-cuda-mps-server"):
        (root / "bin" / name).unlink(missing_ok=True)
        (root / "bin" / name).symlink_to("nvidia-cuda-mps-control")


def spank_plugin(root: Path, version: tuple[int, int, int]) -> Path:
    """Build the plugin for the installed Slurm, which loads only plugins that carry its own release."""
    major, minor, micro = version
    flags = (*LIBRARY, f"-DSLURM_VERSION={major << 16 | minor << 8 | micro}")
    compiler.build(_SOURCES / "spank.c", root / SPANK_PLUGIN, flags)
    return root / SPANK_PLUGIN
