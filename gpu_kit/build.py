"""Building the kit's archive from unpacked Debian packages: `python -m gpu_kit.build ROOT ARCHIVE`."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from gpu_kit import portability
from slurm_fraction.sandbox import lifecycle
from slurm_fraction.simulator import build, compiler

_LARGEST = 50 << 20
_CHECKOUT = Path(__file__).parents[1]
_LIBRARIES = "usr/lib/x86_64-linux-gnu"
_PROGRAMS = {
    "bin": "sacct sacctmgr salloc sbatch scancel scontrol sinfo squeue srun my_print_defaults resolveip",
    "sbin": "slurmctld slurmd slurmdbd slurmstepd munged mariadbd",
}
_INSTALL_DB = '#!/bin/sh\nexec sh "${0%/*}/../share/mysql/install-db" "$@" --basedir="${0%/*}/.."\n'


def _output(*argv: str | Path) -> str:
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout


def _carry(root: Path, source: Path, target: Path, slurm: Path) -> None:
    """Copy a program or library, and those that it needs, and have it look for them beside itself."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)
    lib = f"$ORIGIN/{os.path.relpath(slurm / 'lib', target.parent)}"
    _output("patchelf", "--set-rpath", f"{lib}:{lib}/slurm", target)
    for name in _output("patchelf", "--print-needed", target).split():
        if not (
            portability.GLIBC_LIBRARY.match(name)
            or name == "libslurmfull.so"
            or (slurm / "lib" / name).exists()
        ):
            _carry(root, root / _LIBRARIES / name, slurm / "lib" / name, slurm)


def _add_slurm(root: Path, slurm: Path) -> None:
    for directory, names in _PROGRAMS.items():
        for name in names.split():
            # Some get their plain names only as the package is installed.
            [source] = {
                path.resolve() for end in ("", "-wlm") for path in root.glob(f"usr/{directory}/{name}{end}")
            }
            _carry(root, source, slurm / directory / name, slurm)
    for plugin in (root / _LIBRARIES / "slurm-wlm").glob("*.so"):
        needed = _output("patchelf", "--print-needed", plugin).split()
        # Slurm opens a plugin only to use it, and these need libraries that the packages merely suggest.
        if all((root / _LIBRARIES / name).exists() or name == "libslurmfull.so" for name in needed):
            _carry(root, plugin, slurm / "lib" / "slurm" / plugin.name, slurm)
    share = slurm / "share" / "mysql"
    shutil.copytree(root / "usr/share/mysql/english", share / "english")
    for script in (root / "usr/share/mysql").glob("*.sql"):
        shutil.copy(script, share)
    shutil.copy(root / "usr/bin/mariadb-install-db", share / "install-db")
    (slurm / "bin" / "mariadb-install-db").write_text(_INSTALL_DB)
    (slurm / "bin" / "mariadb-install-db").chmod(0o755)
    (slurm / "copyright").mkdir()
    for notice in root.glob("usr/share/doc/*/copyright"):
        if notice.exists():
            shutil.copy(notice, slurm / "copyright" / notice.parent.name)


def _add_python(python: Path) -> None:
    wheels = ["--python-version=3.12", "--platform=manylinux2014_x86_64", "--only-binary=:all:"]
    _output(
        sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *wheels, "-t", python, _CHECKOUT
    )
    shutil.rmtree(python / "bin")
    unwanted = shutil.ignore_patterns("__pycache__", "build.py", "portability.py", "run")
    shutil.copytree(Path(__file__).parent, python / "gpu_kit", ignore=unwanted)
    # The host may have no compiler.
    prebuilt = python / "slurm_fraction" / "simulator" / compiler.PREBUILT.name
    prebuilt.mkdir()
    sources = [(source, flags) for source, _, flags in build.targets(memory_limits=False)]
    for source, flags in [*sources, (lifecycle.PRELOAD_SOURCE, compiler.LIBRARY)]:
        compiler.build(source, prebuilt / compiler.prebuilt_name(source, flags), flags)


def main(root: Path, archive: Path) -> None:
    os.umask(0o022)
    with tempfile.TemporaryDirectory() as scratch:
        kit = Path(scratch, "gpu-kit")
        _add_slurm(root, kit / "slurm")
        _add_python(kit / "python")
        shutil.copy(Path(__file__).with_name("run"), kit)
        shutil.copy(_CHECKOUT / "docs" / "how-to" / "gpu-kit.md", kit / "README.md")
        if faults := list(portability.faults(kit)):
            sys.exit("\n".join(["The kit would not run on Ubuntu 24.04. Build it on Debian 12.", *faults]))
        archive.parent.mkdir(exist_ok=True)
        _output("tar", "--owner=0", "--group=0", "-I", "xz -T0", "-cf", archive, "-C", scratch, kit.name)
    if (size := archive.stat().st_size) > _LARGEST:
        sys.exit(f"{archive} has {size >> 20} MiB, and may have {_LARGEST >> 20}")
    print(f"{archive}: {size / (1 << 20):.1f} MiB")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
